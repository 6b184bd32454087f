"""A unit's two transfers, each one all-to-all of bytes, which takes uneven sizes and any mix of dtypes.

Gathering sends each rank's rows to the ranks that compute. Reducing sends each rank its rows of their gradients, which
it sums itself: half of what Gloo's reduce-scatter sends.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.state.shard import Shard

_UP = "weights"
_DOWN = "weights, downwards"
_ALIGNMENT_BYTES = 16


class ShardedParameter(NamedTuple):
    """How one parameter lies in a replica."""

    name: str
    parameter: nn.Parameter
    like: Tensor
    """On the meta device, with the parameter's shape, dtype and memory format."""
    sizes: list[int]
    """The bytes of each rank's rows."""
    shard: Shard | None


def open_process_groups(group: Group) -> None:
    """Gloo gets one for each direction between two ranks.

    It sends only once it hears that the receiver is ready. On a single connection that word can queue behind the
    receiver's own payload, and the two directions then take turns.
    """
    group.open_process_groups(dict.fromkeys([_UP] if group.backend == "nccl" else [_UP, _DOWN], range(group.size)))


class _BothWays:
    """One all-to-all, on as many process groups as `open_process_groups` has opened."""

    def __init__(self, group: Group, sent: Tensor, sent_sizes: list[int], into_sizes: list[int]) -> None:
        self._group = group
        self._into = sent
        self._into_sizes = into_sizes
        self._transfers: list[Transfer] = []
        if group.size == 1:
            return
        me = group.rank
        sent = sent.to(group.process_group(_UP).device)
        self._into = sent.new_empty(sum(into_sizes))
        if group.backend == "nccl":
            self._transfers = [Transfer(group, _UP, sent, sent_sizes, into_sizes, self._into)]
            return
        below, above = slice(me), slice(me + 1, None)
        for name, sources, targets in [(_UP, slice(me + 1), slice(me, None)), (_DOWN, above, below)]:
            (into, received) = _of(self._into, into_sizes, sources)
            (part, given) = _of(sent, sent_sizes, targets)
            self._transfers.append(Transfer(group, name, part, given, received, into))

    def is_completed(self) -> bool:
        return all(transfer.is_completed() for transfer in self._transfers)

    def wait(self) -> None:
        for transfer in self._transfers:
            transfer.wait()


class Gather(_BothWays):
    def __init__(
        self, group: Group, sharded_parameters: Sequence[ShardedParameter], receivers: Collection[int]
    ) -> None:
        self._sharded_parameters = sharded_parameters
        ranks = range(group.size)
        own = [as_bytes(sharded.shard.tensor) for sharded in sharded_parameters if sharded.shard]
        sizes = [sum(sharded.sizes[rank] for sharded in sharded_parameters) for rank in ranks]
        sent_sizes = [sizes[group.rank] * (rank in receivers and rank != group.rank) for rank in ranks]
        into_sizes = [sizes[rank] * (group.rank in receivers and rank != group.rank) for rank in ranks]
        super().__init__(group, _joined(own * sum(map(bool, sent_sizes))), sent_sizes, into_sizes)

    def wholes(self) -> list[Tensor]:
        """On a receiver, after `wait`."""
        me = self._group.rank
        device = self._group.device
        by_rank = {
            rank: message.split([sharded.sizes[rank] for sharded in self._sharded_parameters])
            for rank, message in enumerate(self._into.to(device).split(self._into_sizes))
            if rank != me
        }
        wholes = []
        for index, sharded in enumerate(self._sharded_parameters):
            parts = [runs[index] for runs in by_rank.values()]
            if sharded.shard:
                parts.insert(me, as_bytes(sharded.shard.tensor).to(device))
            whole = torch.cat(parts).view(sharded.like.dtype).view(sharded.like.shape)
            if not sharded.like.is_contiguous():
                whole = torch.empty_like(sharded.like, device=device).copy_(whole)
            wholes.append(whole.data)  # No view, and at version 0.
        return wholes


