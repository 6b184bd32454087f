"""Which device a rank computes on, and with how many threads."""

import os

import torch

from oddfleet import accelerator
from oddfleet.spec.devices import device_named
from oddfleet.spec.limits import core_count


def choose_device(present: torch.device | None = None) -> torch.device:
    """The launcher's choice, else the accelerator that the model is on (`present`), else this rank's GPU or the CPU."""
    if named := os.environ.get("ODDFLEET_DEVICE"):
        name = device_named(named, "ODDFLEET_DEVICE")
    elif present is not None and present.type in ("cuda", "mps") and not _is_merely_the_first_gpu(present):
        name = device_named(str(present), "the model's place")
    elif _local_rank() < torch.cuda.device_count():
        name = f"cuda:{_local_rank()}"
    else:
        name = "cpu"
    return accelerator.use(name)


def limit_threads() -> None:
    """torch counts the machine's cores, whatever the quota, and threads beyond a quota stall each other."""
    if "OMP_NUM_THREADS" not in os.environ and core_count() < torch.get_num_threads():
        torch.set_num_threads(core_count())


def _is_merely_the_first_gpu(device: torch.device) -> bool:
    """`model.to("cuda")` puts the model of every rank there."""
    return device == torch.device("cuda", 0) and 0 < _local_rank() < torch.cuda.device_count()


def _local_rank() -> int:
    if "LOCAL_RANK" not in os.environ and torch.distributed.is_initialized():
        return torch.distributed.get_rank() % max(torch.cuda.device_count(), 1)
    return int(os.environ.get("LOCAL_RANK", 0))
