"""One machine's part of an elastic run: in each round it starts its ranks, reports on them, and ends them."""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from oddfleet.launch.devices import rank_variables
from oddfleet.launch.failure import MAILBOX_VARIABLE, Failure, collect, first_cause, from_exit, mailbox_address
from oddfleet.launch.fork_server import ForkServer
from oddfleet.launch.local import share_cores
from oddfleet.launch.rounds import ROUND_VARIABLE, Report, Round
from oddfleet.launch.store import RanksStore
from oddfleet.launch.warden import start_warden

_MEMORY = "/dev/shm"


class Machine:
    def __init__(self, forks: ForkServer, program: Sequence[str], cores: int, backend: str | None) -> None:
        self._forks, self._program, self._cores, self._backend = forks, program, cores, backend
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
        warden = self._round.enter_context(start_warden(_MEMORY if os.access(_MEMORY, os.W_OK) else None))
        self._mailbox = warden.folder
        devices, first = round_.devices[index], round_.ranks_of(index).start
        shared = {
            MAILBOX_VARIABLE: mailbox_address(warden.folder, self._forks.pid),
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
            pid = self._forks.fork(request, process_group=warden.group)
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
        self._ranks, self._returncodes, self._failures, self._stopping = {}, {}, {}, ""

    def _running(self) -> list[int]:
        return [pid for pid in self._ranks if pid not in self._returncodes]

    def _signal(self, number: signal.Signals) -> None:
        for pid in self._running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
