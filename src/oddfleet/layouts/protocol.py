"""What the trainer asks of a layout, and what it gives one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.piece import Piece
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Collective, Fleet, Link
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Profile, Rehearsal
from oddfleet.spec.shares import Split
from oddfleet.spec.tally import Tally
from oddfleet.spec.text import format_bytes

MOST_COPIES = 8  # Of a parameter, with its gradient, any optimizer's state and an average.


class Listener(Protocol):
    """Hears of a backward pass as it goes, so that sending can overlap it. A sync is one."""

    peers: Group
    """The ranks whose rows make up the step's batch, for BatchNorm and `all_rows`."""

    def counted(self, count: float) -> None:
        """This rank's last forward pass is over, and its tally will have this count. A layout need not say so."""

    def add(self, piece: Piece, last_pass: bool) -> None:
        """A trained piece has a gradient, which may be taken from it. One that is never added is sent at the end."""


class Probe(Protocol):
    """Measures. All ranks ask at once, and get the same figures of the fleet."""

    def fleet(self) -> Fleet: ...

    def link(self, source: int, target: int) -> Link: ...

    def speeds(self, seconds: float = 0.25) -> tuple[float, ...]:
        """Each rank's FLOP/s."""

    def collectives(self, among: Group, most_bytes: float) -> tuple[Collective, ...]:
        """Those that move shards of unequal size, among some ranks, timed on tensors up to about that size."""

    def rooms(self, *, offloaded: bool = False) -> list[Room]:
        """Each rank's memory. With `offloaded`, also that of a GPU's host."""

    def rehearse(self, batch: Batch, group: Group | None = None, room_bytes: float | None = None) -> Rehearsal:
        """Run the loss on a few rows, each rank for itself, and set the limit of rows in a pass.

        A layout may give the group through which ranks talk meanwhile, and what it has left for activations.
        """


@dataclass(frozen=True)
class Context:
    group: Group
    """The ranks at work. Idle ones are no layout's business."""
    replica: Group
    """The run of consecutive ranks that holds one copy of the model between them."""
    objective: Objective
    limit: RowLimit
    holdings: Holdings
    probe: Probe
    shares: tuple[float, ...] | None
    """Each rank's fraction of the work, if the user fixed it."""
    budgets: tuple[int, ...]
    """The bytes that each rank may use on its device."""
    may_move: bool
    """Whether pieces may move again after the first step. A lossy sync between replicas keeps state on them."""

    def by_place(self, values: Sequence[float]) -> list[Sequence[float]]:
        """For each place in a replica, the values of the ranks that have it."""
        return [values[place :: self.replica.size] for place in range(self.replica.size)]

    def require_room_for_the_model(self) -> None:
        """Refuse a budget that can't hold all of it. All ranks call this."""
        holdings = self.holdings
        most_bytes = MOST_COPIES * sum(parameter.nbytes for parameter in holdings.parameters.values())
        for rank, room in enumerate(self.probe.rooms()):
            # What is measured as free is no hard limit, so a model that could be built gets the benefit of the doubt.
            limit_bytes = room.budget_bytes * (1 if room.is_given or holdings.unfilled else 1.5)
            if most_bytes > limit_bytes and (needed_bytes := sum(holdings.stored_bytes().values())) > limit_bytes:
                raise Error(
                    f"The model does not fit. With gradients and optimizer state it needs {format_bytes(needed_bytes)} "
                    f"on every rank, and the memory budget of rank {self.group.name(rank)} is "
                    f"{format_bytes(room.budget_bytes)}. Raise that, or split the model over the ranks' "
                    f"{format_bytes(sum(self.budgets))} with layout='sharded'."
                )


class Layout(Protocol):
    """Decides which rank holds which pieces, and turns a batch into their gradients. It knows no sync.

    It places parameters through its `Holdings`. Buffers stay whole on every rank.
    Any method that takes a batch may raise `Retry`. All ranks then call `recover`, and that method again.
    `evaluate` and `predict` may come before `prepare`.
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

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        """Measure and plan, before the first step. `split` is by the shares so far."""

    def learn(self, profile: Profile) -> None:
        """Take in what all ranks' rehearsals showed."""
        return

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        """Give the pieces the gradient of `factor` times the sum of the rows' losses. A row counts in one tally."""

    def commit(self, tallies: Sequence[Tally]) -> None:
        """The step counts, and its update is done: bring the buffers to what one process would have."""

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

    def diagnostics(self) -> dict[str, float]:
        """Of the latest step."""
        return {}

    def describe(self) -> str:
        """What the plan prints below its table. It is asked for often."""
        return ""

    def decided(self) -> dict[str, Any]:
        """The options that repeat what it has chosen by measuring, when its plan is passed back with fixed shares."""
        return {}

    def work_shares(self) -> Sequence[float] | None:
        """Where rows go by replica: each of its ranks' fraction of its work, once that is planned."""
        return None

    def predicted_seconds(self) -> float | None:
        """Of a step, where the layout knows better than the ranks' paces do."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What it decided by measuring, as JSON, and the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Decide as that did, and place the pieces at once. It has the same ranks, options and shares."""
        return

    def close(self) -> None:
        """Take off whatever it put on the model."""
        return


class LayoutClass(Protocol):
    rows_by_replica: bool
    captures: bool
    data_parallel: bool

    def __call__(self, options: LayoutOptions, context: Context) -> Layout: ...
