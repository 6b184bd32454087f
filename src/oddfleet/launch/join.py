"""`--join`: this machine takes part in round after round, until the run ends or the machine leaves it.

torchrun's rendezvous forms the rounds. Its agent would retry a mistake in the user's code and kill ranks that are
saving, so here the machines post their reports, and all follow the first verdict that one of them reaches.
Both the rendezvous and the ranks' store stand behind a gate, which only machines with the secret pass.
"""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddfleet.comm.address import LOOPBACK, explain_no_connection, way_to
from oddfleet.config.errors import Error, PeerError
from oddfleet.config.version import __version__
from oddfleet.launch import bootstrap, endpoint
from oddfleet.launch.failure import Failure
from oddfleet.launch.fork_server import ForkServer
from oddfleet.launch.gate import CALL_SECONDS, Gate, Secret, Tunnel, forward
from oddfleet.launch.local import Interruption, LaunchOutcome, announce, catching_signals
from oddfleet.launch.rounds import Limits, Machine, Referee, Report, Round, RoundVerdict, name_run
from oddfleet.system.limits import core_count

if TYPE_CHECKING:
    from oddfleet.launch.rendezvous import Board, ElasticRendezvous

_POLL_SECONDS = 0.2
_FAREWELL_SECONDS = 5.0  # For the others to read the verdict, before its host leaves.


@dataclass(frozen=True)
class Access:
    """Where the machines meet, who may come, and over which networks."""

    where: endpoint.JoinAddress | Path
    secret: Secret | None
    """None for the one in the user's config folder."""
    trusted_network: bool
    aliases: list[str]
    """If this machine may be the host, its further addresses at which the others may call."""


def check_access(where: endpoint.JoinAddress | Path, secret: Secret | None, trusted_network: bool) -> Access:
    """Refuses a network that is not to be used, before anything is sent on it. With a file, each round does that."""
    if isinstance(where, Path):
        return Access(where, secret, trusted_network, [])
    address = endpoint.resolve(where)
    aliases = []
    if endpoint.is_local_name(address) and not endpoint.is_local_name(where.host):
        # Debian resolves a machine's own name to loopback, which says nothing of where the others will call.
        aliases = [interface.partition("/")[0] for interface in endpoint.own_interfaces(trusted_network)]
    for each in [address, *aliases]:
        if way := way_to(each):
            endpoint.check_address(way.address, trusted_network)
    return Access(where, secret, trusted_network, aliases)


@dataclass(frozen=True)
class _Member:
    """What a machine says of itself as a round begins."""

    host: str
    devices: list[str]
    is_host: bool
    route: tuple[str, str] | None
    interfaces: list[str]
    run: str = field(default_factory=name_run)
    rounds: int = 0
    restarts: int = 0


class _Left(Exception):
    """A signal came while no rank was running."""


def run_joined(
    program: Sequence[str],
    choose_devices: Callable[[], list[str]],
    access: Access,
    limits: Limits,
    backend: str | None,
) -> LaunchOutcome:
    """Runs `program` as `run_local` does, with other machines' ranks. Threads may be left in the store's calls."""
    trusted = access.trusted_network
    terms = f"oddfleet {__version__} with --nodes {limits.least}:{limits.most} --max-restarts {limits.restarts}"
    terms += " --trusted-network" if trusted else ""
    with contextlib.closing(
        ForkServer(bootstrap.__name__)
    ) as forks:  # First, so that it imports torch while this process does.
        from oddfleet.launch.rendezvous import ElasticRendezvous, Ended

        devices = choose_devices()
        rendezvous = ElasticRendezvous(access.where, limits, terms, access.secret, access.aliases)
        interfaces = [] if rendezvous.route else endpoint.own_interfaces(trusted)
        me = _Member(socket.gethostname(), devices, rendezvous.is_host, rendezvous.route, interfaces)
        machine = Machine(forks, program, core_count(), backend)
        forks.reap()  # Waits for its imports, during which this machine would seem lost.
        with contextlib.closing(rendezvous), catching_signals() as interruption:
            agent = _Agent(rendezvous, machine, limits, trusted, me, interruption)
            announce(f"Waiting at {access.where} for {limits.least} or more machines.")
            try:
                return agent.run()
            except Ended:
                announce("The run has ended on the other machines.")
                return LaunchOutcome(0)
            except (_Left, PeerError):
                if interruption.number is None:
                    raise
                return LaunchOutcome(128 + interruption.number)


