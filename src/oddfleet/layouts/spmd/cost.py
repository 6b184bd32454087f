"""From a graph and its ways to the search's problem: what each option costs in FLOPs, bytes and collectives."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.fleet import UNEVEN_COLLECTIVES, Collective
from oddfleet.config.options import SPMD
from oddfleet.layouts.driver import Context
from oddfleet.layouts.spmd.calls import Call, Calls, Operand, Traced
from oddfleet.layouts.spmd.problem import (
    FLOPS_PER_BYTE,
    FULL,
    PARTIAL,
    WHOLE,
    Choice,
    Cost,
    Extent,
    FleetFigures,
    Load,
    Option,
    Picks,
    Problem,
    TensorPlacement,
    Units,
)
from oddfleet.layouts.spmd.rules.shapes import rule_of
from oddfleet.layouts.spmd.rules.table import Linear, SplitRule

# The ways in which each call of a graph may run.
#
# A rule says which dimensions are split together, but not in which units: the heads that a fused projection must keep
# whole only show several views later. So splits start at the rows and at the products, and spread along the links.


class ShardingStrategy(NamedTuple):
    inputs: tuple[TensorPlacement, ...]
    outputs: tuple[TensorPlacement, ...]
    link: SplitRule | None = None
    outer: int = 1
    units: Units | None = None

    def __str__(self) -> str:
        """It names no size that follows the batch, so it also finds this way at other shapes."""
        return f"{', '.join(map(str, self.inputs))} → {', '.join(map(str, self.outputs))}".strip()

    @property
    def splits_rows(self) -> bool:
        return self.units is not None and self.units.axis == "rows" and FULL not in self.inputs


def whole_sharding(call: Call) -> ShardingStrategy:
    inputs = len(call.inputs)
    pinned = call.writes or any(y.tensor.pinned for y in call.outputs)
    if call.random:  # Ranks would each draw other numbers. So one rank's draw counts, as the only term of a sum.
        return ShardingStrategy((WHOLE,) * inputs, tuple(WHOLE if y.tensor.pinned else PARTIAL for y in call.outputs))
    # The user's own backward need not be linear, so it must not be given a partial sum.
    at = FULL if call.is_function and not pinned and not call.slight else WHOLE
    return ShardingStrategy((at,) * inputs, (at,) * len(call.outputs))


def find_strategies(graph: Calls, rows: int, other_replicas: bool) -> dict[Call, list[ShardingStrategy]]:
    """The first of each call's ways always works. With `other_replicas`, BatchNorm must take in their rows."""
    spread = _Spread(graph)
    spread.start_at_rows(rows)
    spread.start_at_products()
    shardings = {}
    partial = set()
    for call in graph.calls:
        found = [
            whole_sharding(call),
            *(split_sharding(call, call_link, *cut) for call_link, cut in spread.splits(call)),
        ]
        passing = [linear for linear in spread.linear[call] if any(x.tensor in partial for x in linear.operands)]
        found += [partial_sharding(call, linear) for linear in passing]
        if call.name == "batch_norm" and call["training"] and other_replicas:
            by_rows = spread.links[call][0]
            found = [sharding for sharding in found if sharding.link is by_rows and sharding.splits_rows]
            found = found or [split_sharding(call, by_rows, 1, Units("rows", by_rows.size))]
        elif call.slight or any(y.tensor.pinned for y in call.outputs):
            found = found[:1]
        elif call.writes:
            found = [sharding for sharding in found if sharding is found[0] or (sharding.link and sharding.link.writes)]
        shardings[call] = found
        partial |= {
            y.tensor
            for sharding in found
            for y, at in zip(call.outputs, sharding.outputs, strict=True)
            if at == PARTIAL
        }
    return shardings


def partial_sharding(call: Call, linear: Linear) -> ShardingStrategy:
    return ShardingStrategy(
        tuple(PARTIAL if x in linear.operands else WHOLE for x in call.inputs), (PARTIAL,) * len(call.outputs)
    )


def split_sharding(call: Call, link: SplitRule, outer: int, units: Units) -> ShardingStrategy:
    def split(x: Operand, otherwise: TensorPlacement) -> TensorPlacement:
        if x not in link.dims:
            return FULL if x is link.factored else otherwise
        dim, times = link.dims[x]
        return TensorPlacement("S", dim, times * outer, units)

    inputs, outputs = tuple(split(x, WHOLE) for x in call.inputs), tuple(split(y, PARTIAL) for y in call.outputs)
    return ShardingStrategy(inputs, outputs, link, outer, units)


