"""What the engine keeps from a step's first `backward` to its update: enough to run all its batches again."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from oddfleet.pieces.buffers import Snapshot
from oddfleet.pieces.piece import Piece
from oddfleet.report.meter import Meter
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import CurrentLoss, LossFunction
from oddfleet.rows.modes import Modes
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally, accumulated, total_count


@dataclass
class BackwardCall:
    batch: Batch
    loss: LossFunction
    modes: Modes | None = None
    """How the model stood, if the user's code has run since."""
    has_run: bool = False

    def kept(self, model: nn.Module) -> "BackwardCall":
        return BackwardCall(self.batch.copied(), self.loss, Modes(model))

    @contextlib.contextmanager
    def as_made(self, current: CurrentLoss) -> Iterator[None]:
        """With its loss, and in a replay with the modes and the frozen parameters of the first time."""
        modes = self.modes.restored() if self.modes and self.has_run else contextlib.nullcontext()
        self.has_run = True
        with current.using(self.loss), modes:
            yield


class CallResult(NamedTuple):
    split: Split
    own: Tally
    tallies: list[Tally]
    """Of the peers."""
    carry: Any


@dataclass
class PendingStep:
    meter: Meter
    calls: list[BackwardCall] = field(default_factory=list)
    results: list[CallResult] = field(default_factory=list)
    """Of the calls that have run since the last roll-back."""
    trained: set[str] = field(default_factory=set)
    """The parameters that any of them trained."""
    factor: float = 1
    """Of every microbatch's sum of losses."""
    buffers: Snapshot | None = None
    """As they were before the first call."""
    own: Tally = field(default_factory=Tally)
    tallies: list[Tally] | None = None
    """The peers' sums over all calls, once the sync is finished."""
    _put_aside: list[tuple[LossFunction, dict[Piece, Tensor]]] = field(default_factory=list)
    """The gradients of each loss but the latest."""

    @property
    def rows(self) -> int:
        return sum(call.batch.rows for call in self.calls)

    @property
    def split(self) -> Split:
        return tuple(map(sum, zip(*(result.split for result in self.results), strict=True)))

    @property
    def has_one_loss(self) -> bool:
        return all(call.loss == self.calls[0].loss for call in self.calls)

    def switch_loss(self, loss: LossFunction, pieces: Sequence[Piece]) -> None:
        """Before a call: leave only that loss's gradients on the pieces, since each loss has a count of its own."""
        if not self.results:
            return
        latest = self.calls[len(self.results) - 1].loss
        if loss == latest:
            return
        resumed = next((gradients for each, gradients in self._put_aside if each == loss), {})
        self._put_aside = [entry for entry in self._put_aside if entry[0] != loss]
        self._put_aside.append((latest, _take_gradients(pieces)))
        for piece, gradient in resumed.items():
            piece.tensor.grad = gradient

    def combine_losses(self, pieces: Sequence[Piece]) -> Tally:
        """Add the losses' gradients up, and return this rank's tally of all calls.

        The update divides by the count C of all terms. So a loss with c terms is weighted by C / c, to give its mean.
        """
        counts = [total_count(result.tallies) for result in self.results]

        def weight(loss: LossFunction) -> float:
            own = sum(count for call, count in zip(self.calls, counts, strict=True) if call.loss == loss)
            return sum(counts) / own if own else 0

        if self._put_aside:
            self._put_aside.append((self.calls[-1].loss, _take_gradients(pieces)))
        while self._put_aside:
            loss, gradients = self._put_aside.pop()
            factor = weight(loss)
            while gradients:
                piece, gradient = gradients.popitem()
                _add_gradient(piece.tensor, gradient * factor)
        return accumulated([result.own for result in self.results], [weight(call.loss) for call in self.calls])

    def restore_buffers(self) -> None:
        if self.buffers:
            self.buffers.restore()
        self.buffers = None

    def roll_back(self) -> None:
        self.restore_buffers()
        self.results = []
        self.tallies = None
        self._put_aside = []


def _take_gradients(pieces: Sequence[Piece]) -> dict[Piece, Tensor]:
    gradients = {piece: piece.tensor.grad for piece in pieces if piece.tensor.grad is not None}
    for piece in gradients:
        piece.tensor.grad = None
    return gradients


def _add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = gradient
    elif parameter.grad.is_sparse:  # torch adds a sparse tensor to a dense one, but not the other way round.
        parameter.grad = gradient + parameter.grad
    else:
        parameter.grad.add_(gradient)
