"""`oddfleet emulate`: run a command as ranks with unequal CPUs and slow links."""

import json
import sys
from typing import Annotated

import typer
from rich.filesize import decimal

from oddfleet.cli.invocation import exit_with
from oddfleet.launch.emulate import run_emulated, seat_ranks
from oddfleet.spec.errors import Error

_STANDARD_ERROR = 2


def emulate(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What each rank runs, after --.")],
    speeds: Annotated[
        str, typer.Option(metavar="LIST", help="Each rank's speed relative to the fastest, such as 1,0.33.")
    ] = "1,1",
    mbit: Annotated[
        float | None, typer.Option(metavar="N", help="What each rank may send, in Mbit/s. Needs root.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print speeds and bytes as JSON. The command's output goes to stderr.")
    ] = False,
) -> None:
    """Run a command as ranks with unequal CPUs and slow links (Linux)."""
    seats = seat_ranks(_parse_speeds(speeds))
    if (cores := len({seat.core for seat in seats})) < len(seats):
        print(
            f"Warning: {len(seats)} ranks share {cores} core{'s' * (cores > 1)}, "
            "so they won't have the speeds asked for. Results hold, but timings don't.",
            file=sys.stderr,
        )
    emulation = run_emulated(command, seats, mbit, stdout=_STANDARD_ERROR if as_json else None)
    if emulation.outcome.status == 0 and as_json:
        granted = [round(seat.speed, 3) for seat in seats] if cores == len(seats) else None
        print(json.dumps({"version": 1, "speeds": granted, "mbit": mbit, "wire_bytes": emulation.wire_bytes}))
    elif emulation.outcome.status == 0 and emulation.wire_bytes:
        sent = ", ".join(f"rank {rank} sent {decimal(count)}" for rank, count in enumerate(emulation.wire_bytes))
        print(f"On the wire: {sent}.", file=sys.stderr)
    exit_with(context, emulation.outcome)


def _parse_speeds(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise Error(f"--speeds takes a number for each rank, as in 1,0.33, not {text!r}.") from None
