"""The commands that look at a fleet before training: `plan`, `probe` and `doctor`."""

import atexit
import dataclasses
import gc
import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from oddfleet.cli import flags
from oddfleet.cli.display import quieten_hugging_face
from oddfleet.cli.flags import (
    Backend,
    Devices,
    FleetFlags,
    Join,
    Json,
    Nodes,
    Ranks,
    Ray,
    SecretFile,
    TrustedNetwork,
    become_rank,
    exit_with,
    join_ranks,
)
from oddfleet.config.errors import Error
from oddfleet.config.settings import parse_layout, parse_sync, read_memory
from oddfleet.launch.local import choose_devices, run_local
from oddfleet.tools.bench.options import DtypeName, Setup
from oddfleet.tools.findings import Finding, as_json

_RARE_COLLECTIONS = 200_000  # Imports and the search make many small objects. Walking them took a fifth of the time.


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
    lora: Annotated[int | None, flags.count("Train LoRA adapters of this rank on all linear layers.")] = None,
    quantize: Annotated[
        Literal["nf4"] | None, typer.Option(help="With --lora: the frozen weights are in 4 bits.")
    ] = None,
    optimizer: flags.Optimizer = Setup.optimizer,
    precision: flags.MixedPrecision = Setup.precision,
    dtype: Annotated[
        DtypeName | None, typer.Option(help="Of the parameters. Default: float32, or bfloat16 with --quantize.")
    ] = None,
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
    from oddfleet.config.fleet_file import read_fleet

    if quantize and not lora:
        raise Error("--quantize freezes the weights, so something else must train. Add --lora 16.")
    fleet = read_fleet(fleet_file)
    layout_options = parse_layout(layout)
    sync_options = parse_sync(sync)
    layout_options.replicas_among(len(layout_options.working_ranks(len(fleet.devices))))
    if budgets := read_memory(memory, len(fleet.devices)):
        devices = (dataclasses.replace(device, memory_bytes=budgets[device.rank]) for device in fleet.devices)
        fleet = dataclasses.replace(fleet, devices=tuple(devices))
    if out:
        _check_out(out, fleet_file)
    quieten_hugging_face()
    gc.set_threshold(_RARE_COLLECTIONS)
    atexit.register(gc.freeze)  # Or Python would walk them all again, several times, on its way out.
    from oddfleet.planner.search import PlanOptions
    from oddfleet.recipes.models.presets import preset_length
    from oddfleet.recipes.tasks.load import default_experts, find_preset
    from oddfleet.tools.bench.forecast import forecast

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
        dtype=dtype or ("bfloat16" if quantize and precision == "none" else Setup.dtype),
    )
    advice = forecast(setup, fleet, PlanOptions(layout_options, sync_options, microbatch_size), lora, quantize)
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


def probe(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where rank 0 saves the figures.")] = Path("fleet.json"),
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    as_json: Json = False,
) -> None:
    """Measure each device, each link and each collective."""
    if os.environ.get("RANK", "0") == "0" and (out.is_dir() or not out.parent.is_dir()):
        raise Error(f"Can't save to {out}. Give --out the name of a file, in a folder that exists.")
    become_rank(context, ranks, devices, backend)
    from oddfleet.comm.connect import connect
    from oddfleet.profiler.profiler import probe_fleet

    with connect() as group, group.call("probe"):
        fleet = probe_fleet(group)
    if group.rank != 0:
        return
    print(fleet.to_json().rstrip() if as_json else fleet)
    try:
        out.write_text(fleet.to_json(), encoding="utf-8")
    except OSError as error:
        raise Error(f"Can't save to {out}: {error.strerror}. Name another file with --out.") from error
    print(f"Saved to {out}.", file=sys.stderr)


def doctor(
    context: typer.Context,
    ranks: Ranks = None,
    devices: Devices = None,
    backend: Backend = None,
    join: Join = None,
    ray: Ray = None,
    nodes: Nodes = None,
    secret_file: SecretFile = None,
    trusted_network: TrustedNetwork = False,
    prints_json: Json = False,
) -> None:
    """Check the devices and links, train under every layout, and say what to fix."""
    restarts = None if join is None and ray is None else 0  # A rank that dies is a finding.
    fleet = FleetFlags(join, ray, nodes, restarts, ranks, devices, backend, secret_file, trusted_network)
    program = ["-m", "oddfleet.tools.doctor", *["--json"] * prints_json, *["--on-each-machine"] * (join is not None)]
    if fleet.are_given:
        fleet.launch(context, program, with_code=False)
    if join_ranks(ranks, devices, backend):
        from oddfleet.tools.doctor import main

        main(prints_json=prints_json, on_each_machine=False)
        return
    try:
        chosen = choose_devices(ranks, devices, backend)
    except Error as error:
        if prints_json:
            print(as_json([Finding("devices", "failed", str(error))]))
        raise
    exit_with(context, run_local(program, chosen, backend=backend))