class _Spread:
    def __init__(self, graph: Calls) -> None:
        self._graph = graph
        self.links: dict[Call, list[SplitRule]] = {}
        self.linear: dict[Call, list[Linear]] = {}
        self._cuts: dict[tuple[Call, int], set[tuple[int, Units]]] = defaultdict(set)
        self._touching: dict[tuple[Traced, int], list[tuple[Call, int, int]]] = defaultdict(list)
        self._seen: set[tuple[Traced, int, int, Units]] = set()
        for call in graph.calls:
            rule = rule_of(call)
            found = list(rule.shardings(call)) if rule and call.outputs else []
            self.links[call] = [sharding for sharding in found if isinstance(sharding, SplitRule) and sharding.size]
            self.linear[call] = [sharding for sharding in found if isinstance(sharding, Linear)]
            for number, link in enumerate(self.links[call]):
                for x, (dim, times) in link.dims.items():
                    self._touching[x.tensor, dim].append((call, number, times))

    def splits(self, call: Call) -> list[tuple[SplitRule, tuple[int, Units]]]:
        return [(link, cut) for number, link in enumerate(self.links[call]) for cut in sorted(self._cuts[call, number])]

    def start_at_rows(self, rows: int) -> None:
        """Also past an operator without a rule, where only sizes tell which dimension the rows may be."""
        unknown = [y.tensor for call in self._graph.calls if not self.links[call] for y in call.outputs]
        for tensor in [*self._graph.sources, *unknown] if rows > 1 else ():
            if "batch" in tensor.origins and (shape := list(tensor.value.shape)):
                dim = shape.index(rows) if rows in shape and shape[0] % rows else 0
                self._reach(tensor, dim, 1, Units("rows", rows))

    def start_at_products(self) -> None:
        for call in self._graph.calls:
            rule = rule_of(call)
            for number, link in enumerate(self.links[call]) if rule and rule.flops else ():
                origins = [x.tensor.origins for x in call.inputs if x in link.dims]
                of_weights = any("parameter" in each and "batch" not in each for each in origins)
                of_rows = any(units.axis == "rows" for _, units in self._cuts[call, number])
                if (of_weights or link.heads) and not of_rows and link.size > 1:
                    x, (dim, times) = next(iter(link.dims.items()))
                    self._reach(x.tensor, dim, times, Units("weights", link.size))

    def _reach(self, *first: object) -> None:
        waiting: list[tuple[Traced, int, int, Units]] = [first]  # type: ignore[list-item]
        while waiting:
            split = waiting.pop()
            if split in self._seen:
                continue
            self._seen.add(split)
            tensor, dim, runs, units = split
            for call, number, times in self._touching[tensor, dim]:
                link = self.links[call][number]
                (outer, rest) = divmod(runs, times)
                if not rest and link.size % (outer * units.number) == 0 and (outer == 1 or not link.one_run):
                    self._cuts[call, number].add((outer, units))
                    waiting += [(x.tensor, at, each * outer, units) for x, (at, each) in link.dims.items()]


_CALL_FLOPS = 1e3  # Breaks ties toward the program that does less.
_MOST_RUNS = 8  # Each run of a split parameter is a shard of its own.
_PASSES_OF_A_STEP, _PASSES_A_STATE = 5, 8  # Over a parameter's bytes: for the norm and the update, and for each moment.


class Weight(NamedTuple):
    """What the search knows of a parameter."""

    shape: tuple[int, ...]
    size_bytes: int
    trained: bool
    stored_bytes: int
    """With its gradient, and with what lasts from step to step, such as Adam's moments."""
    splittable: bool
    placed: TensorPlacement | None = None
    """Where an earlier plan has put it."""


class CostModel(NamedTuple):
    problem: Problem
    parameters: list[str]
    """Their choices come first."""
    shardings: dict[Call, list[ShardingStrategy]]
    """Their choices come last, but for the result's."""
    plain: Picks
    """Data parallelism, as far as the options allow it."""

    def placements(self, picks: Picks) -> dict[str, TensorPlacement]:
        chosen = zip(self.parameters, self.problem.choices, picks, strict=False)
        return {name: choice.options[pick].outputs[0] for name, choice, pick in chosen}

    def chosen(self, picks: Picks) -> dict[Call, ShardingStrategy]:
        mine = picks[len(picks) - 1 - len(self.shardings) : -1]
        return {call: shardings[pick] for (call, shardings), pick in zip(self.shardings.items(), mine, strict=True)}


