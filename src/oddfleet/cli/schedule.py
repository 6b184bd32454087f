"""`oddfleet schedule`: build a pipeline schedule, time it in the simulator, and draw it."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from oddfleet.cli.flags import Json
from oddfleet.config.errors import Error
from oddfleet.config.options import SCHEDULES, Pipeline
from oddfleet.layouts.pipeline.schedule import PassCosts, check_written, chunk_devices, simulate
from oddfleet.layouts.pipeline.schedule_search import make_schedule
from oddfleet.report.schedule import draw_text

_MOST_FORWARDS = 50_000


def schedule(
    kind: Annotated[
        str, typer.Option(metavar="NAME", help=f"One of {', '.join(SCHEDULES)}, or each stage's passes.")
    ] = "auto",
    stages: Annotated[int, typer.Option(metavar="N", min=1, help="The number of devices.")] = 4,
    microbatches: Annotated[int, typer.Option(metavar="N", min=1, help="The microbatches of a step.")] = 8,
    costs: Annotated[
        str, typer.Option(metavar="F,B,W,C", help="The time of a stage's three passes, and of a transfer.")
    ] = "1,1,1,0",
    speeds: Annotated[
        str | None, typer.Option(metavar="LIST", help="Each stage's speed, such as 1,0.33. It divides F, B and W.")
    ] = None,
    memory: Annotated[
        float | None, typer.Option(metavar="N", help="The most that a stage may hold. From F to B a microbatch is 1.")
    ] = None,
    kept: Annotated[float, typer.Option(metavar="X", help="The fraction that it holds from B to W.")] = 0.432,
    warmup: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The first stage's forwards before its first B.")
    ] = None,
    svg: Annotated[Path | None, typer.Option("--svg", "--out", metavar="FILE", help="Draw to an SVG file.")] = None,
    as_json: Json = False,
) -> None:
    """Draw a pipeline schedule, and give its bubble rate."""
    if "F" in kind:
        kind = Pipeline(schedule=kind).schedule
        stages = kind.count("/") + 1
        microbatches = check_written(kind, stages)
    if stages * microbatches > _MOST_FORWARDS:
        raise Error(f"--stages times --microbatches may be {_MOST_FORWARDS} at most, not {stages * microbatches}.")
    figures = _read_costs(chunk_devices(kind, stages), costs, speeds, math.inf if memory is None else memory, kept)
    built = make_schedule(kind, stages, microbatches, figures, warmup)
    timeline = simulate(built, figures)
    if not timeline.fits:
        raise Error(
            f"{kind} holds up to {max(timeline.peaks):g} on a stage, and --memory allows {memory:g}. "
            "Use --kind auto, which keeps to any memory, or a shorter --warmup."
        )
    summary = (
        f"{kind if kind in SCHEDULES else 'As written'}, {stages} stage{'s' * (stages > 1)}, "
        f"{microbatches} microbatch{'es' * (microbatches > 1)}: "
        f"bubble rate {timeline.bubble:.4f}, time {timeline.seconds:.6g}, peak memory {max(timeline.peaks):.4g}"
    )
    if svg:
        from oddfleet.report.schedule_svg import draw_svg  # With matplotlib, which takes a while to import.

        try:
            svg.write_text(draw_svg(timeline, summary), encoding="utf-8")
        except OSError as error:
            raise Error(f"Can't save to {svg}: {error.strerror}. Name another file with --svg.") from error
        print(f"Saved to {svg}.", file=sys.stderr)
    if as_json:
        asked = {"version": 1, "kind": kind, "stages": stages, "microbatches": microbatches}
        found = {"bubble": timeline.bubble, "time": timeline.seconds, "peaks": timeline.peaks, "orders": built.letters}
        print(json.dumps(asked | found))
        return
    if not svg:
        console = Console()
        console.print(draw_text(timeline, console.width), soft_wrap=True)
    print(summary)
    if not svg:
        print(f"As a layout: pipeline:schedule={built.text}")


def _read_costs(devices: tuple[int, ...], times: str, speeds: str | None, memory: float, kept: float) -> PassCosts:
    stages = max(devices) + 1
    wanted = "four times, for F, B, W and a transfer, as in 18.5,18.1,9.3,0.6"
    forward, backward, weight, delay = given = _numbers("--costs", times, 4, wanted)
    if min(given) < 0 or not forward + backward + weight:
        raise Error(f"--costs takes no time below 0, and a pass that takes some, not {times!r}.")
    wanted = f"a number above 0 for each of the {stages} stages"
    each = (1.0,) * stages if speeds is None else _numbers("--speeds", speeds, stages, wanted)
    if min(each) <= 0:
        raise Error(f"--speeds takes {wanted}, not {speeds!r}.")
    if not 0 <= kept <= 1:
        raise Error(f"--kept takes a fraction from 0 to 1, not {kept:g}.")
    if not memory >= 1:
        raise Error(f"--memory must be at least 1, which is what one microbatch holds, not {memory:g}.")
    equal = PassCosts.uniform(stages, forward, backward, weight, delay, kept=kept, memory=memory, chunks=len(devices))

    def paced(seconds: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(time / each[device] for time, device in zip(seconds, devices, strict=True))

    return replace(equal, forward=paced(equal.forward), backward=paced(equal.backward), weight=paced(equal.weight))


def _numbers(flag: str, text: str, count: int, wanted: str) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(",")))
    except ValueError:
        numbers = ()
    if len(numbers) != count or not all(number == 0 or 1e-30 < abs(number) < 1e30 for number in numbers):
        raise Error(f"{flag} takes {wanted}, not {text!r}.")
    return numbers
