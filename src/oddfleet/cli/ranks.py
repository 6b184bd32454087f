"""`--ranks`, `--devices` and `--backend`, and the call by which a command comes to run on every rank."""

import os
from typing import Annotated

import typer

from oddfleet.cli.invocation import exit_with
from oddfleet.launch.devices import check_backend, choose_devices, rank_variables
from oddfleet.launch.local import run_local
from oddfleet.launch.store import LOOPBACK_ONLY
from oddfleet.spec.errors import Error

Ranks = Annotated[
    int | None, typer.Option(metavar="N", help="Ranks to start. Default: one on every GPU, or two on the CPU.")
]
Devices = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="Each rank's device on this machine, such as cuda:0,cuda:1,cpu, or mps."),
]
Backend = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="gloo or nccl. Default: NCCL among the GPUs that can use it, else Gloo."),
]


def become_rank(context: typer.Context, ranks: int | None, devices: str | None, backend: str | None) -> None:
    """Returns only in a rank. Any other process runs its own command line on local ranks, and exits as they do."""
    if join_ranks(ranks, devices, backend):
        return
    chosen = choose_devices(ranks, devices, backend)
    if len(chosen) > 1:
        exit_with(context, run_local(["-m", "oddfleet", *context.obj.arguments], chosen, backend=backend))
    os.environ.update(rank_variables(chosen[0], backend) | LOOPBACK_ONLY)


def join_ranks(ranks: int | None, devices: str | None, backend: str | None) -> bool:
    """Whether a launcher has made this process a rank already. If so, applies the flags to it."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return False
    check_backend(backend)
    size = _number("WORLD_SIZE")
    if ranks not in (None, size):
        raise Error(f"--ranks is {ranks}, but the launcher started {size}. Omit --ranks.")
    device = None
    if devices is not None:
        chosen = choose_devices(None, devices, backend)
        local_rank, local_size = _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", len(chosen))
        if local_size != len(chosen) or local_rank >= len(chosen):
            raise Error(
                f"--devices names {len(chosen)}, but the launcher started {max(local_size, local_rank + 1)} "
                "on this machine. Name one device for each of its ranks."
            )
        device = chosen[local_rank]
    os.environ.update(rank_variables(device, backend))
    return True


def _number(variable: str, default: int = 1) -> int:
    text = os.environ.get(variable, str(default))
    if not text.isdecimal():
        raise Error(f"The environment variable {variable} is {text!r}, not a number. Unset it, or set it right.")
    return int(text)
