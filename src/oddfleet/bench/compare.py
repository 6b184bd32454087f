"""One benchmark from start to end, as each rank runs it. The ranks only give orders: workers do the training."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path

from oddfleet.bench.comparison import ALONE, LIMIT, Comparison
from oddfleet.bench.contenders import Alone, Contender
from oddfleet.bench.figures import TERA
from oddfleet.bench.heats import Heats
from oddfleet.bench.setup import Setup
from oddfleet.bench.survey import take_survey
from oddfleet.bench.workload import make_workload
from oddfleet.comm.collectives import require_same
from oddfleet.comm.connect import connect
from oddfleet.launch.failure import Failure
from oddfleet.launch.fork_server import ForkServer
from oddfleet.spec.errors import Error
from oddfleet.spec.shares import check_shares
from oddfleet.zoo.tasks.load import default_experts, find_preset

_TIMEOUT_SECONDS = 600  # The ranks meet several times a second, so this is for their start.


def compare(
    fork_server: ForkServer,
    setup: Setup,
    contenders: Mapping[str, Contender],
    traces: Path | None,
    announce: Callable[[str], None],
    on_failure: Callable[[str, Failure], None],
) -> Comparison:
    """`announce` is told what comes next, and `on_failure` why a contender is out."""
    with _without_gpu():
        group = connect(_TIMEOUT_SECONDS)
    with group, group.call("bench"):
        facts = {name: str(value) for name, value in asdict(setup).items() if name != "model"}  # Paths may differ.
        facts |= {"the list of contenders": " ".join(contenders), "--profile": "given" if traces else "not given"}
        require_same(group, "their flags", facts, "Give every rank the same command.")
        if setup.shares:
            check_shares(setup.shares, group.size)
        model = find_preset(setup.model) or setup.model
        setup = replace(setup, model=model, experts=setup.experts or default_experts(model, group.size))
        workload = make_workload(setup)
        if traces and group.rank == 0:
            _make_folder(traces)
        survey = take_survey(group, fork_server, workload)
        # First, since what it takes shows how much room the others may need.
        heats = Heats(
            group, fork_server, workload, survey, {ALONE: Alone(), **contenders}, traces, announce, on_failure
        )
        heats.run()
        group.exchange("the end")
    figures = {name: heats.figures[name] for name in [*(name for name in contenders if name != ALONE), ALONE]}
    seconds = {name: each.seconds for name, each in figures.items()} | {LIMIT: heats.limit}
    return Comparison(
        model=setup.model,
        parameters=survey.parameters,
        rows=setup.rows,
        length=workload.length,
        backend=survey.backend,
        devices=survey.devices,
        seconds={name: value for name, value in seconds.items() if value},
        tflop_per_step=survey.flops.step / TERA if survey.flops else None,
        budgets=tuple(room.device for room in survey.rooms),
        setup=setup,
        contenders=figures,
    )


@contextlib.contextmanager
def _without_gpu() -> Iterator[None]:
    """Or the rank's own CUDA context would take memory from the contenders."""
    forced = {"ODDFLEET_DEVICE": "cpu", "ODDFLEET_BACKEND": "gloo"}
    before = {name: os.environ.get(name, "") for name in forced}
    os.environ.update(forced)
    try:
        yield
    finally:
        os.environ.update(before)


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"Cannot write traces to {folder}: {error.strerror}. Give --profile another folder.") from None
