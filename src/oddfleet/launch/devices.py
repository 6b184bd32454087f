"""Turns `--ranks`, `--devices` and `--backend` into one device for each rank of this machine."""

import sys
from collections.abc import Sequence

from oddfleet.spec.devices import BACKENDS, device_named
from oddfleet.spec.errors import Error

_DEFAULT_CPU_RANKS = 2


def choose_devices(
    ranks: int | None = None,
    devices: str | None = None,
    backend: str | None = None,
    cpu_ranks: int = _DEFAULT_CPU_RANKS,
) -> list[str]:
    """By default every GPU, or `cpu_ranks`. With `ranks` alone, the GPUs come first and CPU ranks make up the rest."""
    check_backend(backend)
    check_ranks(ranks)
    if devices is None:
        gpus = _default_gpus()
        count = ranks or len(gpus) or cpu_ranks
        chosen = [*gpus, *["cpu"] * count][:count]
    else:
        chosen = [device_named(name, "--devices") for name in devices.split(",")]
        if ranks not in (None, len(chosen)):
            raise Error(f"--ranks is {ranks}, but --devices names {len(chosen)}. Name one a rank, or omit --ranks.")
        for name in chosen:
            if name != "cpu":  # Asking imports torch, which takes seconds.
                _check_usable(name)
    if backend == "nccl":
        _check_nccl(chosen)
    return chosen


def check_ranks(ranks: int | None) -> None:
    if ranks is not None and ranks < 1:
        raise Error(f"--ranks must be at least 1, not {ranks}.")


def check_backend(backend: str | None) -> None:
    if backend not in (None, *BACKENDS):
        raise Error(f"There is no backend {backend!r}. Use {' or '.join(BACKENDS)}, or leave the choice to oddfleet.")


def rank_variables(device: str | None, backend: str | None) -> dict[str, str]:
    """The environment variables by which a rank's trainer learns of these choices."""
    variables = {"ODDFLEET_DEVICE": device, "ODDFLEET_BACKEND": backend}
    return {name: value for name, value in variables.items() if value is not None}


def _default_gpus() -> list[str]:
    from oddfleet import accelerator

    usable = []
    for name, problem in accelerator.visible_gpus().items():
        if problem:
            print(f"oddfleet leaves {name} out: {problem}", file=sys.stderr)
        else:
            usable.append(name)
    return usable


def _check_usable(name: str) -> None:
    from oddfleet import accelerator

    if problem := accelerator.problem_with(name):
        raise Error(f"--devices names {name}, but {problem}")


def _check_nccl(devices: Sequence[str]) -> None:
    for rank, name in enumerate(devices):
        if not name.startswith("cuda"):
            raise Error(f"nccl needs a CUDA GPU for every rank, but rank {rank} has none. Use --backend gloo.")
    for name in devices:
        if devices.count(name) > 1:
            raise Error(f"nccl can't put two ranks on {name}. Name each GPU once, or use --backend gloo.")
