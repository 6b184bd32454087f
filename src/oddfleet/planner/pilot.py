"""`Pilot`: a trainer's arrangement from its start to its end, and the plan that users see of it."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from oddfleet.layouts.choose import layout_class
from oddfleet.planner.arrangement import Arrangement, Means
from oddfleet.planner.identity import Identity
from oddfleet.planner.start import first_layout, instead, is_worth_weighing
from oddfleet.planner.watch import Watch
from oddfleet.rows.batch import Batch
from oddfleet.spec.errors import NoGraph, Retry
from oddfleet.spec.options import Auto, Data, LayoutOptions
from oddfleet.spec.parse import parse_layout
from oddfleet.spec.plan import Alternative, Plan, layout_text
from oddfleet.spec.sharded import Sharded
from oddfleet.spec.tally import Tally

if TYPE_CHECKING:
    from oddfleet.planner.auto import Chooser

T = TypeVar("T")

_NO_GRAPH = "no graph: "
_SLIGHT = "The model is so small, and the links so fast, that no other layout was weighed."


class Rearranged(Exception):
    """The step has changed nothing, and must begin again under the new arrangement."""


class Pilot:
    """All ranks call each method."""

    def __init__(self, means: Means, identity: Identity, given: Plan | None) -> None:
        """`given` is the user's own plan."""
        options, self.is_open = first_layout(means)
        """Whether the first batch may still change the layout."""
        self.arrangement = Arrangement(means, options)
        self._means, self._identity = means, identity
        self._chooser: Chooser | None = None
        self._forecast = given if given and given.predicted_bytes else None
        self._notes: tuple[str, ...] = ()
        self._watch: Watch | None = None
        self._fallback: Alternative | None = None

    def plan(self) -> Plan:
        plan = self.arrangement.planner.plan()
        plan = dataclasses.replace(
            plan, model=self._identity.model, hardware=self._identity.hardware, notes=self._notes
        )
        if not (forecast := self._forecast):
            return plan
        foreseen = ("predicted_seconds", "predicted_bytes", "bottleneck", "notes", "alternatives")
        return dataclasses.replace(plan, **{name: getattr(forecast, name) for name in foreseen})

    def prepare(self, batch: Batch, rehearse: Callable[[], None]) -> None:
        """On the first batch. `rehearse` has the arrangement of the moment measure it."""
        if self.is_open:
            if isinstance(self.arrangement.options, Data):
                rehearse()
            if is_worth_weighing(self._means, self.arrangement, batch.rows):
                from oddfleet.planner.auto import Chooser  # With every layout's estimate, it takes a while to import.

                self._chooser = Chooser(self._means)
                self.settle_on(self._chooser.choose(self.arrangement, batch))
                self._forecast, self._fallback = self._chooser.plan, self._best_without_a_graph(self._chooser.plan)
            self._notes, self.is_open = (_SLIGHT,) * (self._chooser is None), False
        if self.arrangement.planner.profile is None:
            rehearse()
        if self._chooser and self._chooser.row_seconds and not self.arrangement.rows_by_replica:
            self.arrangement.planner.start(self._chooser.row_seconds, batch.rows)
        if self._forecast and self._forecast.predicted_seconds:
            group = self._means.group
            self._watch = Watch(self._forecast.predicted_seconds, [group.name(rank) for rank in range(group.size)])

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Repeat a step's passes as its layout asks. Raises `Rearranged` if they need another layout."""
        layout, fallback, reasons = self.arrangement.layout, self._fallback, set[str]()

        def careful_attempt() -> T:
            if fallback and (causes := sorted(reason for reason in reasons if reason.startswith(_NO_GRAPH))):
                self._fall_back(fallback, causes[0].removeprefix(_NO_GRAPH))
                raise Rearranged
            try:
                return attempt()
            except NoGraph as error:
                if fallback:
                    raise Retry(_NO_GRAPH + str(error).splitlines()[0]) from None
                raise

        def recover(found: set[str]) -> None:
            reasons.update(found)
            layout.recover(found)

        return self.arrangement.retrying(careful_attempt, recover)

    def place_somehow(self) -> None:
        """For a model that must run before its first step, and that waits for a plan as it fits no single rank."""
        if isinstance(self.arrangement.options, Auto):
            self._arrange(instead(self.arrangement.options, Sharded))

    def settle_on(self, options: LayoutOptions) -> None:
        self._arrange(options)
        self.is_open = False

    def observe(self, seconds: float, tallies: Sequence[Tally]) -> None:
        """A step's time on this rank, and all ranks' tallies of some step."""
        self.arrangement.planner.observe(tallies)
        self.arrangement.realign()
        if self._watch and self._means.group.rank == 0 and (message := self._watch.observe(seconds, tallies)):
            warnings.warn(message, stacklevel=4)
            if self._chooser:
                self._chooser.forget()

    def close(self) -> None:
        self.arrangement.close()

    def _best_without_a_graph(self, plan: Plan | None) -> Alternative | None:
        """Only one replica on all ranks is sure to have every row everywhere, and no sync with state."""
        if not plan or not self.arrangement.layout.captures or self.arrangement.replica is not self._means.group:
            return None
        others = (other for other in plan.alternatives if other.predicted_seconds)
        return next((other for other in others if not layout_class(other.layout).captures), None)

    def _fall_back(self, other: Alternative, cause: str) -> None:
        note = f"The layout {self.arrangement.options.name} had to give way to {layout_text(other)}. {cause}"
        self._arrange(parse_layout(layout_text(other)))
        if self._means.group.rank == 0:
            warnings.warn(note, stacklevel=2)
            if self._chooser:
                self._chooser.forget()
        self._chooser = self._forecast = self._fallback = self._watch = None
        self._notes = (note,)

    def _arrange(self, options: LayoutOptions) -> None:
        if options != self.arrangement.options:
            self.arrangement.close()
            self._means.group.close_subgroups()
            self.arrangement = Arrangement(self._means, options)
