"""What the trainer asks of a layout."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.rows.batch import Batch
from oddfleet.spec.profile import Profile
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally


class Listener(Protocol):
    """Hears of a backward pass as it goes, so that sending can overlap it. A sync is one."""

    peers: Group
    """The ranks whose rows make up the step's batch, for BatchNorm and `all_rows`."""

    def counted(self, count: float) -> None: ...

    def add(self, piece: Piece, last_pass: bool) -> None: ...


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
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        """Compute the gradient of `factor` times the sum of the losses of this rank's rows."""

    def commit(self, tallies: Sequence[Tally]) -> None:
        """The step counts: bring the buffers to what one process would have."""

    def roll_back(self) -> None:
        """Undo what `backward` did to the buffers, unless that was committed."""

    def carry(self, tallies: Sequence[Tally]) -> Any:
        """The carry of the last `backward`, for all rows."""

    def recover(self, reasons: set[str]) -> None: ...

    def evaluate(self, batch: Batch, split: Split, peers: Group) -> Tally: ...

    def predict(
        self, batch: Batch, split: Split, peers: Group, call: Callable[[Any, Any], Any], padding: int | None
    ) -> Any:
        """`call(model, batch)` for all rows. Integer results of unequal length are filled up with `padding`."""
