"""How each rank spends a step, and the sentence on what limits the run.

A rank that is blocked can't tell whether it waits for the link or for another rank. But a slow rank holds up only the
others, and a slow link holds up all. So the wait that all ranks have in common counts as sending, as far as their
bytes and messages need that long on the probed links. The rest is waiting.
"""

from statistics import fmean, median
from typing import NamedTuple

from oddfleet.report.history import merged
from oddfleet.report.run import Run
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.text import format_bandwidth, format_bytes, format_seconds

_TELLING = 0.2  # A loss of this part of the time counts as the limit.


class RankTime(NamedTuple):
    """Seconds a step."""

    computing: float
    sending: float
    waiting: float
    between_steps: float


def rank_times(run: Run) -> list[RankTime]:
    """Only the main rank's, where the others' are not on record."""
    stretch = run.history.typical
    if stretch.rank_steps:
        steps, sums, common = stretch.rank_steps, stretch.by_rank, stretch.common_wait_seconds
    elif stretch.steps:
        steps, sums, common = stretch.steps, {k: [v] for k, v in stretch.own.items()}, stretch.own["wait_seconds"]
    else:
        return []
    on_link = max(min(common, _link_seconds(run.fleet, max(sums["bytes_sent"]), max(sums["messages_sent"]))), 0)
    times = []
    for rank, seconds in enumerate(sums["seconds"]):
        packing = sums["sync_seconds"][rank] if run.ranks > 1 else 0
        waited = sums["wait_seconds"][rank] if run.ranks > 1 else 0
        blocked = min(on_link, waited)
        parts = max(seconds - packing - waited, 0), packing + blocked, waited - blocked, sums["between_seconds"][rank]
        times.append(RankTime(*(part / steps for part in parts)))
    return times if any(map(sum, times)) else []


def verdict(run: Run) -> str:
    buckets, times = run.history.buckets, rank_times(run)
    if not buckets:
        return "This run has not finished a step."
    late = merged(buckets[len(buckets) * 3 // 4 :])
    if late.skipped > late.steps / 2:
        last = f"{late.skipped:,} of its last {late.steps:,} batches" if late.steps > 1 else "its last batch"
        return f"This run no longer learns: it skipped {last} for a loss or gradient that is not finite."
    if not times:
        return "This run's times are not on record, so what limits it is not known."

    shares = run.plan.shares if run.plan and len(run.plan.shares) == len(times) else ()
    working = {rank: time for rank, time in enumerate(times) if not any(shares) or shares[rank]}
    period = fmean(map(sum, working.values())) or max(map(sum, times))
    computing = fmean(time.computing for time in working.values()) / period
    bubble = min(time.waiting for time in working.values())
    loop, imbalance = max(time.between_steps for time in working.values()), fmean(t.waiting for t in working.values())
    sending = fmean(time.sending for time in working.values())
    is_whole = len(times) >= run.ranks
    if max(loop, *((sending, imbalance - bubble, bubble) if is_whole else [sending + imbalance])) < _TELLING * period:
        return _of_computing(run, computing, len(working), len(times))
    if not is_whole and loop < sending + imbalance:
        return (
            f"The link or another rank limits this run: rank 0, the only one on record, spends "
            f"{(sending + imbalance) / period:.0%} of its time sending and waiting."
        )
    losses = [
        (loop, _of_the_loop(run, working, period)),
        (sending, _of_the_link(run, sending / period)),
        (imbalance - bubble, _of_a_slow_rank(run, working, period)),
        (bubble, _of_turns(run, bubble / period)),
    ]
    return max(losses, key=lambda loss: loss[0])[1]


def slowest_link(fleet: Fleet | None) -> float | None:
    """In bytes a second."""
    return (
        min((link.bytes_per_second for link in fleet.links if link.bytes_per_second > 0), default=None)
        if fleet
        else None
    )


def _link_seconds(fleet: Fleet | None, bytes_sent: float, messages: float) -> float:
    """The most that this traffic should take."""
    if not fleet or not (rate := slowest_link(fleet)):
        return float("inf") if bytes_sent else 0
    rate = min(
        [rate, *(c.bytes_per_second for c in fleet.collectives if c.name == "all_reduce" and c.bytes_per_second)]
    )
    return bytes_sent / rate + messages * max(link.latency_seconds for link in fleet.links)


def _rank(run: Run, rank: int) -> str:
    return f"rank {rank} ({device})" if (device := run.device(rank)) else f"rank {rank}"


def _of_computing(run: Run, part: float, working: int, known: int) -> str:
    if known < run.ranks:
        who = "rank 0, the only one on record, computes"
    elif working == 1:
        who = "its one device computes" if known == 1 else "the one rank that has work computes"
    else:
        who = "the ranks compute" if working == known else f"the {working} ranks that have work compute"
    gain = "a faster device" if working < known else "faster or more devices"
    return f"Computing limits this run: {who} for {part:.0%} of the time, so {gain} would help most."


def _of_the_loop(run: Run, times: dict[int, RankTime], period: float) -> str:
    rank = max(times, key=lambda rank: times[rank].between_steps)
    gaps = run.history.typical.gaps
    rare = gaps and median(gaps) < fmean(gaps) / 4 and fmean(gaps) > times[rank].between_steps / 2
    cause = "in a few long pauses, such as to evaluate or save" if rare else "loading data or in the training loop"
    part = min(times[rank].between_steps / period, 1)
    return f"The time between steps limits this run: {_rank(run, rank)} spends {part:.0%} of its time {cause}."


def _of_the_link(run: Run, part: float) -> str:
    stretch, rate = run.history.typical, slowest_link(run.fleet)
    sent = max(stretch.by_rank["bytes_sent"]) / stretch.rank_steps if stretch.rank_steps else 0
    traffic = f"{format_bytes(sent)} a step" + (f" over {format_bandwidth(rate)}" if rate else "")
    if rate and sent / rate < part * (run.per_step("seconds") or 0) / 4:
        cure = "which is the cost of each message more than of its bytes, so larger batches would help"
    else:
        cure = f"so a faster link or {'a lossy sync' if run.sync == 'exact' else 'less traffic'} would help"
    return f"The network limits this run: sending {traffic} takes {part:.0%} of the time, {cure}."


def _of_a_slow_rank(run: Run, times: dict[int, RankTime], period: float) -> str:
    rank = min(times, key=lambda rank: times[rank].waiting)
    others = [time.waiting for other, time in times.items() if other != rank] or [0]
    return (
        f"One rank limits this run: {_rank(run, rank)} computes for {format_seconds(times[rank].computing)} a step, "
        f"and the other{'s wait' if len(others) > 1 else ' waits'} for {fmean(others) / period:.0%} of the time, "
        "so it needs a smaller share."
    )


def _of_turns(run: Run, part: float) -> str:
    if run.plan and run.plan.layout == "pipeline":
        return (
            f"The pipeline's bubble limits this run: even the busiest stage waits for {part:.0%} of the time, "
            "so more microbatches or a larger batch would help."
        )
    return (
        f"Uneven timing limits this run: the ranks hold each other up by turns, and each waits for at least "
        f"{part:.0%} of the time, as when devices are busy with other work or steps are very short."
    )
