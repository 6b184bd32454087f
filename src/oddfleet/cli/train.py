"""`oddfleet train`: train a built-in or Hugging Face model."""

import ast
import dataclasses
import functools
import inspect
import itertools
import os
import shlex
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeVar, get_args, get_origin, get_type_hints

import typer

from oddfleet.cli.display import Display, quieten_hugging_face
from oddfleet.cli.flags import (
    Backend,
    Devices,
    FleetFlags,
    Join,
    Json,
    MaxRestarts,
    Nodes,
    Ranks,
    Ray,
    SecretFile,
    TrustedNetwork,
    become_rank,
    join_ranks,
)
from oddfleet.config.settings import check_timeout
from oddfleet.launch.local import announce
from oddfleet.launch.rounds import ROUND_VARIABLE
from oddfleet.recipes.job.config import Config, checked, read_settings
from oddfleet.recipes.job.events import DryRunEnded, Event, Summary, SyncComparison
from oddfleet.recipes.job.request import JobRequest, check_folder, check_request, needs_own_code, settle
from oddfleet.recipes.tasks.options import TaskOptions

# Makes a flag of each field of `Config`, with the field's docstring as its help.

Command = TypeVar("Command", bound=Callable[..., Any])

_PANELS = {  # By the first setting in each.
    "model": "Model and data",
    "steps": "Training",
    "layout": "Fleet",
    "eval_every": "Evaluation and checkpoints",
    "trace": "Trace",
}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def with_setting_flags(command: Command) -> Command:
    """The flags arrive in the command's `**` parameter, with None for those that are not given."""
    signature = inspect.signature(command)
    own = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    flags = list(_flags())
    command.__dict__["__signature__"] = signature.replace(parameters=[*own, *flags])
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *flags]}
    return command


def _flags() -> Iterator[inspect.Parameter]:
    hints = get_type_hints(Config)
    helps = _docstrings(TaskOptions) | _docstrings(Config)
    panel = None
    for field in dataclasses.fields(Config):
        panel = _PANELS.get(field.name, panel)
        kind, metavar, choices = _flag_type(hints[field.name])
        value = ", ".join(field.default) if isinstance(field.default, tuple) else field.default
        default = f"Default: {'on' if value is True else value}." if value else ""
        text = " ".join(filter(None, [choices, helps.get(field.name), default])).replace("`", "")
        place = "Switches: --no-NAME turns one off" if kind is bool else panel
        option = typer.Option(help=text, metavar=metavar, rich_help_panel=place, show_default=False)
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag_type(hint: Any) -> tuple[Any, str | None, str]:
    """The type, its name and any choices. Whatever is more than a number or a switch goes to `Config` as text."""
    if hint == tuple[str, ...]:
        return list[str], "TEXT", ""
    kinds = [kind for kind in get_args(hint) if kind is not type(None)] if _is_union(hint) else [hint]
    if get_origin(kinds[0]) is Literal:
        return str, "NAME", f"One of {', '.join(get_args(kinds[0]))}."
    if get_origin(kinds[0]) is tuple:
        return str, "LIST", ""
    return (kinds[0], _METAVARS.get(kinds[0]), "") if len(kinds) == 1 else (str, "TEXT", "")


def _is_union(hint: Any) -> bool:
    return get_origin(hint) not in (None, Literal, tuple)


def _docstrings(cls: type) -> dict[str, str]:
    module = ast.parse(inspect.getsource(inspect.getmodule(cls) or cls))
    body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
    return {
        ast.unparse(field.target): ast.literal_eval(following.value)
        for field, following in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


_CONFIG = "oddfleet-config.toml"


@with_setting_flags
def train(
    context: typer.Context,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file of the settings below. Flags override it.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --out from its newest checkpoint.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the data as it will be trained on and the plan, and stop.")
    ] = False,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a silent rank.")] = 600,
    as_json: Json = False,
    join: Join = None,
    ray: Ray = None,
    nodes: Nodes = None,
    max_restarts: MaxRestarts = None,
    secret_file: SecretFile = None,
    trusted_network: TrustedNetwork = False,
    **settings: Any,
) -> None:
    """Train a built-in or Hugging Face model, or compare syncs on it."""
    flags = {name: value for name, value in settings.items() if value not in (None, [])}
    timeout = check_timeout(timeout)
    request = JobRequest(
        flags=flags, config_file=config, out=out, resume=resume, dry_run=dry_run, timeout_seconds=timeout
    )
    fleet = FleetFlags(join, ray, nodes, max_restarts, ranks, devices, backend, secret_file, trusted_network)
    if ROUND_VARIABLE in os.environ:
        began_at = os.environ["TORCHELASTIC_RUN_ID"].partition(".")[0]
        out = out or Path("runs", f"fleet-{began_at}")
        request = dataclasses.replace(request, out=out, shares_data=True, round=int(os.environ[ROUND_VARIABLE]))
    elif fleet.are_given:
        _launch(context, fleet, request)
    # Ranks that are there already check together, lest the others wait for one that has left.
    elif not join_ranks(ranks, devices, backend):
        check_request(request, len(devices.split(",")) if devices else ranks)
        become_rank(context, ranks, devices, backend)
    quieten_hugging_face()
    with Display(as_json) as display:
        from oddfleet.recipes.job.start import run_job

        result = run_job(request, functools.partial(_show, display, request.elastic))
    if not isinstance(result, DryRunEnded) and result.stopped_by:
        raise typer.Exit(128 + signal.Signals[result.stopped_by])


def _launch(context: typer.Context, fleet: FleetFlags, request: JobRequest) -> NoReturn:
    """Only the ranks can tell whether the run has begun, and whether any machine has the data."""
    if request.resume and request.out is None:
        check_folder(request, None)
    if fleet.join and not request.resume:
        settle(dataclasses.replace(request, shares_data=True), {}, None, is_main=False)
    checked(request.flags)
    program = ["-m", "oddfleet", *context.obj.arguments]
    attachments = {}
    if fleet.ray and request.config_file:
        read_settings(request.config_file)
        program += ["--config", _CONFIG]
        attachments[_CONFIG] = request.config_file.read_bytes()
    fleet.launch(context, program, attachments, with_code=bool(fleet.ray) and needs_own_code(request))


def _show(display: Display, elastic: bool, event: Event) -> None:
    """When an elastic run's ranks stop, others will usually go on, so there is no result to show."""
    if elastic and isinstance(event, Summary | SyncComparison) and event.stopped_by:
        announce(f"Saved. To go on after a stop, give the same command, with --out {shlex.quote(str(event.folder))}")
    else:
        display.show(event)
