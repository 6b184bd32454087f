"""`Programs`: the program for each graph that the loss gives, the same on all ranks of a replica.

A graph is searched once for each outline, and lowered again when its sizes, its numbers or the ratio of rows change.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from oddfleet.comm.transfer import Uneven
from oddfleet.config.errors import NoGraph
from oddfleet.config.options import SPMD
from oddfleet.config.shares import Split, normalise
from oddfleet.config.units import format_bytes, format_flops, format_table
from oddfleet.data.loss import Loss
from oddfleet.data.trees import map_leaves
from oddfleet.graph.ir import Graph, counted_work, is_value
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.driver import Context
from oddfleet.layouts.spmd.calls import Call, Calls, Operand, Traced, read_graph, result_values
from oddfleet.layouts.spmd.cost import ShardingStrategy, Weight, cost_model, find_figures
from oddfleet.layouts.spmd.lower import cut_of, lower
from oddfleet.layouts.spmd.planning import Decisions, GraphStrategy, Planning
from oddfleet.layouts.spmd.problem import (
    AXES,
    WHOLE,
    Extent,
    Prices,
    TensorPlacement,
    TransferCost,
    Units,
    conversion,
    costs,
    merged,
    moves,
)
from oddfleet.layouts.spmd.rules.table import Surroundings
from oddfleet.state.shard import Places, whole_box


class Program:
    """One graph with a way for each call, at given ratios, as this rank runs it."""

    def __init__(
        self,
        graph: Calls,
        shardings: Mapping[Call, ShardingStrategy],
        weights: Mapping[str, Weight],
        prices: Prices,
        around: Surroundings,
    ) -> None:
        self.graph = graph
        self.shardings = shardings
        self.prices = prices
        self._around = around
        self.homes = {name: weight.placed for name, weight in weights.items() if weight.placed}
        priced = cost_model(graph, {call: [sharding] for call, sharding in shardings.items()}, weights, SPMD())
        self.costs = [cost for cost in costs(priced.problem, priced.plain) if cost is not None]
        self.talks = any(cost.transfers for cost in self.costs)
        """Whether ranks wait for each other within a pass."""
        self.module = lower(graph, shardings, self.homes, prices, around)

    def __call__(self, result: Loss, sources: Sequence[Tensor]) -> Loss:
        """`result` is the graph's, with this step's plain numbers. The mean and metrics are this rank's terms."""
        group = self._around.uneven.group
        with torch.autocast(group.device.type, enabled=False), torch.enable_grad():
            tensors = iter(self.module(*sources))
        if group.rank and isinstance(result.metrics, Mapping):
            result = result._replace(metrics={name: v if is_value(v) else 0 for name, v in result.metrics.items()})
        return Loss(*map_leaves(lambda _, leaf: next(tensors) if is_value(leaf) else leaf, tuple(result), "", is_value))

    def seconds(self, flops_per_second: tuple[float, ...], passes: int) -> float:
        """Of a step."""
        prices = Prices(dataclasses.replace(self.prices.figures, flops_per_second=flops_per_second), self.prices.ratios)
        again = [cost._replace(update=(), summed_bytes=0) for cost in self.costs] if passes > 1 else []
        return prices.step_seconds(self.costs) + (passes - 1) * prices.step_seconds(again)

    @functools.cached_property
    def own_flops(self) -> tuple[float, float]:
        """This rank's work in a pass, and the part of it that grows with its rows."""
        loads = merged(load for cost in self.costs for load in cost.forward + cost.backward)
        by_rows = [load for load in loads if load.units and load.units.axis == "rows"]
        rank = self._around.uneven.group.rank
        return float(self.prices.by_rank(loads)[rank]), float(self.prices.by_rank(by_rows)[rank])

    @functools.cached_property
    def work_shares(self) -> tuple[float, ...]:
        """Of the work that is split."""
        loads = [load for cost in self.costs for load in cost.forward + cost.backward if load.units]
        work = self.prices.by_rank(loads)
        return normalise(work.tolist() if work.any() else [1] * len(work))

    def own_samples(self, rows: int) -> int:
        return self.prices.counts(Units("rows", rows))[self._around.uneven.group.rank]


_MOST_KEPT = 32


