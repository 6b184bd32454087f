"""Which device a rank computes on."""

import os
import time
from collections.abc import Callable

import torch

from oddfleet.spec.errors import Error


def choose_device(present: torch.device | None = None) -> torch.device:
    """The launcher's choice, else the accelerator that the model is on (`present`), else this rank's GPU or the CPU."""
    if named := os.environ.get("ODDFLEET_DEVICE"):
        device = _named(named)
    elif present is not None and present.type not in ("cpu", "meta") and not _is_merely_the_first_gpu(present):
        device = present
    elif (local_rank := _local_rank()) < torch.cuda.device_count():
        device = torch.device("cuda", local_rank)
    else:
        device = torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def synchronize(device: torch.device) -> None:
    """Wait for the kernels queued so far, but not for transfers on other streams."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _is_merely_the_first_gpu(device: torch.device) -> bool:
    """`model.to("cuda")` puts the model of every rank there."""
    return device == torch.device("cuda", 0) and 0 < _local_rank() < torch.cuda.device_count()


def _local_rank() -> int:
    if "LOCAL_RANK" not in os.environ and torch.distributed.is_initialized():
        return torch.distributed.get_rank() % max(torch.cuda.device_count(), 1)
    return int(os.environ.get("LOCAL_RANK", 0))


def _named(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in ("cpu", *gpus):
        raise Error(f"ODDFLEET_DEVICE is '{name}', and this machine has {', '.join([*gpus, 'cpu'])}. Name one of them.")
    return torch.device(full_name)


def both_clocks(run: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """By the wall, and by a clock that stands still while another program has this core."""
    own_clock = time.thread_time if device.type == "cpu" else time.perf_counter
    synchronize(device)
    start, own_start = time.perf_counter(), own_clock()
    run()
    synchronize(device)
    own_seconds = own_clock() - own_start  # First: a scheduler tends to take the core away in this very call.
    return time.perf_counter() - start, own_seconds