class Reduce(_BothWays):
    def __init__(
        self,
        group: Group,
        sharded_parameters: Sequence[ShardedParameter],
        senders: Collection[int],
        gradients: Mapping[str, Tensor],
    ) -> None:
        """A sender gives zeros for the gradients that it lacks."""
        self._sharded_parameters = sorted(
            sharded_parameters, key=lambda sharded: -sharded.like.element_size()
        )  # So that all are aligned.
        self._senders = len(senders)
        ranks = range(group.size)
        sizes = [sum(sharded.sizes[rank] for sharded in sharded_parameters) for rank in ranks]
        padded = [size + -size % _ALIGNMENT_BYTES for size in sizes]
        parts = []
        if group.rank in senders:
            zero = torch.zeros(1, dtype=torch.uint8, device=group.device)
            flat = [
                as_bytes(gradients[s.name]) if s.name in gradients else zero.expand(sum(s.sizes))
                for s in self._sharded_parameters
            ]
            runs = [whole.split(sharded.sizes) for sharded, whole in zip(self._sharded_parameters, flat, strict=True)]
            for rank in ranks:
                parts += [*(run[rank] for run in runs), zero.expand(padded[rank] - sizes[rank])]
        into_sizes = [padded[group.rank] * (rank in senders) for rank in ranks]
        super().__init__(group, _joined(parts), padded if parts else [0] * group.size, into_sizes)

    def sums(self) -> list[tuple[Shard, Tensor]]:
        """Of this rank's shards, after `wait`."""
        shards = [sharded.shard for sharded in self._sharded_parameters if sharded.shard]
        sums = []
        start = 0
        for (dtype, device), run in itertools.groupby(shards, lambda shard: (shard.tensor.dtype, shard.tensor.device)):
            alike = list(run)  # In one kernel, since the host takes longer to start one than a small shard's sum does.
            stop = start + sum(shard.tensor.nbytes for shard in alike)
            total = self._into.view(self._senders, -1)[:, start:stop].view(dtype).sum(0).to(device)
            parts = total.split([shard.tensor.numel() for shard in alike])
            sums += [(shard, part.view(shard.tensor.shape)) for shard, part in zip(alike, parts, strict=True)]
            start = stop
        return sums


def _of(message: Tensor, sizes: list[int], ranks: slice) -> tuple[Tensor, list[int]]:
    """The part of a message that belongs to a run of ranks, and its sizes by rank."""
    start = sum(sizes[: ranks.start or 0])
    chosen = range(len(sizes))[ranks]
    return message[start : start + sum(sizes[ranks])], [size * (rank in chosen) for rank, size in enumerate(sizes)]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device="cpu")


