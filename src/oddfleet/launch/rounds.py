"""An elastic run is a series of rounds, each on a fixed set of machines. Here is what ends one, and what follows.

Nothing here touches a process, so `--join` and Ray decide alike.
"""

import contextlib
import math
import os
import re
import secrets
import signal
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from oddfleet.config.errors import Error, MismatchError, PeerError
from oddfleet.launch.endpoint import RanksStore
from oddfleet.launch.failure import (
    MAILBOX_VARIABLE,
    Failure,
    collect,
    first_cause,
    from_exception,
    from_exit,
    mailbox_address,
)
from oddfleet.launch.fork_server import ForkServer
from oddfleet.launch.local import rank_variables, share_cores
from oddfleet.launch.reaper import start_reaper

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
class RoundVerdict:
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

    def judge(self, reports: Sequence[Report], silent: Collection[int], now: float) -> RoundVerdict | None:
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
            return RoundVerdict(stopping, self.restarts)
        if cause and cause.secondary and any(report.finished for report in reports):
            hint = "Another rank had finished by then. Make every call on every rank."
            return RoundVerdict(failure=_with_hint(cause, hint))
        return self._retry(cause) if cause else RoundVerdict()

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

    def _turn_away(self, machines: list[int], cause: Failure) -> RoundVerdict:
        # A run that has begun waits for more machines. At the start the user is watching, and wants to hear of it.
        cannot_begin = self.round.number == 0 and len(self.round.hosts) - len(machines) < self.limits.least
        if not machines or 0 in machines or cannot_begin:
            return RoundVerdict(failure=cause)
        hosts = " and ".join(self.round.hosts[machine] for machine in machines)
        return RoundVerdict(f"Turned away {hosts}: {cause.message}", self.restarts, cause, machines)

    def _retry(self, cause: Failure) -> RoundVerdict:
        if self.restarts < self.limits.restarts:
            return RoundVerdict(f"Rank {cause.rank}: " * (cause.rank is not None) + cause.message, self.restarts + 1)
        hint = f"The run has used its --max-restarts of {self.limits.restarts}. Start it again to resume."
        return RoundVerdict(failure=_with_hint(cause, hint))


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


_MEMORY = "/dev/shm"


class Machine:
    """One machine's part of an elastic run: in each round it starts its ranks, reports on them, and ends them."""

    def __init__(self, forks: ForkServer, program: Sequence[str], cores: int, backend: str | None) -> None:
        self._forks = forks
        self._program = program
        self._cores = cores
        self._backend = backend
        self._round = contextlib.ExitStack()
        self._ranks: dict[int, int] = {}
        """By process id. So are the next two."""
        self._returncodes: dict[int, int] = {}
        self._failures: dict[int, Failure] = {}
        self._stopping = ""

    def host_store(self, address: str) -> int:
        """For the next round, in which this is the first machine. Returns the port."""
        store = self._round.enter_context(RanksStore(address))
        store.serve()
        return store.port

    def start(self, round_: Round, index: int, network: Mapping[str, str]) -> None:
        """`network` has the variables by which the ranks find their store and their interface."""
        # With the mailbox on a full disk, a rank that has merely lost a peer would seem to have failed.
        reaper = self._round.enter_context(start_reaper(_MEMORY if os.access(_MEMORY, os.W_OK) else None))
        self._mailbox = reaper.folder
        devices = round_.devices[index]
        first = round_.ranks_of(index).start
        shared = {
            MAILBOX_VARIABLE: mailbox_address(reaper.folder, self._forks.pid),
            ROUND_VARIABLE: round_.number,
            "TORCHELASTIC_RESTART_COUNT": round_.number,
            "TORCHELASTIC_RUN_ID": round_.run,
            "WORLD_SIZE": sum(map(len, round_.devices)),
            "LOCAL_WORLD_SIZE": len(devices),
            "GROUP_RANK": index,
            "GROUP_WORLD_SIZE": len(round_.devices),
            **network,
        }
        for local, (device, threads) in enumerate(zip(devices, share_cores(devices, self._cores), strict=True)):
            own = {"RANK": first + local, "LOCAL_RANK": local, **rank_variables(device, self._backend)}
            env = {**shared, **own, "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or threads}
            request = {"program": list(self._program), "env": {name: str(value) for name, value in env.items()}}
            pid = self._forks.fork(request, process_group=reaper.group)
            self._ranks[pid] = first + local

    def report(self) -> Report:
        self._returncodes |= self._forks.reap()  # First, since a rank hands over before it exits.
        for pid, rank in self._ranks.items():
            if pid in self._failures:
                continue
            if told := collect(self._mailbox, pid):
                self._failures[pid] = replace(told, rank=rank)
            elif returncode := self._returncodes.get(pid):
                self._failures[pid] = from_exit(rank, returncode)
        finished = any(self._returncodes.get(pid) == 0 for pid in self._ranks)
        return Report(bool(self._running()), finished, first_cause(self._failures.values()), self._stopping)

    def stop(self, reason: str) -> None:
        """Ask the ranks, once, to save and exit."""
        if not self._stopping and self._running():
            self._stopping = reason
            self._signal(signal.SIGTERM)

    def end(self) -> None:
        """Leave nothing of the round."""
        self._signal(signal.SIGKILL)
        self._round.close()
        self._ranks = {}
        self._returncodes = {}
        self._failures = {}
        self._stopping = ""

    def _running(self) -> list[int]:
        return [pid for pid in self._ranks if pid not in self._returncodes]

    def _signal(self, number: signal.Signals) -> None:
        for pid in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
