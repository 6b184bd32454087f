"""A run as a report sees it, and reading runs from their folders. A damaged file costs only what it held."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from oddfleet.report.history import History, merged, number
from oddfleet.spec import stored
from oddfleet.spec.disk import Identity
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.plan import Plan

T = TypeVar("T")

METRICS, REPORT = "metrics.jsonl", "report.html"


@dataclass(frozen=True)
class Run:
    name: str
    history: History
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
        if (stretch := self.history.typical).predicted_steps:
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


def read_runs(folders: Iterable[Path]) -> list[Run]:
    """Each is a run's folder, or holds some. Runs are named by as much of their paths as tells them apart."""
    found = list(dict.fromkeys(Path(os.path.abspath(run)) for each in folders for run in _runs_in(each)))  # noqa: PTH100
    depth = 1
    while len({folder.parts[-depth:] for folder in found}) < len(found):
        depth += 1
    return [replace(read_run(folder), name=str(Path(*folder.parts[-depth:]))) for folder in found]


def read_run(folder: Path) -> Run:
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
    return Run(name_of(folder), history, plan, fleet, read_settings(folder), problems)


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
        if json.loads(text := path.read_bytes())["version"] > 1:
            stored.from_json(Identity, text, "run", 1, str(path))


def _read_metrics(path: Path) -> tuple[History, list[int]]:
    """With the numbers of the lines that could not be read."""
    history, unread = History(), []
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
