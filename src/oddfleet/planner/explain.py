"""From the estimates that were weighed to a plan that says why it was chosen."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Demands, Estimate
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.plan import Alternative, ModelMark, Plan
from oddfleet.spec.text import format_bytes, format_names, format_seconds

USABLE = 0.9  # Of a device's memory. The rest is lost to fragmentation.
_MOSTLY_WAITING = 0.25
_WORTH_COMPRESSING = 1.25


class NothingFits(Error):
    """No layout can train this model on this fleet."""


@dataclass(frozen=True)
class Weighed:
    crew: Sequence[int]
    estimate: Estimate
    seconds: float
    doubt: float
    changes_statistics: bool

    @property
    def options(self) -> LayoutOptions:
        return self.estimate.options

    def order(self) -> tuple[bool, float]:
        return self.changes_statistics, self.seconds * (1 + self.doubt)

    def options_text(self) -> str:
        return str(dataclasses.replace(self.options, **self.estimate.decided)).partition(":")[2]

    def by_rank(self, values: Sequence[float], ranks: int) -> tuple[float, ...]:
        known = dict(zip(self.crew, values, strict=True))
        return tuple(known.get(rank, 0.0) for rank in range(ranks))


def explain(
    fleet: Fleet,
    mark: ModelMark,
    rooms: Sequence[Room],
    best: Weighed,
    found: Sequence[Weighed],
    reasons: Mapping[str, str],
    compressed: Weighed | None,
) -> Plan:
    """`compressed` is the best with PowerSGD, where the user has not chosen a lossy sync."""
    size = len(fleet.devices)
    peaks = best.by_rank(best.estimate.peak_bytes, size)
    weighed = {each.options.name for each in found}
    passed_over = [Alternative(layout=name, reason=reason) for name, reason in reasons.items() if name not in weighed]
    return Plan(
        layout=best.options.name,
        options=best.options_text(),
        shares=best.by_rank(best.estimate.shares, size),
        predicted_seconds=best.seconds,
        devices=tuple(f"{device.device} on {device.host}" for device in fleet.devices),
        hardware=tuple(device.name for device in fleet.devices),
        details=best.estimate.details,
        predicted_bytes=tuple(int(peak / USABLE + r.overhead_bytes) for peak, r in zip(peaks, rooms, strict=True)),
        bottleneck=_bottleneck(best),
        notes=tuple(_notes(best, found, size, compressed)),
        alternatives=(*(_runner_up(each, best, size) for each in _runners_up(best, found, size)), *passed_over),
        model=mark,
    )


def nothing_fits(demands: Demands, rooms: Sequence[Room], reasons: Mapping[str, str]) -> NothingFits:
    return NothingFits(
        f"The model does not fit. With gradients and optimizer state it needs {format_bytes(demands.stored_bytes)}, "
        f"and a row's activations {format_bytes(min(demands.row_bytes.values()))} more. The ranks have "
        f"{format_bytes(sum(room.budget_bytes for room in rooms))}. Add ranks or memory, use shorter rows, or train "
        "less of the model.\n" + "\n".join(f"  {name}: {reason}" for name, reason in reasons.items())
    )


def first_sentence(error: Error) -> str:
    """An error goes on to advise other layouts, which the plan itself lists."""
    return re.split(r"(?<=\.) (?=[A-Z])", str(error).splitlines()[0])[0]


def _runners_up(best: Weighed, found: Sequence[Weighed], size: int) -> list[Weighed]:
    """The best of each layout on all ranks, on some, and on one."""

    def kind(each: Weighed) -> tuple[str, int]:
        return each.options.name, len(each.crew) if len(each.crew) in (1, size) else 0

    leaders: dict[tuple[str, int], Weighed] = {}
    for each in sorted(found, key=Weighed.order):
        leaders.setdefault(kind(each), each)
    return [each for each in leaders.values() if each is not best]


def _runner_up(each: Weighed, best: Weighed, size: int) -> Alternative:
    reason = ""
    if each.changes_statistics and not best.changes_statistics:
        reason = "Its microbatches would change a layer's statistics."
    elif each.seconds < best.seconds:
        reason = "It would gain less than the prediction's error."
    return Alternative(
        layout=each.options.name,
        options=each.options_text(),
        shares=each.by_rank(each.estimate.shares, size),
        predicted_seconds=each.seconds,
        reason=reason,
    )


def _bottleneck(best: Weighed) -> str:
    busy = best.estimate.busy_seconds
    if (waiting := 1 - max(busy) / best.estimate.seconds) > _MOSTLY_WAITING:
        return f"The bottleneck is {best.estimate.waits_for}, which takes {waiting:.0%} of a step."
    who = "the ranks at work are" if len(busy) > 1 else f"rank {best.crew[0]} is"
    return f"The bottleneck is computing: {who} busy for {sum(busy) / len(busy) / best.seconds:.0%} of a step."


def _notes(best: Weighed, found: Sequence[Weighed], size: int, compressed: Weighed | None) -> list[str]:
    notes = []
    with_all = min((each for each in found if len(each.crew) == size), key=Weighed.order, default=None)
    if with_all and (idle := [str(rank) for rank in range(size) if rank not in best.crew]):
        who = f"Ranks {format_names(idle, 8)} stay" if len(idle) > 1 else f"Rank {idle[0]} stays"
        notes.append(f"{who} idle, since with all ranks a step would take {format_seconds(with_all.seconds)}.")
    if best.changes_statistics:
        notes.append("The batch fits only as microbatches, from each of which a layer takes its own statistics.")
    if compressed and compressed.seconds * _WORTH_COMPRESSING < best.seconds:
        notes.append(
            f"With sync=powersgd a step would take {format_seconds(compressed.seconds)}. That is lossy, so it is "
            "used only if you ask for it."
        )
    return notes
