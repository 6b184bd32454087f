"""The commands that start a user's script: `run`, `emulate` and `verify`."""

import ast
import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from oddfleet.cli import flags
from oddfleet.config.errors import Error
from oddfleet.config.options import check_positive
from oddfleet.config.settings import parse_layout, parse_sync
from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.emulate import MOST_PACED_LOAD, are_crowded, read_sites, read_wiring, run_emulated, seat_ranks
from oddfleet.launch.local import choose_devices, run_local


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="The script's own: all that follows SCRIPT.")
    ] = None,
    ranks: flags.Ranks = None,
    devices: flags.Devices = None,
    backend: flags.Backend = None,
    join: flags.Join = None,
    ray: flags.Ray = None,
    nodes: flags.Nodes = None,
    max_restarts: flags.MaxRestarts = None,
    secret_file: flags.SecretFile = None,
    trusted_network: flags.TrustedNetwork = False,
) -> None:
    """Start a script on the ranks of this machine, or of several."""
    fleet = flags.FleetFlags(join, ray, nodes, max_restarts, ranks, devices, backend, secret_file, trusted_network)
    if not Path(script).is_file():
        raise Error(f"There is no file {script}. Name a Python script, as in: oddfleet run --ranks 2 train.py")
    program = [script, *(arguments or [])]
    if ranks != 1 and os.environ.get("RANK", "0") == "0" and (name := _plain_trainer(Path(script))):
        typer.echo(
            f"Warning: {script} uses the plain {name}, so this is only DDP: equal shares, and a larger global batch. "
            "To plan for unequal machines, import it from oddfleet.hf, or use oddfleet.hf.wrap.",
            err=True,
        )
    if fleet.are_given:
        fleet.launch(context, program, with_code=True)
    if flags.join_ranks(ranks, devices, backend):
        command = python_command(program)
        os.execv(command[0], command)
    flags.exit_with(context, run_local(program, choose_devices(ranks, devices, backend), backend=backend))


def _plain_trainer(script: Path) -> str | None:
    """The trainer of transformers or TRL that the script names, unless it also uses oddfleet."""
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes())))
    except (SyntaxError, ValueError):  # The ranks will say so.
        return None
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [f"{node.module}.{x.name}" for node in nodes if isinstance(node, ast.ImportFrom) for x in node.names]
    names += [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    if any(name.partition(".")[0] == "oddfleet" for name in names):
        return None
    return next((name for name in names if re.fullmatch(r"(transformers|trl)\.[\w.]*Trainer", name)), None)


_STANDARD_ERROR = 2


def emulate(
    context: typer.Context,
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="What each rank runs, after --.")],
    speeds: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="Each rank's speed relative to the fastest, such as 1,0.33. Default: equal."),
    ] = None,
    paced: Annotated[
        bool, typer.Option("--paced", help="Speeds are parts of one core, and ranks sleep, so that many fit on few.")
    ] = False,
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
    each = [1] * sum(sizes or [2]) if speeds is None else flags.by_rank("--speeds", speeds, "1,0.33")
    seats = seat_ranks(each, paced=paced)
    wiring = read_wiring(len(seats), sizes, mbit, delay, link or ())
    cores = len({seat.core for seat in seats})
    if are_crowded(seats):
        print(
            f"Warning: {len(seats)} ranks share {cores} core{'s' * (cores > 1)}, "
            "so they won't have the speeds asked for. Results hold, but timings don't. "
            f"With --paced they do, while the speeds on a core add up to {MOST_PACED_LOAD} at most.",
            file=sys.stderr,
        )
    emulation = run_emulated(command, seats, wiring, stdout=_STANDARD_ERROR if as_json else None)
    if emulation.outcome.status == 0 and as_json:
        granted = None if are_crowded(seats) else [round(seat.speed, 3) for seat in seats]
        figures = {"version": 1, "speeds": granted, "mbit": mbit, "wire_bytes": emulation.wire_bytes}
        print(json.dumps(figures | ({"site_bytes": emulation.site_bytes} if emulation.site_bytes else {})))
    elif emulation.outcome.status == 0 and emulation.wire_bytes:
        print(f"On the wire: {_sent('rank', emulation.wire_bytes)}.", file=sys.stderr)
        if emulation.site_bytes:
            print(f"Between sites: {_sent('site', emulation.site_bytes)}.", file=sys.stderr)
    flags.exit_with(context, emulation.outcome)


def _sent(sender: str, counts: list[int]) -> str:
    return ", ".join(f"{sender} {number} sent {decimal(count)}" for number, count in enumerate(counts))


def verify(
    context: typer.Context,
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file that uses oddfleet.Trainer.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARG", help="The script's own: all that follows SCRIPT.")
    ] = None,
    ranks: flags.Ranks = None,
    devices: flags.Devices = None,
    backend: flags.Backend = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Steps to compare. Then the script is stopped.")] = 5,
    layout: Annotated[str | None, typer.Option(metavar="L", help="In place of the script's layout.")] = None,
    sync: Annotated[str | None, typer.Option(metavar="S", help="In place of the script's sync.")] = None,
    no_dropout: Annotated[
        bool, typer.Option("--no-dropout", help="Switch dropout off, since ranks draw other numbers.")
    ] = False,
    as_json: flags.Json = False,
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

    from oddfleet.tools.verify.check import verify_script
    from oddfleet.tools.verify.record import WatchOrders

    orders = WatchOrders("fleet", len(chosen), steps, layout, sync, dropout=not no_dropout)
    verdict = verify_script([script, *(arguments or [])], orders, chosen, backend, context.obj.debug)
    print(verdict.to_json() if as_json else verdict)
    raise typer.Exit(0 if verdict.same else 1)
