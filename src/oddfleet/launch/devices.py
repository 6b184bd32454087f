"""Turns `--ranks`, `--devices` and `--backend` into one device for each rank of this machine."""

import re
from collections.abc import Callable, Sequence

from oddfleet.spec.errors import Error

BACKENDS = ("gloo", "nccl")
_DEFAULT_CPU_RANKS = 2


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def choose_devices(
    ranks: int | None = None,
    devices: str | None = None,
    backend: str | None = None,
    gpus: Callable[[], int] = count_gpus,
    cpu_ranks: int = _DEFAULT_CPU_RANKS,
) -> list[str]:
    """By default every GPU, or `cpu_ranks`. With `ranks` alone, the GPUs come first and CPU ranks make up the rest.

    `gpus` is called only if it matters, since it takes seconds.
    """
    check_backend(backend)
    check_ranks(ranks)
    if devices is None:
        count = gpus()
        chosen = [f"cuda:{rank}" if rank < count else "cpu" for rank in range(ranks or count or cpu_ranks)]
    else:
        chosen = [_parse_device(name) for name in devices.split(",")]
        if ranks not in (None, len(chosen)):
            raise Error(f"--ranks is {ranks}, but --devices names {len(chosen)}. Name one a rank, or omit --ranks.")
        _check_present([name for name in chosen if name != "cpu"], gpus)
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


def _parse_device(text: str) -> str:
    name = text.strip().lower()
    if name == "cpu":
        return name
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name):
        return f"cuda:{int(match[1] or 0)}"
    raise Error(f"{text!r} in --devices is not a device. Name cpu or cuda:N for each rank, as in cuda:0,cuda:1,cpu.")


def _check_present(names: Sequence[str], gpus: Callable[[], int]) -> None:
    present = [f"cuda:{index}" for index in range(gpus())] if names else []
    for name in names:
        if name not in present:
            raise Error(
                f"--devices names {name}, but torch sees {', '.join(present) or 'no GPU'} here. "
                "Name another device, or check the driver, torch's build and CUDA_VISIBLE_DEVICES."
            )


def _check_nccl(devices: Sequence[str]) -> None:
    if "cpu" in devices:
        raise Error(f"nccl needs a GPU for every rank, but rank {devices.index('cpu')} has none. Use --backend gloo.")
    for name in devices:
        if devices.count(name) > 1:
            raise Error(f"nccl can't put two ranks on {name}. Name each GPU once, or use --backend gloo.")
