"""The layout of a rank that has no work: one that the plan leaves out, or any before there is a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.layouts.protocol import Context, Layout, Listener
from oddfleet.pieces.piece import Piece
from oddfleet.rows.batch import Batch
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally


class IdleLayout(Layout):
    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._state: dict[str, Any] = {}

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        return Rehearsal()

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        return Tally()

    def commit(self, tallies: Sequence[Tally]) -> None:
        return

    def roll_back(self) -> None:
        return

    def carry(self, tallies: Sequence[Tally]) -> Any:
        return None

    def recover(self, reasons: set[str]) -> None:
        return

    def evaluate(self, batch: Batch, split: Split, peers: Group) -> Tally:
        return Tally()

    def predict(
        self, batch: Batch, split: Split, peers: Group, call: Callable[[Any, Any], Any], padding: int | None
    ) -> Any:
        return None

    def state_dict(self) -> dict[str, Any]:
        """That of the ranks at work, since the main rank writes it, and may be this one."""
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state
