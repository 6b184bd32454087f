"""What every command shares: the line that it was called with, `--json`, and how a launch's outcome ends it."""

import sys
from dataclasses import dataclass
from typing import Annotated, NoReturn

import typer

from oddfleet.launch.supervise import Outcome

Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON, and nothing else on standard output.")]


@dataclass
class Invocation:
    """The `obj` of every command's context. `debug` is set while the line is parsed."""

    arguments: list[str]
    debug: bool = False


def exit_with(context: typer.Context, outcome: Outcome) -> NoReturn:
    if outcome.failure:
        print(outcome.failure.describe(context.obj.debug), file=sys.stderr)
    raise typer.Exit(outcome.status)
