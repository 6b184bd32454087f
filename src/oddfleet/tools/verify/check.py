"""Which runs a verdict needs, and what follows from them. Starting them is the caller's business."""

import dataclasses
import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.config.errors import Error
from oddfleet.config.units import format_table
from oddfleet.data.fingerprint import alike
from oddfleet.launch.local import run_local
from oddfleet.tools.verify.record import LOW_PRECISIONS, ROUNDINGS, Record, WatchedRun, WatchOrders

# How far a run is from the one alone, step by step, and whether rounding can account for that.
#
# A tensor is judged by how it has moved since the start: the mean difference of that, against its mean size. The
# largest difference would not do, as Adam moves an entry whose gradient is a rounding error by a whole step in either
# direction.

LOSS = "the loss"
GRAD_NORM = "the gradient's norm"
_NOISE_FACTOR = 10
_ALL_NOISE = 0.25  # A tensor whose course a nudge changes by this part is steered by rounding alone.


class Gap(NamedTuple):
    """In the loss, the gradient's norm or a tensor. Step 0 is the start."""

    trainer: int
    step: int
    name: str
    largest: float
    mean: float
    size: float
    allowed: float

    @property
    def is_of_tensor(self) -> bool:
        return self.name not in (LOSS, GRAD_NORM)


def gaps_between(alone: WatchedRun, other: WatchedRun) -> list[Gap]:
    """For the steps that both made, in their order. A tensor that neither has changed is left out."""
    pairs = enumerate(zip(alone.records(), other.records(), strict=False))
    gaps = [gap for trainer, records in pairs for gap in _of_trainer(trainer, (alone, other), records)]
    return sorted(gaps, key=lambda gap: gap.step)


def beyond_rounding(gaps: Sequence[Gap], noise: Sequence[Gap] = ()) -> list[Gap]:
    """`noise` is what a nudge did to the run alone."""
    floors: dict[tuple[int, str], dict[int, float]] = {}
    for gap in noise:
        if gap.step and math.isfinite(gap.mean):
            is_all_noise = gap.is_of_tensor and gap.mean > _ALL_NOISE * gap.size
            floor = math.inf if is_all_noise else _NOISE_FACTOR * gap.mean
            floors.setdefault((gap.trainer, gap.name), {})[gap.step] = floor

    def allowed(gap: Gap) -> float:
        earlier = [floor for step, floor in floors.get((gap.trainer, gap.name), {}).items() if step <= gap.step]
        return max([gap.allowed, *earlier])

    return [gap for gap in gaps if gap.mean > allowed(gap) or math.isinf(gap.mean)]


def _of_trainer(trainer: int, runs: Sequence[WatchedRun], records: Sequence[Record]) -> Iterator[Gap]:
    ours, theirs = records
    if not ours.changed or not theirs.changed:
        return
    tolerance = max(ROUNDINGS[record.precision].tolerance for record in records)

    def tensors(step: int, name: str) -> list[Tensor | None]:
        return [run.tensor(trainer, record, step, name) for run, record in zip(runs, records, strict=True)]

    for step in range(min(len(ours.steps), len(theirs.steps)) + 1):
        if step:
            a, b = ours.steps[step - 1], theirs.steps[step - 1]
            for name, x, y in ((LOSS, a.loss, b.loss), (GRAD_NORM, a.grad_norm, b.grad_norm)):
                difference = float(_difference(*torch.tensor([x, y], dtype=torch.float64)))
                size = abs(x) if math.isfinite(x) else 0
                yield Gap(trainer, step, name, difference, difference, size, tolerance * size)
        for name in dict.fromkeys([*ours.changed[step], *theirs.changed[step]]):
            yield Gap(trainer, step, name, *_measure(tensors(step, name), tensors(0, name) if step else [], tolerance))


def _measure(
    now: Sequence[Tensor | None], start: Sequence[Tensor | None], tolerance: float
) -> tuple[float, float, float, float]:
    a, b = now
    if a is None or b is None or a.shape != b.shape:
        return math.inf, math.inf, 0, 0
    if not a.numel():
        return 0, 0, 0, 0
    moved = [a.double(), b.double()]
    largest = float(_difference(*moved).max())
    for index, first in enumerate(start):
        if first is not None and first.shape == a.shape:
            moved[index] = moved[index] - first.double().nan_to_num(0, 0, 0)
    size = _mean_size(moved[0])
    own_rounding = torch.finfo(a.dtype).eps * _mean_size(a.double()) if a.is_floating_point() else 0
    return largest, float(_difference(*moved).mean()), size, tolerance * size + own_rounding