class Programs:
    def __init__(self, options: SPMD, context: Context) -> None:
        self.decisions: Decisions | None = None
        self._options = options
        self._context = context
        self._replica = context.replica
        mixed = len({torch.device(member.device).type for member in self._replica.members}) > 1
        self.around = Surroundings(Uneven(self._replica, widen=mixed), self._replica)
        blocks = [] if options.activations == "keep" else list(repeated_blocks(context.objective.model)) or [""]
        self._read = functools.partial(read_graph, blocks=set(blocks), offload=options.activations == "offload")
        self._kept: dict[Hashable, Program] = {}

    def plan(self, capture: Callable[[int], Graph], rows: int, fewest: int, leader: int, norms_span: bool) -> Decisions:
        """All ranks of the fleet call it, and get what `leader` finds for a pass of `rows`, or down to `fewest`."""
        context = self._context
        graph = capture(rows)
        calls = self._read(graph)
        trained = context.sharded_state.trained_names()
        sizes = [sum(context.sharded_state.parameters[name].nbytes for name in trained)]
        sizes += [y.tensor.size_bytes for call in calls.weighty for y in call.outputs]
        needs = context.group.exchange("the start of the search", [3 * sum(map(counted_work, graph.nodes)), max(sizes)])
        figures = self.decisions.figures if self.decisions else find_figures(self._options, context, *needs[leader])
        found = None
        if context.group.rank == leader:
            shares = context.shares and normalise([sum(values) for values in context.by_place(context.shares)])
            planning = Planning(self._options, self._weights(calls, {}), norms_span)
            fewest = rows if graph.couples_samples else fewest
            found = planning.first(
                lambda n: calls if n == rows else self._read(capture(n)), rows, fewest, figures, shares
            )
        return Decisions.from_json(context.group.exchange("the program", found and found.as_json())[leader])

    def adopt(self, decisions: Decisions) -> None:
        sharded_state = self._context.sharded_state
        prices = Prices(decisions.figures, decisions.ratios)
        homes = decisions.homes.items()
        sharded_state.place({name: self._places(sharded_state.parameters[name], at, prices) for name, at in homes})
        self.decisions = decisions
        self._kept = {}

    def get(self, graph: Graph, rows: int, split: Split | None, norms_span: bool) -> Program:
        """`split` shares out the rows, where not the planned ratios do."""
        assert self.decisions
        trained = frozenset(self._context.sharded_state.trained_names())
        key = graph.key, tuple((path, v.index) for path, v in result_values(graph)), rows, split, norms_span, trained
        program = self._kept.pop(key, None)
        if program is None:
            calls = self._read(graph)
            planning = Planning(self._options, self._weights(calls, self.decisions.homes), norms_span)
            shardings = self._strategy(calls, rows, planning).fitted(calls, planning.shardings(calls, rows))
            ratios = {**self.decisions.ratios, "rows": normalise(split)} if split else self.decisions.ratios
            program = Program(calls, shardings, planning.weights, Prices(self.decisions.figures, ratios), self.around)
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

    def local_tensor(self, name: str) -> Tensor:
        """This rank's part of a parameter, as one tensor."""
        assert self.decisions
        shards = sorted(self._context.sharded_state.of(name), key=lambda shard: shard.box)
        dim = self.decisions.homes[name].dim
        whole = self._context.sharded_state.parameters[name]
        if not shards:
            shape = [size * (place != dim) for place, size in enumerate(whole.shape)]
            return torch.empty(shape, dtype=whole.dtype, device=self._replica.device, requires_grad=whole.requires_grad)
        return shards[0].tensor if len(shards) == 1 else torch.cat([shard.tensor for shard in shards], dim)

    def _strategy(self, calls: Calls, rows: int, planning: Planning) -> GraphStrategy:
        assert self.decisions
        name = planning.name_of(calls)
        known = self.decisions.strategies.get(name)
        if known is None or known.rows < min(rows, self._replica.size):  # Too few rows to show what their split gains.
            self.check_alike(calls)()
            found = None if self._replica.rank else dataclasses.asdict(planning.later(calls, rows, self.decisions))
            known = self.decisions.strategies[name] = GraphStrategy(**self._replica.exchange("the program", found)[0])
        return known

    def _weights(self, calls: Calls, homes: Mapping[str, TensorPlacement]) -> dict[str, Weight]:
        sharded_state = self._context.sharded_state
        trained = sharded_state.trained_names()
        stored_bytes = sharded_state.stored_bytes()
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
            for name, p in sharded_state.parameters.items()
        }

    @functools.cached_property
    def _optimizers_allow_cuts(self) -> bool:
        return self._replica.size > 1 and self._context.sharded_state.finest_cut() == "elements"

    def _places(self, parameter: Tensor, at: TensorPlacement, prices: Prices) -> Places:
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