@dataclass
class _Agent:
    rendezvous: "ElasticRendezvous"
    machine: Machine
    limits: Limits
    trusted_network: bool
    me: _Member
    interruption: Interruption

    def run(self) -> LaunchOutcome:
        while True:
            board = self.rendezvous.gather(self._check_signals)
            with contextlib.ExitStack() as round_end:
                round_end.callback(self.machine.end)
                verdict = self._take_part(board, round_end)
            if verdict is None:
                continue
            if not verdict.reason:
                self.rendezvous.end_run()
            if not verdict.reason or self.interruption.number:
                self._take_leave(board)
            else:
                board.post("farewell", None)
            if not verdict.reason or board.place in verdict.turned_away:
                return LaunchOutcome(verdict.failure.status if verdict.failure else 0, verdict.failure)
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

    def _take_part(self, board: "Board", round_end: contextlib.ExitStack) -> RoundVerdict | None:
        """None if a machine was lost before any rank started."""
        silence = self.limits.silence_seconds
        board.post("member", asdict(self.me))
        entries = board.read("member", silence)
        if entries is None:
            return None
        # The main rank, which shows the progress and has the whole run folder, stays where it is.
        order = sorted(range(board.size), key=lambda place: (not entries[place]["is_host"], -entries[place]["rounds"]))
        members = [_Member(**entries[place]) for place in order]
        board.place = order.index(board.place)
        board.post("report", [0, asdict(Report())])

        address = _main_address(members)
        if board.place == 0:
            board.post("port", self._host_store(address, round_end))
        ports = board.read("port", silence, [0])
        if ports is None:
            return None
        round_ = _make_round(members, endpoint.JoinAddress(address, ports[0]))
        referee = Referee(round_, self.limits, max(member.restarts for member in members))

        # No rank starts until every machine has a way to the main one that it may use.
        network = {}
        failure = None
        try:
            network = self._connect(round_, round_end)
        except Error as error:
            failure = round_.failure_to_connect(board.place, str(error))
        board.post("connected", asdict(Report(running=False, failure=failure)))
        answers = board.read("connected", silence + CALL_SECONDS)
        if answers is None:
            return None
        self.me = replace(self.me, run=round_.run, rounds=round_.number + 1)
        if any(answer["failure"] for answer in answers):
            return referee.judge([Report(**_with_failure(answer)) for answer in answers], [], time.monotonic())

        announce(str(round_))
        self.machine.start(round_, board.place, network)
        return self._watch(board, referee)

    def _host_store(self, address: str, round_end: contextlib.ExitStack) -> int:
        """The ranks' store stays on loopback. Returns the port of its gate."""
        store = (LOOPBACK, self.machine.host_store(LOOPBACK))
        listener = endpoint.listen(endpoint.JoinAddress(address, 0))
        if listener is None:
            raise Error(f"The others reach {self.me.host} at {address}, which is not its own. Put all on one VPN.")
        port: int = listener.getsockname()[1]
        gate = Gate([listener], self.rendezvous.secret, forward(lambda: socket.create_connection(store)))
        round_end.callback(gate.close)
        return port

    def _connect(self, round_: Round, round_end: contextlib.ExitStack) -> dict[str, str]:
        """Returns the variables by which this machine's ranks find the store, and each other."""
        variables = endpoint.interface_variables(round_.address, self.trusted_network)
        gate = endpoint.JoinAddress(round_.address, round_.port)
        try:
            tunnel = Tunnel(gate, self.rendezvous.secret)
        except OSError as error:
            # The main machine has just opened that port.
            cause = explain_no_connection(error, gate.port, "Check that no firewall rejects it.")
            raise Error(
                f"{self.me.host} can't reach {round_.hosts[0]} at {gate}: {cause} The ranks' ports differ every time."
            ) from None
        round_end.callback(tunnel.close)
        return endpoint.store_variables(LOOPBACK, tunnel.port) | variables

    def _watch(self, board: "Board", referee: Referee) -> RoundVerdict:
        posted = Report()
        posted_at = -math.inf
        beats = [0.0] * board.size
        heard_at = [time.monotonic()] * board.size
        while not self.interruption.repeated:
            own = self.machine.report()
            if own != posted or time.monotonic() > posted_at + _beat_seconds(self.limits):
                posted = own
                posted_at = time.monotonic()
                board.post("report", [posted_at, asdict(own)])
            entries = board.read("report") or []
            now = time.monotonic()
            for place, (beat, _) in enumerate(entries):
                if beat != beats[place]:
                    beats[place] = beat
                    heard_at[place] = now
            reports = [Report(**_with_failure(fields)) for _, fields in entries]
            silent = [place for place, heard in enumerate(heard_at) if now > heard + self.limits.silence_seconds]
            proposal = referee.judge(reports, silent, now)
            if decided := board.decide("verdict", proposal and asdict(proposal)):
                return RoundVerdict(**_with_failure(decided))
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


def _make_round(members: Sequence[_Member], gate: endpoint.JoinAddress) -> Round:
    eldest = max(members, key=lambda member: member.rounds)
    hosts = [member.host for member in members]
    devices = [member.devices for member in members]
    newcomers = [place for place, member in enumerate(members) if eldest.rounds and not member.rounds]
    return Round(eldest.run, eldest.rounds, hosts, devices, gate.host, gate.port, newcomers)


def _main_address(members: Sequence[_Member]) -> str:
    """Where the others reach the first."""
    routes = [member.route for member in members if member.route]
    if not routes:
        return endpoint.shared_address([member.interfaces for member in members])
    # A host that reaches itself over loopback learns its address from those who called it.
    addresses = [routes[0][0], *(to for _, to in routes)]
    return next((address for address in addresses if not endpoint.is_local_name(address)), addresses[0])


def _with_failure(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"failure": fields["failure"] and Failure(**fields["failure"])}
