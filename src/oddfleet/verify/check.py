"""Which runs a verdict needs, and what follows from them. Starting them is the caller's business."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from oddfleet.spec.errors import Error
from oddfleet.verify.causes import has_other_data, likely_causes
from oddfleet.verify.compare import Gap, beyond_rounding, gaps_between
from oddfleet.verify.record import Orders, Record, Run
from oddfleet.verify.verdict import Check, Place, Row, Verdict

Launch = Callable[[Orders], tuple[Run, str]]
"""Runs the script. Returns what it recorded, and its failure, if any."""


def verify(launch: Launch, orders: Orders) -> Verdict:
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


def _check(alone: Run, run: Run, failure: str, ranks: int, noise: Callable[[], list[Gap]]) -> Check:
    ours, by_rank = alone.records(), [run.records(rank) for rank in range(ranks)]
    gaps, notes = gaps_between(alone, run), []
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
    notes += [f"Warning: {text}" for record in by_rank[0] for text in record.warnings]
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


def _rows(ours: Sequence[Record], theirs: Sequence[Record], gaps: Sequence[Gap]) -> tuple[Row, ...]:
    rows = []
    for trainer, (alone, other) in enumerate(zip(ours, theirs, strict=False)):
        for number, (a, b) in enumerate(zip(alone.steps, other.steps, strict=False), start=1):
            here = [gap for gap in gaps if (gap.trainer, gap.step) == (trainer, number) and gap.is_of_tensor]
            largest, name = max(((gap.largest, gap.name) for gap in here if gap.largest), default=(0.0, ""))
            rows.append(Row(trainer, number, b.layout, tuple(b.shares), a.loss, b.loss, largest, name))
    return tuple(rows)
