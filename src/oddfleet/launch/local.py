"""Runs a Python script or module as the ranks of this machine."""

import os
from collections.abc import Mapping, Sequence

from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.devices import rank_variables
from oddfleet.launch.store import LoopbackStore
from oddfleet.launch.supervise import Outcome, Rank, supervise
from oddfleet.launch.warden import start_warden
from oddfleet.spec.limits import core_count


def run_local(
    program: Sequence[str], devices: Sequence[str], *, backend: str | None = None, env: Mapping[str, str] | None = None
) -> Outcome:
    """Runs `program`, which is `[SCRIPT, ARG…]` or `["-m", MODULE, ARG…]`, with one rank on each of `devices`.

    The ranks write to this process's output, and get `env` on top of its environment. An uncaught exception is not
    printed but returned. No process is left when this returns.
    """
    ranks = []
    for device, threads in zip(devices, share_cores(devices, core_count()), strict=True):
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
        ranks.append(Rank(python_command(program), {**variables, **rank_variables(device, backend), **(env or {})}))
    with LoopbackStore() as store, start_warden() as warden:
        return supervise(ranks, warden, store)


def share_cores(devices: Sequence[str], cores: int) -> list[int]:
    """Each rank's threads. Beside CPU ranks, which need all the cores they can get, a GPU's rank has one."""
    cpu_ranks = devices.count("cpu")
    if not cpu_ranks:
        return [max(1, cores // len(devices))] * len(devices)
    each = max(1, (cores - (len(devices) - cpu_ranks)) // cpu_ranks)
    return [each if device == "cpu" else 1 for device in devices]
