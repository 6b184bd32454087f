"""What the trainer asks of a sync. In a step: begin, counted, add, finish, the optimizer, and conclude."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.spec.fleet import Collective
from oddfleet.spec.profile import Profile
from oddfleet.spec.tally import Tally


class Sync(Protocol):
    """Makes the replicas of each piece agree. It sees pieces only, and knows no layout.

    The defaults suit a sync that keeps no state, and under which the replicas are always alike.
    """

    peers: Group
    """The ranks that take a step together: all of them, or this one alone."""
    local: bool = False
    """Whether each replica steps a model of its own."""
    sends_gradients: bool = False
    """Whether it sends them whole. Only then is the link measured, and counted in the plan's prediction."""

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        """Take in what the first batch showed. `link` is None where nothing measured should shape the messages."""
        return

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        """Start an attempt at a step that trains these pieces. Whatever an unfinished one left is dropped.

        Gradients will be those of `factor` times a sum of losses. `seed` is the run's.
        """

    def counted(self, count: float) -> None:
        """The last forward pass is over, and this is the weight of this rank's terms."""
        return

    def add(self, piece: Piece, last_pass: bool) -> None:
        """Backward has just put a gradient in `piece.tensor.grad`. After the last pass it may travel."""
        return

    def finish(self, tally: Tally) -> list[Tally]:
        """Leave the peers' sum in each piece's `grad`, or None if none of them used it, and return their tallies."""

    def gradient_weight(self, share: float) -> float:
        """What the optimizer's gradient is multiplied by, if the peers had this share of the batch's rows."""
        return 1

    def conclude(
        self, tallies: list[Tally], updated: bool, state: Sequence[Piece], unstepped: Collection[str]
    ) -> list[list[Tally]]:
        """After the optimizer. Returns all ranks' tallies of any steps that have now become known.

        `state` is all parameters and buffers. `unstepped` are the labels of the pieces whose optimizers were left out.
        """
        return [tallies]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        """Of the latest step. All ranks ask for details at the same steps."""
        return {}

    def settle(self) -> None:
        """Finish the transfers that are under way. All ranks ask at once, before the model is read or saved."""
        return

    def agreed(self, state: Sequence[Piece]) -> AbstractContextManager[dict[str, float]]:
        """Within this, the pieces hold the model on which all replicas agree. It gives their distance from that."""
        return nullcontext({})

    def state_dict(self) -> dict[str, Any]:
        """What this rank must get back to resume. All ranks ask at once."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With an empty one it starts afresh, from replicas that are alike."""
        return
