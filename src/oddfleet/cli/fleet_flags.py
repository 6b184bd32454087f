"""`--join`, `--ray` and their limits: how `run` and `train` come to run on several machines."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from oddfleet.cli.invocation import exit_with
from oddfleet.launch.devices import check_backend, check_ranks, choose_devices
from oddfleet.launch.endpoint import read_endpoint
from oddfleet.launch.failure import from_exception
from oddfleet.launch.rounds import DEFAULT_RESTARTS, read_limits
from oddfleet.launch.supervise import Outcome, announce
from oddfleet.spec.errors import Error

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
        self, context: typer.Context, program: Sequence[str], attachments: Mapping[str, bytes] | None = None
    ) -> NoReturn:
        """Runs `program` on the fleet, and exits as it does. The `attachments` are for Ray's nodes."""
        from oddfleet.launch.cluster.driver import run_on_cluster
        from oddfleet.launch.cluster.parcel import pack
        from oddfleet.launch.join import check_access, run_joined
        from oddfleet.launch.secret import given_secret

        limits = read_limits(self.nodes, self.max_restarts)
        if self.join is None:
            exit_with(
                context, run_on_cluster(pack(program, attachments), self.ray, limits, self.ranks, self.backend)[0]
            )
        check_ranks(self.ranks)
        check_backend(self.backend)
        access = check_access(read_endpoint(self.join), given_secret(self.secret_file), self.trusted_network)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        try:
            outcome = run_joined(program, self._own_devices, access, limits, self.backend)
        except Error as error:
            outcome = Outcome((failure := from_exception(error)).status, failure)
        if outcome.failure:
            announce(outcome.failure.describe(context.obj.debug))
        sys.stdout.flush()
        os._exit(outcome.status)  # An orderly exit would wait for threads that wait for a store that may be gone.

    def _own_devices(self) -> list[str]:
        return choose_devices(self.ranks, self.devices, self.backend, cpu_ranks=1)
