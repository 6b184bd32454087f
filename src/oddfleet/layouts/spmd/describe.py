"""A program as a table: each operator's placements, each rank's shard, and each collective's bytes."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from oddfleet.layouts.spmd.calls import Operand, Traced
from oddfleet.layouts.spmd.lower import cut_of
from oddfleet.layouts.spmd.planning import Decisions
from oddfleet.layouts.spmd.program import Program
from oddfleet.layouts.spmd.search.placement import AXES, WHOLE, Placement, moves
from oddfleet.layouts.spmd.search.problem import Extent, Transfer, conversion
from oddfleet.spec.text import format_bytes, format_flops, format_table

_Row = tuple[str, str, str, str, str]
_HEADER = ("module", "operator", "placement", "shards", "collective")


def describe(program: Program, decisions: Decisions) -> str:
    prices, figures = program.prices, program.prices.figures
    used = {load.units.axis for cost in program.costs for load in cost.forward + cost.memory if load.units}
    by_rank = [
        ("speed", *map(format_flops, figures.flops_per_second)),
        *((axis, *(f"{ratio:.1%}" for ratio in prices.ratios[axis])) for axis in AXES if axis in used),
        ("memory", *map(format_bytes, prices.memory_bytes(program.costs))),
    ]
    parts = [
        format_table(("", *(f"rank {rank}" for rank in range(len(figures.flops_per_second)))), by_rank),
        format_table(_HEADER, _folded(list(_rows(program)))),
    ]
    if any(strategy.timed_out for strategy in decisions.strategies.values()):
        parts.append("The search reached its time limit. This is the best program that it had found by then.")
    return "".join(f"\n{part}\n" for part in parts).rstrip()


def _rows(program: Program) -> Iterator[_Row]:
    graph, ways, homes, prices = program.graph, program.ways, program.homes, program.prices
    placed: dict[Traced, Placement] = {}
    converted: set[tuple[Traced, Placement]] = set()

    def shards(tensor: Traced, at: Placement) -> str:
        sizes = cut_of(tensor.value.shape, at, prices).sizes if at.units else ()
        return " + ".join(str(size * at.outer) for size in sizes)

    def sent(transfers: Sequence[Transfer]) -> str:
        return ", ".join(
            f"{('padded ' if prices.padded(t) else 'exact ') * (t.move in ('all_gather', 'reduce_scatter'))}"
            f"{t.move} of {format_bytes(t.size_bytes)}"
            for t in transfers
        )

    def reading(module: str, wanted: Iterable[tuple[Operand, Placement]]) -> Iterator[_Row]:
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

    for call, way in ways.items():
        yield from reading(call.node.module, zip(call.inputs, way.inputs, strict=True))
        tensors = list(zip([*call.outputs, *call.inputs], way.outputs + way.inputs, strict=True))
        placed |= {y.tensor: at for y, at in tensors[: len(call.outputs)]}
        sizes = next((shards(x.tensor, at) for x, at in tensors if at.units), "")
        inner = [transfer._replace(units=way.units) for transfer in way.link.transfers] if way.link else []
        if not call.slight:
            yield call.node.module, call.label, str(way), sizes, sent(inner)
    yield from reading("", graph.results)


def _folded(rows: Sequence[_Row]) -> Iterator[_Row]:
    """A block that runs just like the one before it takes one row."""

    def block_of(row: _Row) -> str:
        found = re.match(r"(.*?\b\d+)(\.|$)", row[0])
        return found[1] if found else ""

    model, last = "", None
    for block, run in itertools.groupby(rows, block_of):
        own = list(run)
        alike = [(row[0].removeprefix(block), *row[1:]) for row in own]
        if block and alike == last and len(own) > 3:
            yield block, f"as {model}", "", "", ""
        else:
            model, last = block, alike
            yield from own
