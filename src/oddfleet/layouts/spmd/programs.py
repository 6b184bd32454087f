"""`Programs`: the program for each graph that the loss gives, the same on all ranks of a replica.

A graph is searched once for each outline, and lowered again when its sizes, its numbers or the ratio of rows change.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from oddfleet.capture.graph import Graph
from oddfleet.capture.work import counted_work
from oddfleet.comm.uneven import Uneven
from oddfleet.layouts.context import Context
from oddfleet.layouts.spmd.figures import find_figures
from oddfleet.layouts.spmd.lower import cut_of
from oddfleet.layouts.spmd.planning import Decisions, Planning, Strategy
from oddfleet.layouts.spmd.program import Program
from oddfleet.layouts.spmd.reading import Calls, read_graph, result_values
from oddfleet.layouts.spmd.rules.table import Surroundings
from oddfleet.layouts.spmd.search.placement import Placement
from oddfleet.layouts.spmd.search.prices import Prices
from oddfleet.layouts.spmd.weigh import Weight
from oddfleet.layouts.units import repeated_blocks
from oddfleet.pieces.move import Places
from oddfleet.pieces.piece import whole_box
from oddfleet.spec.errors import NoGraph
from oddfleet.spec.shares import Split, normalise
from oddfleet.spec.spmd import SPMD

_MOST_KEPT = 32


class Programs:
    def __init__(self, options: SPMD, context: Context) -> None:
        self.decisions: Decisions | None = None
        self._options, self._context, self._replica = options, context, context.replica
        mixed = len({torch.device(member.device).type for member in self._replica.members}) > 1
        self.around = Surroundings(Uneven(self._replica, widen=mixed), self._replica)
        blocks = [] if options.activations == "keep" else list(repeated_blocks(context.objective.model)) or [""]
        self._read = functools.partial(read_graph, blocks=set(blocks), offload=options.activations == "offload")
        self._kept: dict[Hashable, Program] = {}

    def plan(self, capture: Callable[[int], Graph], rows: int, leader: int, norms_span: bool) -> Decisions:
        """All ranks of the fleet call it, and get what `leader` finds for a pass of `rows`, or of fewer."""
        context, graph = self._context, capture(rows)
        calls, trained = self._read(graph), context.holdings.trained_names()
        sizes = [sum(context.holdings.parameters[name].nbytes for name in trained)]
        sizes += [y.tensor.size_bytes for call in calls.weighty for y in call.outputs]
        needs = context.group.exchange("the start of the search", [3 * sum(map(counted_work, graph.nodes)), max(sizes)])
        figures = self.decisions.figures if self.decisions else find_figures(self._options, context, *needs[leader])
        found = None
        if context.group.rank == leader:
            shares = context.shares and normalise([sum(values) for values in context.by_place(context.shares)])
            planning = Planning(self._options, self._weights(calls, {}), norms_span)
            fewest = rows if graph.couples_rows else 1
            found = planning.first(
                lambda n: calls if n == rows else self._read(capture(n)), rows, fewest, figures, shares
            )
        return Decisions.from_json(context.group.exchange("the program", found and found.as_json())[leader])

    def adopt(self, decisions: Decisions) -> None:
        holdings, prices = self._context.holdings, Prices(decisions.figures, decisions.ratios)
        homes = decisions.homes.items()
        holdings.place({name: self._places(holdings.parameters[name], at, prices) for name, at in homes})
        self.decisions, self._kept = decisions, {}

    def get(self, graph: Graph, rows: int, split: Split | None, norms_span: bool) -> Program:
        """`split` shares out the rows, where not the planned ratios do."""
        assert self.decisions
        trained = frozenset(self._context.holdings.trained_names())
        key = graph.key, tuple((path, v.index) for path, v in result_values(graph)), rows, split, norms_span, trained
        if (program := self._kept.pop(key, None)) is None:
            calls = self._read(graph)
            planning = Planning(self._options, self._weights(calls, self.decisions.homes), norms_span)
            ways = self._strategy(calls, rows, planning).fitted(calls, planning.ways(calls, rows))
            ratios = {**self.decisions.ratios, "rows": normalise(split)} if split else self.decisions.ratios
            program = Program(calls, ways, planning.weights, Prices(self.decisions.figures, ratios), self.around)
            for oldest in list(itertools.islice(self._kept, max(len(self._kept) - _MOST_KEPT, 0))):
                del self._kept[oldest]
        self._kept[key] = program
        return program

    def check_alike(self, calls: Calls) -> Callable[[], None]:
        """The check waits for the other ranks, so it comes in two halves. Unequal sizes would crash a collective."""
        posted = self._replica.post("the graph", calls.digests, b"")

        def finish() -> None:
            theirs = [tuple(message.head["value"]) for message in self._replica.collect(posted)]
            if odd := [rank for rank, digests in enumerate(theirs) if digests != theirs[0]]:
                raise NoGraph(
                    f"Rank {self._replica.name(odd[0])} captured another graph than rank {self._replica.name(0)}, and "
                    "spmd runs one program on both. Pass the same batch on every rank. If the model or the loss "
                    "takes other branches by rank or by device, use the layout data or sharded."
                )

        return finish

    def shard(self, name: str) -> Tensor:
        """This rank's part of a parameter, as one tensor."""
        assert self.decisions
        pieces = sorted(self._context.holdings.of(name), key=lambda piece: piece.box)
        dim, whole = self.decisions.homes[name].dim, self._context.holdings.parameters[name]
        if not pieces:
            shape = [size * (place != dim) for place, size in enumerate(whole.shape)]
            return torch.empty(shape, dtype=whole.dtype, device=self._replica.device, requires_grad=whole.requires_grad)
        return pieces[0].tensor if len(pieces) == 1 else torch.cat([piece.tensor for piece in pieces], dim)

    def _strategy(self, calls: Calls, rows: int, planning: Planning) -> Strategy:
        assert self.decisions
        known = self.decisions.strategies.get(name := planning.name_of(calls))
        if known is None or known.rows < min(rows, self._replica.size):  # Too few rows to show what their split gains.
            self.check_alike(calls)()
            found = None if self._replica.rank else dataclasses.asdict(planning.later(calls, rows, self.decisions))
            known = self.decisions.strategies[name] = Strategy(**self._replica.exchange("the program", found)[0])
        return known

    def _weights(self, calls: Calls, homes: Mapping[str, Placement]) -> dict[str, Weight]:
        holdings = self._context.holdings
        trained, stored_bytes = holdings.trained_names(), holdings.stored_bytes()
        sparse = {call["weight"].tensor.parameter for call in calls.calls if call["sparse"]}
        return {
            name: Weight(
                tuple(p.shape),
                p.nbytes,
                name in trained,
                stored_bytes[name],
                self._optimizers_allow_cuts and name not in sparse,
                homes.get(name),
            )
            for name, p in holdings.parameters.items()
        }

    @functools.cached_property
    def _optimizers_allow_cuts(self) -> bool:
        return self._replica.size > 1 and self._context.holdings.finest_cut() == "elements"

    def _places(self, parameter: Tensor, at: Placement, prices: Prices) -> Places:
        whole = whole_box(parameter.shape)
        if at.units is None:
            return {whole: tuple(range(self._replica.size))}
        sizes = cut_of(parameter.shape, at, prices).sizes
        spans = enumerate(itertools.pairwise(itertools.accumulate(sizes * at.outer, initial=0)))
        return {
            (*whole[: at.dim], span, *whole[at.dim + 1 :]): (number % len(sizes),)
            for number, span in spans
            if span[0] < span[1]
        }
