"""A plan: how the work of a step is laid over the fleet, what is predicted of it, and what else was weighed."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.units import format_bytes, format_seconds, format_table

VERSION = 1
STAMP = "predicted_for"
"""In a file, the key of a digest of the choice, by which an edit of it is noticed."""


@dataclass(frozen=True, kw_only=True)
class ModelMark:
    """Enough of a model to tell that a plan was made for another."""

    name: str
    """Of its class."""
    parameters: int
    digest: str
    """Of its parameters' names and shapes."""

    def __str__(self) -> str:
        return f"{self.name} with {self.parameters:,} parameters"


def mark_model(name: str, shapes: Mapping[str, Sequence[int]]) -> ModelMark:
    """`shapes` are the whole parameters', by name."""
    digest = _digest(sorted((key, list(shape)) for key, shape in shapes.items()))
    return ModelMark(name=name, parameters=sum(map(math.prod, shapes.values())), digest=digest)


@dataclass(frozen=True, kw_only=True)
class Alternative:
    """A runner-up, or with no time a layout that was passed over."""

    layout: str
    options: str = ""
    shares: tuple[float, ...] = ()
    predicted_seconds: float | None = None
    measured_seconds: float | None = None
    reason: str = ""
    """Why it was not chosen, where its time doesn't say."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The plan in force. It prints as a table, and `layout=plan` repeats it with its shares fixed."""

    layout: str
    shares: tuple[float, ...]
    """Each rank's fraction of the work. A rank with 0 is idle."""
    predicted_seconds: float | None = None
    """The time of a step. None until a step has been measured."""
    devices: tuple[str, ...] = ()
    """Each rank's device and host, such as `cuda:0 on box`."""
    options: str = ""
    """The layout's, as they follow its name."""
    sync: str = ""
    """What `sync="auto"` chose. Only a trainer with that setting follows it."""
    details: str = ""
    """What the layout decided, such as its stages."""
    hardware: tuple[str, ...] = ()
    """Each rank's kind of device, such as `NVIDIA GeForce RTX 4090`."""
    predicted_bytes: tuple[int, ...] = ()
    """Each rank's peak memory."""
    bottleneck: str = ""
    """What limits a step, in a sentence."""
    notes: tuple[str, ...] = ()
    alternatives: tuple[Alternative, ...] = ()
    model: ModelMark | None = None
    decisions: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What the layout needs to repeat itself: its `state_dict()`."""
    source: str = field(default="", compare=False, repr=False)
    """The file that it was read from, for messages."""

    @property
    def rounds_activations(self) -> bool:
        """Whether its layout is lossy by itself."""
        return any(option.startswith("bits=") for option in self.options.split(","))

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write it as JSON, to be edited and passed back as `layout=file`. Any rank may call this, or all."""
        try:
            stored.write_whole(Path(file).expanduser(), plan_to_json(self))
        except OSError as error:
            raise Error(
                f"Can't save the plan to {file}: {error.strerror}. Name a file in a folder that exists."
            ) from None

    def __str__(self) -> str:
        time = f"{format_seconds(self.predicted_seconds)} a step" if self.predicted_seconds else "not measured yet"
        sync = f", sync {self.sync}" if self.sync else ""
        title = f"Layout {layout_text(self)}{sync}, predicted: {time}"
        parts = [title, self._ranks(), self.details, self.bottleneck, *self.notes, self._alternatives()]
        return "\n".join(filter(None, parts))

    def _ranks(self) -> str:
        columns = {
            "rank": [str(rank) for rank in range(len(self.shares))],
            "device": self.devices,
            "kind": self.hardware,
            "share": [f"{share:.1%}" if share else "idle" for share in self.shares],
            "predicted memory": [format_bytes(count) for count in self.predicted_bytes],
        }
        shown = {title: cells for title, cells in columns.items() if len(cells) == len(self.shares)}
        return format_table(list(shown), zip(*shown.values(), strict=True))

    def _alternatives(self) -> str:
        def time(seconds: float | None) -> str:
            return format_seconds(seconds) if seconds else ""

        others = self.alternatives
        timed = [other for other in others if other.predicted_seconds or other.measured_seconds]
        columns = {
            "runner-up": [_shortened(layout_text(other)) for other in timed],
            "ranks at work": [f"{sum(map(bool, o.shares))} of {len(o.shares)}" * bool(o.shares) for o in timed],
            "predicted": [time(other.predicted_seconds) for other in timed],
            "measured": [time(other.measured_seconds) for other in timed],
            "why not": [other.reason for other in timed],
        }
        shown = {title: cells for title, cells in columns.items() if any(cells)}
        lines = [format_table(list(shown), zip(*shown.values(), strict=True))] if timed else []
        lines += [f"Passed over {layout_text(other)}: {other.reason}" for other in others if other not in timed]
        return "\n".join(["", *lines]) if lines else ""


def layout_text(choice: Plan | Alternative) -> str:
    """As `layout=` takes it."""
    return f"{choice.layout}:{choice.options}" if choice.options else choice.layout


def plan_to_json(plan: Plan) -> str:
    fields = asdict(plan) | {STAMP: stamp_of(plan)}
    del fields["source"]
    if not plan.sync:
        del fields["sync"]
    fields["decisions"] = fields.pop("decisions")  # Last, since it may be long.
    return stored.to_json(fields, "plan", VERSION)


def stamp_of(plan: Plan) -> str:
    return _digest([layout_text(plan), [round(float(share), 9) for share in plan.shares], *filter(None, [plan.sync])])


def _shortened(text: str, most: int = 64) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
