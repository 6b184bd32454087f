"""Uneven all-to-all transfers that go on beside computing, in forward and in backward.

A transfer is two nodes of the graph, its start and its finish, and in backward they swap roles. Autograd runs nodes
in the reverse order of their making, so what forward computes between the two, backward does between them as well.
An empty tensor is threaded through all nodes of a `Chain`: then every rank runs every one, whatever it has to send.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.mesh import Posted
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.spec.errors import Error

_ALIGNMENT_BYTES = 64


class Form(NamedTuple):
    """What both ends know of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    has_gradient: bool

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Forms = Sequence[Sequence[Form]]
"""For each rank, those of the tensors that go to it, or come from it."""


class _Flight:
    """One all-to-all under way. Tensors are listed rank after rank, and None travels as zeros."""

    def __init__(self, group: Group, tensors: Sequence[Tensor | None], sent: Forms, expected: Forms) -> None:
        sent_sizes, sizes = ([sum(map(_padded, forms)) for forms in side] for side in (sent, expected))
        message = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=group.lane(BLOCKING).device)
        for part, tensor in zip(_parts(message, sent), tensors, strict=True):
            part.zero_() if tensor is None else part.copy_(as_bytes(tensor))
        self._device, self._expected = group.device, expected
        self._transfer = Transfer(group, BLOCKING, message, sent_sizes, sizes)

    def arrived(self) -> list[Tensor]:
        parts = _parts(self._transfer.wait().to(self._device), self._expected)
        return [part.view(form.dtype).view(form.shape) for part, form in zip(parts, _flat(self._expected), strict=True)]


@dataclass
class Trip:
    """A transfer in forward, and that of its gradients in backward."""

    group: Group
    topic: str
    sent: Forms
    expected: Forms
    flights: list[_Flight] = field(default_factory=list)
    notices: list[Posted] = field(default_factory=list)


class Chain:
    """The transfers of one call of a layer. `clock` hears when backward enters the layer, and when it leaves."""

    def __init__(
        self, group: Group, topic: str, inputs: Sequence[Tensor], has_gradient: bool, clock: Callable[[bool], None]
    ) -> None:
        self._group, self._topic, self._clock = group, topic, clock
        thread = torch.empty(0, device=group.device, requires_grad=has_gradient)
        self._thread: Tensor = _Mark.apply(lambda: clock(False), thread, *inputs)  # type: ignore[no-untyped-call]

    def start(self, what: str, tensors: Sequence[Tensor], sent: Forms, expected: Forms) -> Trip:
        transfer = Trip(self._group, f"the gradient of {what} of {self._topic}", sent, expected)
        self._thread = _Start.apply(transfer, self._thread, *tensors)  # type: ignore[no-untyped-call]
        return transfer

    def finish(self, transfer: Trip) -> list[list[Tensor]]:
        """The tensors from each rank."""
        self._thread, *tensors = _Finish.apply(transfer, self._thread)  # type: ignore[no-untyped-call]
        return _by_rank(tensors, transfer.expected)

    def tied_to(self, out: Tensor) -> Tensor:
        """`out` [tokens, width], whose backward now runs the whole chain."""
        clock = self._clock
        nothing = _Mark.apply(lambda: clock(True), self._thread).to(out.dtype).view(0, out.shape[1])  # type: ignore[no-untyped-call]
        return out.index_add_(0, out.new_empty(0, dtype=torch.long), nothing)


class _Mark(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reached: Callable[[], None], thread: Tensor, *inputs: Tensor) -> Tensor:
        # A checkpoint recomputes when a saved tensor is first read, and stops at the last one. With one at the
        # layer's end, all ranks do so at the same point among their transfers.
        ctx.save_for_backward(thread)
        ctx.reached, ctx.inputs = reached, len(inputs)
        return thread.clone()

    @staticmethod
    def backward(ctx: Any, thread: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Error(
                "The loss takes a gradient through a layer of experts with create_graph=True, which the experts "
                "layout can't differentiate again. Use layout='data'."
            )
        _ = ctx.saved_tensors
        ctx.reached()
        return None, thread, *[None] * ctx.inputs


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Trip, thread: Tensor, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.flights.append(_Flight(transfer.group, tensors, transfer.sent, transfer.expected))
        return thread.clone()

    @staticmethod
    def backward(ctx: Any, thread: Tensor) -> tuple[Tensor | None, ...]:
        transfer: Trip = ctx.transfer
        group = transfer.group
        # The notices come first: they show a rank that is elsewhere, for whose tensors this one would wait in vain.
        used = [flag for notice in group.collect(transfer.notices.pop()) for flag in notice.head["value"][group.rank]]
        arrived = iter(transfer.flights.pop().arrived())
        gradients = [next(arrived) if form.has_gradient else None for form in _flat(transfer.sent)]
        return None, thread, *(gradient if flag else None for gradient, flag in zip(gradients, used, strict=True))


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: Trip, thread: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        ctx.set_materialize_grads(False)
        tensors, forms = transfer.flights.pop().arrived(), _flat(transfer.expected)
        ctx.mark_non_differentiable(*(each for each, form in zip(tensors, forms, strict=True) if not form.has_gradient))
        return thread.clone(), *tensors

    @staticmethod
    def backward(ctx: Any, thread: Tensor, *gradients: Tensor | None) -> tuple[None, Tensor]:
        transfer: Trip = ctx.transfer
        used = _by_rank([gradient is not None for gradient in gradients], transfer.expected)
        transfer.notices.append(transfer.group.post(transfer.topic, used, b""))
        sent = [each for each, form in zip(gradients, _flat(transfer.expected), strict=True) if form.has_gradient]
        back = (_with_gradients(side) for side in (transfer.expected, transfer.sent))
        transfer.flights.append(_Flight(transfer.group, sent, *back))
        return None, thread


def _flat(forms: Forms) -> list[Form]:
    return [form for each in forms for form in each]


def _with_gradients(forms: Forms) -> Forms:
    return [[form for form in each if form.has_gradient] for each in forms]


def _by_rank(values: Sequence[Any], forms: Forms) -> list[list[Any]]:
    rest = iter(values)
    return [[next(rest) for _ in each] for each in forms]


def _padded(form: Form) -> int:
    return -(-form.size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def _parts(message: Tensor, forms: Forms) -> list[Tensor]:
    parts, start = [], 0
    for form in _flat(forms):
        parts.append(message[start : start + form.size_bytes])
        start += _padded(form)
    return parts
