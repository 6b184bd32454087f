"""A run as a report sees it, and reading runs from their folders. A damaged file costs only what it held."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple, TypeVar

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Fleet
from oddfleet.config.plan import Plan
from oddfleet.config.units import format_bandwidth, format_bytes, format_seconds
from oddfleet.report.history import RunHistory, merged, number
from oddfleet.system.disk import FileIdentity

T = TypeVar("T")

METRICS = "metrics.jsonl"
REPORT = "report.html"


@dataclass(frozen=True)
class RecordedRun:
    name: str
    history: RunHistory
    plan: Plan | None = None
    fleet: Fleet | None = None
    settings: str = ""
    """The text of `config.toml`."""
    problems: Sequence[str] = ()
    """What could not be read."""

    @property
    def ranks(self) -> int:
        by_rank = self.history.typical.by_rank.get("seconds", ())
        return len(by_rank or (self.plan and self.plan.shares) or (self.fleet and self.fleet.devices) or [0])

    @property
    def sync(self) -> str:
        return str(self.history.start.get("sync", ""))

    @property
    def loss(self) -> float | None:
        """The mean of the last twentieth of the steps."""
        buckets = self.history.buckets
        return merged(buckets[-max(len(buckets) // 20, 1) :]).mean("loss")

    @property
    def eval_loss(self) -> float | None:
        return next(reversed(self.history.evaluations.get("eval_loss", {}).values()), None)

    @property
    def skipped(self) -> int:
        return sum(bucket.skipped for bucket in self.history.buckets)

    @property
    def predicted_seconds(self) -> float | None:
        """The mean over the steps, since a plan's prediction follows the devices' speeds."""
        stretch = self.history.typical
        if stretch.predicted_steps:
            return stretch.predicted_seconds / stretch.predicted_steps
        return number(self.plan.predicted_seconds) if self.plan else None

    def per_step(self, name: str) -> float | None:
        """The main rank's mean, such as of `seconds` or `bytes_sent`."""
        stretch = self.history.typical
        return stretch.own[name] / stretch.steps if stretch.steps else None

    def device(self, rank: int) -> str:
        """Such as `cuda:0 on box`."""
        if self.plan and rank < len(self.plan.devices):
            return self.plan.devices[rank]
        devices = self.fleet.devices if self.fleet else ()
        return f"{devices[rank].device} on {devices[rank].host}" if rank < len(devices) else ""


def read_runs(folders: Iterable[Path]) -> list[RecordedRun]:
    """Each is a run's folder, or holds some. Runs are named by as much of their paths as tells them apart."""
    found = list(dict.fromkeys(Path(os.path.abspath(run)) for each in folders for run in _runs_in(each)))  # noqa: PTH100
    depth = 1
    while len({folder.parts[-depth:] for folder in found}) < len(found):
        depth += 1
    return [replace(read_run(folder), name=str(Path(*folder.parts[-depth:]))) for folder in found]


def read_run(folder: Path) -> RecordedRun:
    problems: list[str] = []

    def read(name: str, reader: Callable[[Path], T]) -> T | None:
        try:
            return reader(folder / name) if (folder / name).exists() else None
        except (Error, OSError) as error:
            problems.append(f"{name} is left out: {getattr(error, 'strerror', None) or error}")
            return None

    _check_version(folder / "run.json")
    history, unread = _read_metrics(folder / METRICS)
    if unread:
        lines = f"{len(unread):,} lines, from line {unread[0]:,}," if len(unread) > 1 else f"Line {unread[0]:,}"
        problems.append(
            f"{lines} of {METRICS} {'are' if len(unread) > 1 else 'is'} cut short or damaged, and left out."
        )
    plan = read("plan.json", lambda path: stored.from_json(Plan, path.read_bytes(), "plan", 1, path.name))
    fleet = read("fleet.json", lambda path: stored.from_json(Fleet, path.read_bytes(), "fleet", 1, path.name))
    return RecordedRun(name_of(folder), history, plan, fleet, read_settings(folder), problems)


def name_of(folder: Path) -> str:
    return Path(os.path.abspath(folder)).name  # noqa: PTH100  # A link keeps its own name.


def read_settings(folder: Path) -> str:
    try:
        return (folder / "config.toml").read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _runs_in(folder: Path) -> list[Path]:
    advice = "Name the folder that you gave to run_dir or to --out."
    try:
        if not folder.is_dir():
            raise Error(
                f"{folder} is a file. {advice}" if folder.exists() else f"There is no folder {folder}. {advice}"
            )
        if (folder / METRICS).exists():
            return [folder]
        if inner := sorted(path.parent for path in folder.glob(f"*/{METRICS}")):
            return inner
    except OSError as error:
        raise Error(f"Can't read {folder}: {error.strerror}. {advice}") from None
    raise Error(f"{folder} holds no {METRICS}, nor does any folder in it, so no run has begun there. {advice}")


