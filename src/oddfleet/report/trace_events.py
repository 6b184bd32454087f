"""One rank's part of a Chrome trace: a process, with a track for each kind of thing that it did.

Viewers want the events of one track to nest, and tell threads, flows and kernels apart by their number alone. So each
lane gets a track, and every number is made this rank's own.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from oddfleet.report.operators import Operators
from oddfleet.timer import Span

Event = dict[str, Any]

_TRACKS_A_RANK = 10_000
_IDS_A_RANK = 1 << 32
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation")


class Process:
    def __init__(self, rank: int, name: str, origin: float) -> None:
        """`origin` is the time on this rank's clock that becomes 0."""
        self._rank, self._origin = rank, origin
        self._tracks: dict[str, int] = {}
        self.events: list[Event] = []
        self._describe("process", 0, name, rank)
        for track in ("steps", "passes", "waits"):
            self._track(track)

    def add_step(self, number: int, start: float, end: float) -> None:
        self._add("steps", "step", f"step {number}", start, end, {"step": number})

    def add_spans(self, spans: Sequence[Span]) -> None:
        for name, kind, start, end, args in (*(span for span in spans if span.kind != "transfer"), *_in_turn(spans)):
            track = {"pass": "passes", "wait": "waits"}.get(kind) or f"transfers: {args['lane']}"
            self._add(track, kind, name, start, end, args)

    def add_operators(self, operators: Operators) -> None:
        shift, first_id = (operators.origin - self._origin) * 1e6, self._rank * _IDS_A_RANK
        # A flow's end has no category that says where it is, so its thread is looked up.
        streams = {(event["pid"], event["tid"]) for event in operators.events if event["cat"] in _ON_GPU}
        for event in operators.events:
            on_gpu = (event["pid"], event["tid"]) in streams
            track = self._track(f"{'kernels: stream' if on_gpu else 'operators: thread'} {event['tid']}")
            args = dict(event.get("args", {}))
            event = event | {"pid": self._rank, "tid": track, "ts": round(event["ts"] + round(shift), 3), "args": args}
            for holder, key in ((event, "id"), (args, "External id"), (args, "correlation")):
                if holder.get(key):
                    holder[key] += first_id
            if on_gpu and "device" in args:
                args["device"] = self._rank  # TensorBoard wants the process here.
            self.events.append(event)

    def _add(self, track: str, category: str, name: str, start: float, end: float, args: dict[str, Any]) -> None:
        first, last = (round((seconds - self._origin) * 1e6) for seconds in (start, end))
        place = {"pid": self._rank, "tid": self._track(track), "ts": first, "dur": last - first}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, "args": args})

    def _track(self, name: str) -> int:
        if name not in self._tracks:
            self._tracks[name] = (self._rank + 1) * _TRACKS_A_RANK + len(self._tracks)
            self._describe("thread", self._tracks[name], name, len(self._tracks))
        return self._tracks[name]

    def _describe(self, what: str, track: int, name: str, place: int) -> None:
        for key, value in (("name", name), ("sort_index", place)):
            self.events.append(
                {"ph": "M", "name": f"{what}_{key}", "pid": self._rank, "tid": track, "ts": 0, "args": {key: value}}
            )


def _in_turn(spans: Sequence[Span]) -> Iterator[Span]:
    """A transfer that was started behind others on its lane is drawn from the end of the one before."""
    free: dict[str, float] = {}
    for span in sorted((span for span in spans if span.kind == "transfer"), key=lambda span: span.end):
        start = max(span.start, free.get(span.args["lane"], span.start))
        free[span.args["lane"]] = span.end
        yield span._replace(start=start, args=span.args | {"queued_seconds": round(start - span.start, 6)})
