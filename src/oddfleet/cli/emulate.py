"""`oddfleet emulate`: run a command as ranks with unequal CPUs and slow links."""

import json
import sys
from typing import Annotated

import typer
from rich.filesize import decimal

from oddfleet.cli.invocation import by_rank, exit_with
from oddfleet.launch.emulate import run_emulated, seat_ranks
from oddfleet.launch.wiring import read_sites, read_wiring

_STANDARD_ERROR = 2


def emulate(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What each rank runs, after --.")],
    speeds: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Each rank's speed relative to the fastest, such as 1,0.33. Default: equal."),
    ] = None,
    sites: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="The ranks in each site, such as 2,2. Links inside one are free. Default: 1 each."
        ),
    ] = None,
    mbit: Annotated[
        float | None, typer.Option(metavar="N", help="What each site may send, in Mbit/s. Links need root.")
    ] = None,
    delay: Annotated[
        float | None, typer.Option(metavar="MS", help="The delay between sites, in milliseconds one way.")
    ] = None,
    link: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A-B:SETTINGS", help="Of the link between two sites, as in 0-1:mbit=10,delay=80. May be repeated."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print speeds and bytes as JSON. The command's output goes to stderr.")
    ] = False,
) -> None:
    """Run a command as ranks with unequal CPUs and slow links (Linux)."""
    sizes = None if sites is None else read_sites(sites)
    seats = seat_ranks([1] * sum(sizes or [2]) if speeds is None else by_rank("--speeds", speeds, "1,0.33"))
    wiring = read_wiring(len(seats), sizes, mbit, delay, link or ())
    if (cores := len({seat.core for seat in seats})) < len(seats):
        print(
            f"Warning: {len(seats)} ranks share {cores} core{'s' * (cores > 1)}, "
            "so they won't have the speeds asked for. Results hold, but timings don't.",
            file=sys.stderr,
        )
    emulation = run_emulated(command, seats, wiring, stdout=_STANDARD_ERROR if as_json else None)
    if emulation.outcome.status == 0 and as_json:
        granted = [round(seat.speed, 3) for seat in seats] if cores == len(seats) else None
        figures = {"version": 1, "speeds": granted, "mbit": mbit, "wire_bytes": emulation.wire_bytes}
        print(json.dumps(figures | ({"site_bytes": emulation.site_bytes} if emulation.site_bytes else {})))
    elif emulation.outcome.status == 0 and emulation.wire_bytes:
        print(f"On the wire: {_sent('rank', emulation.wire_bytes)}.", file=sys.stderr)
        if emulation.site_bytes:
            print(f"Between sites: {_sent('site', emulation.site_bytes)}.", file=sys.stderr)
    exit_with(context, emulation.outcome)


def _sent(sender: str, counts: list[int]) -> str:
    return ", ".join(f"{sender} {number} sent {decimal(count)}" for number, count in enumerate(counts))
