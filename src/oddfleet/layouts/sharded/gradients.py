"""From the whole gradients that backward leaves on the model's parameters, to their sums on the pieces."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.layouts.sharded.transfers import Reduce, Shard
from oddfleet.pieces.piece import Piece


class Gradients:
    def __init__(self, group: Group, units: Sequence[Sequence[Shard]], trained: Collection[str]) -> None:
        self.report: Callable[[Piece], None] | None = None
        """Told of each piece whose gradient is complete, as far as can be known."""
        self._group, self._units = group, units
        self._trained = [[shard for shard in shards if shard.name in trained] for shards in units]
        self._bits = {shard.name: 1 << bit for bit, shard in enumerate(s for ss in self._trained for s in ss)}
        self._awaited: list[set[str]] = [set() for _ in units]
        self._used = 0  # A bit for each parameter that some rank is known to have a dense gradient of.
        self._earlier: dict[Piece, Tensor | None] = {}

    def begin(self) -> None:
        """Note the gradients of the step's earlier batches. Sparse ones are put aside, as dense zeros will come."""
        self._earlier = {}
        for piece in (shard.piece for shards in self._trained for shard in shards if shard.piece):
            if piece.tensor.grad is not None:
                self._earlier[piece] = piece.tensor.grad if piece.tensor.grad.is_sparse else None
                if piece.tensor.grad.is_sparse:
                    piece.tensor.grad = None

    def expect(self, unit: int, names: list[str]) -> None:
        self._awaited[unit].update(names)

    @contextlib.contextmanager
    def watched(self, complete: Callable[[int], None]) -> Iterator[None]:
        """Have `complete` called whenever a unit has all the gradients that it expects."""

        def arrived(unit: int, shard: Shard, _: Tensor) -> None:
            if shard.name not in self._bits:
                shard.parameter.grad = None
            if shard.name in (awaited := self._awaited[unit]):
                awaited.remove(shard.name)
                if not awaited:
                    complete(unit)

        with contextlib.ExitStack() as hooks:
            for unit, shards in enumerate(self._units):
                self._awaited[unit].clear()
                for shard in (shard for shard in shards if shard.parameter.requires_grad):
                    hook = shard.parameter.register_post_accumulate_grad_hook(functools.partial(arrived, unit, shard))
                    hooks.callback(hook.remove)
            yield

    def has_any(self, unit: int) -> bool:
        return any(_is_dense(shard.parameter.grad) for shard in self._trained[unit])

    def discard(self, unit: int) -> None:
        for shard in self._units[unit]:
            shard.parameter.grad = None

    def reset(self) -> None:
        self._used, self.report, self._earlier = 0, None, {}
        for unit in range(len(self._units)):
            self.discard(unit)

    def send(self, unit: int, senders: Collection[int]) -> Reduce:
        taken = {}
        for shard in self._trained[unit] if self._group.rank in senders else ():
            if _is_dense(gradient := shard.parameter.grad):
                taken[shard.name], shard.parameter.grad = gradient, None
                self._used |= self._bits[shard.name]
        return Reduce(self._group, self._trained[unit], senders, taken)  # type: ignore[arg-type]

    def receive(self, transfer: Reduce) -> None:
        for piece, total in transfer.sums():
            piece.tensor.grad = total if piece.tensor.grad is None else piece.tensor.grad.add_(total)
            if self.report and self._used & self._bits[piece.name]:
                self.report(piece)

    def summary(self) -> list[str]:
        """What this rank has used, and what it has sparse gradients of, as JSON."""
        left = (self._bits[s.name] for shards in self._trained for s in shards if s.parameter.grad is not None)
        return [hex(self._used), hex(sum(left))]

    def conclude(self, summaries: Sequence[list[str]]) -> None:
        """After the last pass. A parameter that no rank used has no gradient, though zeros came for it."""
        used, sparse = (functools.reduce(int.__or__, (int(x, 16) for x in xs)) for xs in zip(*summaries, strict=True))
        for shard in (shard for shards in self._trained for shard in shards):
            if piece := shard.piece:
                put_aside = self._earlier.get(piece)
                had_dense = piece in self._earlier and put_aside is None
                if not had_dense and not used & self._bits[shard.name]:
                    piece.tensor.grad = None
                if put_aside is not None:
                    piece.tensor.grad = put_aside if piece.tensor.grad is None else piece.tensor.grad + put_aside
            if sparse & self._bits[shard.name]:
                self._sum_sparse(shard)

    def _sum_sparse(self, shard: Shard) -> None:
        own = None if shard.parameter.grad is None else shard.parameter.grad.coalesce()
        none = torch.empty(0, device=self._group.device)
        indices = all_gather(self._group, f"rows of {shard.name}", none if own is None else own.indices())
        values = all_gather(self._group, f"the gradient of {shard.name}", none if own is None else own.values())
        if (piece := shard.piece) is None:
            return
        ranks = [rank for rank, part in enumerate(indices) if part.dim() == 2]
        rows, entries = torch.cat([indices[rank] for rank in ranks], 1), torch.cat([values[rank] for rank in ranks])
        start, stop = piece.box[0]
        mine = (rows[0] >= start) & (rows[0] < stop)
        rows[0] -= start
        total = torch.sparse_coo_tensor(rows[:, mine], entries[mine], piece.tensor.shape, check_invariants=False)
        total = total.to(piece.tensor.device)
        piece.tensor.grad = total if piece.tensor.grad is None else piece.tensor.grad + total


def _is_dense(gradient: Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse
