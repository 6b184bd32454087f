"""What the engine asks of a layout."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from oddfleet.layouts.context import Context
from oddfleet.layouts.driver import Driver
from oddfleet.spec.causes import Cause
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.tally import Tally


class LayoutView(NamedTuple):
    """What a layout says of itself in the plan. It travels to spares as JSON."""

    details: str = ""
    """What the plan prints below its table."""
    work_shares: Sequence[float] | None = None
    """Where rows go by replica: each of its ranks' fraction of its work, once that is planned."""
    seconds: float | None = None
    """Of a step, where the layout knows better than the ranks' paces do."""
    decided: dict[str, Any] | None = None
    """The options that repeat what it has chosen by measuring, when its plan is passed back with fixed shares."""


class Layout(Protocol):
    """Decides which rank holds which pieces, and runs a batch on them. It knows no sync.

    It places parameters through its `Holdings`. Buffers stay whole on every rank.
    """

    rows_by_replica: bool = False
    """Whether all ranks of a replica work on the same rows. A `Split` then has an entry a replica, not one a rank."""
    captures: bool = False
    """Whether it runs a graph of the loss, and so may raise `NoGraph`."""
    data_parallel: bool = True
    """Whether ranks of one replica that hold the same piece are replicas of it. If not, they hold parts of a sum."""
    offloaded: bool = False
    """Whether its pieces are in the host's memory, whatever the rank's device."""
    already_summed: Collection[str] = ()
    """The parameters of which those ranks each compute the whole sum."""

    def prepare(self, driver: Driver) -> Rehearsal:
        """Measure and plan on the first batch of training. Evaluation and prediction may come before it."""

    def run(self, driver: Driver) -> Tally:
        """Run this rank's part of the batch, and return the driver's tally. A row counts in one rank's tally only.

        In training it adds to the gradients that the pieces have already. It may raise `Replan`.
        """

    def recover(self, causes: set[Cause]) -> None:
        """Adapt, so that the next `run` succeeds. All ranks get the same causes, and must not talk here."""
        return

    def rebalance(self, tallies: Sequence[Tally]) -> dict[str, float]:
        """After an update: follow the peers' timings, perhaps by moving pieces. Returns the step's diagnostics."""
        return {}

    def view(self) -> LayoutView:
        """It may be asked for after every step."""
        return LayoutView()

    def state_dict(self) -> dict[str, Any]:
        """What it decided by measuring, as JSON, and the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Decide as that did, and place the pieces at once. It has the same ranks, options and shares."""
        return


class LayoutClass(Protocol):
    rows_by_replica: bool
    captures: bool
    data_parallel: bool

    def __call__(self, options: LayoutOptions, context: Context) -> Layout: ...
