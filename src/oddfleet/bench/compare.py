"""Times contenders side by side. They take turns, so that a noisy machine slows them alike."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import psutil
import torch
import torch.distributed as dist

from oddfleet.bench.comparison import ALONE, Comparison, summarize
from oddfleet.bench.contenders import PEERS, Arena, Step, alone, find_contender
from oddfleet.bench.workload import Workload
from oddfleet.comm.group import Group
from oddfleet.spec.errors import Error
from oddfleet.spec.text import format_bytes

_WARM_STEPS = 4
_STEPS_PER_ROUND = 2
_BYTES_PER_PARAMETER = 16  # In float32: the weight, its gradient and AdamW's two moments.


def compare(
    group: Group, workload: Workload, names: Sequence[str], rounds: int, announce: Callable[[str], None]
) -> Comparison:
    """Every rank calls this, inside a call of `group`. `announce` is told what comes next, between the timings."""
    contenders = {ALONE: alone} | {name: find_contender(name) for name in names}
    parameters = workload.count_parameters()
    _check_memory(group, workload.name, parameters * _BYTES_PER_PARAMETER * len(contenders))
    if workload.rows < group.size and PEERS.keys() & contenders:
        raise Error(f"PyTorch's strategies need a row for each rank. Give --batch-size {group.size} or more.")
    with ExitStack() as cleanup:
        _start_default_group(group, cleanup)
        arena = Arena(workload, group.device, group.rank, group.size, cleanup)
        steps: dict[str, Step] = {}
        for name, contender in contenders.items():
            announce(f"Warming up {name}")
            steps[name] = contender(arena)
            _time(group, steps[name], range(1 if name == ALONE else _WARM_STEPS), together=name != ALONE)
        times: dict[str, list[float]] = {name: [] for name in steps}
        for turn in range(rounds):
            announce(f"Round {turn + 1} of {rounds}")
            first = _WARM_STEPS + turn * _STEPS_PER_ROUND
            for name, step in steps.items():
                times[name].append(_time(group, step, range(first, first + _STEPS_PER_ROUND), together=name != ALONE))
        seconds = summarize(group.exchange("times", times))
    devices = tuple(member.device for member in group.members)
    return Comparison(workload.name, parameters, workload.rows, workload.length, group.backend, devices, seconds)


def _time(group: Group, step: Step, indices: range, *, together: bool) -> float:
    """Seconds a step: until the last rank is done if `together`, else until this one is."""
    _drain(group.device)
    group.exchange("start")
    start = time.perf_counter()
    for index in indices:
        step(index)
    _drain(group.device)
    if together:
        group.exchange("finish")
    return (time.perf_counter() - start) / len(indices)


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _start_default_group(group: Group, cleanup: ExitStack) -> None:
    """PyTorch's strategies use the default process group. It gets the backend that ours would choose."""
    if not dist.is_initialized():
        store = dist.HashStore() if group.size == 1 else None
        dist.init_process_group(group.backend, store=store, rank=group.rank, world_size=group.size)
        cleanup.callback(dist.destroy_process_group)


def _check_memory(group: Group, model: str, needed_bytes: int) -> None:
    me = group.members[group.rank]
    if group.device.type == "cuda":
        total_bytes = torch.cuda.get_device_properties(group.device).total_memory
    else:
        total_bytes = psutil.virtual_memory().total
    own_bytes = total_bytes // sum((other.host, other.device) == (me.host, me.device) for other in group.members)
    if needed_bytes > own_bytes:
        raise Error(
            f"Each contender keeps its own {model} with AdamW's state, which takes {format_bytes(needed_bytes)} in "
            f"all, and this rank has {format_bytes(own_bytes)}. Choose a smaller model, or fewer contenders."
        )
