"""`oddfleet bench`: time oddfleet beside PyTorch's own strategies."""

import sys
from typing import Annotated

import typer

from oddfleet.cli.invocation import Json
from oddfleet.cli.ranks import Backend, Devices, Ranks, become_rank

_DEFAULT_CONTENDERS = ("oddfleet", "ddp", "ddp-1mb")
_TIMEOUT_SECONDS = 3600  # The fastest rank waits while the slowest trains on whole batches alone.


def bench(
    context: typer.Context,
    contenders: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="CONTENDER",
            help=f"oddfleet, oddfleet=LAYOUT+SYNC, or one of PyTorch's. Default: {' '.join(_DEFAULT_CONTENDERS)}.",
        ),
    ] = None,
    model: Annotated[str, typer.Option(metavar="NAME", help="A built-in model.")] = "gpt-mini",
    batch_size: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in a step, over all ranks.")] = 32,
    length: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a row, for a language model.")] = 128,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns of each contender.")] = 3,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Time oddfleet beside PyTorch's own strategies."""
    become_rank(context, ranks, devices, backend)
    from oddfleet.bench.compare import compare
    from oddfleet.bench.workload import make_workload
    from oddfleet.comm.connect import connect

    def announce(news: str) -> None:
        if group.rank == 0:
            print(news, file=sys.stderr)

    workload = make_workload(model, batch_size, length)
    with connect(_TIMEOUT_SECONDS) as group, group.call("bench"):
        comparison = compare(group, workload, contenders or _DEFAULT_CONTENDERS, rounds, announce)
    if group.rank == 0:
        print(comparison.to_json().rstrip() if as_json else comparison)
