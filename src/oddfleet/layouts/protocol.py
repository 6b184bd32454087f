"""What the trainer asks of a layout."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from oddfleet.pieces.piece import Piece
from oddfleet.rows.batch import Batch
from oddfleet.spec.profile import Profile
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally

OnGradient = Callable[[Piece, bool], None]
"""Told of each piece's gradient as soon as it is ready, and whether this is the last pass."""


class Layout(Protocol):
    """Decides which rank holds which pieces, and turns a batch into their gradients. It knows no sync.

    Any method that takes a batch may raise `Retry`. All ranks then call `recover`, and that method again.
    """

    name: str

    def parameters(self) -> list[Piece]:
        """This rank's pieces: the same objects from step to step."""

    def buffers(self) -> list[Piece]:
        """This rank's pieces of the buffers in the model's state dict."""

    def prepare(self, profile: Profile) -> None:
        """Take in what the first batch showed."""

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, on_gradient: OnGradient
    ) -> Tally:
        """Compute the gradient of `factor` times the sum of the losses of this rank's rows."""

    def commit(self, tallies: Sequence[Tally]) -> None:
        """The step counts: bring the buffers to what one process would have."""

    def roll_back(self) -> None:
        """Undo what `backward` did to the buffers, unless that was committed."""

    def carry(self, tallies: Sequence[Tally]) -> Any:
        """The carry of the last `backward`, for all rows."""

    def recover(self, reasons: set[str]) -> None: ...

    def evaluate(self, batch: Batch, split: Split) -> Tally: ...

    def predict(self, batch: Batch, split: Split, call: Callable[[Any, Any], Any], padding: int) -> Any:
        """`call(model, batch)` for all rows. Integer results of unequal length are filled up with `padding`."""
