"""Seeing and undoing what a pass does to a model's buffers."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import float64_device
from oddfleet.comm.collectives import summed
from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes
from oddfleet.config.profile import BufferRule
from oddfleet.state.shard import Shard
from oddfleet.torch_compat import BatchNorm


class BufferSlot(NamedTuple):
    """The place of a buffer, whose tensor a pass may edit or replace."""

    name: str
    module: nn.Module
    key: str

    @property
    def tensor(self) -> Tensor | None:
        return torch_compat.buffer_table(self.module).get(self.key)

    @property
    def persistent(self) -> bool:
        return torch_compat.is_persistent(self.module, self.key)

    @property
    def of_batch_norm(self) -> bool:
        statistics = ("running_mean", "running_var", "num_batches_tracked")
        return isinstance(self.module, BatchNorm) and self.key in statistics


def buffer_slots(model: nn.Module) -> list[BufferSlot]:
    return [
        BufferSlot(f"{prefix}.{key}" if prefix else key, module, key)
        for prefix, module in model.named_modules()
        for key in torch_compat.buffer_table(module)
    ]


def buffer_shards(model: nn.Module, ranks: int) -> list[Shard]:
    """Those in the state dict, each once. Every rank holds them whole."""
    kept = {id(s.tensor): (s.name, s.tensor) for s in reversed(buffer_slots(model)) if s.persistent}
    return [Shard.whole(name, tensor, range(ranks)) for name, tensor in reversed(kept.values()) if tensor is not None]


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Those that are tied stay so."""
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}
    for slot in buffer_slots(model):
        if slot.tensor is not None:
            torch_compat.buffer_table(slot.module)[slot.key] = moved.get(slot.tensor, slot.tensor)


def move_model(model: nn.Module, device: torch.device) -> None:
    """`model.to`, which modules may extend, as an LSTM does. By itself it would untie buffers."""
    move_buffers(model, device)
    model.to(device)


class Snapshot:
    """The values of some buffers at one moment.

    A buffer that is replaced by one of another shape, or that isn't persistent and is replaced at all, is a cache
    whose owner remembers its size. It is left alone.
    """

    def __init__(self, slots: Collection[BufferSlot]) -> None:
        self._saved = [(slot, slot.tensor, slot.tensor.detach().clone()) for slot in slots if slot.tensor is not None]

    def changes(self, *, batch_norm: bool = False) -> dict[str, Tensor]:
        """New minus old, in float64, for each changed buffer. An infinite start counts as 0."""
        return {
            slot.name: _difference(now, old)
            for slot, _, old, now in self._tracked()
            if (batch_norm or not slot.of_batch_norm) and not torch.equal(as_bytes(now), as_bytes(old))
        }

    def take_back(self, names: Collection[str]) -> dict[str, Tensor]:
        """Undo the changes to these buffers, and return them. Nothing is compared, so the host needn't wait."""
        changes = {}
        for slot, _, old, now in self._tracked():
            if slot.name in names:
                changes[slot.name] = _difference(now, old)
                now.detach().copy_(old)
        return changes

    def restore(self, *, batch_norm: bool = True) -> None:
        for slot, tensor, old, _ in self._tracked():
            if batch_norm or not slot.of_batch_norm:
                torch_compat.buffer_table(slot.module)[slot.key] = tensor
                if not torch.equal(as_bytes(tensor), as_bytes(old)):  # An expanded constant can't be written to.
                    tensor.detach().copy_(old)

    def _tracked(self) -> Iterator[tuple[BufferSlot, Tensor, Tensor, Tensor]]:
        for slot, tensor, old in self._saved:
            now = slot.tensor
            if now is not None and not now.is_sparse and now.shape == old.shape and (slot.persistent or now is tensor):
                yield slot, tensor, old, now


def in_float64(tensor: Tensor) -> Tensor:
    """On its own device, if that has float64."""
    return (
        tensor.detach().to(float64_device(tensor.device)).to(torch.complex128 if tensor.is_complex() else torch.float64)
    )


def write_rounded(buffer: Tensor, wide: Tensor) -> None:
    """The way back."""
    buffer.detach().copy_(
        (wide if buffer.is_floating_point() or buffer.is_complex() else wide.round()).to(buffer.dtype)
    )


def _difference(new: Tensor, old: Tensor) -> Tensor:
    new, old = in_float64(new), in_float64(old)
    return torch.where(new == old, 0, new - old.nan_to_num(0, 0, 0))


class BufferChanges:
    """Keeps buffers as one process would have them, when one batch is cut into parts.

    Every part starts from the same values. The changes that the parts make are then added up, by the rule that the
    split check found for each buffer.
    """

    def __init__(self, model: nn.Module, rules: Mapping[str, BufferRule]) -> None:
        self._rules = rules
        self._slots = {slot.name: slot for slot in buffer_slots(model) if slot.persistent or slot.name in rules}
        self.before = Snapshot(self._slots.values())
        self.sums: dict[str, Tensor] = {}

    def collect(self, fraction: float, *, with_norms: bool) -> None:
        """After a part with this fraction of the batch's samples. `with_norms`, BatchNorm's statistics were its own."""
        changes = self.before.changes(batch_norm=with_norms)
        for name, change in changes.items() if fraction else ():
            self.sums[name] = self.sums.get(name, 0) + change * (1 if self._rules.get(name) == "sum" else fraction)
        if changes:
            self.before.restore(batch_norm=with_norms)

    def collect_statistics(self, names: Collection[str], fraction: float) -> None:
        """Of BatchNorm layers that only one rank of a replica has run, on this fraction of the batch's samples."""
        self.sums = {name: change * fraction for name, change in self.before.take_back(names).items()}

    def merge(self, peers: Group, names: Collection[str]) -> None:
        """Apply all peers' changes to the buffers that any of them has changed. They all call this."""
        buffers = {name: buffer for name in sorted(names) if (buffer := self._slots[name].tensor) is not None}
        olds = {name: in_float64(buffer) for name, buffer in buffers.items()}
        for dtype in dict.fromkeys(old.dtype for old in olds.values()):  # One message for the real ones.
            alike = {name: old for name, old in olds.items() if old.dtype == dtype}
            own = torch.cat([self.sums.get(name, torch.zeros_like(old)).flatten() for name, old in alike.items()])
            totals = summed(peers, "the changes to buffers", own).split([old.numel() for old in alike.values()])
            for (name, old), total in zip(alike.items(), totals, strict=True):
                change = total.view_as(old)
                write_rounded(buffers[name], torch.where(change == 0, old, old.nan_to_num(0, 0, 0) + change))