def _difference(a: Tensor, b: Tensor) -> Tensor:
    """Infinite where only one is a number."""
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf))


def _mean_size(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().mean())


@dataclass(frozen=True)
class LikelyCause:
    name: str
    advice: str


@dataclass(frozen=True)
class Place:
    trainer: int
    """Counted from 0, in the order in which the script made them."""
    step: int
    """0 is the start."""
    name: str


@dataclass(frozen=True)
class StepRow:
    trainer: int
    step: int
    layout: str
    shares: tuple[float, ...]
    loss_alone: float
    loss: float
    largest_difference: float
    """Of any entry of a parameter or a buffer."""
    tensor: str


@dataclass(frozen=True)
class Check:
    """One run on the ranks, against the one alone."""

    same: bool
    steps: tuple[StepRow, ...]
    first_difference: Place | None
    first_tensor: Place | None
    causes: tuple[LikelyCause, ...]
    error: str
    """What went wrong on the ranks, and not alone."""
    notes: tuple[str, ...]

    def __str__(self) -> str:
        several = any(row.trainer for row in self.steps)
        header = ("trainer", "step", "layout", "shares", "loss alone", "on the ranks", "largest difference", "in")
        rows = [
            (
                *(row.trainer, row.step, row.layout, " ".join(f"{share:.0%}" for share in row.shares)),
                *(f"{row.loss_alone:.7g}", f"{row.loss:.7g}", f"{row.largest_difference:.2g}", row.tensor),
            )
            for row in self.steps
        ]
        table = format_table(header[not several :], [row[not several :] for row in rows]) if rows else ""
        return "\n".join(filter(None, [table, *self.notes]))


@dataclass(frozen=True)
class Verdict:
    ranks: int
    checks: tuple[Check, ...]

    @property
    def same(self) -> bool:
        return all(check.same for check in self.checks)

    def to_json(self) -> str:
        largest = self._largest()
        summary = {"version": 1, "same": self.same, "largest_difference": largest and largest.largest_difference}
        return json.dumps(_finite(summary | asdict(self)))

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [*map(str, self.checks), self._conclusion()]))

    def _largest(self) -> StepRow | None:
        rows = [row for check in self.checks for row in check.steps]
        return max(rows, key=lambda row: row.largest_difference, default=None)

    def _conclusion(self) -> str:
        last = self.checks[-1]
        largest = self._largest()
        if self.same:
            size = "No weight differs at all."
            if largest and largest.largest_difference:
                size = f"The largest difference is {largest.largest_difference:.2g}, in {largest.tensor}."
            return f"Same: on {self.ranks} ranks the script gets what it gets alone, up to rounding. {size}"
        lines = [f"Different: on {self.ranks} ranks the script doesn't get what it gets alone.", last.error]
        first = last.first_difference
        if first:
            lines.append(f"The first difference is in {_located(first)}.")
        if last.first_tensor and last.first_tensor != first:
            lines.append(f"The first tensor to differ is {_located(last.first_tensor)}.")
        return "\n".join(filter(None, [*lines, *(f"Likely cause: {cause.advice}" for cause in last.causes)]))


def _located(place: Place) -> str:
    when = f"at step {place.step}" if place.step else "before the first step"
    return f"{place.name}, {when}{f' of trainer {place.trainer}' * bool(place.trainer)}"


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


# From a difference and the clues of both runs to its likely causes.