def _check_version(path: Path) -> None:
    """The lines of a later format might be misread. If the file is only damaged, they can still be shown."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        text = path.read_bytes()
        if json.loads(text)["version"] > 1:
            stored.from_json(FileIdentity, text, "run", 1, str(path))


def _read_metrics(path: Path) -> tuple[RunHistory, list[int]]:
    """With the numbers of the lines that could not be read."""
    history = RunHistory()
    unread = []
    try:
        with path.open("rb") as file:
            for count, text in enumerate(file, 1):
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    line = None
                if isinstance(line, dict) and number(line.get("step")) is not None:
                    history.add(line)
                elif text.strip():
                    unread.append(count)
    except OSError as error:
        raise Error(f"Can't read {path}: {error.strerror}. Check its permissions, or name another run.") from None
    return history, unread


# How each rank spends a step, and the sentence on what limits the run.
#
# A rank that is blocked can't tell whether it waits for the link or for another rank. But a slow rank holds up only the
# others, and a slow link holds up all. So the wait that all ranks have in common counts as sending, as far as their
# bytes and messages need that long on the probed links. The rest is waiting.

_TELLING = 0.2  # A loss of this part of the time counts as the limit.


class RankTime(NamedTuple):
    """Seconds a step."""

    computing: float
    sending: float
    waiting: float
    between_steps: float


def rank_times(run: RecordedRun) -> list[RankTime]:
    """Only the main rank's, where the others' are not on record."""
    stretch = run.history.typical
    if stretch.rank_steps:
        steps = stretch.rank_steps
        sums = stretch.by_rank
        common = stretch.common_wait_seconds
    elif stretch.steps:
        steps = stretch.steps
        sums = {k: [v] for k, v in stretch.own.items()}
        common = stretch.own["wait_seconds"]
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


def verdict(run: RecordedRun) -> str:
    buckets = run.history.buckets
    times = rank_times(run)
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
    loop = max(time.between_steps for time in working.values())
    imbalance = fmean(t.waiting for t in working.values())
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


def _rank(run: RecordedRun, rank: int) -> str:
    device = run.device(rank)
    return f"rank {rank} ({device})" if device else f"rank {rank}"


def _of_computing(run: RecordedRun, part: float, working: int, known: int) -> str:
    if known < run.ranks:
        who = "rank 0, the only one on record, computes"
    elif working == 1:
        who = "its one device computes" if known == 1 else "the one rank that has work computes"
    else:
        who = "the ranks compute" if working == known else f"the {working} ranks that have work compute"
    gain = "a faster device" if working < known else "faster or more devices"
    return f"Computing limits this run: {who} for {part:.0%} of the time, so {gain} would help most."


def _of_the_loop(run: RecordedRun, times: dict[int, RankTime], period: float) -> str:
    rank = max(times, key=lambda rank: times[rank].between_steps)
    gaps = run.history.typical.gaps
    rare = gaps and median(gaps) < fmean(gaps) / 4 and fmean(gaps) > times[rank].between_steps / 2
    cause = "in a few long pauses, such as to evaluate or save" if rare else "loading data or in the training loop"
    part = min(times[rank].between_steps / period, 1)
    return f"The time between steps limits this run: {_rank(run, rank)} spends {part:.0%} of its time {cause}."


def _of_the_link(run: RecordedRun, part: float) -> str:
    stretch = run.history.typical
    rate = slowest_link(run.fleet)
    sent = max(stretch.by_rank["bytes_sent"]) / stretch.rank_steps if stretch.rank_steps else 0
    traffic = f"{format_bytes(sent)} a step" + (f" over {format_bandwidth(rate)}" if rate else "")
    if rate and sent / rate < part * (run.per_step("seconds") or 0) / 4:
        cure = "which is the cost of each message more than of its bytes, so larger batches would help"
    else:
        cure = f"so a faster link or {'a lossy sync' if run.sync == 'exact' else 'less traffic'} would help"
    return f"The network limits this run: sending {traffic} takes {part:.0%} of the time, {cure}."


def _of_a_slow_rank(run: RecordedRun, times: dict[int, RankTime], period: float) -> str:
    rank = min(times, key=lambda rank: times[rank].waiting)
    others = [time.waiting for other, time in times.items() if other != rank] or [0]
    return (
        f"One rank limits this run: {_rank(run, rank)} computes for {format_seconds(times[rank].computing)} a step, "
        f"and the other{'s wait' if len(others) > 1 else ' waits'} for {fmean(others) / period:.0%} of the time, "
        "so it needs a smaller share."
    )


def _of_turns(run: RecordedRun, part: float) -> str:
    if run.plan and run.plan.layout == "pipeline":
        return (
            f"The pipeline's bubble limits this run: even the busiest stage waits for {part:.0%} of the time, "
            "so more microbatches or a larger batch would help."
        )
    return (
        f"Uneven timing limits this run: the ranks hold each other up by turns, and each waits for at least "
        f"{part:.0%} of the time, as when devices are busy with other work or steps are very short."
    )
