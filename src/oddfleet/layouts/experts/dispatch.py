"""One call of a layer whose experts are spread over ranks: tokens go out, and their weighted results come back.

A token travels once to each rank that has some of its experts, and that rank adds up their outputs before it
answers. A rank's tokens for its own experts stay. It serves half of them while the others' are on their way to it,
and half while its answers are; and the others' come in chunks, of which it serves one while the next arrives.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.communicator import Posted
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import as_bytes, dtype_named
from oddfleet.comm.transfer import Transfer
from oddfleet.config.errors import Error
from oddfleet.config.shares import cut
from oddfleet.layouts.experts.layers import Layer
from oddfleet.layouts.experts.placement import ExpertLoans, Owners
from oddfleet.nn.moe import mix, runs_of
from oddfleet.state.shard import box_shape

# Uneven all-to-all transfers that go on beside computing, in forward and in backward.
#
# A transfer is two nodes of the graph, its start and its finish, and in backward they swap roles. Autograd runs nodes
# in the reverse order of their making, so what forward computes between the two, backward does between them as well. An
# empty tensor is threaded through all nodes of a `TransferChain`: then every rank runs every one, whatever it has to
# send.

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
        message = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=group.process_group(BLOCKING).device)
        for part, tensor in zip(_parts(message, sent), tensors, strict=True):
            part.zero_() if tensor is None else part.copy_(as_bytes(tensor))
        self._device = group.device
        self._expected = expected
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


class TransferChain:
    """The transfers of one call of a layer. `clock` hears when backward enters the layer, and when it leaves."""

    def __init__(
        self, group: Group, topic: str, inputs: Sequence[Tensor], has_gradient: bool, clock: Callable[[bool], None]
    ) -> None:
        self._group = group
        self._topic = topic
        self._clock = clock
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
        ctx.reached = reached
        ctx.inputs = len(inputs)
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
        tensors = transfer.flights.pop().arrived()
        forms = _flat(transfer.expected)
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
    parts = []
    start = 0
    for form in _flat(forms):
        parts.append(message[start : start + form.size_bytes])
        start += _padded(form)
    return parts


_FEW = 64  # So few tokens cost less than a call of an expert does, which goes through all its weights.
_NOWHERE = -1


class DispatchRequest(NamedTuple):
    """What a rank brings to a layer. It travels as JSON."""

    layer: int
    grad_enabled: bool
    width: int
    k: int
    dtypes: Sequence[str]
    gradients: Sequence[bool]
    """Of the tokens and of the weights, like the dtypes."""
    loads: Sequence[int]
    """Its choices of each expert."""
    sizes: Sequence[int]
    """Its tokens for each rank, if nothing is borrowed."""

    @property
    def token_bytes(self) -> int:
        return self.width * dtype_named(self.dtypes[0]).itemsize


@dataclass(frozen=True)
class Dispatch:
    """What all ranks have agreed on for one call."""

    group: Group
    layer: Layer
    owners: Owners
    requests: Sequence[DispatchRequest]
    loans: ExpertLoans
    chunks: int
    held: Mapping[int, Mapping[str, Tensor]]
    """The tensors of this rank's experts."""
    run: Callable[[int, Mapping[str, Tensor], Tensor], Tensor]
    clock: Callable[[bool], None]

    def __call__(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        me = self.group.rank
        width = self.layer.out_width(tokens)
        trained = any(any(each.gradients) for each in self.requests) or self.layer.is_trained
        trained = trained and torch.is_grad_enabled()
        chain = TransferChain(self.group, f"the experts {self.layer.name}", (tokens, weights), trained, self.clock)
        servers, own, borrowed = self._assign(choices)
        rows, picked, sizes = self._route(choices, servers)
        lent = self._lend(chain) if self.loans else None
        outbound = self._send(chain, tokens, picked, weights, rows, sizes)
        tensors = dict(self.held)

        def serve(out: Tensor, x: Tensor, scales: Tensor, runs: Mapping[int, Tensor]) -> Tensor:
            return mix(out, x, scales, runs, lambda expert, part: self.run(expert, tensors[expert], part))

        early, late = _halves(own) if outbound else (own, {})
        out = serve(tokens.new_zeros(len(tokens), width), tokens, weights, early)
        if lent:
            arrived = [iter(each) for each in chain.finish(lent)]
            for expert in (expert for rank, expert in self.loans if rank == me):
                tensors[expert] = {key: next(arrived[self.owners[expert]]) for key in self.layer.experts[expert]}
        inbound = []
        for transfer in outbound:
            x, scales, theirs = zip(*chain.finish(transfer), strict=True)
            joined = torch.cat([part.to(tokens.dtype) for part in x])
            runs = runs_of(torch.cat(theirs), len(self.owners))
            sums = serve(joined.new_zeros(len(joined), width), joined, torch.cat(scales), runs)
            answers = [part.to(asked.dtype) for part, asked in zip(sums.split([len(a) for a in x]), x, strict=True)]
            forms = (
                [[Form((each[0].shape[0], width), each[0].dtype, trained)] for each in side]
                for side in (transfer.expected, transfer.sent)
            )
            inbound.append(chain.start("the answers", answers, *forms))
        out = serve(out, tokens, weights, late | borrowed) if late or borrowed else out
        for transfer, places in zip(inbound, _chunked(rows, sizes[me], len(inbound)), strict=True):
            for (answer,), where in zip(chain.finish(transfer), places, strict=True):
                out.index_add_(0, where, answer)
        return chain.tied_to(out)

    def _assign(self, choices: Tensor) -> tuple[Tensor, dict[int, Tensor], dict[int, Tensor]]:
        """The rank to which each choice travels; and those that stay, for own experts and for borrowed ones."""
        me = self.group.rank
        runs = runs_of(choices, len(self.owners))
        nothing = choices.new_empty(0)
        servers = servers_of(choices, self.owners).flatten()
        own = {}
        borrowed = dict[int, Tensor]()
        for (rank, expert), counts in self.loans.items():
            if counts[me]:
                pairs = runs[expert][: counts[me]]
                runs[expert] = runs[expert][counts[me] :]
                servers[pairs] = rank
                borrowed |= {expert: pairs} if rank == me else {}
        for expert in self.held:
            load = sum(each.loads[expert] for each in self.requests)
            run = runs.get(expert, nothing)
            alone = load == len(run) + sum(sum(counts) for (_, lent), counts in self.loans.items() if lent == expert)
            # A few go with the other ranks' tokens. A fused expert with none has a gradient all the same: zeros.
            if len(run) >= _FEW or (len(run) and alone) or (not load and self.layer.fused and torch.is_grad_enabled()):
                own[expert] = run
        servers[torch.cat([nothing, *own.values(), *borrowed.values()])] = _NOWHERE
        return servers.view(choices.shape), own, borrowed

    def _route(self, choices: Tensor, servers: Tensor) -> tuple[Tensor, Tensor, list[Sequence[int]]]:
        """The tokens that travel, by their rank; their choices there; and how many go from each rank to each."""
        goes = destinations(servers, self.group.size)
        ranks, rows = goes.any(2).nonzero().unbind(1)
        sizes = [each.sizes for each in self.requests]
        sizes[self.group.rank] = torch.bincount(ranks, minlength=self.group.size).tolist()
        if self.loans:
            sizes = self.group.exchange(f"the tokens for the experts {self.layer.name}", sizes[self.group.rank])
        return rows, choices[rows].where(goes[ranks, rows], len(self.owners)).int(), sizes

    def _send(
        self,
        chain: TransferChain,
        tokens: Tensor,
        picked: Tensor,
        weights: Tensor,
        rows: Tensor,
        sizes: list[Sequence[int]],
    ) -> list[Trip]:
        me = self.group.rank
        ranks = range(self.group.size)
        if not any(sizes[source][target] for source in ranks for target in ranks if source != target):
            return []

        def forms(source: int, target: int, chunk: int) -> list[Form]:
            request = self.requests[source]
            count = len(cut(range(sizes[source][target]), self.chunks)[chunk])
            shapes = (count, request.width), (count, request.k)
            floats = map(Form, shapes, map(dtype_named, request.dtypes), request.gradients)
            return [*floats, Form(shapes[1], torch.int32, False)]

        columns = F.embedding(rows, tokens), F.embedding(rows, weights), picked
        chunks = zip(*(_chunked(column, sizes[me], self.chunks) for column in columns), strict=True)
        return [
            chain.start(
                "the tokens",
                [tensor for message in zip(*parts, strict=True) for tensor in message],
                [forms(me, rank, chunk) for rank in ranks],
                [forms(rank, me, chunk) for rank in ranks],
            )
            for chunk, parts in enumerate(chunks)
        ]

    def _lend(self, chain: TransferChain) -> Trip:
        me = self.group.rank
        ranks = range(self.group.size)

        def experts(owner: int, borrower: int) -> list[int]:
            return [expert for rank, expert in self.loans if (self.owners[expert], rank) == (owner, borrower)]

        def forms(owner: int, borrower: int) -> list[Form]:
            parts = [part for expert in experts(owner, borrower) for part in self.layer.experts[expert].values()]
            return [Form(box_shape(part.box), part.parameter.dtype, part.parameter.requires_grad) for part in parts]

        tensors = [tensor for rank in ranks for expert in experts(me, rank) for tensor in self.held[expert].values()]
        return chain.start("the weights", tensors, [forms(me, r) for r in ranks], [forms(r, me) for r in ranks])


def servers_of(choices: Tensor, owners: Owners) -> Tensor:
    return torch.tensor([*owners, _NOWHERE], device=choices.device)[choices]


def destinations(servers: Tensor, ranks: int) -> Tensor:
    """[ranks, tokens, k]: whether that choice goes to that rank."""
    return servers == torch.arange(ranks, device=servers.device)[:, None, None]


def _chunked(tensor: Tensor, sizes: Sequence[int], chunks: int) -> list[Sequence[Tensor]]:
    """From rows in the order of their ranks: for each chunk, each rank's part."""
    if not chunks:
        return []
    parts = tensor.split([len(part) for size in sizes for part in cut(range(size), chunks)])
    return [parts[chunk::chunks] for chunk in range(chunks)]


def _halves(runs: Mapping[int, Tensor]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    early = {}
    late = {}
    room = sum(map(len, runs.values())) // 2
    for expert, run in runs.items():
        if room >= len(run) - 2 * _FEW and room > 0:
            early[expert] = run
        elif room <= 2 * _FEW:
            late[expert] = run
        else:
            early[expert] = run[:room]
            late[expert] = run[room:]
        room -= len(run)
    return early, late
