"""`--join`: this machine takes part in round after round, until the run ends or the machine leaves it.

torchrun's rendezvous forms the rounds. Its agent would retry a mistake in the user's code and kill ranks that are
saving, so here the machines post their reports, and all follow the first verdict that one of them reaches.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddfleet.launch.endpoint import Endpoint, is_loopback, own_interfaces, shared_address
from oddfleet.launch.failure import Failure
from oddfleet.launch.forks import Forks
from oddfleet.launch.local import usable_cores
from oddfleet.launch.machine import Machine
from oddfleet.launch.rounds import Limits, Referee, Report, Round, Verdict, name_run
from oddfleet.launch.supervise import Interruption, Outcome, announce, catching_signals
from oddfleet.spec.errors import Error, PeerError
from oddfleet.spec.version import __version__

if TYPE_CHECKING:
    from oddfleet.launch.rendezvous import Board, Rendezvous

_POLL_SECONDS = 0.2
_FAREWELL_SECONDS = 5.0  # For the others to read the verdict, before its host leaves.


@dataclass(frozen=True)
class _Member:
    """What a machine says of itself as a round begins."""

    host: str
    devices: list[str]
    is_host: bool
    route: tuple[str, str] | None
    interfaces: list[str]
    terms: str
    """What all must agree on."""
    run: str = field(default_factory=name_run)
    rounds: int = 0
    restarts: int = 0


class _Left(Exception):
    """A signal came while no rank was running."""


def run_joined(
    program: Sequence[str],
    choose_devices: Callable[[], list[str]],
    where: Endpoint | Path,
    limits: Limits,
    backend: str | None,
) -> Outcome:
    """Runs `program` as `run_local` does, with other machines' ranks. Threads may be left in the store's calls."""
    with contextlib.closing(Forks()) as forks:  # First, so that it imports torch while this process does.
        from oddfleet.launch.rendezvous import Ended, Rendezvous

        devices, rendezvous = choose_devices(), Rendezvous(where, limits)
        terms = f"oddfleet {__version__}, --nodes {limits.least}:{limits.most} and --max-restarts {limits.restarts}"
        interfaces = [] if rendezvous.route else own_interfaces()
        me = _Member(socket.gethostname(), devices, rendezvous.is_host, rendezvous.route, interfaces, terms)
        forks.reap()  # Waits for its imports, during which this machine would seem lost.
        with catching_signals() as interruption:
            agent = _Agent(rendezvous, Machine(forks, program, len(usable_cores()), backend), limits, me, interruption)
            announce(f"Waiting at {where} for {limits.least} or more machines.")
            try:
                return agent.run()
            except Ended:
                announce("The run has ended on the other machines.")
                return Outcome(0)
            except (_Left, PeerError):
                if interruption.number is None:
                    raise
                return Outcome(128 + interruption.number)


@dataclass
class _Agent:
    rendezvous: "Rendezvous"
    machine: Machine
    limits: Limits
    me: _Member
    interruption: Interruption

    def run(self) -> Outcome:
        while True:
            board = self.rendezvous.gather(self._check_signals)
            try:
                if (verdict := self._take_part(board)) is None:
                    continue
            finally:
                self.machine.end()
            if not verdict.reason:
                self.rendezvous.close()
            if not verdict.reason or self.interruption.number:
                self._take_leave(board)
            else:
                board.post("farewell", None)
            if not verdict.reason:
                return Outcome(verdict.failure.status if verdict.failure else 0, verdict.failure)
            self._check_signals()
            announce(verdict.reason)
            self.me = replace(self.me, restarts=verdict.restarts)

    def _check_signals(self) -> None:
        if self.interruption.number:
            raise _Left

    def _take_leave(self, board: "Board") -> None:
        with contextlib.suppress(PeerError):  # The host may have left first.
            board.post("farewell", None)
            if self.me.is_host:
                board.read("farewell", _FAREWELL_SECONDS)
                time.sleep(3 * _POLL_SECONDS)  # For those that wait for a place.

    def _take_part(self, board: "Board") -> Verdict | None:
        """None if a machine was lost before any rank started."""
        board.post("report", [0, asdict(Report())])
        board.post("member", asdict(self.me))
        if (entries := board.read("member", self.limits.silence_seconds)) is None:
            return None
        if odd := next((entry for entry in entries if entry["terms"] != self.me.terms), None):
            self._take_leave(board)
            if self.me.rounds:  # A newcomer's mistake must not end the run.
                return None
            raise Error(f"{odd['host']} has {odd['terms']}, but {self.me.host} has {self.me.terms}. Make them alike.")
        # The main rank, which shows the progress and has the whole run folder, stays where it is.
        order = sorted(range(board.size), key=lambda place: (not entries[place]["is_host"], -entries[place]["rounds"]))
        members = [_Member(**entries[place]) for place in order]
        address, eldest = _main_address(members), max(members, key=lambda member: member.rounds)
        if board.place == order[0]:
            board.post("port", self.machine.host_store(address))
        if (ports := board.read("port", self.limits.silence_seconds, order[:1])) is None:
            return None
        hosts, devices = [member.host for member in members], [member.devices for member in members]
        round_ = Round(eldest.run, eldest.rounds, hosts, devices, address, ports[0])
        self.me = replace(self.me, run=eldest.run, rounds=eldest.rounds + 1)
        announce(str(round_))
        self.machine.start(round_, order.index(board.place))
        referee = Referee([entry["host"] for entry in entries], self.limits, max(each.restarts for each in members))
        return self._watch(board, referee)

    def _watch(self, board: "Board", referee: Referee) -> Verdict:
        posted, posted_at = Report(), -math.inf
        beats, heard_at = [0.0] * board.size, [time.monotonic()] * board.size
        while not self.interruption.repeated:
            if (own := self.machine.report()) != posted or time.monotonic() > posted_at + _beat_seconds(self.limits):
                posted, posted_at = own, time.monotonic()
                board.post("report", [posted_at, asdict(own)])
            entries, now = board.read("report") or [], time.monotonic()
            for place, (beat, _) in enumerate(entries):
                if beat != beats[place]:
                    beats[place], heard_at[place] = beat, now
            reports = [Report(**_with_failure(fields)) for _, fields in entries]
            silent = [place for place, heard in enumerate(heard_at) if now > heard + self.limits.silence_seconds]
            proposal = referee.judge(reports, silent, now)
            if decided := board.decide("verdict", proposal and asdict(proposal)):
                return Verdict(**_with_failure(decided))
            if reason := self._reason_to_stop(reports):
                self.machine.stop(reason)
            time.sleep(_POLL_SECONDS)
        raise _Left

    def _reason_to_stop(self, reports: Sequence[Report]) -> str:
        if self.interruption.number:
            return f"{self.me.host} has left."
        if reason := next((report.stopping for report in reports if report.stopping), ""):
            return reason
        has_room = len(reports) < self.limits.most and not any(each.finished or each.failure for each in reports)
        return "A machine has come." if has_room and self.rendezvous.has_newcomers() else ""


def _beat_seconds(limits: Limits) -> float:
    return limits.silence_seconds / 10


def _main_address(members: Sequence[_Member]) -> str:
    """Where the others reach the first."""
    if not (routes := [member.route for member in members if member.route]):
        return shared_address([member.interfaces for member in members])
    # A host that reaches itself over loopback learns its address from those who called it.
    addresses = [routes[0][0], *(to for _, to in routes)]
    return next((address for address in addresses if not is_loopback(address)), addresses[0])


def _with_failure(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"failure": fields["failure"] and Failure(**fields["failure"])}
