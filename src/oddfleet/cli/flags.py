"""What every command shares: the line that it was called with, `--json`, and how a launch's outcome ends it."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from oddfleet.config.errors import Error
from oddfleet.launch.endpoint import LOOPBACK_ONLY, read_endpoint
from oddfleet.launch.failure import from_exception
from oddfleet.launch.local import (
    LaunchOutcome,
    announce,
    check_backend,
    check_ranks,
    choose_devices,
    rank_variables,
    run_local,
)
from oddfleet.launch.rounds import DEFAULT_RESTARTS, read_limits
from oddfleet.tools.bench.options import DtypeName, OptimizerName, Precision

Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON, and nothing else on standard output.")]


@dataclass
class Invocation:
    """The `obj` of every command's context. `debug` is set while the line is parsed."""

    arguments: list[str]
    debug: bool = False


def by_rank(flag: str, text: str, example: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise Error(f"{flag} takes a number for each rank, as in {example}, not {text!r}.") from None


def exit_with(context: typer.Context, outcome: LaunchOutcome) -> NoReturn:
    if outcome.failure:
        print(outcome.failure.describe(context.obj.debug), file=sys.stderr)
    raise typer.Exit(outcome.status)


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for parameter in self.params:
            parameter.secondary_opts = []
        super().format_help(ctx, formatter)


class Commands(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


def _without_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


# `--ranks`, `--devices` and `--backend`, and the call by which a command comes to run on every rank.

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
        local_rank = _number("LOCAL_RANK", 0)
        local_size = _number("LOCAL_WORLD_SIZE", len(chosen))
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


def count(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text)


Model = Annotated[
    str,
    typer.Option(metavar="NAME", help="A built-in model, a Hugging Face model's name or folder, or FILE.py:FUNCTION."),
]
BatchSize = Annotated[int, count("Rows in a step, over all ranks.")]
Vocabulary = Annotated[int | None, count("Of a language model. Default: its own, or 256.")]
ImageSize = Annotated[int | None, count("An image's side in pixels. Default: the model's own, or 32.")]
Classes = Annotated[int | None, count("Of an image model. Default: its own, or 10.")]
Experts = Annotated[int | None, count("In each layer of a built-in mixture of experts.")]
Optimizer = Annotated[OptimizerName, typer.Option(metavar="NAME", help="adamw, adam, sgd or nesterov.")]
MixedPrecision = Annotated[Precision, typer.Option(metavar="NAME", help="Mixed precision: none, bf16 or fp16.")]
Dtype = Annotated[
    DtypeName, typer.Option(metavar="NAME", help="Of the parameters: float32, bfloat16, float16 or float64.")
]


# `--join`, `--ray` and their limits: how `run` and `train` come to run on several machines.

_PANEL = "Several machines"
Join = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Meet the machines that run the same line at one of them, or in a shared file.",
        rich_help_panel=_PANEL,
    ),
]
Ray = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto.", rich_help_panel=_PANEL),
]
Nodes = Annotated[
    str | None,
    typer.Option(metavar="MIN:MAX", help="The least and the most machines to run on.", rich_help_panel=_PANEL),
]
MaxRestarts = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help=f"How often to go on after losing a machine or a rank. Default: {DEFAULT_RESTARTS}.",
        rich_help_panel=_PANEL,
    ),
]
SecretFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="The secret for --join. Default: ODDFLEET_SECRET, or one that the first machine makes.",
        rich_help_panel=_PANEL,
    ),
]
TrustedNetwork = Annotated[
    bool,
    typer.Option(
        "--trusted-network",
        help="Let --join send tensors unencrypted, outside WireGuard and Tailscale.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass(frozen=True)
class FleetFlags:
    join: str | None
    ray: str | None
    nodes: str | None
    max_restarts: int | None
    ranks: int | None
    devices: str | None
    backend: str | None
    secret_file: Path | None
    trusted_network: bool

    def __post_init__(self) -> None:
        if self.join is not None and self.ray is not None:
            raise Error("Both --join and --ray are given. Keep one of them.")
        if not self.are_given and (self.nodes is not None or self.max_restarts is not None):
            raise Error("--nodes and --max-restarts are for several machines. Add --join HOST:PORT or --ray ADDRESS.")
        if self.join is not None and self.nodes is None:
            raise Error("--join needs the least and the most machines. Add them, as in --nodes 2:4.")
        if self.join is None and (self.secret_file is not None or self.trusted_network):
            raise Error("--secret-file and --trusted-network are only for --join. Add it, or leave them out.")
        if self.ray is not None and self.devices is not None:
            raise Error("With --ray, each node's devices are those that `ray start` gave it. Leave --devices out.")

    @property
    def are_given(self) -> bool:
        return self.join is not None or self.ray is not None

    def launch(
        self,
        context: typer.Context,
        program: Sequence[str],
        attachments: Mapping[str, bytes] | None = None,
        *,
        with_code: bool,
    ) -> NoReturn:
        """Runs `program` on the fleet, and exits as it does. The `attachments` and the code are for Ray's nodes."""
        from oddfleet.launch.cluster.driver import run_on_cluster
        from oddfleet.launch.cluster.node import pack
        from oddfleet.launch.gate import given_secret
        from oddfleet.launch.join import check_access, run_joined

        limits = read_limits(self.nodes, self.max_restarts)
        if self.join is None:
            parcel = pack(program, attachments, with_code=with_code)
            exit_with(context, run_on_cluster(parcel, self.ray, limits, self.ranks, self.backend)[0])
        check_ranks(self.ranks)
        check_backend(self.backend)
        access = check_access(read_endpoint(self.join), given_secret(self.secret_file), self.trusted_network)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        try:
            outcome = run_joined(program, self._own_devices, access, limits, self.backend)
        except Error as error:
            failure = from_exception(error)
            outcome = LaunchOutcome((failure).status, failure)
        if outcome.failure:
            announce(outcome.failure.describe(context.obj.debug))
        sys.stdout.flush()
        os._exit(outcome.status)  # An orderly exit would wait for threads that wait for a store that may be gone.

    def _own_devices(self) -> list[str]:
        return choose_devices(self.ranks, self.devices, self.backend, cpu_ranks=1)