_ADVICE = {
    "unseeded_model": "The runs start from different weights. Call torch.manual_seed before you build the model.",
    "unseeded_data": (
        "The runs got different data. Seed the dataset and the loader alike on every rank, with no DistributedSampler "
        "and nothing that depends on the number of ranks."
    ),
    "lossy_sync": "{sync} is lossy, so a difference is expected. Check the rest with --sync exact, and without bits.",
    "random_layers": (
        "The loss is random, as with dropout, and each rank draws other numbers. That does no harm. If it is dropout, "
        "check the rest with --no-dropout."
    ),
    "coupled": "The script passes split='always', so each rank takes the loss of its own rows. Leave that out.",
    "microbatch_statistics": (
        "The batch runs in microbatches, and BatchNorm or a balance loss takes its statistics from each alone. Run it "
        "in one pass, or use GroupNorm or LayerNorm."
    ),
    "buffer": "A pass changes the buffer {name} by what is no mean or sum over rows. Use oddfleet.all_rows there.",
    "update": (
        "The loss and the gradient's norm agree, and the update doesn't. Look for a learning rate or an edit of the "
        "weights that depends on the ranks."
    ),
    "low_precision": "It may be rounding in {precision}, though more than is usual. Try the script once in float32.",
    "unknown": (
        "None of the usual ones. Look for a loss that keeps state between calls, or for code that depends on the rank. "
        "If it passes with --layout data, the fault is oddfleet's."
    ),
}


def likely_causes(alone: Record, ranks: Sequence[Record], differences: Sequence[Gap]) -> list[LikelyCause]:
    """Of one trainer's differences. With none, as after a failure, only what the data give away."""
    first = [gap for gap in differences if gap.step == differences[0].step]
    steps = len(alone.batches) if not first else max(1, first[0].step)  # Later batches may follow from a difference.
    other_data = any(has_other_data(alone, rank, steps) for rank in ranks)
    found = {"unseeded_model": bool(first) and first[0].step == 0, "unseeded_data": other_data}
    if first:
        found |= {
            "lossy_sync": alone.is_lossy,
            "random_layers": alone.is_random,
            "coupled": alone.splits_always,
            "microbatch_statistics": alone.has_own_statistics,
        }
    if first and not any(found.values()):
        found = {
            "buffer": all(gap.name in alone.buffers for gap in first),
            "update": all(gap.is_of_tensor and gap.name not in alone.buffers for gap in first),
            "low_precision": alone.precision in LOW_PRECISIONS,
        }
        found["unknown"] = not any(found.values())
    facts = {"sync": alone.sync, "precision": alone.precision, "name": first[0].name if first else ""}
    return [LikelyCause(name, _ADVICE[name].format(**facts)) for name, holds in found.items() if holds]


def has_other_data(alone: Record, other: Record, steps: int) -> bool:
    """In its datasets, or in the batches of so many first steps."""
    pairs = [
        *zip(alone.datasets, other.datasets, strict=False),
        *zip(alone.batches[:steps], other.batches, strict=False),
    ]
    return not all(alike(a, b) for a, b in pairs)


Launch = Callable[[WatchOrders], tuple[WatchedRun, str]]
"""Runs the script. Returns what it recorded, and its failure, if any."""


def verify(launch: Launch, orders: WatchOrders) -> Verdict:
    """`orders` are those for the ranks."""
    alone, failure = launch(dataclasses.replace(orders, role="alone", ranks=1))
    _require_steps(alone.records(), failure)

    @functools.cache
    def noise() -> list[Gap]:
        return gaps_between(alone, launch(dataclasses.replace(orders, role="nudged", ranks=1))[0])

    run, failure = launch(orders)
    check = _check(alone, run, failure, orders.ranks, noise)
    if not check.same or not any(map(_left_ranks_idle, run.records())):
        return Verdict(orders.ranks, (check,))
    note = "That plan leaves ranks without rows, which proves little. The next gives each a share."
    spread = _check(alone, *launch(dataclasses.replace(orders, role="spread")), orders.ranks, noise)
    return Verdict(orders.ranks, (dataclasses.replace(check, notes=(*check.notes, note)), spread))


def _require_steps(records: Sequence[Record], failure: str) -> None:
    if failure:
        hint = ""
        if any(record.has_saved for record in records):
            hint = "\nUnder verify the trainer saves and exports elsewhere. If the script reads that, lower --steps."
        raise Error(f"The script fails even alone, so there is nothing to compare.\n{failure}{hint}")
    if not records:
        raise Error("The script made no oddfleet.Trainer, so there is nothing to compare. Check its arguments.")
    if not any(record.steps for record in records):
        loaded = next((record.loaded for record in records if record.loaded), "")
        advice = f"It resumed from {loaded}, so give it a new folder." if loaded else "Check its arguments."
        raise Error(f"The script made no step, so there is nothing to compare. {advice}")
    if all(step.rows < 2 for record in records for step in record.steps):
        raise Error("The script's batches have one row, which ranks can't share. Give it larger ones.")


