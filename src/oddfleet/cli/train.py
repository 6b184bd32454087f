"""`oddfleet train`: train a built-in or Hugging Face model."""

import dataclasses
import functools
import os
import shlex
import signal
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from oddfleet.cli.display import Display, quieten_hugging_face
from oddfleet.cli.fleet_flags import FleetFlags, Join, MaxRestarts, Nodes, Ray, SecretFile, TrustedNetwork
from oddfleet.cli.invocation import Json
from oddfleet.cli.ranks import Backend, Devices, Ranks, become_rank, join_ranks
from oddfleet.cli.settings import with_setting_flags
from oddfleet.launch.rounds import ROUND_VARIABLE
from oddfleet.launch.supervise import announce
from oddfleet.spec.settings import check_timeout
from oddfleet.zoo.job.comparison import Comparison
from oddfleet.zoo.job.config_file import checked, read_settings
from oddfleet.zoo.job.events import Event, Rehearsed, Summary
from oddfleet.zoo.job.request import Request, check_folder, check_request, settle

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
    request = Request(flags=flags, config_file=config, out=out, resume=resume, dry_run=dry_run, timeout_seconds=timeout)
    fleet = FleetFlags(join, ray, nodes, max_restarts, ranks, devices, backend, secret_file, trusted_network)
    if ROUND_VARIABLE in os.environ:
        began_at = os.environ["TORCHELASTIC_RUN_ID"].partition(".")[0]
        out = out or Path("runs", f"fleet-{began_at}")
        request = dataclasses.replace(request, out=out, round=int(os.environ[ROUND_VARIABLE]))
    elif fleet.are_given:
        _launch(context, fleet, request)
    # Ranks that are there already check together, lest the others wait for one that has left.
    elif not join_ranks(ranks, devices, backend):
        check_request(request, len(devices.split(",")) if devices else ranks)
        become_rank(context, ranks, devices, backend)
    quieten_hugging_face()
    with Display(as_json) as display:
        from oddfleet.zoo.job.start import run_job

        result = run_job(request, functools.partial(_show, display, request.elastic))
    if not isinstance(result, Rehearsed) and result.stopped_by:
        raise typer.Exit(128 + signal.Signals[result.stopped_by])


def _launch(context: typer.Context, fleet: FleetFlags, request: Request) -> NoReturn:
    """Only the ranks can tell whether the run has begun. A machine that lacks the data must not end it for all."""
    if request.resume and request.out is None:
        check_folder(request, None)
    if fleet.join and not request.resume:
        settle(request, {}, None, is_main=False)
    checked(request.flags)
    program, attachments = ["-m", "oddfleet", *context.obj.arguments], {}
    if fleet.ray and request.config_file:
        read_settings(request.config_file)
        program += ["--config", _CONFIG]
        attachments[_CONFIG] = request.config_file.read_bytes()
    fleet.launch(context, program, attachments)


def _show(display: Display, elastic: bool, event: Event) -> None:
    """When an elastic run's ranks stop, others will usually go on, so there is no result to show."""
    if elastic and isinstance(event, Summary | Comparison) and event.stopped_by:
        announce(f"Saved. To go on after a stop, give the same command, with --out {shlex.quote(str(event.folder))}")
    else:
        display.show(event)