def cost_model(
    graph: Calls, shardings: Mapping[Call, list[ShardingStrategy]], weights: Mapping[str, Weight], options: SPMD
) -> CostModel:
    wanted: dict[Traced, dict[TensorPlacement, None]] = defaultdict(dict)
    for call, found in shardings.items():
        for sharding in found:
            for x, placement in zip(call.inputs, sharding.inputs, strict=True):
                if sharding.link:
                    wanted[x.tensor][placement] = None

    read = {tensor.parameter: tensor for tensor in graph.sources}
    tensors = [*graph.sources, *(y.tensor for call in shardings for y in call.outputs)]
    extents = {tensor.number: Extent(tensor.size_bytes, tensor.requires_grad) for tensor in tensors}
    choices = []
    for number, (name, weight) in enumerate(weights.items()):
        tensor = read.get(name)
        placements = (
            [WHOLE] if tensor and tensor.pinned else _homes(weight, list(wanted[tensor] if tensor else ()), options)
        )
        placements = [weight.placed] if weight.placed else placements
        if tensor and options.stored == "never" and not weight.placed:
            extents[tensor.number] = extents[tensor.number]._replace(may_gather=False)
        held = tuple(Option((), (at,), _holding(weight, at)) for at in placements)
        choices.append(Choice((), (tensor.number if tensor else -1 - number,), held, _role(name)))
    for tensor in (tensor for tensor in graph.sources if tensor.parameter is None):
        choices.append(Choice((), (tensor.number,), (Option((), (WHOLE,), Cost(memory=(Load(tensor.size_bytes),))),)))
    plain = [0] * len(choices)

    placed = {choice.outputs[0]: choice.options[0].outputs[0] for choice in choices}
    so_far: Counter[tuple[str, str]] = Counter()
    for call, found in shardings.items():
        so_far[call.node.module, call.name] += 1
        inputs, outputs = (tuple(x.tensor.number for x in side) for side in (call.inputs, call.outputs))
        running = tuple(Option(sharding.inputs, sharding.outputs, _running(call, sharding)) for sharding in found)
        choices.append(
            Choice(inputs, outputs, running, (_role(call.node.module), call.name, so_far[call.node.module, call.name]))
        )
        plain.append(_plain(found, [placed[number] for number in inputs]))
        placed.update(zip(outputs, found[plain[-1]].outputs, strict=True))
    results = tuple(x.tensor.number for x, _ in graph.results)
    choices.append(Choice(results, (), (Option(tuple(at for _, at in graph.results), (), Cost()),)))
    return CostModel(Problem(choices, extents), list(weights), dict(shardings), (*plain, 0))


def allowed(shardings: list[ShardingStrategy], weights: Mapping[str, Weight], options: SPMD) -> list[ShardingStrategy]:
    """Of one call's ways, those that the options and earlier plans leave open."""

    def possible(sharding: ShardingStrategy) -> bool:
        if not (sharding.link and sharding.link.factored):
            return True
        tensor = sharding.link.factored.tensor
        weight = weights[tensor.parameter or ""]
        if weight.placed:
            return weight.placed == FULL
        return options.factors != "never" and weight.trained and not tensor.pinned

    shardings = list(filter(possible, shardings))
    factored = [sharding for sharding in shardings if sharding.link and sharding.link.factored]
    return factored if factored and options.factors == "always" else shardings


def _homes(weight: Weight, wanted: Sequence[TensorPlacement], options: SPMD) -> list[TensorPlacement]:
    """Whole, or as a reader wants it, or stored: split by ratios of its own, and gathered for use."""
    if FULL in wanted and options.factors == "always":
        return [FULL]
    factored = [FULL] * (FULL in wanted)
    if not weight.splittable or max(weight.shape, default=0) < 2 or not weight.size_bytes:
        return [WHOLE, *factored]
    used = [at for at in wanted if at.units and at.units.axis == "weights" and at.outer <= _MOST_RUNS]
    dim = weight.shape.index(max(weight.shape))
    stored = TensorPlacement("S", dim, 1, Units("stored", weight.shape[dim]))
    if options.stored == "always":
        return [stored, *used]
    return [WHOLE, *factored, *used, *[stored] * (options.stored == "auto" and weight.trained)]


def _holding(weight: Weight, at: TensorPlacement) -> Cost:
    size = weight.size_bytes
    passed_bytes = (_PASSES_OF_A_STEP * size + _PASSES_A_STATE * (weight.stored_bytes - 2 * size)) * weight.trained
    return Cost(
        update=(Load(passed_bytes * FLOPS_PER_BYTE, at.units), Load(_CALL_FLOPS * (at != WHOLE))),
        memory=(Load(weight.stored_bytes, at.units),),
        summed_bytes=size * (weight.trained and at == WHOLE),
    )


