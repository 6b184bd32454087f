"""Run folders with made-up figures, so that no test depends on the machine's speed, and pages taken apart."""

import json
from html.parser import HTMLParser
from pathlib import Path

from oddfleet.config.fleet import Device, Fleet, Link
from oddfleet.config.plan import Alternative, Plan, plan_to_json
from oddfleet.report.page.document import draw_report
from oddfleet.report.run import read_runs

RELEASED = Path(__file__).parents[1] / "released/1/run"
MARKUP = "<b id=\"theirs\">a & b's</b></pre></title><script>document.title = 'ran'</script>"


def entry(seconds=1.0, waits=(0.0, 0.0), between=None, common=None, sent=1e6):
    """A line's `ranks`, for one step."""
    ranks = len(waits)
    between = between or [0.0] * ranks
    return {
        "steps": 1,
        "seconds": [seconds - gap for gap in between],
        "sync_seconds": [0.0] * ranks,
        "wait_seconds": list(waits),
        "between_seconds": list(between),
        "common_wait_seconds": min(waits) if common is None else common,
        "bytes_sent": [sent] * ranks,
        "messages_sent": [2] * ranks,
        "peak_bytes": [3e8] * ranks,
    }


def lines(count, first=1, size=2, sync="exact", **fields):
    """As a start and `count` steps leave them."""
    made = [
        {"step": step, "loss": 1 + 4 / step, "skipped": False, "seconds": 1.0, "bytes_sent": 1e6, "rows": [4] * size}
        | fields
        for step in range(first, first + count)
    ]
    made[0]["start"] = {"layout": "data", "sync": sync, "ranks": size}
    return made


def write(folder, records, size=2, bytes_per_second=1e9, host="box", **plan):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    devices = tuple(Device(rank, host, "cpu", host, 8 * 10**9, 1e11) for rank in range(size))
    links = tuple(Link(rank, rank + 1, 1e-4, bytes_per_second) for rank in range(size - 1))
    (folder / "fleet.json").write_text(Fleet("gloo", devices, links, ()).to_json())
    plan = {"layout": "data", "shares": (1 / size,) * size, "predicted_seconds": 0.9} | plan
    (folder / "plan.json").write_text(plan_to_json(Plan(**plan)))
    return folder


def full_of_markup(folder):
    """Wherever a user's words reach the page."""
    metrics = {MARKUP: 0.5, f"load/{MARKUP}/0": 0.75, f"load/{MARKUP}/1": 0.25}
    records = lines(12, sync=MARKUP, metrics=metrics, ranks=entry(waits=(0.7, 0)), eval_loss=2.0)
    words = dict.fromkeys(("layout", "options", "details", "bottleneck"), MARKUP) | {"notes": (MARKUP,)}
    other = Alternative(layout=MARKUP, reason=MARKUP)
    folder = write(folder / "<b id=theirs> & 'co'", records, host=MARKUP, alternatives=(other,), **words)
    (folder / "config.toml").write_text(MARKUP)
    return folder


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self._texts = html, [], []
        self.feed(html)
        self.text = "".join(self._texts)

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag not in ("style", "script"):
            self._texts.append(text)

    def all(self, name, kind=None):
        return [found for tag, found in self.elements if tag == name and kind in (None, found.get("class"))]

    @property
    def titles(self):
        return [found["title"] for _, found in self.elements if "title" in found]


def page(*folders):
    return Page(draw_report(read_runs(folders)))
