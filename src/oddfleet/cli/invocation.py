"""What every command shares: the line that it was called with, `--json`, and how a launch's outcome ends it."""

import sys
from dataclasses import dataclass
from typing import Annotated, NoReturn

import typer

from oddfleet.launch.supervise import Outcome
from oddfleet.spec.errors import Error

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


def exit_with(context: typer.Context, outcome: Outcome) -> NoReturn:
    if outcome.failure:
        print(outcome.failure.describe(context.obj.debug), file=sys.stderr)
    raise typer.Exit(outcome.status)
