"""A simulated schedule as an SVG picture: a row a device, a box a pass, and an axis of time."""

import math
from collections.abc import Iterator
from html import escape

from oddfleet.report.schedule_text import colour_of, legend, letter_of, shortest_pass
from oddfleet.report.ticks import round_ticks
from oddfleet.spec.schedule.simulate import Pass, Timeline

_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 28, 44, 56
_ROW, _BOX = 30, 26
_NARROWEST, _WIDEST = 720, 2400
_LETTER = 7.5


def draw_svg(timeline: Timeline, title: str) -> str:
    devices = len(timeline.passes)
    shortest = shortest_pass(timeline)
    plot = min(max(_NARROWEST, 4 * _LETTER * timeline.seconds / shortest), _WIDEST)
    scale, axis = plot / timeline.seconds, _TOP + devices * _ROW
    width, height = math.ceil(_LEFT + plot + _RIGHT), axis + _BOTTOM
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, DejaVu Sans, sans-serif" font-size="11" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(_LEFT, 26, title, 'font-size="14"'),
    ]
    for device, passes in enumerate(timeline.passes):
        top = _TOP + device * _ROW
        parts.append(_text(_LEFT - 10, top + 17, f"stage {device}", 'text-anchor="end"'))
        parts.append(f'<rect x="{_LEFT}" y="{top}" width="{plot:.1f}" height="{_BOX}" fill="#eee"/>')
        for each in passes:
            parts += _box(each, letter_of(each, devices), top, scale)
    for time in round_ticks(timeline.seconds, plot / 90):
        x = _LEFT + time * scale
        parts.append(f'<path d="M{x:.1f} {axis - 2}v5" stroke="#666"/>')
        parts.append(_text(x, axis + 16, f"{time:g}", 'text-anchor="middle" fill="#666"'))
    parts.append(_text(_LEFT, axis + 40, legend(timeline), 'fill="#666"'))
    return "\n".join([*parts, "</svg>", ""])


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'


def _box(each: Pass, letter: str, top: int, scale: float) -> Iterator[str]:
    (kind, chunk, microbatch), start, end = each
    left, width = _LEFT + start * scale, (end - start) * scale
    yield (
        f'<rect x="{left:.2f}" y="{top}" width="{width:.2f}" height="{_BOX}" fill="{colour_of(each)}" stroke="white" '
        f'stroke-width="0.5"><title>{kind}, chunk {chunk}, microbatch {microbatch}: {start:g} to {end:g}</title></rect>'
    )
    labels = [label for label in (f"{letter}{microbatch}", letter) if len(label) * _LETTER + 3 <= width]
    if labels:
        yield _text(left + width / 2, top + 17, labels[0], 'text-anchor="middle" pointer-events="none"')
