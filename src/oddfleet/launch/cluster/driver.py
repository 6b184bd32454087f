"""`--ray`: runs a program round after round on the nodes of a Ray cluster, and shows its output here."""

import contextlib
import importlib.util
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from oddfleet.config.errors import Error, PeerError
from oddfleet.launch.cluster.node import Order, Parcel
from oddfleet.launch.endpoint import parse_endpoint, reach
from oddfleet.launch.local import Interruption, LaunchOutcome, announce, catching_signals, check_backend, check_ranks
from oddfleet.launch.rounds import GATHER_SECONDS, Limits, Referee, Report, Round, RoundVerdict, name_run

# Which ranks go on which of a cluster's nodes.


class Capacity(NamedTuple):
    cores: int
    gpus: tuple[str, ...]
    """Those that the node's torch can use, by name."""


def place(nodes: Sequence[Capacity], ranks: int | None) -> list[list[str]]:
    """Each node's devices: by default every GPU, or its CPU if it has none.

    Of a given number of `ranks`, the GPUs get the first, and each further one goes where it has the most cores. A node
    gets a second only once all have one.
    """
    if ranks is None:
        return [list(node.gpus) or ["cpu"] for node in nodes]
    gpus = [(place, gpu) for place, node in enumerate(nodes) for gpu in node.gpus][:ranks]
    devices = [[device for owner, device in gpus if owner == place] for place in range(len(nodes))]
    for _ in range(ranks - len(gpus) if nodes else 0):
        _, own = max(zip(nodes, devices, strict=True), key=lambda n: (not n[1], n[0].cores / (len(n[1]) + 1)))
        own.append("cpu")
    return devices


if TYPE_CHECKING:
    from oddfleet.launch.cluster.members import ClusterMember, Members

_POLL_SECONDS = 0.1
_STRAGGLER_SECONDS = 30.0  # How long the first round waits for more nodes than it needs.
_HEAD_SECONDS = 5.0


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise Error("Running on a Ray cluster needs Ray. Install it with: pip install 'oddfleet[ray]'")


def run_on_cluster(
    parcel: Parcel, address: str | None, limits: Limits, ranks: int | None, backend: str | None
) -> tuple[LaunchOutcome, bytes]:
    """Also returns what the main rank left as its result. A connection to Ray that is open is used, and stays open."""
    check_ranks(ranks)
    check_backend(backend)
    require_ray()
    from oddfleet.launch.cluster.members import Members

    with (
        _connected(address),
        catching_signals() as interruption,
        contextlib.closing(Members(parcel, backend, limits.silence_seconds)) as members,
    ):
        return _Driver(members, limits, ranks, interruption).run()


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    advice = "Start a cluster with `ray start --head`, and run this on one of its nodes."
    if head := parse_endpoint(address or ""):
        reach(head, advice, _HEAD_SECONDS)  # Ray would try for many minutes.
    try:
        ray.init(address or "auto", log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError) as error:
        raise Error(f"Can't connect to Ray at {address or 'auto'}: {error}\n{advice}") from error
    try:
        yield
    finally:
        ray.shutdown()


@dataclass
class _Driver:
    members: "Members"
    limits: Limits
    ranks: int | None
    interruption: Interruption

    def run(self) -> tuple[LaunchOutcome, bytes]:
        run = name_run()
        number = 0
        restarts = 0
        while (placed := self._gather()) is not None:
            main = next(iter(placed))
            hosts = [member.host for member in placed]
            port = self.members.host_store(main)
            if port is None:
                continue
            newcomers = [index for index, member in enumerate(placed) if number and not member.has_run]
            round_ = Round(run, number, hosts, list(placed.values()), main.address, port, newcomers)
            announce(str(round_))
            self.members.has_started = True
            for index, member in enumerate(placed):
                member.order = Order(round_, index)
                member.has_run = True
            verdict = self._watch(round_, list(placed), Referee(round_, self.limits, restarts))
            if verdict and not verdict.reason:
                return LaunchOutcome(verdict.failure.status if verdict.failure else 0, verdict.failure), main.result
            if verdict is None or self.interruption.number:
                break
            announce(verdict.reason)
            for index in verdict.turned_away:
                self.members.turn_away(list(placed)[index])
            number = number + 1
            restarts = verdict.restarts
        assert self.interruption.number is not None
        return LaunchOutcome(128 + self.interruption.number), b""

    def _gather(self) -> "dict[ClusterMember, list[str]] | None":
        """Waits until enough nodes are there, and all have ended their ranks. None if a signal comes."""
        start = time.monotonic()
        has_told = False
        for member in self.members.by_node.values():
            member.order = Order()
        while not self.interruption.number:
            self.members.poll()
            present = self._present()
            seconds = time.monotonic() - start
            absent = [member.host for member in self.members.by_node.values() if member not in present]
            are_idle = not any(member.answer and member.answer.round for member in present)
            enough = are_idle and len(present) >= self.limits.least
            if enough and (self.members.has_started or not absent or seconds > _STRAGGLER_SECONDS):
                if absent and not self.members.has_started:
                    announce(f"Not ready yet, or taken by another job: {', '.join(absent)}.")
                return self._place(present)
            if seconds > _STRAGGLER_SECONDS and not has_told:
                has_told = True
                busy = f" Not ready, or taken by another job: {', '.join(absent)}." * bool(absent)
                announce(f"Waiting for {self.limits.least} or more nodes, and {len(present)} are there.{busy}")
            if seconds > GATHER_SECONDS:
                raise PeerError(
                    f"Ray has {len(present)} free nodes, not {self.limits.least}. Add some, or lower --nodes."
                )
            time.sleep(_POLL_SECONDS)
        return None

    def _watch(self, round_: Round, placed: "list[ClusterMember]", referee: Referee) -> RoundVerdict | None:
        while not self.interruption.repeated:
            self.members.poll()
            answers = [member.answer for member in placed]
            reports = [answer.report if answer and answer.round == round_ else Report() for answer in answers]
            silent = [index for index, member in enumerate(placed) if member.is_silent(self.limits.silence_seconds)]
            if verdict := referee.judge(reports, silent, time.monotonic()):
                return verdict
            has_more = not silent and not set(self._place(self._present())) <= set(placed)
            is_calm = not any(report.finished or report.failure for report in reports)
            if reason := "Stopped." if self.interruption.number else "A machine has come." * (has_more and is_calm):
                for member in placed:
                    member.order = replace(member.order, stop=reason)
            time.sleep(_POLL_SECONDS)
        return None

    def _present(self) -> "list[ClusterMember]":
        return [each for each in self.members.by_node.values() if not each.is_silent(self.limits.silence_seconds)]

    def _place(self, present: "list[ClusterMember]") -> "dict[ClusterMember, list[str]]":
        chosen = present[: self.limits.most]
        devices = place([member.capacity for member in chosen], self.ranks)
        return {member: own for member, own in zip(chosen, devices, strict=True) if own}
