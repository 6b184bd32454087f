"""What the trainer asks of a sync."""

from collections.abc import Sequence
from typing import Any, Protocol

from oddfleet.pieces.piece import Piece
from oddfleet.spec.fleet import Collective
from oddfleet.spec.profile import Profile
from oddfleet.spec.tally import Tally


class Sync(Protocol):
    """Makes the replicas of each piece agree. It sees pieces only, and knows no layout."""

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        """Take in what the first batch showed. `link` is None where nothing measured should shape the messages."""

    def begin(self, pieces: Sequence[Piece]) -> None:
        """Start an attempt at a step that trains these pieces. Whatever an unfinished one left is dropped."""

    def add(self, piece: Piece, last_pass: bool) -> None:
        """Backward has just put a gradient in `piece.tensor.grad`. After the last pass it may travel."""

    def finish(self, tally: Tally) -> list[Tally]:
        """Leave the replicas' sum in each piece's `grad`, or None if no rank used it, and return all their tallies."""

    def state_dict(self) -> dict[str, Any]:
        """What this rank must get back to resume."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
