"""`oddfleet doctor`: check that some devices, or a fleet, can train."""

import typer

from oddfleet.cli.fleet_flags import FleetFlags, Join, Nodes, Ray, SecretFile, TrustedNetwork
from oddfleet.cli.invocation import Json, exit_with
from oddfleet.cli.ranks import Backend, Devices, Ranks, join_ranks
from oddfleet.launch.devices import choose_devices
from oddfleet.launch.local import run_local
from oddfleet.spec.errors import Error
from oddfleet.spec.findings import Finding, as_json


def doctor(
    context: typer.Context,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    join: Join = None,
    ray: Ray = None,
    nodes: Nodes = None,
    secret_file: SecretFile = None,
    trusted_network: TrustedNetwork = False,
    prints_json: Json = False,
) -> None:
    """Check the devices and links, train under every layout, and say what to fix."""
    restarts = None if join is None and ray is None else 0  # A rank that dies is a finding.
    fleet = FleetFlags(join, ray, nodes, restarts, ranks, devices, backend, secret_file, trusted_network)
    program = ["-m", "oddfleet.doctor", *["--json"] * prints_json, *["--on-each-machine"] * (join is not None)]
    if fleet.are_given:
        fleet.launch(context, program)
    if join_ranks(ranks, devices, backend):
        from oddfleet.doctor import main

        main(prints_json=prints_json, on_each_machine=False)
        return
    try:
        chosen = choose_devices(ranks, devices, backend)
    except Error as error:
        if prints_json:
            print(as_json([Finding("devices", "failed", str(error))]))
        raise
    exit_with(context, run_local(program, chosen, backend=backend))
