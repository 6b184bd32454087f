"""What the engine gives a layout: its ranks, the model's state, and a way to measure the fleet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import Collective, Fleet, Link
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.text import format_bytes

MOST_COPIES = 8  # Of a parameter, with its gradient, any optimizer's state and an average.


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