def _check(alone: WatchedRun, run: WatchedRun, failure: str, ranks: int, noise: Callable[[], list[Gap]]) -> Check:
    ours = alone.records()
    by_rank = [run.records(rank) for rank in range(ranks)]
    gaps = gaps_between(alone, run)
    notes = []
    differences = beyond_rounding(gaps)
    # A run that doesn't repeat itself can't show what rounding does.
    repeats = not any(record.is_random for record in ours) and not any(
        has_other_data(record, theirs, 1) for records in by_rank for record, theirs in zip(ours, records, strict=False)
    )
    if differences and differences[0].step and repeats:
        differences = beyond_rounding(gaps, noise())
        if not differences:
            notes.append(
                f"Rounding in {ours[0].precision} accounts for these differences: alone, a change of that size to "
                "the first weights has as much effect."
            )
    counts = [[len(record.steps) for record in records] for records in (ours, by_rank[0])]
    if not failure and counts[0] != counts[1]:
        made = [" and ".join(map(str, steps)) or "no" for steps in counts]
        failure = f"The script made {made[0]} steps alone, and {made[1]} on the ranks."
    causes = []
    for trainer, record in enumerate(ours) if differences or failure else ():
        if not differences or trainer == differences[0].trainer:
            theirs = [records[trainer] for records in by_rank if trainer < len(records)]
            causes += likely_causes(record, theirs, [gap for gap in differences if gap.trainer == trainer])
    notes += [f"Both runs resumed from {record.loaded}." for record in ours if record.loaded]
    return Check(
        same=not differences and not failure,
        steps=_rows(ours, by_rank[0], gaps),
        first_difference=_first(differences),
        first_tensor=_first([gap for gap in differences if gap.is_of_tensor]),
        causes=tuple(dict.fromkeys(causes)),
        error=failure,
        notes=tuple(dict.fromkeys(notes)),
    )


def _left_ranks_idle(record: Record) -> bool:
    """A zero among the script's own shares is meant, as long as two ranks work."""
    for step in record.steps:
        working = sum(share * step.rows >= 1 for share in step.shares)
        if working < (2 if record.has_fixed_shares else len(step.shares)):
            return True
    return False


def _first(gaps: Sequence[Gap]) -> Place | None:
    return Place(gaps[0].trainer, gaps[0].step, gaps[0].name) if gaps else None


def _rows(ours: Sequence[Record], theirs: Sequence[Record], gaps: Sequence[Gap]) -> tuple[StepRow, ...]:
    rows = []
    for trainer, (alone, other) in enumerate(zip(ours, theirs, strict=False)):
        for number, (a, b) in enumerate(zip(alone.steps, other.steps, strict=False), start=1):
            here = [gap for gap in gaps if (gap.trainer, gap.step) == (trainer, number) and gap.is_of_tensor]
            largest, name = max(((gap.largest, gap.name) for gap in here if gap.largest), default=(0.0, ""))
            rows.append(StepRow(trainer, number, b.layout, tuple(b.shares), a.loss, b.loss, largest, name))
    return tuple(rows)


_PURPOSES = {
    "alone": "alone",
    "fleet": "on {ranks} ranks",
    "spread": "on {ranks} ranks, with a share for each",
    "nudged": "alone again, to see what rounding does",
}


def verify_script(
    program: Sequence[str], orders: WatchOrders, devices: Sequence[str], backend: str | None, debug: bool = False
) -> Verdict:
    """`program` is the script and its arguments. Alone, it runs on the first of `devices`."""
    with tempfile.TemporaryDirectory(prefix="oddfleet-verify-") as scratch:

        def launch(orders: WatchOrders) -> tuple[WatchedRun, str]:
            print(f"Running {program[0]} {_PURPOSES[orders.role].format(ranks=orders.ranks)}.", file=sys.stderr)
            folder = Path(scratch, orders.role)
            folder.mkdir()
            arguments = [str(folder), json.dumps(dataclasses.asdict(orders)), *program]
            outcome = run_local(
                ["-m", "oddfleet.tools.verify.rank", *arguments], devices[: orders.ranks], backend=backend
            )
            if outcome.status and not outcome.failure:
                sys.exit(outcome.status)  # Stopped by a signal.
            return WatchedRun(folder), outcome.failure.describe(debug) if outcome.failure else ""

        return verify(launch, orders)
