"""What the engine asks of a layout."""

import pkgutil
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from oddfleet.config.errors import Cause
from oddfleet.config.options import LayoutOptions
from oddfleet.config.profile import DryRun
from oddfleet.data.stats import StepStats
from oddfleet.layouts.driver import Context, Driver


class LayoutView(NamedTuple):
    """What a layout says of itself in the plan. It travels to spares as JSON."""

    details: str = ""
    """What the plan prints below its table."""
    work_shares: Sequence[float] | None = None
    """Where samples go by replica: each of its ranks' fraction of its work. Unlike replicas follow each other."""
    seconds: float | None = None
    """Of a step, where the layout knows better than the ranks' paces do."""
    decided: dict[str, Any] | None = None
    """The options that repeat what it has chosen by measuring, when its plan is passed back with fixed shares."""


class Layout(Protocol):
    """Decides which rank holds which shards, and runs a batch on them. It knows no sync.

    It places parameters through `ShardedState.place`. Buffers stay whole on every rank.
    """

    samples_by_replica: bool = False
    """Whether all ranks of a replica work on the same samples. A `Split` then has an entry for each replica."""
    captures: bool = False
    """Whether it runs a graph of the loss, and so may raise `NoGraph`."""
    runs_parts: bool = False
    """Whether a rank runs only a part of the loss."""
    splits_calls: bool = False
    """Whether it can run the loss on the whole batch, and split only the model's calls."""
    splits_statistics: bool = False
    """Whether it would cut the batch, unasked, into parts that each have their own BatchNorm statistics."""
    data_parallel: bool = True
    """Whether ranks of one replica that hold the same shard are replicas of it. If not, they hold parts of a sum."""
    offloaded: bool = False
    """Whether its shards are in the host's memory, whatever the rank's device."""
    already_summed: Collection[str] = ()
    """The parameters of which those ranks each compute the whole sum."""
    holders: Mapping[str, tuple[int, ...]] | None = None
    """The workers that hold each parameter, unless those are always the same place in each replica, or all."""

    def prepare(self, driver: Driver) -> DryRun:
        """Measure and plan on the first batch of training. Evaluation and prediction may come before it."""

    def run(self, driver: Driver) -> StepStats:
        """Run this rank's part of the batch, and return the driver's statistics. A sample counts on one rank only.

        In training it adds to the gradients that the shards have already. It may raise `Replan`.
        """

    def recover(self, causes: set[Cause]) -> None:
        """Adapt, so that the next `run` succeeds. All ranks get the same causes, and must not talk here."""
        return

    def rebalance(self, rank_stats: Sequence[StepStats]) -> dict[str, float]:
        """After an update: follow the peers' timings, perhaps by moving shards. Returns the step's diagnostics."""
        return {}

    def view(self) -> LayoutView:
        """It may be asked for after every step."""
        return LayoutView()

    def state_dict(self) -> dict[str, Any]:
        """What it decided by measuring, as JSON, and the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Decide as that did, and place the shards at once. It has the same ranks, options and shares."""
        return


class LayoutClass(Protocol):
    samples_by_replica: bool
    captures: bool
    data_parallel: bool

    def __call__(self, options: LayoutOptions, context: Context) -> Layout: ...


# From a layout's name to its code. Each is imported when it is used, as some need much of torch and scipy.

if TYPE_CHECKING:
    from oddfleet.layouts.cost_model import Estimator

_LAYOUTS = {
    "data": ("data.layout:DataLayout", "data.layout:DataEstimator"),
    "sharded": ("sharded.layout:ShardedLayout", "sharded.cost:ShardedEstimator"),
    "pipeline": ("pipeline.layout:PipelineLayout", "pipeline.estimate:PipelineEstimator"),
    "experts": ("experts.layout:ExpertsLayout", "experts.cost:ExpertsEstimator"),
    "spmd": ("spmd.layout:SPMDLayout", "spmd.planning:SPMDEstimator"),
}
NAMES = tuple(_LAYOUTS)
"""In the order in which they are weighed: those whose estimates cost least come first."""


def layout_class(name: str) -> LayoutClass:
    found: LayoutClass = pkgutil.resolve_name(f"{__package__}.{_LAYOUTS[name][0]}")
    return found


def estimator_class(name: str) -> "type[Estimator]":
    found: type[Estimator] = pkgutil.resolve_name(f"{__package__}.{_LAYOUTS[name][1]}")
    return found
