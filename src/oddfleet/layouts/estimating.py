"""What the planner asks of a layout before there is one: what a step would take, in time and in memory."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from torch import nn

from oddfleet.capture.graph import Graph
from oddfleet.capture.trace import capture
from oddfleet.pieces.separable import Cut
from oddfleet.pieces.sizes import CUTS, Sizes
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Estimate, Situation
from oddfleet.spec.options import LayoutOptions, SplitOptions

FEW_ROWS = 2  # The fewest that BatchNorm takes.


@dataclass
class Subject:
    """A model with its loss, its optimizers and a batch. Nothing here needs the values of its weights."""

    objective: Objective
    batch: Batch
    sizes: Sizes
    refusal: str = ""
    """Why no layout may rely on a graph of the loss, if so."""
    _graphs: dict[int, Graph] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    @property
    def few(self) -> int:
        return min(FEW_ROWS, len(self.batch.held))

    def graph(self, rows: int) -> Graph:
        if self.refusal:
            raise Error(self.refusal)
        if rows not in self._graphs:
            self._graphs[rows] = capture(self.objective, self.batch, self.batch.held[:rows], 0)
        return self._graphs[rows]

    def require_cut(self, cut: Cut) -> None:
        if CUTS.index(self.sizes.cut) < CUTS.index(cut):
            joined = "different tensors" if self.sizes.cut == "none" else "the elements of a tensor"
            raise Error(f"A trial did not show that the optimizer updates {joined} independently.")


class Estimator(Protocol):
    """Where a layout can't take the model, or doesn't fit, it raises an `Error` whose first sentence says why."""

    doubt: ClassVar[float]
    """By how much it must be predicted to win, since its estimate is rougher than another's or its start slower."""
    searches: ClassVar[bool] = False
    """Whether each estimate takes seconds."""

    def __init__(self, subject: Subject) -> None: ...

    def variants(self, plain: Any, situation: Situation) -> list[LayoutOptions]:
        """The options that are worth an estimate. `plain` has the layout's defaults, or what the user asked for."""
        return with_replicas(plain, situation)

    def estimate(self, options: Any, situation: Situation) -> Estimate: ...


def with_replicas(plain: SplitOptions, situation: Situation) -> list[LayoutOptions]:
    """Each number of replicas of two ranks or more that could hold the model, or else just one."""
    size, room_bytes = situation.size, sum(situation.room_bytes)
    counts = [n for n in range(1, size) if not size % n and (n == 1 or n * situation.demands.stored_bytes < room_bytes)]
    return [dataclasses.replace(plain, replicas=count) for count in counts]
