"""From a graph and its ways to the search's problem: what each option costs in FLOPs, bytes and collectives."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from oddfleet.layouts.spmd.calls import Call, Traced
from oddfleet.layouts.spmd.reading import Calls
from oddfleet.layouts.spmd.rules.elementwise import rule_of
from oddfleet.layouts.spmd.search.placement import FULL, WHOLE, Placement, Units
from oddfleet.layouts.spmd.search.problem import FLOPS_PER_BYTE, Choice, Cost, Extent, Load, Option, Picks, Problem
from oddfleet.layouts.spmd.ways import Way
from oddfleet.spec.spmd import SPMD

_CALL_FLOPS = 1e3  # Breaks ties toward the program that does less.
_MOST_RUNS = 8  # Each run of a split parameter is a piece of its own.
_PASSES_OF_A_STEP, _PASSES_A_STATE = 5, 8  # Over a parameter's bytes: for the norm and the update, and for each moment.


class Weight(NamedTuple):
    """What the search knows of a parameter."""

    shape: tuple[int, ...]
    size_bytes: int
    trained: bool
    stored_bytes: int
    """With its gradient, and with what lasts from step to step, such as Adam's moments."""
    splittable: bool
    placed: Placement | None = None
    """Where an earlier plan has put it."""


class Weighed(NamedTuple):
    problem: Problem
    parameters: list[str]
    """Their choices come first."""
    ways: dict[Call, list[Way]]
    """Their choices come last, but for the result's."""
    plain: Picks
    """Data parallelism, as far as the options allow it."""

    def placements(self, picks: Picks) -> dict[str, Placement]:
        chosen = zip(self.parameters, self.problem.choices, picks, strict=False)
        return {name: choice.options[pick].outputs[0] for name, choice, pick in chosen}

    def chosen(self, picks: Picks) -> dict[Call, Way]:
        mine = picks[len(picks) - 1 - len(self.ways) : -1]
        return {call: ways[pick] for (call, ways), pick in zip(self.ways.items(), mine, strict=True)}


def weigh(graph: Calls, ways: Mapping[Call, list[Way]], weights: Mapping[str, Weight], options: SPMD) -> Weighed:
    wanted: dict[Traced, dict[Placement, None]] = defaultdict(dict)
    for call, found in ways.items():
        for way in found:
            for x, placement in zip(call.inputs, way.inputs, strict=True):
                if way.link:
                    wanted[x.tensor][placement] = None

    read = {tensor.parameter: tensor for tensor in graph.sources}
    tensors = [*graph.sources, *(y.tensor for call in ways for y in call.outputs)]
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
    for call, found in ways.items():
        so_far[call.node.module, call.name] += 1
        inputs, outputs = (tuple(x.tensor.number for x in side) for side in (call.inputs, call.outputs))
        running = tuple(Option(way.inputs, way.outputs, _running(call, way)) for way in found)
        choices.append(
            Choice(inputs, outputs, running, (_role(call.node.module), call.name, so_far[call.node.module, call.name]))
        )
        plain.append(_plain(found, [placed[number] for number in inputs]))
        placed.update(zip(outputs, found[plain[-1]].outputs, strict=True))
    results = tuple(x.tensor.number for x, _ in graph.results)
    choices.append(Choice(results, (), (Option(tuple(at for _, at in graph.results), (), Cost()),)))
    return Weighed(Problem(choices, extents), list(weights), dict(ways), (*plain, 0))


def allowed(ways: list[Way], weights: Mapping[str, Weight], options: SPMD) -> list[Way]:
    """Of one call's ways, those that the options and earlier plans leave open."""

    def possible(way: Way) -> bool:
        if not (way.link and way.link.factored):
            return True
        tensor = way.link.factored.tensor
        weight = weights[tensor.parameter or ""]
        if weight.placed:
            return weight.placed == FULL
        return options.factors != "never" and weight.trained and not tensor.pinned

    ways = list(filter(possible, ways))
    factored = [way for way in ways if way.link and way.link.factored]
    return factored if factored and options.factors == "always" else ways


def _homes(weight: Weight, wanted: Sequence[Placement], options: SPMD) -> list[Placement]:
    """Whole, or as a reader wants it, or stored: split by ratios of its own, and gathered for use."""
    if FULL in wanted and options.factors == "always":
        return [FULL]
    factored = [FULL] * (FULL in wanted)
    if not weight.splittable or max(weight.shape, default=0) < 2 or not weight.size_bytes:
        return [WHOLE, *factored]
    used = [at for at in wanted if at.units and at.units.axis == "weights" and at.outer <= _MOST_RUNS]
    dim = weight.shape.index(max(weight.shape))
    stored = Placement("S", dim, 1, Units("stored", weight.shape[dim]))
    if options.stored == "always":
        return [stored, *used]
    return [WHOLE, *factored, *used, *[stored] * (options.stored == "auto" and weight.trained)]


def _holding(weight: Weight, at: Placement) -> Cost:
    size = weight.size_bytes
    passed_bytes = (_PASSES_OF_A_STEP * size + _PASSES_A_STATE * (weight.stored_bytes - 2 * size)) * weight.trained
    return Cost(
        update=(Load(passed_bytes * FLOPS_PER_BYTE, at.units), Load(_CALL_FLOPS * (at != WHOLE))),
        memory=(Load(weight.stored_bytes, at.units),),
        summed_bytes=size * (weight.trained and at == WHOLE),
    )


def _running(call: Call, way: Way) -> Cost:
    rule, link = rule_of(call), way.link
    flops = rule.flops(call) if rule and rule.flops else 0
    tensors = list(zip([*call.inputs, *call.outputs], way.inputs + way.outputs, strict=True))
    made = [(y.tensor, at) for y, at in tensors[len(call.inputs) :] if y.tensor.owns_memory]
    if call.name == "embedding":  # It reads only the rows that it returns.
        tensors = tensors[1:]
    passing = [Load(x.tensor.size_bytes * FLOPS_PER_BYTE, at.units) for x, at in tensors if made]
    backward = []
    if trained := sum(x.tensor.requires_grad for x in call.inputs) * any(y.tensor.requires_grad for y in call.outputs):
        formed = bool(link and link.factored)  # Then every rank computes the whole of the weight's gradient.
        backward = [*passing, Load(flops * max(min(trained, 2) - formed, 0), way.units), Load(flops * formed)]
        backward += [*passing, Load(flops, way.units)] * (call.unit is not None)
    return Cost(
        forward=(*passing, Load(flops, way.units)),
        backward=tuple(backward),
        memory=tuple(Load(tensor.size_bytes, at.units) for tensor, at in made if tensor.requires_grad and tensor.kept),
        transfers=tuple(transfer._replace(units=way.units) for transfer in link.transfers) if link else (),
    )


def _plain(ways: Sequence[Way], given: Sequence[Placement]) -> int:
    """By rows; or else on as a partial sum; or else whole."""

    def merit(way: Way) -> tuple[bool, int, bool]:
        kept = sum(old == new != WHOLE for old, new in zip(given, way.inputs, strict=True))
        return way.splits_rows or (way.units is None and kept > 0), kept, way.units is None

    return max(range(len(ways)), key=lambda number: merit(ways[number]))


def _role(path: str) -> str:
    """Without the number of the block, which is the first in the path."""
    return re.sub(r"\b\d+\.", "", f"{path}.", count=1)
