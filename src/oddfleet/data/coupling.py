"""What a loss or a layer may ask of the whole batch: all its samples, or statistics of them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.accelerator import float64_device
from oddfleet.comm.collectives import DifferentiableSum, all_gather
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error

# `all_rows`, through which a loss sees the samples of other ranks.

_gather: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("gather", default=None)


def all_rows(x: Tensor) -> Tensor:
    """`x` of all ranks, joined along the first dimension in the order of the batch, with gradients.

    Call it inside a loss, equally often on every rank. Outside a trainer it returns `x`, so the same loss serves in
    plain PyTorch.
    """
    if not isinstance(x, Tensor) or not x.dim():
        raise Error("all_rows takes a tensor with rows. For a total over the batch, write all_rows(terms).sum().")
    gather = _gather.get()
    return gather(x) if gather else x


@contextlib.contextmanager
def gathering(gather: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Give `all_rows` its meaning for a pass."""
    token = _gather.set(gather)
    try:
        yield
    finally:
        _gather.reset(token)


def gather_samples(group: Group, x: Tensor) -> Tensor:
    gathered: Tensor = _GatherRows.apply(x, group)  # type: ignore[no-untyped-call]
    return gathered


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        parts = all_gather(group, "all_rows", x)
        for rank, part in enumerate(parts):
            if part.shape[1:] != parts[0].shape[1:]:
                raise Error(
                    f"all_rows got rows of shape {tuple(part.shape[1:])} on rank {group.name(rank)} and "
                    f"{tuple(parts[0].shape[1:])} on rank {group.name(0)}. Pad or pool them to one shape first."
                )
        ctx.group = group
        ctx.start = sum(len(part) for part in parts[: group.rank])
        ctx.samples = len(x)
        return torch.cat([part.to(x.dtype) for part in parts])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Autocast picks dtypes by device, and a sum needs the same one on all ranks.
        wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        total = DifferentiableSum.apply(wide, ctx.group, "the gradient of all_rows")  # type: ignore[no-untyped-call]
        return total.narrow(0, ctx.start, ctx.samples).to(gradient.dtype), None


# `sharing`, through which a layer takes statistics of the global batch, as BatchNorm does.


class Sharing(NamedTuple):
    group: Group
    """The ranks whose samples make up this pass. They run it in lockstep."""
    is_dummy: bool
    """Whether this rank's samples are only there to take part, and must not count."""


_share: ContextVar[Callable[[str], Sharing | None] | None] = ContextVar("share", default=None)


def sharing(topic: str) -> Sharing | None:
    """None where the pass has all samples for itself. `topic`, such as "the balance loss", is for messages."""
    share = _share.get()
    return share(topic) if share else None


def over_ranks(topic: str, sums: Tensor) -> Tensor:
    """Sums over this rank's rows, added up over all ranks' rows, with gradients."""
    shared = sharing(topic)
    if stand_in := _stand_in.get():
        return stand_in(sums)
    if shared is None or shared.group.size == 1:
        return sums
    own = sums * (not shared.is_dummy)
    if torch.is_grad_enabled() and not own.requires_grad:  # Another rank's may, and its backward would wait.
        own.requires_grad_()
    wide = own.to(float64_device(own.device)).double()  # One dtype on all ranks, whatever their devices have.
    total: Tensor = DifferentiableSum.apply(wide, shared.group, topic)  # type: ignore[no-untyped-call]
    return total.to(sums.dtype).to(sums.device)


_stand_in: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar("stand_in", default=None)


def is_being_checked() -> bool:
    """A layer that couples samples exactly, by means of its own, then leaves that out."""
    return _stand_in.get() is not None


@contextlib.contextmanager
def whole_batch_from(stand_in: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """For a check on one rank: this answers `all_rows` and `over_ranks`, in place of the other ranks."""
    token = _stand_in.set(stand_in)
    try:
        with gathering(stand_in):
            yield
    finally:
        _stand_in.reset(token)


@contextlib.contextmanager
def shared_by(share: Callable[[str], Sharing | None]) -> Iterator[None]:
    """Give `sharing` its meaning for a pass."""
    token = _share.set(share)
    try:
        yield
    finally:
        _share.reset(token)
