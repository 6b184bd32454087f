"""`Planner`: the topology with which a trainer starts, the one that its first batch calls for, a fallback, and
a replacement for one that turns out slow.

It only returns topologies. The engine takes them up.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oddfleet.config.errors import Cause, GraphRefused
from oddfleet.config.options import Auto, Data, LayoutOptions, Pipeline, Sharded
from oddfleet.config.plan import Alternative, Plan, layout_text
from oddfleet.config.settings import parse_layout, parse_sync
from oddfleet.config.syncs import AutoSync, Exact, SyncOptions
from oddfleet.config.topology import Topology, choices_in
from oddfleet.data.batch import Batch
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats
from oddfleet.data.terms import Terms
from oddfleet.engine.parallelism import Parallelism, step_under_data
from oddfleet.engine.state import TrainingState
from oddfleet.layouts.base import layout_class
from oddfleet.layouts.driver import MOST_COPIES
from oddfleet.planner.balancer import MUCH_SLOWER, SlowdownWatch
from oddfleet.profiler.survey import Identity
from oddfleet.state import quantized
from oddfleet.state.hooks import has_aliases, needs_the_whole_model

if TYPE_CHECKING:
    from oddfleet.engine.measured_search import LayoutSearch

_SMALL_BYTES = 16_000_000  # Of weights and activations. Such a step takes milliseconds under any layout,
_QUICK_SECONDS = 0.1  # unless its gradients take longer than this.
_HIDDEN_SECONDS = 0.005  # No compression would gain on gradients that take less.
_WORTH_A_TRIAL = 1.25  # A runner-up must promise to be so many times as fast as the best plan that has run.
_START_AGAIN = "If that is to stay, save and start again, and the fleet is measured anew."
_SLIGHT = "The model is so small, and the links so fast, that no other layout was weighed."
_COUPLED = "The loss couples samples, so no other layout was weighed."
_HOOKED = (
    "Every rank holds the whole model: the script has hooks that may use any parameter, or keeps tensors from .data or "
    "state_dict(), or the model is in int8."
)
_NO_GRAPH = "The loss needs sums over the whole batch, or trains a tensor outside the model."


class Planner:
    """All ranks call each method."""

    def __init__(self, state: TrainingState, identity: Identity, given: Plan | None) -> None:
        """`given` is the user's own plan."""
        self._state = state
        self._identity = identity
        layout, self._chooses_layout = self._first_layout()
        self._is_sync_auto = isinstance(state.settings.sync, AutoSync)
        sync = parse_sync(given.sync) if given and given.sync and self._is_sync_auto else None
        self.is_open = self._chooses_layout or (self._is_sync_auto and not sync and state.group.size > 1)
        """Whether the first batch may still change the layout or the sync."""
        self.fits_every_rank = isinstance(state.settings.layout, Auto) and isinstance(layout, Data) and not layout.ranks
        """Whether any split of the model is oddfleet's own choice, for speed alone."""
        self.first_topology = self.topology_of(layout, sync)
        self._search: LayoutSearch | None = None
        self._planned = self.first_topology
        """What the forecast and the notes speak of."""
        self._forecast = given if given and given.predicted_bytes else None
        self._notes: tuple[str, ...] = ()
        self._watch: SlowdownWatch | None = None
        self._slow: dict[Topology, float] = {}
        """The plans that have turned out far slower than predicted, with their seconds."""
        self._news = ""
        """Why the plan in force is to be replaced before the next step."""

    def topology_of(self, layout: LayoutOptions, sync: SyncOptions | None = None) -> Topology:
        # An exact choice has no state, so it leaves the topology as any exact run's.
        lossy = None if isinstance(sync, Exact) else sync
        return Topology.of(layout, self._state.group.size, self._state.settings.shares, lossy)

    def before_first_step(self, present: Topology) -> Topology:
        """For a model that must run now, and that waits for a plan as it fits no single rank."""
        if not isinstance(present.layout, Auto):
            return present
        # Under `sharded` each call would gather all weights, which a 4-bit model's fleet has no time for.
        is_packed = quantized.is_in(self._state.model) and self._state.sharded_state.finest_cut() != "none"
        return self.topology_of(_instead(present.layout, Pipeline if is_packed else Sharded))

    def choose(self, present: Parallelism, batch: Batch) -> Topology:
        """On the first batch, of which `present` has made a dry run if its layout is `data`."""
        with present.trying(batch) as terms:
            self._choose(present, terms)
        self.is_open = False
        return self._planned

    def _choose(self, present: Parallelism, terms: Terms) -> None:
        state = self._state
        splitting = terms.splitting
        is_plain = splitting.level == Level.COUNTS and not splitting.effects.trained
        mine = [splitting.level, is_plain, self._must_stay_whole(present)]
        levels, are_plain, are_hooked = zip(*state.group.exchange("how far the batch is split", mine), strict=True)
        is_whole = isinstance(present.topology.layout, Data)
        is_coupled = max(levels) >= Level.CALLS
        is_held = is_whole and any(are_hooked)
        if is_coupled and not self._chooses_layout:
            self._planned = present.topology
        elif is_coupled or (is_held and not self._is_sync_auto):
            self._planned = present.topology if is_whole else self.topology_of(_instead(state.settings.layout, Sharded))
            self._notes = (_COUPLED if is_coupled else _HOOKED,)
            alone = self._faster_alone(present, terms.batch.samples, max(levels)) if not any(are_hooked) else None
            if alone is not None:
                self._planned = self.topology_of(dataclasses.replace(present.topology.layout, ranks=str(alone)))
                self._notes = (_COUPLED, f"Rank {alone} works alone, since sending gradients costs more than it gains.")
        elif self._is_slight(present, terms.batch.samples):
            self._planned = present.topology
            self._notes = (_SLIGHT,)
        else:
            from oddfleet.engine.measured_search import LayoutSearch

            wished = state.settings.layout if self._chooses_layout and not is_held else present.topology.layout
            self._search = LayoutSearch(state, wished, "" if all(are_plain) else _NO_GRAPH)
            self._planned = self.topology_of(*self._search.choose(present, terms.batch))
            self._forecast = self._search.plan

    def follow(self, topology_name: str, present: Topology) -> Topology:
        """That of a checkpoint, if its sync has state that fits no other."""
        layout, sync = choices_in(topology_name)
        if (self._is_sync_auto and not sync) or not (self._chooses_layout or layout == present.layout):
            return present
        self.is_open = False
        self._planned = self.topology_of(layout, sync)
        return self._planned

    def begin(self, parallelism: Parallelism, samples: int) -> None:
        """After a topology's dry run."""
        if parallelism.topology != self._planned:
            return
        if self._search and self._search.sample_seconds and not parallelism.samples_by_replica:
            parallelism.balancer.start(self._search.sample_seconds, samples)
        predicted = self._forecast and self._forecast.predicted_seconds
        is_rough = self._search and not self._chooses_layout  # Only the sync was weighed, on counted paces.
        if predicted and self._planned not in self._slow and not is_rough:
            group = self._state.group
            # A replacement must also beat the plans that it has replaced.
            expected = min([predicted, *(seconds / MUCH_SLOWER for seconds in self._slow.values())])
            self._watch = SlowdownWatch(expected, [group.name(rank) for rank in range(group.size)])

    def has_fallback(self, present: Parallelism) -> bool:
        return self._fallback(present) is not None

    def revise(self, present: Parallelism, causes: set[Cause]) -> Topology:
        """The topology for another attempt. A layout adapts to most causes by itself."""
        refusals = sorted(cause.reason for cause in causes if isinstance(cause, GraphRefused))
        fallback = self._fallback(present)
        if not refusals or fallback is None:
            return present.topology
        note = f"The layout {present.topology.layout.name} had to give way to {layout_text(fallback)}. {refusals[0]}"
        self._withdraw(note)
        self._search = self._forecast = self._watch = None
        self._notes = (note,)
        self._planned = self.topology_of(parse_layout(layout_text(fallback)))
        return self._planned

    def observe(self, present: Parallelism, rank_stats: Sequence[StepStats]) -> None:
        """All ranks' statistics of some step. So all come to the same verdict at once."""
        watch = self._watch if present.topology == self._planned else None
        message = watch and watch.observe(max(stats.last_seconds for stats in rank_stats), rank_stats)
        if not (watch and message):
            return
        if self._search and not present.is_lossy and not watch.blames_the_script:
            self._slow[self._planned] = watch.seconds
            self._news = message
        else:
            self._withdraw(f"{message} {_START_AGAIN}")

    def replacement(self, present: Parallelism) -> Topology:
        """Before a step. After a slow plan, that is the best runner-up that promises more, or the fastest tried."""
        news, self._news = self._news, ""
        if not (news and self._search and self._search.plan and self._forecast) or present.topology != self._planned:
            return present.topology
        state = self._state
        best = min(self._slow, key=self._slow.__getitem__)
        untried = {
            topology: other
            for other in self._search.plan.alternatives
            if other.predicted_seconds
            and other.predicted_seconds * _WORTH_A_TRIAL < self._slow[best]
            and (topology := self.topology_of(parse_layout(layout_text(other)))) not in self._slow
        }
        is_held = not state.sharded_state.is_split and self._must_stay_whole(present)
        if any(state.group.exchange("the script's hold on the model", is_held)):
            best, untried = present.topology, {}
        chosen = min(untried, key=lambda topology: untried[topology].predicted_seconds or 0, default=best)
        self._watch = None
        if chosen == present.topology:
            self._withdraw(f"{news} {_START_AGAIN}")
            return chosen
        note = f"{news} So {present.topology.layout} gives way to {chosen.layout}."
        self._withdraw(note)
        seconds = untried[chosen].predicted_seconds if chosen in untried else self._slow[chosen]
        forgotten: dict[str, Any] = {"predicted_bytes": (), "bottleneck": "", "alternatives": ()}
        self._forecast = dataclasses.replace(self._forecast, predicted_seconds=seconds, notes=(note,), **forgotten)
        self._planned = chosen
        return chosen

    def annotated(self, present: Parallelism) -> Plan:
        """The plan in force, with whom it is for, and what was predicted when it was chosen."""
        plan = dataclasses.replace(present.plan(), model=self._identity.model, hardware=self._identity.hardware)
        if self._is_sync_auto and not self.is_open:
            plan = dataclasses.replace(plan, sync=plan.sync or Exact.name)
        if present.topology != self._planned:
            return plan
        if self._forecast is None:
            return dataclasses.replace(plan, notes=self._notes)
        foreseen = ("predicted_seconds", "predicted_bytes", "bottleneck", "notes", "alternatives")
        return dataclasses.replace(plan, **{name: getattr(self._forecast, name) for name in foreseen})

    def _must_stay_whole(self, present: Parallelism) -> bool:
        sharded_state = self._state.sharded_state
        is_hooked = needs_the_whole_model(sharded_state, self._state.update.optimizers)
        return is_hooked or (isinstance(present.topology.layout, Data) and has_aliases(sharded_state))

    def _first_layout(self) -> tuple[LayoutOptions, bool]:
        state = self._state
        group = self._state.group
        wished = state.settings.layout
        shares = state.settings.shares
        if not isinstance(wished, Auto):
            return wished, False
        budgets = [state.budgets[rank] for rank in wished.working_ranks(group.size)]
        needed_bytes = MOST_COPIES * sum(parameter.nbytes for parameter in state.sharded_state.parameters.values())
        if needed_bytes > min(budgets):  # Trying the optimizer takes a moment, so a bound will do where that fits.
            needed_bytes = sum(state.sharded_state.stored_bytes().values())
        needed_bytes = max(group.exchange("the stored bytes", needed_bytes))
        on_cpus = all(member.device == "cpu" for member in group.members)
        if needed_bytes <= min(budgets) or (on_cpus and len(budgets) == 1):
            # Fixed shares promise the same bits in every run, so there nothing measured may choose.
            return _instead(wished, Data), shares is None and len(budgets) > 1
        if shares or (on_cpus and needed_bytes > sum(budgets)):  # Which says at once if it doesn't fit.
            return _instead(wished, Sharded if state.sharded_state.finest_cut() != "none" else Data), False
        return wished, True

    def _faster_alone(self, present: Parallelism, samples: int, level: int) -> int | None:
        """The rank that takes a step of a coupled loss sooner than all do under `data`, if there is one."""
        state = self._state
        group = state.group
        transfer_seconds = present.membership.broadcast("the link", present.transfer_seconds)
        if not isinstance(present.topology.layout, Data) or transfer_seconds < _QUICK_SECONDS:
            return None
        needed_bytes = sum(state.sharded_state.stored_bytes().values()) + samples * present.sample_bytes
        workers = present.topology.workers if state.sharded_state.finest_cut() != "none" else (0,)
        paces = {rank: present.paces[rank] or 0 for rank in workers if state.budgets[rank] > needed_bytes}
        if not paces:
            return None
        fastest = min(paces, key=paces.__getitem__)
        alone = samples * paces[fastest]
        speeds = [1 / pace for pace in present.paces if pace]
        together = samples / sum(speeds) if level < Level.WHOLE and speeds else alone
        mine = fastest if alone < step_under_data(together, transfer_seconds) or level == Level.WHOLE else None
        chosen: int | None = group.exchange("the rank that is faster alone", mine)[0]
        return chosen

    def _is_slight(self, present: Parallelism, samples: int) -> bool:
        size_bytes = (
            sum(p.nbytes for p in self._state.sharded_state.parameters.values()) + samples * present.sample_bytes
        )
        is_slight = size_bytes < _SMALL_BYTES and present.transfer_seconds < (
            _HIDDEN_SECONDS if self._is_sync_auto else _QUICK_SECONDS
        )
        is_measured = isinstance(present.topology.layout, Data)
        return all(self._state.group.exchange("the size of a step", is_slight and is_measured))

    def _fallback(self, present: Parallelism) -> Alternative | None:
        """The best runner-up that needs no graph, or else stages without one. Neither may lose a sync's state."""
        plan = self._search and self._search.plan
        options = present.topology.layout
        if not present.layout.captures:
            return None
        plan = plan if self._chooses_layout else None
        others = plan.alternatives if plan and present.replica is self._state.group else ()
        found = [other for other in others if other.predicted_seconds and not layout_class(other.layout).captures]
        if isinstance(options, Pipeline) and options.stages == "auto" and present.profile and not present.is_lossy:
            eager = str(dataclasses.replace(options, stages="eager")).partition(":")[2]
            found += [] if present.layout.runs_parts else [Alternative(layout=options.name, options=eager)]
        return next(iter(found), None)

    def _withdraw(self, message: str) -> None:
        """The plan has proved wrong, so the next run must not take it from the cache."""
        if self._state.group.rank == 0:
            warnings.warn(message, stacklevel=5)
            if self._search:
                self._search.forget()


def _instead(wished: LayoutOptions, kind: type[LayoutOptions]) -> LayoutOptions:
    return kind(activations=wished.activations, ranks=wished.ranks)
