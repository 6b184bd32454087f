"""`oddfleet verify`: check that a script gets on several ranks what it gets alone."""

from pathlib import Path
from typing import Annotated

import typer

from oddfleet.cli.invocation import Json
from oddfleet.cli.ranks import Backend, Devices, Ranks
from oddfleet.launch.devices import choose_devices
from oddfleet.spec.errors import Error
from oddfleet.spec.options import check_positive
from oddfleet.spec.parse import parse_layout, parse_sync


def verify(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that uses oddfleet.Trainer.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="The script's own: all that follows SCRIPT.")
    ] = None,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Steps to compare. Then the script is stopped.")] = 5,
    layout: Annotated[str | None, typer.Option(metavar="L", help="In place of the script's layout.")] = None,
    sync: Annotated[str | None, typer.Option(metavar="S", help="In place of the script's sync.")] = None,
    no_dropout: Annotated[
        bool, typer.Option("--no-dropout", help="Switch dropout off, since ranks draw other numbers.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check that a script gets on several ranks what it gets alone. Exits with 1 if it doesn't."""
    if not Path(script).is_file():
        raise Error(f"There is no file {script}. Name a Python script, as in: oddfleet verify --ranks 2 train.py")
    check_positive("--steps", steps)
    if layout is not None and not Path(layout).is_file():
        parse_layout(layout)
    if sync is not None:
        parse_sync(sync)
    chosen = choose_devices(ranks, devices, backend)
    if len(chosen) < 2:
        if ranks is not None or devices is not None:
            raise Error("verify compares one process with several, and was given one rank. Give it two or more.")
        chosen = choose_devices(2, None, backend)

    from oddfleet.verify.record import Orders
    from oddfleet.verify.script import verify_script

    orders = Orders("fleet", len(chosen), steps, layout, sync, dropout=not no_dropout)
    verdict = verify_script([script, *(arguments or [])], orders, chosen, backend, context.obj.debug)
    print(verdict.to_json() if as_json else verdict)
    raise typer.Exit(0 if verdict.same else 1)
