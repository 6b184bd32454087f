"""A simulated schedule for the terminal: a line a device, with time running to the right."""

import math

from rich.text import Text

from oddfleet.layouts.pipeline.schedule import Pass, Simulation

_COLOURS = {"F": ("#9ecae9", "#74b0dc"), "B": ("#ffc685", "#f9a857"), "W": ("#b5dfa5", "#8fcb7c")}
_MOST_BANDS = 12


def colour_of(each: Pass) -> str:
    """Two shades by turns tell neighbours apart."""
    return _COLOURS[each.action.kind][each.action.microbatch % 2]


def letter_of(each: Pass, devices: int) -> str:
    """A device's second chunk is in lower case."""
    return each.action.kind if each.action.chunk < devices else each.action.kind.lower()


def shortest_pass(timeline: Simulation) -> float:
    """Of those that take any time."""
    lengths = (end - start for passes in timeline.passes for _, start, end in passes if end > start)
    return min(lengths, default=timeline.seconds)


def legend(timeline: Simulation) -> str:
    devices = len(timeline.passes)
    second = any(each.action.chunk >= devices for each in timeline.passes[0])
    return "F forward, B input's gradient, W weights' gradient" + "; lower case: second chunk" * second


def draw_text(timeline: Simulation, columns: int) -> Text:
    """It goes on in further bands where the shortest pass would otherwise get no cell."""
    devices = len(timeline.passes)
    names = [f"stage {device:<{len(str(devices - 1))}} " for device in range(devices)]
    width = max(columns - len(names[0]), 10)
    shortest = shortest_pass(timeline)
    # Whole cells for the shortest pass, so that equal passes look equal.
    cells = max(1, math.floor(width * shortest / timeline.seconds + 1e-9))
    scale = min(cells / shortest, _MOST_BANDS * width / timeline.seconds)
    digits = len(str(max(each.action.microbatch for each in timeline.passes[0])))
    total = _cell(timeline.seconds, scale)
    lines = [_line(passes, devices, scale, total, numbered=cells > digits) for passes in timeline.passes]
    drawing = Text()
    for start in range(0, total, width):
        for name, line in zip(names, lines, strict=True):
            drawing.append(name).append(line[start : start + width]).append("\n")
        drawing.append("\n")
    return drawing.append(legend(timeline), "dim")


def _cell(seconds: float, scale: float) -> int:
    return math.floor(seconds * scale + 0.5 + 1e-9)


def _line(passes: tuple[Pass, ...], devices: int, scale: float, total: int, *, numbered: bool) -> Text:
    line = Text()
    for each in passes:
        line.append("." * (_cell(each.start, scale) - len(line)), "dim")
        cells = _cell(each.end, scale) - len(line)
        letter = letter_of(each, devices)
        label = f"{letter}{each.action.microbatch}".ljust(cells) if numbered else letter * cells
        line.append(label[:cells], f"black on {colour_of(each)}")
    return line.append("." * (total - len(line)), "dim")
