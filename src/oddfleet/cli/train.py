"""`oddfleet train`: train a built-in or Hugging Face model."""

import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from oddfleet.cli.display import Display, quieten_hugging_face
from oddfleet.cli.invocation import Json
from oddfleet.cli.ranks import Backend, Devices, Ranks, become_rank, join_ranks
from oddfleet.cli.settings import with_setting_flags
from oddfleet.spec.settings import check_timeout
from oddfleet.zoo.job.request import Request, check_request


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
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for a silent rank.")] = 600,
    as_json: Json = False,
    **settings: Any,
) -> None:
    """Train a built-in or Hugging Face model, or compare syncs on it."""
    flags = {name: value for name, value in settings.items() if value not in (None, [])}
    request = Request(flags=flags, config_file=config, out=out, resume=resume, timeout_seconds=check_timeout(timeout))
    # Ranks that are there already check together, lest the others wait for one that has left.
    if not join_ranks(ranks, devices, backend):
        check_request(request, len(devices.split(",")) if devices else ranks)
        become_rank(context, ranks, devices, backend)
    quieten_hugging_face()
    from oddfleet.zoo.job.start import run_job

    with Display(as_json) as display:
        result = run_job(request, display.show)
    if result.stopped_by:
        raise typer.Exit(128 + signal.Signals[result.stopped_by])
