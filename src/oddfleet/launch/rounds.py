"""An elastic run is a series of rounds, each on a fixed set of machines. Here is what ends one, and what follows.

Nothing here touches a process, so `--join` and Ray decide alike.
"""

import math
import os
import re
import secrets
import signal
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from oddfleet.launch.failure import Failure, first_cause, from_exception
from oddfleet.spec.errors import Error, MismatchError, PeerError

ROUND_VARIABLE = "ODDFLEET_ROUND"
DEFAULT_RESTARTS = 10
GATHER_SECONDS = 600.0  # For the least number of machines to be there.
_SILENCE_VARIABLE = "ODDFLEET_SILENCE_SECONDS"
_SAVE_SECONDS = 900.0
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_STOPPED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class Limits:
    least: int
    most: int
    restarts: int
    silence_seconds: float
    """After which a machine counts as lost."""


def read_limits(nodes: int | str | None, restarts: int | None) -> Limits:
    match = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", "1:999999999" if nodes is None else str(nodes))
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise Error(f"--nodes is {nodes}. Give the least and the most machines, as in 2:4, or one number for both.")
    if restarts is not None and restarts < 0:
        raise Error(f"--max-restarts must be 0 or more, not {restarts}.")
    silence = os.environ.get(_SILENCE_VARIABLE) or "10"
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?", silence) or float(silence) < 1:
        raise Error(f"{_SILENCE_VARIABLE} is {silence!r}. Set it to 1 or more seconds, or unset it.")
    restarts = DEFAULT_RESTARTS if restarts is None else restarts
    return Limits(int(match[1]), int(match[2] or match[1]), restarts, float(silence))


def name_run() -> str:
    """Two jobs that begin in the same second must not pass for one."""
    return time.strftime("%Y%m%d-%H%M%S.") + secrets.token_hex(3)


@dataclass(frozen=True)
class Round:
    run: str
    """When the run began, which names it in all its rounds."""
    number: int
    hosts: list[str]
    devices: list[list[str]]
    """Of each machine's ranks. The first machine has the main rank."""
    address: str
    port: int
    """With `address`, where the first machine hosts the ranks' store."""
    newcomers: list[int] = field(default_factory=list)
    """The machines that join a run that has begun."""

    def ranks_of(self, machine: int) -> range:
        first = sum(map(len, self.devices[:machine]))
        return range(first, first + len(self.devices[machine]))

    def failure_to_connect(self, machine: int, message: str) -> Failure:
        """Among machines that have all worked together, the network has only faltered, which is worth a restart."""
        if self.number and not self.newcomers:
            return from_exception(PeerError(message))
        return from_exception(MismatchError(message, self.ranks_of(machine)))

    def __str__(self) -> str:
        machines = (f"{host} ({', '.join(devices)})" for host, devices in zip(self.hosts, self.devices, strict=True))
        return f"{'Restarting' if self.number else 'Starting'} on {', '.join(machines)}."


@dataclass(frozen=True)
class Report:
    """How one machine's ranks are doing."""

    running: bool = True
    finished: bool = False
    """Whether any has exited with status 0."""
    failure: Failure | None = None
    stopping: str = ""
    """Why they were asked to save and exit, if they were."""


@dataclass(frozen=True)
class Verdict:
    """Another round follows if there is a `reason`. Otherwise the run has ended, with or without a `failure`."""

    reason: str = ""
    restarts: int = 0
    """So far, without those that were asked for."""
    failure: Failure | None = None
    turned_away: list[int] = field(default_factory=list)
    """The machines that end with the `failure`, while the others go on."""


@dataclass
class Referee:
    round: Round
    limits: Limits
    restarts: int
    _stopping_since: float = math.inf
    _failing_since: float = math.inf

    def judge(self, reports: Sequence[Report], silent: Collection[int], now: float) -> Verdict | None:
        """None while the round goes on. Of the `silent` machines, the reports are the last that were heard."""
        cause = first_cause(report.failure for report in reports if report.failure)
        stopping = next((report.stopping for report in reports if report.stopping), "")
        # A loss can surface as any error at all. One that is the user's will come again in the next round.
        if lost := [self.round.hosts[index] for index in sorted(silent) if not _has_succeeded(reports[index])]:
            return self._retry(Failure(None, 1, f"{' and '.join(lost)} stopped answering.", now))
        if stopping:
            self._stopping_since = min(self._stopping_since, now)
        if cause and not _has_saved(cause):
            self._failing_since = min(self._failing_since, now)
        # After a failure, time enough for a machine that caused it to be missed.
        deadline = min(self._stopping_since + _SAVE_SECONDS, self._failing_since + 1.2 * self.limits.silence_seconds)
        if any(report.running for report in reports) and now < deadline:
            return None
        if cause and _is_mistake(cause):
            return self._turn_away(self._misfits(reports, cause), cause)
        if stopping:
            return Verdict(stopping, self.restarts)
        if cause and cause.secondary and any(report.finished for report in reports):
            hint = "Another rank had finished by then. Make every call on every rank."
            return Verdict(failure=_with_hint(cause, hint))
        return self._retry(cause) if cause else Verdict()

    def _misfits(self, reports: Sequence[Report], cause: Failure) -> list[int]:
        """The machines without which the run may go on. If the mistake was not theirs, it comes again without them."""
        if any(report.finished for report in reports):
            return []
        failures = {machine: report.failure for machine, report in enumerate(reports) if report.failure}
        ranks = {rank for failure in failures.values() for rank in failure.misfits or ()}
        named = [machine for machine in range(len(reports)) if ranks.intersection(self.round.ranks_of(machine))]
        if named and 0 not in named:
            return named
        if cause.misfits is not None:
            return self.round.newcomers
        mistaken = [machine for machine, failure in failures.items() if _is_mistake(failure)]
        return mistaken if set(mistaken) <= set(self.round.newcomers) else []

    def _turn_away(self, machines: list[int], cause: Failure) -> Verdict:
        # A run that has begun waits for more machines. At the start the user is watching, and wants to hear of it.
        cannot_begin = self.round.number == 0 and len(self.round.hosts) - len(machines) < self.limits.least
        if not machines or 0 in machines or cannot_begin:
            return Verdict(failure=cause)
        hosts = " and ".join(self.round.hosts[machine] for machine in machines)
        return Verdict(f"Turned away {hosts}: {cause.message}", self.restarts, cause, machines)

    def _retry(self, cause: Failure) -> Verdict:
        if self.restarts < self.limits.restarts:
            return Verdict(f"Rank {cause.rank}: " * (cause.rank is not None) + cause.message, self.restarts + 1)
        hint = f"The run has used its --max-restarts of {self.limits.restarts}. Start it again to resume."
        return Verdict(failure=_with_hint(cause, hint))


def _has_succeeded(report: Report) -> bool:
    return not report.running and report.failure is None


def _is_mistake(failure: Failure) -> bool:
    return not (failure.secondary or failure.signal in _FROM_OUTSIDE or failure.status == _STOPPED)


def _has_saved(failure: Failure) -> bool:
    """Such a rank has left in good order, and others may take long to follow."""
    return failure.status == _STOPPED and not failure.signal


def _with_hint(cause: Failure, hint: str) -> Failure:
    return replace(
        cause, message=f"{cause.message}\n{hint}", traceback=cause.traceback and f"{cause.traceback}{hint}\n"
    )