def _running(call: Call, sharding: ShardingStrategy) -> Cost:
    rule = rule_of(call)
    link = sharding.link
    flops = rule.flops(call) if rule and rule.flops else 0
    tensors = list(zip([*call.inputs, *call.outputs], sharding.inputs + sharding.outputs, strict=True))
    made = [(y.tensor, at) for y, at in tensors[len(call.inputs) :] if y.tensor.owns_memory]
    if call.name == "embedding":  # It reads only the rows that it returns.
        tensors = tensors[1:]
    passing = [Load(x.tensor.size_bytes * FLOPS_PER_BYTE, at.units) for x, at in tensors if made]
    backward = []
    if trained := sum(x.tensor.requires_grad for x in call.inputs) * any(y.tensor.requires_grad for y in call.outputs):
        formed = bool(link and link.factored)  # Then every rank computes the whole of the weight's gradient.
        backward = [*passing, Load(flops * max(min(trained, 2) - formed, 0), sharding.units), Load(flops * formed)]
        backward += [*passing, Load(flops, sharding.units)] * (call.unit is not None)
    return Cost(
        forward=(*passing, Load(flops, sharding.units)),
        backward=tuple(backward),
        memory=tuple(Load(tensor.size_bytes, at.units) for tensor, at in made if tensor.requires_grad and tensor.kept),
        transfers=tuple(transfer._replace(units=sharding.units) for transfer in link.transfers) if link else (),
    )


def _plain(shardings: Sequence[ShardingStrategy], given: Sequence[TensorPlacement]) -> int:
    """By rows; or else on as a partial sum; or else whole."""

    def merit(sharding: ShardingStrategy) -> tuple[bool, int, bool]:
        kept = sum(old == new != WHOLE for old, new in zip(given, sharding.inputs, strict=True))
        return sharding.splits_rows or (sharding.units is None and kept > 0), kept, sharding.units is None

    return max(range(len(shardings)), key=lambda number: merit(shardings[number]))


def _role(path: str) -> str:
    """Without the number of the block, which is the first in the path."""
    return re.sub(r"\b\d+\.", "", f"{path}.", count=1)


# What the search is told of the fleet: the user's own figures where there are any, and else measured ones.

_LATENCY_SECONDS = 2e-4  # Where only the bandwidth is given.
_PROBE_SECONDS = (0.02, 1.0)
_USUAL_FLOPS_PER_SECOND = 3e10  # Only to judge how long a measurement the model is worth.


def find_figures(options: SPMD, context: Context, step_flops: float, largest_bytes: int) -> FleetFigures:
    """All ranks call it alike. Replicas are laid out alike, so each place in them is as weak as its weakest rank."""
    group = context.group
    ranks = context.replica.size
    if options.gflops is not None:
        speeds = written_speeds(options, group.size, ranks)
    elif ranks == 1:
        speeds = context.probe.speeds(_PROBE_SECONDS[0])
    else:
        shortest, longest = _PROBE_SECONDS
        speeds = context.probe.speeds(min(max(step_flops / _USUAL_FLOPS_PER_SECOND, shortest), longest))
    if options.mbit is not None or ranks == 1:
        collectives = ideal_collectives(ranks, options.mbit or math.inf, _LATENCY_SECONDS)
    else:
        measured = context.probe.collectives(context.replica, largest_bytes)
        reports = group.exchange("the collectives", [[c.latency_seconds, c.bytes_per_second] for c in measured])
        collectives = {
            each.name: Collective(each.name, max(latency for latency, _ in theirs), min(rate for _, rate in theirs))
            for each, *theirs in zip(measured, *reports, strict=True)
        }
    if options.latency_ms is not None:
        collectives = {n: Collective(n, options.latency_ms / 1e3, c.bytes_per_second) for n, c in collectives.items()}
    free = [room.budget_bytes - room.overhead_bytes for room in context.probe.rooms()]
    slowest, smallest = (tuple(map(min, context.by_place(values))) for values in (speeds, free))
    return FleetFigures(slowest, smallest, collectives, options.collectives)


def written_speeds(options: SPMD, fleet_size: int, replica_size: int) -> tuple[float, ...]:
    given = options.flops_per_second()
    if len(given) not in (1, replica_size, fleet_size):
        raise Error(
            f"The option gflops of spmd has {len(given)} speeds for {fleet_size} rank{'s' * (fleet_size > 1)}. Give "
            "one a rank, or one for all."
        )
    return given * (fleet_size // len(given))


def ideal_collectives(ranks: int, mbit: float, latency_seconds: float) -> dict[str, Collective]:
    """On links that each send and receive at that rate."""
    rate = mbit * 1e6 / 8 * ranks / max(ranks - 1, 1)  # Of the whole tensor, of which a rank keeps its own part.
    rates = {"all_reduce": rate / 2, "all_to_all": rate} | dict.fromkeys(UNEVEN_COLLECTIVES, rate)
    return {name: Collective(name, latency_seconds, rate) for name, rate in rates.items()}
