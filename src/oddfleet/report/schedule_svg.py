"""A simulated schedule as an SVG picture: a row a device, a box a pass, and an axis of time."""

import io
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from oddfleet.layouts.pipeline.schedule import Simulation
from oddfleet.report.schedule import colour_of, legend, letter_of, shortest_pass

_LETTER_INCHES = 0.08
_SVG = "http://www.w3.org/2000/svg"


def draw_svg(timeline: Simulation, title: str) -> str:
    devices = len(timeline.passes)
    inches = min(max(8, 4 * _LETTER_INCHES * timeline.seconds / shortest_pass(timeline)), 26)
    figure = Figure(figsize=(inches, 0.33 * devices))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, timeline.seconds), ylim=(devices - 0.5, -0.5), facecolor="#eee")
    axes.set_yticks(range(devices), [f"stage {device}" for device in range(devices)])
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(legend(timeline), loc="left", color="#666")
    axes.spines[:].set_visible(False)
    tooltips = {}
    for device, passes in enumerate(timeline.passes):
        for each in passes:
            (kind, chunk, microbatch), start, end = each
            name = f"{kind}-{chunk}-{microbatch}"
            tooltips[name] = f"{kind}, chunk {chunk}, microbatch {microbatch}: {start:g} to {end:g}"
            style: dict[str, Any] = {"facecolor": colour_of(each), "edgecolor": "white", "linewidth": 0.5}
            axes.add_artist(Rectangle((start, device - 0.45), end - start, 0.9, gid=name, **style))
            label = f"{letter_of(each, devices)}{microbatch}"
            room = (end - start) / timeline.seconds * inches / _LETTER_INCHES - 0.4
            if room >= 1:
                text = label if room >= len(label) else label[0]
                axes.text((start + end) / 2, device, text, ha="center", va="center", size=8)
    buffer = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    svg = ElementTree.fromstring(buffer.getvalue())
    for group in svg.iter(f"{{{_SVG}}}g"):
        if group.get("id") in tooltips:
            ElementTree.SubElement(group, f"{{{_SVG}}}title").text = tooltips[group.attrib["id"]]
    ElementTree.register_namespace("", _SVG)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