class Gradients:
    """From the whole gradients that backward leaves on the model's parameters, to their sums on the shards."""

    def __init__(self, group: Group, units: Sequence[Sequence[ShardedParameter]], trained: Collection[str]) -> None:
        self.report: Callable[[Shard], None] | None = None
        """Told of each shard whose gradient is complete, as far as can be known."""
        self._group = group
        self._units = units
        self._trained = [
            [sharded for sharded in sharded_parameters if sharded.name in trained] for sharded_parameters in units
        ]
        self._bits = {sharded.name: 1 << bit for bit, sharded in enumerate(s for ss in self._trained for s in ss)}
        self._awaited: list[set[str]] = [set() for _ in units]
        self._used = 0  # A bit for each parameter that some rank is known to have a dense gradient of.
        self._earlier: dict[Shard, Tensor | None] = {}

    def begin(self) -> None:
        """Note the gradients of the step's earlier batches. Sparse ones are put aside, as dense zeros will come."""
        self._earlier = {}
        for shard in (
            sharded.shard for sharded_parameters in self._trained for sharded in sharded_parameters if sharded.shard
        ):
            if shard.tensor.grad is not None:
                self._earlier[shard] = shard.tensor.grad if shard.tensor.grad.is_sparse else None
                if shard.tensor.grad.is_sparse:
                    shard.tensor.grad = None

    def expect(self, unit: int, names: list[str]) -> None:
        self._awaited[unit].update(names)

    @contextlib.contextmanager
    def watched(self, complete: Callable[[int], None]) -> Iterator[None]:
        """Have `complete` called whenever a unit has all the gradients that it expects."""

        def arrived(unit: int, sharded: ShardedParameter, _: Tensor) -> None:
            if sharded.name not in self._bits:
                sharded.parameter.grad = None
            if sharded.name in (awaited := self._awaited[unit]):
                awaited.remove(sharded.name)
                if not awaited:
                    complete(unit)

        with contextlib.ExitStack() as hooks:
            for unit, sharded_parameters in enumerate(self._units):
                self._awaited[unit].clear()
                for sharded in (sharded for sharded in sharded_parameters if sharded.parameter.requires_grad):
                    hook = sharded.parameter.register_post_accumulate_grad_hook(
                        functools.partial(arrived, unit, sharded)
                    )
                    hooks.callback(hook.remove)
            yield

    def has_any(self, unit: int) -> bool:
        return any(_is_dense(sharded.parameter.grad) for sharded in self._trained[unit])

    def discard(self, unit: int) -> None:
        for sharded in self._units[unit]:
            sharded.parameter.grad = None

    def reset(self) -> None:
        self._used = 0
        self.report = None
        self._earlier = {}
        for unit in range(len(self._units)):
            self.discard(unit)

    def send(self, unit: int, senders: Collection[int]) -> Reduce:
        taken = {}
        for sharded in self._trained[unit] if self._group.rank in senders else ():
            gradient = sharded.parameter.grad
            if _is_dense(gradient):
                taken[sharded.name] = gradient
                sharded.parameter.grad = None
                self._used |= self._bits[sharded.name]
        return Reduce(self._group, self._trained[unit], senders, taken)  # type: ignore[arg-type]

    def receive(self, transfer: Reduce) -> None:
        for shard, total in transfer.sums():
            shard.tensor.grad = total if shard.tensor.grad is None else shard.tensor.grad.add_(total)
            if self.report and self._used & self._bits[shard.name]:
                self.report(shard)

    def summary(self) -> list[str]:
        """What this rank has used, and what it has sparse gradients of, as JSON."""
        left = (
            self._bits[s.name]
            for sharded_parameters in self._trained
            for s in sharded_parameters
            if s.parameter.grad is not None
        )
        return [hex(self._used), hex(sum(left))]

    def conclude(self, summaries: Sequence[list[str]]) -> None:
        """After the last pass. A parameter that no rank used has no gradient, though zeros came for it."""
        used, sparse = (functools.reduce(int.__or__, (int(x, 16) for x in xs)) for xs in zip(*summaries, strict=True))
        for sharded in (sharded for sharded_parameters in self._trained for sharded in sharded_parameters):
            if shard := sharded.shard:
                put_aside = self._earlier.get(shard)
                had_dense = shard in self._earlier and put_aside is None
                if not had_dense and not used & self._bits[sharded.name]:
                    shard.tensor.grad = None
                if put_aside is not None:
                    shard.tensor.grad = put_aside if shard.tensor.grad is None else shard.tensor.grad + put_aside
            if sparse & self._bits[sharded.name]:
                self._sum_sparse(sharded)

    def _sum_sparse(self, sharded: ShardedParameter) -> None:
        own = None if sharded.parameter.grad is None else sharded.parameter.grad.coalesce()
        none = torch.empty(0, device=self._group.device)
        indices = all_gather(self._group, f"rows of {sharded.name}", none if own is None else own.indices())
        values = all_gather(self._group, f"the gradient of {sharded.name}", none if own is None else own.values())
        shard = sharded.shard
        if shard is None:
            return
        ranks = [rank for rank, part in enumerate(indices) if part.dim() == 2]
        rows = torch.cat([indices[rank] for rank in ranks], 1)
        entries = torch.cat([values[rank] for rank in ranks])
        start, stop = shard.box[0]
        mine = (rows[0] >= start) & (rows[0] < stop)
        rows[0] -= start
        total = torch.sparse_coo_tensor(rows[:, mine], entries[mine], shard.tensor.shape, check_invariants=False)
        total = total.to(shard.tensor.device)
        shard.tensor.grad = total if shard.tensor.grad is None else shard.tensor.grad + total


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse
