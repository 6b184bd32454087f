"""`oddfleet probe`: measure the devices and links of a fleet."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from oddfleet.cli.invocation import Json
from oddfleet.cli.ranks import Backend, Devices, Ranks, become_rank
from oddfleet.spec.errors import Error


def probe(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where rank 0 saves the figures.")] = Path("fleet.json"),
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Measure each device, each link and each collective."""
    if os.environ.get("RANK", "0") == "0" and (out.is_dir() or not out.parent.is_dir()):
        raise Error(f"Can't save to {out}. Give --out the name of a file, in a folder that exists.")
    become_rank(context, ranks, devices, backend)
    from oddfleet.comm.connect import connect
    from oddfleet.probe.fleet import probe_fleet

    with connect() as group, group.call("probe"):
        fleet = probe_fleet(group)
    if group.rank != 0:
        return
    print(fleet.to_json().rstrip() if as_json else fleet)
    try:
        out.write_text(fleet.to_json(), encoding="utf-8")
    except OSError as error:
        raise Error(f"Can't save to {out}: {error.strerror}. Name another file with --out.") from error
    print(f"Saved to {out}.", file=sys.stderr)
