"""Everything that a checkpoint holds, as one value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer

from oddfleet.checkpoint.weights import Weights
from oddfleet.pieces.average import Average
from oddfleet.pieces.piece import Piece
from oddfleet.spec.manifest import StoredFile
from oddfleet.sync.protocol import Sync

Checked = set[tuple[object, ...]]
"""Tensor files that matched their checksums, each in the state that it was then in."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class _Plain:
    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Progress(_Plain):
    """How far a run has come."""

    run: str
    seed: int
    """Of the private generators, which are seeded afresh for every call."""
    steps: int = 0
    batches: int = 0
    """Skipped steps too."""
    predictions: int = 0


@dataclass
class Traffic(_Plain):
    """What this rank has sent in all steps."""

    total_bytes_sent: int = 0
    total_messages_sent: int = 0

    def add(self, bytes_sent: int, messages_sent: float) -> None:
        self.total_bytes_sent += bytes_sent
        self.total_messages_sent += int(messages_sent)


@dataclass(frozen=True)
class FrozenFile:
    """The frozen weights as they were last written or read, for the next checkpoint to share."""

    path: Path
    stored: StoredFile
    modified_ns: int
    checksums: dict[str, list[int]]


@dataclass
class History:
    """What a rank remembers of the checkpoints that it has saved, found or loaded."""

    saved_at: float = 0
    frozen_file: FrozenFile | None = None
    checked: Checked = field(default_factory=set)
    passed_over: set[Path] = field(default_factory=set)
    """Damaged ones that a warning has named. A save moves such a one aside, so that the run can go on."""
    only_run: str | None = None
    """If the run is known before anything is loaded, other runs' checkpoints are ignored."""


@dataclass
class CheckpointState:
    weights: Weights
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    average: Average | None
    progress: Progress
    shared: Mapping[str, Stateful]
    """The same on all ranks."""
    own: Mapping[str, Stateful]
    """Each rank's own. On another fleet, all get the main rank's."""
    sync_name: str
    sync: Sync
    placement_name: str
    layout: Stateful
    repeats_plan: bool
    """Whether a resumed run keeps what the layout had measured, as fixed shares and a sync's state need."""
    follow: Callable[[str], "CheckpointState"] | None = None
    """If the layout is still open, and the sync has state: takes that of a placement's name, and gives the state."""

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer."""
        stored = self.weights.stored_name
        return [[list(map(stored, names)) for names in groups] for groups in self.weights.holdings.groups()]

    def pieces(self) -> list[Piece]:
        return [dataclasses.replace(p, name=self.weights.stored_name(p.name)) for p in self.weights.pieces()]
