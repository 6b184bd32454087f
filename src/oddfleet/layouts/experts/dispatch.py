"""One call of a layer whose experts are spread over ranks: tokens go out, and their weighted results come back.

A token travels once to each rank that has some of its experts, and that rank adds up their outputs before it
answers. A rank's tokens for its own experts stay. It serves half of them while the others' are on their way to it,
and half while its answers are; and the others' come in chunks, of which it serves one while the next arrives.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_named
from oddfleet.layouts.experts.layers import Layer
from oddfleet.layouts.experts.transfer import Chain, Form, Trip
from oddfleet.nn.mix import mix, runs_of
from oddfleet.pieces.piece import box_shape
from oddfleet.spec.placement import Loans, Owners
from oddfleet.spec.shares import cut

_FEW = 64  # So few tokens cost less than a call of an expert does, which goes through all its weights.
_NOWHERE = -1


class Request(NamedTuple):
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
    requests: Sequence[Request]
    loans: Loans
    chunks: int
    held: Mapping[int, Mapping[str, Tensor]]
    """The tensors of this rank's experts."""
    run: Callable[[int, Mapping[str, Tensor], Tensor], Tensor]
    clock: Callable[[bool], None]

    def __call__(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        me, width = self.group.rank, self.layer.out_width(tokens)
        trained = any(any(each.gradients) for each in self.requests) or self.layer.is_trained
        trained = trained and torch.is_grad_enabled()
        chain = Chain(self.group, f"the experts {self.layer.name}", (tokens, weights), trained, self.clock)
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
        me, runs, nothing = self.group.rank, runs_of(choices, len(self.owners)), choices.new_empty(0)
        servers, own, borrowed = servers_of(choices, self.owners).flatten(), {}, dict[int, Tensor]()
        for (rank, expert), counts in self.loans.items():
            if counts[me]:
                pairs, runs[expert] = runs[expert][: counts[me]], runs[expert][counts[me] :]
                servers[pairs] = rank
                borrowed |= {expert: pairs} if rank == me else {}
        for expert in self.held:
            load, run = sum(each.loads[expert] for each in self.requests), runs.get(expert, nothing)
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
        self, chain: Chain, tokens: Tensor, picked: Tensor, weights: Tensor, rows: Tensor, sizes: list[Sequence[int]]
    ) -> list[Trip]:
        me, ranks = self.group.rank, range(self.group.size)
        if not any(sizes[source][target] for source in ranks for target in ranks if source != target):
            return []

        def forms(source: int, target: int, chunk: int) -> list[Form]:
            request, count = self.requests[source], len(cut(range(sizes[source][target]), self.chunks)[chunk])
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

    def _lend(self, chain: Chain) -> Trip:
        me, ranks = self.group.rank, range(self.group.size)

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
    early, late, room = {}, {}, sum(map(len, runs.values())) // 2
    for expert, run in runs.items():
        if room >= len(run) - 2 * _FEW and room > 0:
            early[expert] = run
        elif room <= 2 * _FEW:
            late[expert] = run
        else:
            early[expert], late[expert] = run[:room], run[room:]
        room -= len(run)
    return early, late
