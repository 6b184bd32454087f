"""What the engine asks of a sync. In a step: begin, counted, add, finish, the optimizer, and conclude."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.config.fleet import Collective
from oddfleet.config.profile import Profile
from oddfleet.data.stats import StepStats
from oddfleet.state.shard import Shard


class Sync(Protocol):
    """Makes the replicas of each shard agree. It sees shards only, and knows no layout.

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

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        """Start an attempt at a step that trains these shards. Whatever an unfinished one left is dropped.

        Gradients will be those of `factor` times a sum of losses. `seed` is the run's.
        """

    def counted(self, count: float) -> None:
        """The last forward pass is over, and this is the weight of this rank's terms."""
        return

    def add(self, shard: Shard, last_pass: bool) -> None:
        """Backward has just put a gradient in `shard.tensor.grad`. After the last pass it may travel."""
        return

    def finish(self, stats: StepStats) -> list[StepStats]:
        """Leave the peers' sum in each shard's `grad`, or None if none of them used it, and return their statistics."""

    def gradient_weight(self, share: float) -> float:
        """What the optimizer's gradient is multiplied by, if the peers had this share of the batch's samples."""
        return 1

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        """After the optimizer. Returns all ranks' statistics of any steps that have now become known.

        `state` is all parameters and buffers. `unstepped` are the labels of the shards whose optimizers were left out.
        """
        return [rank_stats]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        """Of the latest step. All ranks ask for details at the same steps."""
        return {}

    def settle(self) -> None:
        """Finish the transfers that are under way. All ranks ask at once, before the model is read or saved."""
        return

    def agreed(self, state: Sequence[Shard]) -> AbstractContextManager[dict[str, float]]:
        """Within this, the shards hold the model on which all replicas agree. It gives their distance from that."""
        return nullcontext({})

    def state_dict(self) -> dict[str, Any]:
        """What this rank must get back to resume. All ranks ask at once."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """With an empty one it starts afresh, from replicas that are alike."""
        return