_Row = tuple[str, str, str, str, str]
_HEADER = ("module", "operator", "placement", "shards", "collective")


def describe(program: Program, decisions: Decisions) -> str:
    """A program as a table: each operator's placements, each rank's shard, and each collective's bytes."""
    figures = program.prices.figures
    used = {load.units.axis for cost in program.costs for load in cost.forward + cost.memory if load.units}
    by_rank = [
        ("speed", *map(format_flops, figures.flops_per_second)),
        *((axis, *(f"{ratio:.1%}" for ratio in program.prices.ratios[axis])) for axis in AXES if axis in used),
        ("memory", *map(format_bytes, program.prices.memory_bytes(program.costs))),
    ]
    parts = [
        format_table(("", *(f"rank {rank}" for rank in range(len(figures.flops_per_second)))), by_rank),
        format_table(_HEADER, _folded(list(_rows(program)))),
    ]
    if any(strategy.timed_out for strategy in decisions.strategies.values()):
        parts.append("The search reached its time limit. This is the best program that it had found by then.")
    return "".join(f"\n{part}\n" for part in parts).rstrip()


def _rows(program: Program) -> Iterator[_Row]:
    homes = program.homes
    prices = program.prices
    placed: dict[Traced, TensorPlacement] = {}
    converted: set[tuple[Traced, TensorPlacement]] = set()

    def shards(tensor: Traced, at: TensorPlacement) -> str:
        sizes = cut_of(tensor.value.shape, at, prices).sizes if at.units else ()
        return " + ".join(str(size * at.outer) for size in sizes)

    def sent(transfers: Sequence[TransferCost]) -> str:
        return ", ".join(
            f"{('padded ' if prices.padded(t) else 'exact ') * (t.move in ('all_gather', 'reduce_scatter'))}"
            f"{t.move} of {format_bytes(t.size_bytes)}"
            for t in transfers
        )

    def reading(module: str, wanted: Iterable[tuple[Operand, TensorPlacement]]) -> Iterator[_Row]:
        for tensor, new in ((x.tensor, at) for x, at in wanted):
            if tensor not in placed:
                at = placed[tensor] = homes.get(tensor.parameter or "", WHOLE)
                if tensor.parameter:
                    summed = f"all_reduce of {format_bytes(tensor.size_bytes)} in backward"
                    trained = at == WHOLE and tensor.requires_grad and len(prices.figures.flops_per_second) > 1
                    yield tensor.parameter, "parameter", str(at), shards(tensor, at), summed * trained
            old = placed[tensor]
            cost = conversion(Extent(tensor.size_bytes, tensor.requires_grad), old, new)
            if cost and cost.transfers and (tensor, new) not in converted:
                converted.add((tensor, new))
                names = ", ".join(move for move, _, _ in moves(old, new))
                yield module, names, f"{old} → {new}", shards(tensor, new if new.units else old), sent(cost.transfers)

    for call, sharding in program.shardings.items():
        yield from reading(call.node.module, zip(call.inputs, sharding.inputs, strict=True))
        tensors = list(zip([*call.outputs, *call.inputs], sharding.outputs + sharding.inputs, strict=True))
        placed |= {y.tensor: at for y, at in tensors[: len(call.outputs)]}
        sizes = next((shards(x.tensor, at) for x, at in tensors if at.units), "")
        inner = (
            [transfer._replace(units=sharding.units) for transfer in sharding.link.transfers] if sharding.link else []
        )
        if not call.slight:
            yield call.node.module, call.label, str(sharding), sizes, sent(inner)
    yield from reading("", program.graph.results)


def _folded(rows: Sequence[_Row]) -> Iterator[_Row]:
    """A block that runs just like the one before it takes one row."""

    def block_of(row: _Row) -> str:
        found = re.match(r"(.*?\b\d+)(\.|$)", row[0])
        return found[1] if found else ""

    model = ""
    last = None
    for block, run in itertools.groupby(rows, block_of):
        own = list(run)
        alike = [(row[0].removeprefix(block), *row[1:]) for row in own]
        if block and alike == last and len(own) > 3:
            yield block, f"as {model}", "", "", ""
        else:
            model = block
            last = alike
            yield from own
