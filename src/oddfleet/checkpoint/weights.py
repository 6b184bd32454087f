"""The model's state dict, gathered from its pieces and dealt out to them."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes, checksum
from oddfleet.pieces.buffers import buffer_pieces
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.move import Spread, by_name, gather, scatter, survey
from oddfleet.pieces.piece import Box, Piece
from oddfleet.pieces.values import decode, encode
from oddfleet.spec.errors import Error
from oddfleet.spec.text import format_names


class Weights:
    def __init__(self, group: Group, model: nn.Module, holdings: Holdings) -> None:
        self.model: nn.Module = torch_compat.uncompiled_module(model)
        self._group, self.holdings, self.device, self._wrapped = group, holdings, group.device, model
        self._prefix = "" if self.model is model else f"{torch_compat.COMPILED_CHILD}."
        self._trained: set[str] = set()
        # Only an adapter's export asks what has changed, and only the main rank writes it.
        watches = hasattr(self.model, "peft_config") and group.rank == 0
        self._first_buffers = self._buffer_checksums() if watches else {}
        self._first_frozen = self._frozen_sums() if watches else {}

    def note_trained(self, names: Iterable[str]) -> None:
        """Of parameters, which may be frozen later."""
        self._trained.update(map(self.stored_name, names))

    @contextlib.contextmanager
    def loading(self, *, resuming: bool = False) -> Iterator[None]:
        """On all ranks, around a load. A frozen weight to which it gives other values counts as trained."""
        if not hasattr(self.model, "peft_config"):
            yield
            return
        trained = self.holdings.trained_names()
        frozen = [piece for piece in self.holdings.pieces if piece.name not in trained]
        if resuming:  # Another device may have rounded differently as it quantised the same base.
            frozen = [piece for piece in frozen if piece.tensor.is_floating_point()]
        before = [checksum(piece.tensor) for piece in frozen]
        yield
        moved = [piece.name for piece, old in zip(frozen, before, strict=True) if checksum(piece.tensor) != old]
        for names in self._group.exchange("the frozen weights that a load has changed", moved):
            self.note_trained(names)

    def changed(self) -> frozenset[str]:
        """The stored names of the parameters that are or were trained, and of an adapter's buffers that have moved."""
        self.note_trained(self.holdings.trained_names())
        sums = self._frozen_sums() if self._first_frozen else {}
        self._trained |= {name for name in sums if sums[name] != self._first_frozen.get(name, sums[name])}
        now = self._buffer_checksums() if self._first_buffers else {}
        return frozenset(self._trained | {name for name in now if now[name] != self._first_buffers.get(name)})

    def _frozen_sums(self) -> dict[str, int]:
        """Of the weights that this rank holds whole, and so may be edited by hand. A GPU sums its own bytes."""
        trained = self.holdings.trained_names()
        return {
            self.stored_name(piece.name): sum(int(part.sum()) for part in as_bytes(piece.tensor).split(1 << 22))
            for piece in self.holdings.pieces
            if piece.name not in trained and piece.label == piece.name and piece.tensor.is_floating_point()
        }

    def _buffer_checksums(self) -> dict[str, int]:
        return {self.stored_name(piece.name): checksum(piece.tensor) for piece in buffer_pieces(self._wrapped, 1)}

    def pieces(self) -> list[Piece]:
        return [*self.holdings.pieces, *buffer_pieces(self._wrapped, self._group.size)]

    def stored_name(self, name: str) -> str:
        """A piece's name in a checkpoint, which is the same with and without torch.compile."""
        return name.removeprefix(self._prefix)

    def keys(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The state dict: the name of the piece behind each key (tied keys share one), and whatever has none."""
        names = {id(piece.tensor): piece.name for piece in self.pieces()}
        names |= {id(parameter): name for name, parameter in self.holdings.parameters.items()}
        state = self.model.state_dict(keep_vars=True)
        keys = {key: names[id(value)] for key, value in state.items() if id(value) in names}
        return keys, {key: value for key, value in state.items() if key not in keys}

    def own_state_dict(self) -> dict[str, Any]:
        """A copy of this rank's replica, on the CPU."""
        copies = {p.name: p.tensor.detach().to("cpu", copy=True) for p in buffer_pieces(self._wrapped, 1)}
        with self.holdings.with_idle_ranks() as replica:
            for name in self.holdings.parameters:
                whole = self.holdings.whole(name, range(replica.size))
                assert whole is not None
                copies[name] = whole.to("cpu", copy=True)
        keys, others = self.keys()
        return {key: copies[name] for key, name in keys.items()} | others

    def state_dict(self) -> dict[str, Any]:
        """A copy on the main rank's CPU, and empty elsewhere."""
        pieces = self.pieces()
        held, whole = by_name(pieces), {}
        for name, spread in survey(self._group, pieces).items():
            if (tensor := gather(self._group, spread, held.get(name, {}))) is not None:
                whole[name] = tensor.to("cpu", copy=True)
        if self._group.rank:
            return {}
        keys, others = self.keys()
        return {key: whole[name] for key, name in keys.items()} | others

    def load_state_dict(self, state: Any) -> None:
        """From the main rank's `state`. Nothing changes unless all of it fits."""
        spreads = survey(self._group, self.pieces())
        keys, others = self.keys()
        tensors: dict[str, Tensor] = {}
        module_state = None
        if self._group.rank == 0:
            if not isinstance(state, Mapping):
                raise Error(f"load_state_dict takes a state dict on the main rank, not a {type(state).__name__}.")
            wanted = {key: spreads[name].shape for key, name in keys.items()}
            # Files leave out all but one key of a tied weight.
            present = {keys[key] for key in state if key in keys}
            wanted = {key: shape for key, shape in wanted.items() if key in state or keys[key] not in present}
            given = {key: tuple(getattr(value, "shape", ())) for key, value in state.items() if key not in others}
            check_fit("The state dict", given, wanted)
            module_state = encode({key: state[key] for key in others if key in state}, "the state dict", tensors)
            state = {keys[key]: torch.as_tensor(value) for key, value in state.items() if key in keys}
        module_state, names = self._group.exchange("the check of the state dict", [module_state, list(tensors)])[0]
        if module_state:
            tensors = {name: all_gather(self._group, name, tensors.get(name, torch.empty(0)))[0] for name in names}
            self.model.load_state_dict(decode(module_state, tensors), strict=False)
        held = by_name(self.pieces())
        with self.loading():
            for name in dict.fromkeys(keys.values()):
                whole = state[name].detach().to(spreads[name].dtype) if self._group.rank == 0 else None
                fill(self._group, held.get(name, {}), whole, 0, spreads[name])


def fill(group: Group, held: Mapping[Box, Tensor], whole: Tensor | None, rank: int, spread: Spread) -> None:
    """Overwrite the pieces of a tensor with the whole one that `rank` has."""
    for box, tensor in scatter(group, whole, rank, spread).items():
        if 0 not in held[box].stride() or not torch.equal(held[box].cpu(), tensor.cpu()):  # An expanded constant.
            held[box].copy_(tensor)


def check_fit(source: str, given: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    problems = [
        f"it lacks {format_names(missing)}" if (missing := [name for name in wanted if name not in given]) else "",
        f"the model lacks {format_names(extra)}" if (extra := [name for name in given if name not in wanted]) else "",
        *[
            f"{n} is {given[n]} there and {wanted[n]} in the model"
            for n in given
            if wanted.get(n, given[n]) != given[n]
        ][:1],
    ]
    if any(problems):
        raise Error(f"{source} is of another model: {'; '.join(filter(None, problems))}. Build the model as it was.")
