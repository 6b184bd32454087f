"""Runs a command as the ranks of an unequal fleet, on one Linux machine.

Each rank is pinned to a core. A slow one shares its core with a busy loop, and their nice values set the split.
"""

import contextlib
import math
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.devices import rank_variables
from oddfleet.launch.network import MAX_HOSTS, build_sites
from oddfleet.launch.store import LoopbackStore
from oddfleet.launch.supervise import Outcome, Rank, supervise
from oddfleet.launch.warden import start_warden
from oddfleet.launch.wiring import Wiring, read_wiring
from oddfleet.spec.errors import Error
from oddfleet.spec.limits import usable_cores
from oddfleet.spec.sites import SITE_VARIABLE

_WEIGHT_PER_NICE = 1.25  # Linux gives a process this much more of a contended core for each step of nice less.
_MAX_NICE = 19
_BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10000))"


@dataclass(frozen=True)
class Seat:
    """A rank's core, and what is added to its nice value and to its busy loop's, if it has one."""

    core: int
    nice: int = 0
    loop_nice: int | None = None

    @property
    def speed(self) -> float:
        """The part of the core that the rank gets."""
        return 1.0 if self.loop_nice is None else 1 / (1 + _WEIGHT_PER_NICE ** (self.nice - self.loop_nice))


@dataclass(frozen=True)
class Emulation:
    outcome: Outcome
    wire_bytes: list[int] | None
    """What each rank sent, if the links were shaped."""
    site_bytes: list[int] | None
    """What each site sent to the others."""


def seat_ranks(speeds: Sequence[float]) -> list[Seat]:
    """The seats that come nearest to `speeds`, which count relative to the fastest."""
    if sys.platform != "linux":
        raise Error("oddfleet emulate needs Linux's scheduler and namespaces. For equal ranks, use oddfleet run.")
    if not 0 < len(speeds) <= MAX_HOSTS or not all(0 < speed < math.inf for speed in speeds):
        raise Error(f"--speeds takes a number above 0 for each of up to {MAX_HOSTS} ranks, as in 1,0.33.")
    cores, room = usable_cores(), _MAX_NICE - os.nice(0)
    return [_seat(cores[rank % len(cores)], speed / max(speeds), room) for rank, speed in enumerate(speeds)]


def run_emulated(
    command: Sequence[str], seats: Sequence[Seat], links: Wiring | float | None = None, *, stdout: int | None = None
) -> Emulation:
    """Runs `command` once for each seat. With `links`, or just their Mbit/s, each is a host, and that needs root."""
    wiring = links if isinstance(links, Wiring) else read_wiring(len(seats), mbit=links)
    command = _resolve(command)
    with contextlib.ExitStack() as stack:
        store = None if wiring else stack.enter_context(LoopbackStore())
        warden = stack.enter_context(start_warden())
        network = build_sites(wiring, warden) if wiring else None
        env = {"OMP_NUM_THREADS": "1", **rank_variables("cpu", "gloo"), **(network.variables() if network else {})}
        sites = wiring.site_of_each_rank() if wiring and max(wiring.sites) > 1 else None
        ranks = []
        for rank, seat in enumerate(seats):
            line = network.on_host(rank, command) if network else command
            site = {SITE_VARIABLE: str(sites[rank])} if sites else {}
            ranks.append(Rank(_pinned(line, seat.core, seat.nice), env | site, stdout))
            if seat.loop_nice is not None:
                warden.start(_pinned([sys.executable, "-I", "-S", "-c", _BUSY_LOOP], seat.core, seat.loop_nice))
        outcome = supervise(ranks, warden, store)
        return Emulation(
            outcome, network.wire_bytes() if network else None, network.site_bytes() if network and sites else None
        )


def _seat(core: int, speed: float, room: int) -> Seat:
    # Only root may lower a nice value, so whichever of the two is to get less is raised.
    steps = round(math.log(1 / max(speed, 1e-9) - 1, _WEIGHT_PER_NICE)) if speed < 1 else -math.inf
    if steps < -room:
        return Seat(core)
    if steps > room:
        raise Error(
            f"Can't emulate a rank at {speed:.2g} of the fastest one's speed. "
            f"The least is {Seat(core, room, 0).speed:.2g}."
        )
    return Seat(core, nice=int(max(steps, 0)), loop_nice=int(max(-steps, 0)))


def _pinned(command: Sequence[str], core: int, nice: int) -> list[str]:
    return ["taskset", "-c", str(core), "nice", "-n", str(nice), *command]


def _resolve(command: Sequence[str]) -> list[str]:
    """Finds the program. A script or module for this environment's Python goes through the bootstrap."""
    if shutil.which("taskset") is None:
        raise Error("oddfleet emulate needs the `taskset` command. Install util-linux.")
    name, *arguments = command
    own_folder = Path(sys.executable).parent
    # sudo, and an environment that isn't activated, leave this environment's commands off the PATH.
    found = shutil.which(name, path=own_folder) or shutil.which(name)
    if found is None:
        example = f"python {name}" if name.endswith(".py") else "oddfleet bench"
        raise Error(f"There is no command {name!r}. Put one after --, as in: oddfleet emulate -- {example}")
    path = Path(found).absolute()
    if arguments and path.parent == own_folder and re.fullmatch(r"python[0-9.]*", path.name):
        is_script = not arguments[0].startswith("-") and not Path(arguments[0]).is_dir()
        if is_script and not Path(arguments[0]).exists():
            raise Error(f"There is no file {arguments[0]}. Name a Python script after {name}.")
        if is_script or (arguments[0] == "-m" and len(arguments) > 1):
            return python_command(arguments)
    return [str(path), *arguments]
