"""`oddfleet run`: start a user's script on the ranks of this machine, or of several."""

import os
from pathlib import Path
from typing import Annotated

import typer

from oddfleet.cli.fleet_flags import FleetFlags, Join, MaxRestarts, Nodes, Ray, SecretFile, TrustedNetwork
from oddfleet.cli.invocation import exit_with
from oddfleet.cli.ranks import Backend, Devices, Ranks, join_ranks
from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.devices import choose_devices
from oddfleet.launch.local import run_local
from oddfleet.spec.errors import Error


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="The script's own: all that follows SCRIPT.")
    ] = None,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    join: Join = None,
    ray: Ray = None,
    nodes: Nodes = None,
    max_restarts: MaxRestarts = None,
    secret_file: SecretFile = None,
    trusted_network: TrustedNetwork = False,
) -> None:
    """Start a script on the ranks of this machine, or of several."""
    fleet = FleetFlags(join, ray, nodes, max_restarts, ranks, devices, backend, secret_file, trusted_network)
    if not Path(script).is_file():
        raise Error(f"There is no file {script}. Name a Python script, as in: oddfleet run --ranks 2 train.py")
    program = [script, *(arguments or [])]
    if fleet.are_given:
        fleet.launch(context, program)
    if join_ranks(ranks, devices, backend):
        command = python_command(program)
        os.execv(command[0], command)
    exit_with(context, run_local(program, choose_devices(ranks, devices, backend), backend=backend))
