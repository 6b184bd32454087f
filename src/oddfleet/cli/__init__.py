"""The `oddfleet` command: its subcommands, and how an error becomes one message and an exit status.

A subcommand is a function in a module of its own, registered in `build_app`. It imports what needs torch inside the
function, so that `--help` answers at once.
"""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from oddfleet.cli.bench import bench
from oddfleet.cli.files import cache, export, report
from oddfleet.cli.flags import Command, Commands, Invocation
from oddfleet.cli.plan import doctor, plan, probe
from oddfleet.cli.run import emulate, run, verify
from oddfleet.cli.schedule import schedule
from oddfleet.cli.train import train
from oddfleet.config.errors import Error
from oddfleet.config.version import __version__
from oddfleet.launch.failure import exit_on_ctrl_c, from_exception, hand_over

_PASSES_ON_ARGUMENTS = {"allow_interspersed_args": False}


def build_app() -> typer.Typer:
    app = typer.Typer(cls=Commands, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_root)
    for function in (train, run, export, probe, plan, schedule, bench, verify, doctor, report, emulate, cache):
        settings = _PASSES_ON_ARGUMENTS if function in (run, verify, emulate) else None
        app.command(cls=Command, context_settings=settings)(function)
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    invocation = Invocation(list(sys.argv[1:] if arguments is None else arguments))
    try:
        status = exit_on_ctrl_c(lambda: _dispatch(invocation))
    except Exception as error:
        failure = from_exception(error)
        if not hand_over(failure):
            print(failure.describe(invocation.debug), file=sys.stderr)
        status = failure.status
    sys.exit(status)


def _dispatch(invocation: Invocation) -> int:
    group: Any = typer.main.get_command(build_app())
    debug = next(option for option in group.params if option.name == "debug")
    for command in group.commands.values():
        command.params.append(debug)
    try:
        status = group.main(invocation.arguments or ["--help"], "oddfleet", standalone_mode=False, obj=invocation)
    except Exception as error:
        # Usage errors are click's or typer's own, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        path = getattr(getattr(error, "ctx", None), "command_path", "oddfleet")
        raise Error(f"{error.format_message()}\nSee '{path} --help'.") from error
    return int(status or 0)


def _note_debug(context: typer.Context, given: bool) -> None:
    context.obj.debug |= given


def _print_version(given: bool) -> None:
    if given:
        print(f"oddfleet {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show an error's traceback.", callback=_note_debug, expose_value=False)
    ] = False,
) -> None:
    """Train one PyTorch model on unequal machines, with the same result as on one."""
