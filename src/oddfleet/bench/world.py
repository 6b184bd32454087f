"""The process group of one contender's workers, which meet at the ranks' own store under a name of their own."""

import os
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from oddfleet.comm.address import own_address


def join_world(name: str, rank: int, size: int, backend: str, timeout_seconds: float) -> None:
    """Start the default process group."""
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store = dist.HashStore()
    if size > 1:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
        _choose_interface()
    backends = "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo"
    dist.init_process_group(backends, store=dist.PrefixStore(name, store), rank=rank, world_size=size, timeout=timeout)


def barrier() -> None:
    """On the CPU, whatever the devices."""
    if dist.is_initialized():
        dist.all_reduce(torch.zeros(1))


def _choose_interface() -> None:
    """The one that reaches the main rank. Gloo would take the host's name, which often means loopback."""
    address = own_address(os.environ["MASTER_ADDR"], one_host=False)
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
