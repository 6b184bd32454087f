"""`oddfleet plan`: predict how a model trains on a fleet, without the fleet and without memory for the model."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from oddfleet.bench.setup import Setup
from oddfleet.cli import workload as flags
from oddfleet.cli.display import quieten_hugging_face
from oddfleet.cli.invocation import Json
from oddfleet.spec.budget import read_memory
from oddfleet.spec.errors import Error
from oddfleet.spec.parse import parse_layout, parse_sync


def plan(
    fleet_file: Annotated[
        Path, typer.Option("--fleet", metavar="FILE", help="What oddfleet probe saved, or a description in TOML.")
    ],
    model: flags.Model,
    batch_size: flags.BatchSize = Setup.rows,
    length: Annotated[
        int | None, flags.count("Tokens in a row. Default: train's for a built-in model, or 128.")
    ] = None,
    vocabulary: flags.Vocabulary = None,
    image_size: flags.ImageSize = None,
    classes: flags.Classes = None,
    experts: flags.Experts = None,
    optimizer: flags.Optimizer = Setup.optimizer,
    precision: flags.MixedPrecision = Setup.precision,
    dtype: flags.Dtype = Setup.dtype,
    layout: Annotated[str, typer.Option(metavar="NAME", help="Predict this layout, and not the best one.")] = "auto",
    sync: Annotated[str, typer.Option(metavar="NAME", help="How replicas agree.")] = "exact",
    memory: Annotated[
        str | None, typer.Option(metavar="LIST", help="Each rank's budget, such as 24GB,8GB. Default: the fleet's.")
    ] = None,
    microbatch_size: Annotated[int | None, flags.count("The most rows in one pass. Default: what fits.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the plan, for --layout FILE.")] = None,
    as_json: Json = False,
) -> None:
    """Predict whether a model fits a fleet, how fast it trains, and what would help."""
    from oddfleet.spec.fleet_file import read_fleet

    fleet, layout_options, sync_options = read_fleet(fleet_file), parse_layout(layout), parse_sync(sync)
    layout_options.replica_size(len(layout_options.working_ranks(len(fleet.devices))))
    if budgets := read_memory(memory, len(fleet.devices)):
        devices = (dataclasses.replace(device, memory_bytes=budgets[device.rank]) for device in fleet.devices)
        fleet = dataclasses.replace(fleet, devices=tuple(devices))
    if out:
        _check_out(out, fleet_file)
    quieten_hugging_face()
    from oddfleet.bench.forecast import forecast
    from oddfleet.planner.choice import Wishes
    from oddfleet.zoo.models.presets import preset_length
    from oddfleet.zoo.tasks.load import default_experts, find_preset

    preset = find_preset(model)
    setup = Setup(
        model=preset or model,
        rows=batch_size,
        length=length or (preset_length(preset) if preset else Setup.length),
        vocabulary=vocabulary,
        image_size=image_size,
        classes=classes,
        experts=experts or default_experts(model, len(fleet.devices)),
        optimizer=optimizer,
        precision=precision,
        dtype=dtype,
    )
    advice = forecast(setup, fleet, Wishes(layout_options, sync_options, microbatch_size))
    print(advice.to_json().rstrip() if as_json else advice, flush=True)
    if out and not advice.plan:
        raise Error(f"Nothing was saved to {out}, since there is no plan for {setup.model} on this fleet.")
    if out and advice.plan:
        advice.plan.save(out)
        print(f"Saved to {out}.", file=sys.stderr)


def _check_out(out: Path, fleet_file: Path) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise Error(f"Can't save to {out}. Give --out the name of a file, in a folder that exists.")
    if out.exists() and out.samefile(fleet_file.expanduser()):
        raise Error(f"--out would overwrite the fleet in {out}. Name another file, such as plan.json.")
