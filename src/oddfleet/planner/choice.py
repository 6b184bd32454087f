"""Choosing a plan: a pure function of a fleet, a model's survey and the user's wishes.

Every layout estimates itself on several sets of ranks, with and without replicas and recomputing. The fastest wins,
but first comes any that keeps the statistics of the whole batch.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from oddfleet.layouts.choose import NAMES
from oddfleet.planner.crews import crews
from oddfleet.planner.explain import USABLE, Weighed, explain, first_sentence, nothing_fits
from oddfleet.planner.paces import counted_pace, is_gpu
from oddfleet.planner.survey import Survey
from oddfleet.spec.budget import Room
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Demands, Pace, Situation
from oddfleet.spec.fleet import Fleet
from oddfleet.spec.local_syncs import LOCAL_SYNCS
from oddfleet.spec.network import Network
from oddfleet.spec.options import Activations, Auto, LayoutOptions, SplitOptions
from oddfleet.spec.parse import parse_layout
from oddfleet.spec.plan import Plan
from oddfleet.spec.syncs import Exact, PowerSGD, SyncOptions

_PROCESS_BYTES = 400_000_000  # For Python and torch, or for a GPU's context.
_STRAGGLING = 0.06  # Ranks that wait for each other go at the pace of whichever is slow at the moment.
_WITHOUT_MAIN = 0.06  # Among ranks that are much alike, the main one should have the model.
_WORTH_A_LOOK = 3  # A runner-up may be so many times slower at best.


@dataclass(frozen=True)
class Wishes:
    layout: LayoutOptions = field(default_factory=Auto)
    sync: SyncOptions = field(default_factory=Exact)
    microbatch_size: int | None = None
    rooms: Sequence[Room] | None = None
    """Default: each device's memory, less what a process needs for itself."""
    needs_main_rank: bool = False
    searched: Collection[str] | None = None
    """Of the layouts whose estimates take seconds, those to weigh. Default: all."""


def choose_plan(fleet: Fleet, survey: Survey, wishes: Wishes, paces: Sequence[Pace] | None = None) -> Plan:
    """`paces` are measured ones. Raises `NothingFits`, with each layout's reason."""
    return best_of(fleet, survey, wishes, paces)[1]


def best_of(fleet: Fleet, survey: Survey, wishes: Wishes, paces: Sequence[Pace] | None) -> tuple[LayoutOptions, Plan]:
    """Also the options with which a real fleet starts, which leave the layout its own choices."""
    weighing = _Weighing(fleet, survey, wishes, paces)
    names = NAMES if isinstance(wishes.layout, Auto) else [wishes.layout.name]
    for name in names:
        weighing.weigh(name)
    if not weighing.found:
        raise nothing_fits(survey.demands, weighing.rooms, weighing.reasons)
    best = min(weighing.found, key=Weighed.order)
    compressed = None
    if isinstance(wishes.sync, Exact) and isinstance(wishes.layout, Auto) and len(fleet.devices) > 1:
        lossy = _Weighing(fleet, survey, dataclasses.replace(wishes, sync=PowerSGD()), paces)
        lossy.weigh(NAMES[0])
        compressed = min(lossy.found, key=Weighed.order, default=None)
    plan = explain(fleet, survey.mark, weighing.rooms, best, weighing.found, weighing.reasons, compressed)
    return best.options, plan


