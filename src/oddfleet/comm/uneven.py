"""Collectives on shards of unequal size, with gradients: each one's backward pass is its adjoint.

All ranks know all sizes, so nothing travels but the tensors. A padded collective fills every shard up to the largest,
and uses the backend's own algorithm. An exact one sends each shard as it is, in one group of transfers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Transfer


class Cut(NamedTuple):
    """A dimension as `outer` equal runs, of each of which rank r holds `sizes[r]` consecutive entries."""

    dim: int
    outer: int
    sizes: tuple[int, ...]

    def shape(self, like: Sequence[int], rank: int | None) -> tuple[int, ...]:
        """Of that rank's shard, or of the whole."""
        size = sum(self.sizes) if rank is None else self.sizes[rank]
        return (*like[: self.dim], self.outer * size, *like[self.dim + 1 :])

    def take(self, whole: Tensor, rank: int) -> Tensor:
        runs: Tensor = whole.unflatten(self.dim, (self.outer, sum(self.sizes)))
        return runs.narrow(self.dim + 1, sum(self.sizes[:rank]), self.sizes[rank]).flatten(self.dim, self.dim + 1)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        runs = [shard.unflatten(self.dim, (self.outer, size)) for shard, size in zip(shards, self.sizes, strict=True)]
        return torch.cat(runs, self.dim + 1).flatten(self.dim, self.dim + 1)

    def pad(self, shard: Tensor, rank: int) -> Tensor:
        """The whole, with zeros for the other ranks' shards."""
        ranks = range(len(self.sizes))
        return self.join([shard if r == rank else shard.new_zeros(self.shape(shard.shape, r)) for r in ranks])


@dataclass(frozen=True)
class Uneven:
    """The collectives of a group. Its ranks call the same ones in the same order, in forward and so in backward."""

    group: Group
    widen: bool = False
    """Send 16-bit floats as float32, since autocast picks dtypes by device and these ranks' devices differ."""

    def all_gather(self, shard: Tensor, cut: Cut, padded: bool) -> Tensor:
        return self._with_adjoint(shard, self._gather, self._scatter, cut=cut, padded=padded)

    def reduce_scatter(self, term: Tensor, cut: Cut, padded: bool) -> Tensor:
        return self._with_adjoint(term, self._scatter, self._gather, cut=cut, padded=padded)

    def all_reduce(self, term: Tensor) -> Tensor:
        return self._with_adjoint(term, self._sum, self._sum)

    def all_to_all(self, shard: Tensor, old: Cut, new: Cut) -> Tensor:
        """The cuts are along different dimensions."""
        there, back = functools.partial(self._recut, old=old, new=new), functools.partial(self._recut, old=new, new=old)
        return self._with_adjoint(shard, there, back)

    def sum_gradient(self, whole: Tensor) -> Tensor:
        """Changes nothing, but gives `whole` the sum of all ranks' gradients."""
        result: Tensor = _Adjoint.apply(whole, Tensor.detach, functools.partial(self._on_lane, self._sum))  # type: ignore[no-untyped-call]
        return result

    def _with_adjoint(
        self, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor], **settings: Any
    ) -> Tensor:
        there, back = (functools.partial(self._on_lane, run, **settings) for run in (forward, backward))
        result: Tensor = _Adjoint.apply(x, there, back)  # type: ignore[no-untyped-call]
        return result

    def _on_lane(self, collective: Callable[..., Tensor], x: Tensor, **settings: object) -> Tensor:
        if self.group.size == 1:
            return x.clone()
        dtype = torch.uint8 if x.dtype == torch.bool else x.dtype
        if self.widen and x.is_floating_point():
            dtype = torch.promote_types(dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            sent = x.to_dense().resolve_conj().to(self.group.lane(BLOCKING).device, dtype)
            return collective(sent, **settings).to(x.device, x.dtype)

    def _sum(self, term: Tensor) -> Tensor:
        group, total = self.group, term.clone(memory_format=torch.contiguous_format)
        group.count_sum(total)
        group.wait(group.lane(BLOCKING).all_reduce(total))
        return total

    def _gather(self, shard: Tensor, cut: Cut, padded: bool) -> Tensor:
        group = self.group
        shapes = [cut.shape(shard.shape, rank) for rank in range(group.size)]
        if not padded:
            return cut.join(self._deal([shard] * group.size, shapes))
        mine = _filled(shard, max(map(math.prod, shapes)))
        shards = [torch.empty_like(mine) for _ in shapes]
        group.count(mine.nbytes * (group.size - 1))
        group.wait(group.lane(BLOCKING).all_gather([as_bytes(each) for each in shards], as_bytes(mine)))
        return cut.join([each[: math.prod(shape)].view(shape) for each, shape in zip(shards, shapes, strict=True)])

    def _scatter(self, term: Tensor, cut: Cut, padded: bool) -> Tensor:
        group = self.group
        parts = [cut.take(term, rank) for rank in range(group.size)]
        mine = parts[group.rank]
        if not padded:
            return functools.reduce(torch.add, self._deal(parts, [mine.shape] * group.size))
        filled = [_filled(part, max(part.numel() for part in parts)) for part in parts]
        if group.backend == "nccl" and not term.is_complex():
            total = torch.empty_like(filled[0])
            group.count(total.nbytes * (group.size - 1))
            group.wait(group.lane(BLOCKING).reduce_scatter(total, filled))
        else:
            total = functools.reduce(torch.add, self._deal(filled, [filled[0].shape] * group.size))
        return total[: mine.numel()].view(mine.shape)

    def _recut(self, shard: Tensor, old: Cut, new: Cut) -> Tensor:
        ranks = range(self.group.size)
        shapes = [old.shape(new.shape(shard.shape, self.group.rank), rank) for rank in ranks]
        return old.join(self._deal([new.take(shard, rank) for rank in ranks], shapes))

    def _deal(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send each rank its part. Returns each rank's part for this one, which have these shapes."""
        me, width = self.group.rank, parts[0].element_size()
        others = [part.reshape(-1) for rank, part in enumerate(parts) if rank != me]
        sent = as_bytes(others[0] if len(others) == 1 else torch.cat(others))
        sent_sizes = [part.numel() * width * (rank != me) for rank, part in enumerate(parts)]
        counts = [math.prod(shape) * (rank != me) for rank, shape in enumerate(shapes)]
        into = parts[0].new_empty(sum(counts))
        Transfer(self.group, BLOCKING, sent, sent_sizes, [count * width for count in counts], as_bytes(into)).wait()
        return [parts[me] if rank == me else flat.view(shapes[rank]) for rank, flat in enumerate(into.split(counts))]


def _filled(tensor: Tensor, length: int) -> Tensor:
    """Flat, with zeros up to that length."""
    return torch.cat([tensor.reshape(-1), tensor.new_zeros(length - tensor.numel())])


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.there, ctx.back = there, back
        ctx.set_materialize_grads(False)  # Where no rank has a gradient, the parameters behind it must get none.
        # Detached, since autograd forbids writing to a view that a function returns.
        return there(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else _Adjoint.apply(gradient, ctx.back, ctx.there), None, None  # type: ignore[no-untyped-call]
