"""`layout="auto"` and `sync="auto"` on a real fleet: measuring, choosing, and remembering the choice."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.config.fleet import Fleet
from oddfleet.config.options import Auto, Data, LayoutOptions
from oddfleet.config.plan import Plan, plan_to_json
from oddfleet.config.plan_file import plan_from_json
from oddfleet.config.settings import MemoryBudget, parse_layout, parse_sync
from oddfleet.config.syncs import SyncOptions
from oddfleet.data.batch import Batch
from oddfleet.data.fingerprint import fingerprint, require_same_batch
from oddfleet.data.limit import free_caches
from oddfleet.engine.parallelism import Parallelism
from oddfleet.engine.state import TrainingState
from oddfleet.layouts.cost_model import Throughput
from oddfleet.planner.search import NothingFits, PlanOptions, best_of, counted_pace, timed_paces
from oddfleet.profiler.dry_run import Guess, Timing, time_rank
from oddfleet.profiler.profiler import Cache
from oddfleet.profiler.survey import Survey, mark_of, survey_model

_STILL_ALIKE = 1.5  # A cached plan holds while the quick timings of the dry run are within this factor.
_KIND = "plan"


class LayoutSearch:
    """All ranks call each method. The main rank decides."""

    def __init__(self, state: TrainingState, wished: LayoutOptions, refusal: str) -> None:
        """`refusal` says why no layout may rely on a graph of the loss, if so."""
        self._wished = wished
        self._refusal = refusal
        self.plan: Plan | None = None
        """With the predictions and the runners-up, once layouts have been weighed."""
        self.sample_seconds: Sequence[float] | None = None
        self._state = state
        self._group = state.group
        self._cache = Cache(state.group)
        self._key: Any = None

    def choose(self, present: Parallelism, batch: Batch) -> tuple[LayoutOptions, SyncOptions | None]:
        """With the sync, if that is `auto`. Under `data`, `present` has made its dry run on this batch."""
        group = self._group
        is_whole = isinstance(present.topology.layout, Data)
        require_same_batch(group, group.exchange("the first batch", fingerprint(group, batch)), "at the first step")
        witness = [present.membership.broadcast("the link", present.transfer_seconds), *present.paces]
        self._key = self._key_of(present, batch) if is_whole else None
        entry = self._key and self._cache.get(_KIND, self._key)
        if not all(group.exchange("the cached plan", self._still_holds(entry, witness, self._rooms(), batch))):
            entry = self._weigh(present, batch)
            if self._key and entry:
                self._cache.put(_KIND, self._key, entry | {"witness": witness})
        free_caches(group.device)
        if not entry:
            return present.topology.layout, None
        self.plan = plan_from_json(entry["plan"], "")
        self.sample_seconds = entry["row_seconds"]
        return parse_layout(entry["options"]), parse_sync(self.plan.sync) if self.plan.sync else None

    def forget(self) -> None:
        """The plan has proved wrong. Only the main rank need call this."""
        if self._key:
            self._cache.put(_KIND, self._key, None)

    def _weigh(self, present: Parallelism, batch: Batch) -> dict[str, Any] | None:
        """None where the present layout should go on, though nothing seems to fit: the estimates may be too careful."""
        state = self._state
        group = self._group
        fleet = state.profiler.fleet()
        sizes = state.sharded_state.sizes()
        survey = survey_model(state.objective, batch, sizes, may_run=not self._refusal)
        survey.subject.refusal = next(filter(None, group.exchange("the survey", survey.subject.refusal)), self._refusal)
        paces = self._paces(present, batch, fleet, survey) if isinstance(present.topology.layout, Data) else None
        if survey.is_guess and present.sample_bytes:
            survey.demands = dataclasses.replace(survey.demands, sample_bytes={"keep": present.sample_bytes})
        rooms, entry = self._rooms(), None  # Only now have the process's libraries taken what they keep.
        if group.rank == 0:
            settings = state.settings
            requested = PlanOptions(
                self._wished,
                settings.sync,
                settings.microbatch_size,
                rooms,
                sizes.cut == "none",
                settings.split == "always",
                may_step_apart=not self._refusal,
            )
            try:
                options, plan = best_of(fleet, survey, requested, paces)
                sample_seconds = [p.sample_seconds + p.pass_seconds * group.size / batch.samples for p in paces or ()]
                entry = {"options": str(options), "plan": plan_to_json(plan), "row_seconds": sample_seconds}
            except NothingFits:
                if isinstance(present.topology.layout, Auto):
                    raise
        chosen: dict[str, Any] | None = group.exchange("the choice of a layout", entry)[0]
        return chosen

    def _paces(self, present: Parallelism, batch: Batch, fleet: Fleet, survey: Survey) -> list[Throughput]:
        """Measured where a rank can run the model. The others' follow from their devices' figures."""
        state = self._state
        group = self._group
        context = present.context
        counted = counted_pace(survey.demands, fleet.devices[group.rank])
        pass_samples = 0 if survey.is_guess else counted.pass_seconds / counted.sample_seconds
        room_bytes = state.budgets[group.rank] - sum(shard.tensor.nbytes for shard in state.sharded_state.shards)
        guess = Guess(present.paces[group.rank], context.limit.samples(batch), pass_samples, room_bytes)
        mine = time_rank(group, context.objective, batch, state.sharded_state, state.update.optimizers[0], guess)
        timings = [fields and Timing(*fields) for fields in group.exchange("the paces", mine)]
        return timed_paces(survey.demands, fleet.devices, timings)

    def _rooms(self) -> list[MemoryBudget]:
        """With what each process needs for itself inside the budget, unless a given one is too small for that."""
        profiler = self._state.profiler
        rooms = []
        for room, own_bytes in zip(profiler.rooms(), profiler.process_bytes(), strict=True):
            covers = room.is_given and room.budget_bytes > 1.2 * own_bytes
            rooms.append(MemoryBudget(room.budget_bytes + own_bytes * (not covers), own_bytes))
        return rooms

    def _key_of(self, present: Parallelism, batch: Batch) -> Any:
        state = self._state
        profile = present.profile
        return [
            mark_of(state.model).digest,
            [batch.samples, batch.sample_sizes, str(state.objective.autocast_dtype)],
            [state.settings.common(), state.settings.microbatch_size, str(self._wished), self._refusal],
            [type(optimizer).__qualname__ for optimizer in state.update.optimizers],
            sorted(state.sharded_state.trained_names()),
            profile and [profile.couples_samples, profile.shares_statistics, round(present.sample_bytes)],
        ]

    def _still_holds(
        self, entry: Any, witness: Sequence[float | None], rooms: Sequence[MemoryBudget], batch: Batch
    ) -> bool:
        """Whether the fleet is as fast and as free as it was, and the layout still takes this loss."""
        try:
            plan = plan_from_json(entry["plan"], "")
            noise = 0.05 * (plan.predicted_seconds or 0)
            (link, *paces) = witness
            (old_link, *old_paces) = entry["witness"]
            pairs = [((link or 0) + noise, old_link + noise), *zip(paces, old_paces, strict=True)]
            if any(abs(math.log((now or 1) / (then or 1))) > math.log(_STILL_ALIKE) for now, then in pairs):
                return False
            if any(needed > room.budget_bytes for needed, room in zip(plan.predicted_bytes, rooms, strict=True)):
                return False
            if plan.layout != Data.name:
                sizes = self._state.sharded_state.sizes()
                survey_model(self._state.objective, batch, sizes, may_run=True).estimator(plan.layout)
        except (Error, KeyError, TypeError, ValueError):
            return False
        return True