class _Weighing:
    def __init__(self, fleet: Fleet, survey: Survey, wishes: Wishes, paces: Sequence[Pace] | None) -> None:
        self.found: list[Weighed] = []
        self.reasons: dict[str, str] = {}
        """Of each layout's first refusal, which is that on most ranks."""
        self.rooms = wishes.rooms or [Room(device.memory_bytes, _PROCESS_BYTES) for device in fleet.devices]
        self._fleet, self._survey, self._wishes, self._network = fleet, survey, wishes, Network.of(fleet)
        self._paces = paces or [counted_pace(survey.demands, device) for device in fleet.devices]
        self._timed_with = wishes.layout.activations if paces else "keep"
        self._room_bytes = [USABLE * (room.budget_bytes - room.overhead_bytes) for room in self.rooms]

    def weigh(self, name: str) -> None:
        try:
            estimator = self._survey.estimator(name)
        except Error as error:
            self.reasons[name] = first_sentence(error)
            return
        wished, searched = self._wishes.layout, self._wishes.searched
        if estimator.searches and searched is not None and name not in searched:
            return
        for crew, situation in self._situations():
            best = min(self.found, key=Weighed.order, default=None)
            to_beat = best.seconds if best and not best.changes_statistics else math.inf
            has_one = any(each.options.name == name for each in self.found)
            if situation.least_seconds > to_beat * (1 if has_one and len(crew) > 1 else _WORTH_A_LOOK):
                continue
            situation = dataclasses.replace(situation, seconds_to_beat=to_beat)
            plain = parse_layout(name) if isinstance(wished, Auto) else wished
            listed = "/".join(map(str, crew)) if len(crew) < len(self._paces) else ""
            plain = dataclasses.replace(plain, activations=situation.activations, ranks=listed)
            for options in estimator.variants(plain, situation) if isinstance(wished, Auto) else [plain]:
                try:
                    options.replica_size(len(crew))
                    if self._needs_replicas and isinstance(options, SplitOptions) and options.replicas == 1:
                        raise Error(f"The sync {self._wishes.sync.name} needs replicas.")
                    estimate = estimator.estimate(options, situation)
                except Error as error:
                    self.reasons.setdefault(name, first_sentence(error))
                    continue
                straggling = _STRAGGLING * max(estimate.busy_seconds) * (len(crew) > 1)
                changes = estimate.in_parts and situation.demands.splitting != "free"
                doubt = estimator.doubt + _WITHOUT_MAIN * (0 not in crew)
                self.found.append(Weighed(crew, estimate, estimate.seconds + straggling, doubt, changes))

    @property
    def _needs_replicas(self) -> bool:
        """Gossip and DiLoCo train otherwise than one process does, and whoever asks for them wants that."""
        wishes = self._wishes
        is_local = isinstance(wishes.sync, tuple(LOCAL_SYNCS)) or bool(wishes.sync.spectra)
        return is_local and isinstance(wishes.layout, Auto) and len(self._paces) > 1

    def _situations(self) -> Iterator[tuple[list[int], Situation]]:
        wishes, demands = self._wishes, self._survey.demands
        allowed = wishes.layout.working_ranks(len(self._paces))
        candidates = [list(allowed)]
        if isinstance(wishes.layout, Auto) and not self._needs_replicas:
            speeds = [1 / (pace.row_seconds * demands.rows + pace.update_seconds) for pace in self._paces]
            candidates = crews(allowed, speeds, self._room_bytes, self._network)
            candidates = [crew for crew in candidates if crew[0] == allowed[0] or not wishes.needs_main_rank]
        for activations in self._activations(demands):
            slower = (1 + demands.forward_part * (activations != "keep")) / (
                1 + demands.forward_part * (self._timed_with != "keep")
            )
            known = demands.row_bytes.get("keep" if activations == "keep" else "recompute", demands.row_bytes["keep"])
            for crew in candidates:
                yield (
                    crew,
                    Situation(
                        dataclasses.replace(demands, row_bytes={activations: known}),
                        [
                            self._paces[rank]._replace(row_seconds=slower * self._paces[rank].row_seconds)
                            for rank in crew
                        ],
                        [self._room_bytes[rank] for rank in crew],
                        [is_gpu(self._fleet.devices[rank]) for rank in crew],
                        self._network.among(crew),
                        wishes.sync,
                        activations,
                        wishes.microbatch_size or math.inf,
                    ),
                )

    def _activations(self, demands: Demands) -> list[Activations]:
        wished = self._wishes.layout
        is_tight = demands.stored_bytes + demands.rows * demands.row_bytes["keep"] > min(self._room_bytes)
        if isinstance(wished, Auto) and wished.activations == "keep" and is_tight and "recompute" in demands.row_bytes:
            return ["keep", "recompute"]
        return [wished.activations]
