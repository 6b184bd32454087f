"""Choosing a plan: a pure function of a fleet, a model's survey and the user's options.

Every layout estimates itself on several sets of ranks, with and without replicas and recomputing. The fastest wins.
"""

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.fleet import Device, Fleet, sites_by_label
from oddfleet.config.local_syncs import SparseLoCo
from oddfleet.config.options import Activations, Auto, Data, LayoutOptions, Pipeline, SplitOptions
from oddfleet.config.plan import Alternative, ModelMark, Plan
from oddfleet.config.settings import MemoryBudget, parse_layout
from oddfleet.config.syncs import AutoSync, Exact, SyncOptions
from oddfleet.config.units import format_bytes, format_names, format_seconds
from oddfleet.layouts.base import NAMES
from oddfleet.layouts.cost_model import Demands, Estimate, Estimator, Network, Situation, Throughput
from oddfleet.planner.compression import HIDDEN, METHODS, MORE_REPLICAS, Method, slow_cuts
from oddfleet.profiler.dry_run import Timing
from oddfleet.profiler.survey import Survey

_ALIKE = 1.15  # Speeds that differ by less may be noise.
_MOST_OF_A_KIND = 4


def rank_sets(
    allowed: Sequence[int], speeds: Sequence[float], rooms: Sequence[float], network: Network
) -> list[list[int]]:
    """The largest first. Among ranks that are alike, the lower ones are preferred, and so the main rank."""
    classes = _speed_classes(allowed, speeds)
    found = [list(itertools.chain(*classes[:count])) for count in range(len(classes), 0, -1)][-_MOST_OF_A_KIND:]
    for labels in (network.sites, network.hosts):
        places = [[rank for rank in allowed if labels[rank] == label] for label in {labels[rank] for rank in allowed}]
        places.sort(key=lambda ranks: (-sum(speeds[rank] for rank in ranks), ranks))
        counts = {1, 2, len(places) // 2, len(places) - 1} & set(range(1, len(places)))
        found += [list(itertools.chain(*places[:count])) for count in counts]
    found += [classes[0][:1], classes[0][:2], [max(allowed, key=lambda rank: (rooms[rank], -rank))]]
    distinct = dict.fromkeys(tuple(sorted(workers)) for workers in [allowed, *found])
    return [list(workers) for workers in sorted(distinct, key=len, reverse=True)]


def _speed_classes(ranks: Sequence[int], speeds: Sequence[float]) -> list[list[int]]:
    """The fastest first."""
    leaders: dict[int, float] = {}
    leader = float("inf")
    for rank in sorted(ranks, key=lambda rank: -speeds[rank]):
        leaders[rank] = leader = speeds[rank] if speeds[rank] * _ALIKE < leader else leader
    return [sorted(alike) for _, alike in itertools.groupby(leaders, key=leaders.__getitem__)]


# Each device's pace for a model: from timings, or else from the work that was counted and the device's figures.

_FLOPS_PER_BYTE = {True: 25, False: 4}  # A GPU's and a CPU's, where the speed of the memory is not known.
_NOISE = 1.4  # Devices of one kind whose short timings differ by less are taken to be alike.
_OF_A_PROBE = 0.85  # A model's products reach this part of the rate of a square one.
_CALL_SECONDS = 2e-5  # Of an operator, with those of its backward.
_UPDATE_PASSES = 5  # Over all that a parameter stores.
_FLOPS_PER_BYTE_SENT = 25  # What a CPU could have computed in the time that it takes to send or receive a byte.


def is_gpu(device: Device) -> bool:
    return not device.device.startswith("cpu")


def counted_pace(demands: Demands, device: Device) -> Throughput:
    speed = (demands.is_half and device.half_flops_per_second) or device.flops_per_second
    rate = device.memory_bytes_per_second or device.flops_per_second / _FLOPS_PER_BYTE[is_gpu(device)]
    if device.memory_bytes_per_second is None:
        speed *= _OF_A_PROBE
    updated_bytes = demands.stored_bytes - (demands.weight_bytes - demands.gradient_bytes)
    return Throughput(
        sample_seconds=max(demands.flops / speed + demands.moved_bytes / rate, 1e-9),
        pass_seconds=demands.operators * _CALL_SECONDS + (2 * demands.weight_bytes + demands.gradient_bytes) / rate,
        update_seconds=_UPDATE_PASSES * updated_bytes / rate,
        flop_seconds=1 / device.flops_per_second,
        byte_seconds=0 if is_gpu(device) else _FLOPS_PER_BYTE_SENT / device.flops_per_second,
    )


def timed_paces(demands: Demands, devices: Sequence[Device], timings: Sequence[Timing | None]) -> list[Throughput]:
    """A few seconds of timing are noisy, so devices of one kind pool theirs. How busy each one is stays its own."""

    def share_seconds(timing: Timing) -> float:
        return timing.pass_seconds + timing.sample_seconds * demands.samples / len(devices)

    paces = []
    for device, own in zip(devices, timings, strict=True):
        pace = counted_pace(demands, device)
        if own:
            kin = [
                timing for other, timing in zip(devices, timings, strict=True) if timing and other.name == device.name
            ]
            kin = [timing for timing in kin if 1 / _NOISE < share_seconds(timing) / share_seconds(own) < _NOISE]
            updates = [timing.update_seconds for timing in kin if timing.update_seconds is not None]
            pace = pace._replace(
                sample_seconds=own.stretch * statistics.fmean(timing.sample_seconds for timing in kin),
                pass_seconds=own.stretch * statistics.fmean(timing.pass_seconds for timing in kin),
                update_seconds=own.stretch * statistics.fmean(updates) if updates else pace.update_seconds,
            )
        paces.append(pace)
    return paces


# From the estimates that were weighed to a plan that says why it was chosen.

USABLE = 0.9  # Of a device's memory. The rest is lost to fragmentation.
HEADROOM = 0.08  # Stays free beyond that, for longer rows and errors of the estimate, unless nothing else fits.
_MOSTLY_WAITING = 0.25
_WORTH_COMPRESSING = 1.25


class NothingFits(Error):
    """No layout can train this model on this fleet."""


@dataclass(frozen=True)
class Candidate:
    workers: Sequence[int]
    estimate: Estimate
    seconds: float
    doubt: float

    @property
    def options(self) -> LayoutOptions:
        return self.estimate.options

    def order(self) -> float:
        return self.seconds * (1 + self.doubt)

    def options_text(self) -> str:
        return str(dataclasses.replace(self.options, **self.estimate.decided)).partition(":")[2]

    def by_rank(self, values: Sequence[float], ranks: int) -> tuple[float, ...]:
        known = dict(zip(self.workers, values, strict=True))
        return tuple(known.get(rank, 0.0) for rank in range(ranks))


def explain(
    fleet: Fleet,
    mark: ModelMark,
    rooms: Sequence[MemoryBudget],
    best: Candidate,
    found: Sequence[Candidate],
    reasons: Mapping[str, str],
    compressed: Candidate | None,
) -> Plan:
    """`compressed` is the best with SparseLoCo, where the user has not chosen a lossy sync."""
    size = len(fleet.devices)
    peaks = best.by_rank(best.estimate.peak_bytes, size)
    weighed = {each.options.name for each in found}
    passed_over = [Alternative(layout=name, reason=reason) for name, reason in reasons.items() if name not in weighed]
    return Plan(
        layout=best.options.name,
        options=best.options_text(),
        shares=best.by_rank(best.estimate.shares, size),
        predicted_seconds=best.seconds,
        devices=tuple(f"{device.device} on {device.host}" for device in fleet.devices),
        hardware=tuple(device.name for device in fleet.devices),
        details=best.estimate.details,
        predicted_bytes=tuple(int(peak / USABLE + r.overhead_bytes) for peak, r in zip(peaks, rooms, strict=True)),
        bottleneck=_bottleneck(best),
        notes=tuple(_notes(best, found, size, compressed)),
        alternatives=(*(_runner_up(each, best, size) for each in _runners_up(best, found, size)), *passed_over),
        model=mark,
    )


def nothing_fits(
    demands: Demands, rooms: Sequence[MemoryBudget], reasons: Mapping[str, str], *, lacks_room: bool
) -> NothingFits:
    if not lacks_room:
        listed = " ".join(f"The layout {name} can't train it here. {reason}" for name, reason in reasons.items())
        return NothingFits(f"{listed} Choose another layout, or auto.")
    return NothingFits(
        f"The model does not fit. With gradients and optimizer state it needs {format_bytes(demands.stored_bytes)}, "
        f"and a row's activations {format_bytes(min(demands.sample_bytes.values()))} more. The ranks have "
        f"{format_bytes(sum(room.budget_bytes for room in rooms))}. Add ranks or memory, use shorter rows, or train "
        "less of the model.\n" + "\n".join(f"  {name}: {reason}" for name, reason in reasons.items())
    )


def first_sentence(error: Error) -> str:
    """An error goes on to advise other layouts, which the plan itself lists."""
    return re.split(r"(?<=\.) (?=[A-Z])", str(error).splitlines()[0])[0]


def _runners_up(best: Candidate, found: Sequence[Candidate], size: int) -> list[Candidate]:
    """The best of each layout on all ranks, on some, and on one."""

    def kind(each: Candidate) -> tuple[str, int]:
        return each.options.name, len(each.workers) if len(each.workers) in (1, size) else 0

    leaders: dict[tuple[str, int], Candidate] = {}
    for each in sorted(found, key=Candidate.order):
        leaders.setdefault(kind(each), each)
    return [each for each in leaders.values() if each is not best]


def _runner_up(each: Candidate, best: Candidate, size: int) -> Alternative:
    return Alternative(
        layout=each.options.name,
        options=each.options_text(),
        shares=each.by_rank(each.estimate.shares, size),
        predicted_seconds=each.seconds,
        reason="It would gain less than the prediction's error." if each.seconds < best.seconds else "",
    )


def _bottleneck(best: Candidate) -> str:
    busy = best.estimate.busy_seconds
    waiting = 1 - max(busy) / best.estimate.seconds
    if waiting > _MOSTLY_WAITING:
        return f"The bottleneck is {best.estimate.waits_for}, which takes {waiting:.0%} of a step."
    who = "the ranks at work are" if len(busy) > 1 else f"rank {best.workers[0]} is"
    return f"The bottleneck is computing: {who} busy for {sum(busy) / len(busy) / best.seconds:.0%} of a step."


def _notes(best: Candidate, found: Sequence[Candidate], size: int, compressed: Candidate | None) -> list[str]:
    notes = []
    with_all = min((each for each in found if len(each.workers) == size), key=Candidate.order, default=None)
    if with_all and (idle := [str(rank) for rank in range(size) if rank not in best.workers]):
        who = f"Ranks {format_names(idle, 8)} stay" if len(idle) > 1 else f"Rank {idle[0]} stays"
        notes.append(f"{who} idle, since with all ranks a step would take {format_seconds(with_all.seconds)}.")
    if compressed and compressed.seconds * _WORTH_COMPRESSING < best.seconds:
        notes.append(
            f"With sync=auto a step would take {format_seconds(compressed.seconds)}. That is lossy, so it is used only "
            "if you ask for it."
        )
    return notes


_PROCESS_BYTES = 400_000_000  # For Python and torch, or for a GPU's context.
_STRAGGLING = 0.06  # Ranks that wait for each other go at the pace of whichever is slow at the moment.
_WITHOUT_MAIN = 0.06  # Among ranks that are much alike, the main one should have the model.
_MOST_REFINED = 3
_WORTH_A_LOOK = 3  # A runner-up may be so many times slower at best.


@dataclass(frozen=True)
class PlanOptions:
    layout: LayoutOptions = field(default_factory=Auto)
    sync: SyncOptions = field(default_factory=Exact)
    microbatch_size: int | None = None
    rooms: Sequence[MemoryBudget] | None = None
    """Default: each device's memory, less what a process needs for itself."""
    needs_main_rank: bool = False
    splits_always: bool = False
    searched: Collection[str] | None = None
    """Of the layouts whose estimates take seconds, those to weigh. Default: all."""
    may_step_apart: bool = True
    """Whether a replica can take the loss of its own samples."""
    bits: Literal[8, 4] | None = None
    """Of a pipeline's slow cuts, unless the layout names its own."""


def choose_plan(
    fleet: Fleet, survey: Survey, requested: PlanOptions, paces: Sequence[Throughput] | None = None
) -> Plan:
    """`paces` are measured ones. Raises `NothingFits`, with each layout's reason."""
    return best_of(fleet, survey, requested, paces)[1]


def best_of(
    fleet: Fleet, survey: Survey, requested: PlanOptions, paces: Sequence[Throughput] | None
) -> tuple[LayoutOptions, Plan]:
    """Also the options with which a real fleet starts, which leave the layout its own choices."""
    network = Network.of(fleet)
    is_auto = isinstance(requested.sync, AutoSync)
    plain = dataclasses.replace(requested, sync=Exact()) if is_auto else requested
    names = NAMES if isinstance(requested.layout, Auto) else [requested.layout.name]
    for fill in (1 - HEADROOM, 1):
        weighing = _Search(fleet, network, survey, plain, paces, fill)
        for name in names:
            weighing.weigh(name)
        if weighing.found or not weighing.lacks_room:
            break
    if not weighing.found:
        raise nothing_fits(survey.demands, weighing.rooms, weighing.reasons, lacks_room=weighing.lacks_room)
    best = min(weighing.found, key=Candidate.order)
    if is_auto:
        return _least_lossy(fleet, survey, weighing, best)
    compressed = None
    if isinstance(requested.sync, Exact) and isinstance(requested.layout, Auto) and len(fleet.devices) > 1:
        lossy = weighing.under(SparseLoCo(), None, [Data.name])
        compressed = min(lossy.found, key=Candidate.order, default=None)
    plan = explain(fleet, survey.mark, weighing.rooms, best, weighing.found, weighing.reasons, compressed)
    return best.options, plan


def _least_lossy(fleet: Fleet, survey: Survey, exact: "_Search", best_exact: Candidate) -> tuple[LayoutOptions, Plan]:
    """The mildest method that is nearly as fast as any. So where exact training's traffic hides, it stays exact."""
    fitting = [name for name in NAMES[:3] if any(each.options.name == name for each in exact.found)]
    fitting = fitting or [best_exact.options.name]
    tried: list[tuple[Method | None, _Search, Candidate]] = [(None, exact, best_exact)]
    for method in [each.on(exact.network) for each in METHODS] if len(fleet.devices) > 1 else ():
        # Where every rank can hold the model, no other layout gains more from a sync than `data` does.
        names = [Pipeline.name] if method.bits else fitting[:1] if Data.name in fitting else fitting
        lossy = exact.under(method.sync, method.bits, [name for name in names if name in fitting])
        if lossy.found:
            tried.append((method, lossy, min(lossy.found, key=Candidate.order)))
    fastest = min(best.order() for _, _, best in tried)
    chosen, search, best = next(each for each in tried if each[2].order() <= HIDDEN * fastest)
    plan = explain(fleet, survey.mark, search.rooms, best, search.found, exact.reasons, None)
    note = "sync=auto stays exact, since no lossy method would be much faster."
    if chosen:
        replicas = len(best.options.replicas_among(len(best.workers)))
        if isinstance(chosen.sync, SparseLoCo) and isinstance(best.options, Data):
            replicas = len(chosen.sync.replicas_among(sites_by_label(exact.network.sites)))
        sent_bytes = (
            best.estimate.cut_bytes if chosen.bits else survey.demands.traffic(chosen.sync, replicas).bytes_sent
        )
        note = (
            f"sync=auto chose {chosen}, which is lossy. It sends {format_bytes(sent_bytes)} a step "
            f"{'across the cuts' if chosen.bits else 'from each replica'}, and exact training would take "
            f"{format_seconds(best_exact.seconds)} a step. Expect a held-out loss about {chosen.loss_rise:.1%} higher, "
            "as measured on a small language model and two ranks."
        )
        note += f" {MORE_REPLICAS}" if chosen.sync.steps_apart and replicas > 2 else ""
    sync = str(chosen.sync) if chosen else Exact.name
    return best.options, dataclasses.replace(plan, sync=sync, notes=(note, *plan.notes))


class _Search:
    def __init__(
        self,
        fleet: Fleet,
        network: Network,
        survey: Survey,
        requested: PlanOptions,
        paces: Sequence[Throughput] | None,
        fill: float,
    ) -> None:
        """A plan may `fill` that part of what a process leaves of a rank's memory."""
        self.found: list[Candidate] = []
        self.reasons: dict[str, str] = {}
        """Of each layout's first refusal, which is that on most ranks."""
        self.lacks_room = False
        """Whether any refusal was for want of memory."""
        self.rooms = requested.rooms or [MemoryBudget(device.memory_bytes, _PROCESS_BYTES) for device in fleet.devices]
        self._ceiling = math.inf
        """No plan that takes so many seconds is of use."""
        self._fleet = fleet
        self._fill = fill
        self._measured = paces
        self._survey = survey
        self._requested = requested
        self.network = network
        self._paces = paces or [counted_pace(survey.demands, device) for device in fleet.devices]
        self._timed_with = requested.layout.activations if paces else "keep"
        self._room_bytes = [fill * USABLE * (room.budget_bytes - room.overhead_bytes) for room in self.rooms]

    def under(self, sync: SyncOptions, bits: Literal[8, 4] | None, names: Sequence[str]) -> "_Search":
        """Another search, of these layouts with that compression, for plans that are faster than this one's."""
        requested = dataclasses.replace(self._requested, sync=sync, bits=bits)
        search = _Search(self._fleet, self.network, self._survey, requested, self._measured, self._fill)
        search._ceiling = min(each.order() for each in self.found)
        has_spares = len(requested.layout.working_ranks(len(self._paces))) < len(self._paces)
        is_coupled = self._survey.demands.splitting == "coupled" or not requested.may_step_apart
        for name in () if sync.steps_apart and (has_spares or is_coupled) else names:
            search.weigh(name)
        return search

    def weigh(self, name: str) -> None:
        try:
            estimator = self._survey.estimator(name)
        except Error as error:
            self.reasons[name] = first_sentence(error)
            return
        wished = self._requested.layout
        searched = self._requested.searched
        if estimator.searches and searched is not None and name not in searched:
            return
        rough: list[tuple[Candidate, Situation]] = []
        for workers, situation in self._situations():
            own = [*(each for each in self.found if each.options.name == name), *(each for each, _ in rough)]
            to_beat = min([self._ceiling, *(each.seconds for each in [*self.found, *own])])
            if situation.least_seconds > to_beat * (1 if own and len(workers) > 1 else _WORTH_A_LOOK):
                continue
            is_rough = estimator.has_rough_estimates and isinstance(wished, Auto)
            situation = dataclasses.replace(situation, seconds_to_beat=to_beat, is_rough=is_rough)
            plain = parse_layout(name) if isinstance(wished, Auto) else wished
            listed = "/".join(map(str, workers)) if len(workers) < len(self._paces) else ""
            plain = dataclasses.replace(plain, activations=situation.activations, ranks=listed)
            if isinstance(plain, Pipeline) and self._requested.bits and not plain.bits:
                plain = dataclasses.replace(plain, bits=self._requested.bits, bits_between=slow_cuts(self.network))
            for options in estimator.variants(plain, situation) if isinstance(wished, Auto) else [plain]:
                if (candidate := self._estimated(estimator, options, workers, situation)) and is_rough:
                    rough.append((candidate, situation))
                elif candidate:
                    self.found.append(candidate)
        self._refine(estimator, rough)

    def _refine(self, estimator: Estimator, rough: list[tuple[Candidate, Situation]]) -> None:
        """The most promising first, while one could still win. The best on all ranks is a runner-up in any case."""
        refined: list[Candidate] = []
        for candidate, situation in sorted(rough, key=lambda each: each[0].order()):
            to_beat = min([self._ceiling, *(each.seconds for each in self.found)])
            could_win = candidate.seconds < to_beat and len(refined) < _MOST_REFINED
            size = len(self._paces)
            is_first_of_all = len(candidate.workers) == size and all(len(each.workers) < size for each in refined)
            if could_win or ((is_first_of_all or not refined) and candidate.seconds < self._ceiling):
                situation = dataclasses.replace(situation, seconds_to_beat=to_beat, is_rough=False)
                if found := self._estimated(estimator, candidate.options, candidate.workers, situation):
                    refined.append(found)
                    self.found.append(found)

    def _estimated(
        self, estimator: Estimator, options: LayoutOptions, workers: Sequence[int], situation: Situation
    ) -> Candidate | None:
        try:
            replicas = options.replicas_among(len(workers))
            if self._needs_replicas and isinstance(options, SplitOptions) and len(replicas) == 1:
                raise Error(f"The sync {self._requested.sync.name} needs replicas.")
            estimate = estimator.estimate(options, situation)
        except Error as error:
            self.reasons.setdefault(options.name, first_sentence(error))
            self.lacks_room |= isinstance(error, NoRoom)
            return None
        straggling = _STRAGGLING * max(estimate.busy_seconds) * (len(workers) > 1)
        doubt = estimator.doubt + _WITHOUT_MAIN * (0 not in workers)
        return Candidate(workers, estimate, estimate.seconds + straggling, doubt)

    @property
    def _needs_replicas(self) -> bool:
        """Local syncs train otherwise than one process does, and whoever asks for them wants that."""
        is_local = self._requested.sync.steps_apart or bool(self._requested.sync.spectra)
        return is_local and isinstance(self._requested.layout, Auto) and len(self._paces) > 1

    def _situations(self) -> Iterator[tuple[list[int], Situation]]:
        requested = self._requested
        demands = self._survey.demands
        has_asked = requested.microbatch_size or getattr(requested.layout, "microbatches", None)
        if demands.splitting == "statistics" and (has_asked or requested.splits_always):
            demands = dataclasses.replace(demands, splitting="free")
        allowed = requested.layout.working_ranks(len(self._paces))
        candidates = [list(allowed)]
        if isinstance(requested.layout, Auto) and not self._needs_replicas:
            speeds = [1 / (pace.sample_seconds * demands.samples + pace.update_seconds) for pace in self._paces]
            candidates = rank_sets(allowed, speeds, self._room_bytes, self.network)
            candidates = [
                workers for workers in candidates if workers[0] == allowed[0] or not requested.needs_main_rank
            ]
        for activations in self._activations(demands):
            slower = (1 + demands.forward_part * (activations != "keep")) / (
                1 + demands.forward_part * (self._timed_with != "keep")
            )
            known = demands.sample_bytes.get(
                "keep" if activations == "keep" else "recompute", demands.sample_bytes["keep"]
            )
            for workers in candidates:
                yield (
                    workers,
                    Situation(
                        dataclasses.replace(demands, sample_bytes={activations: known}),
                        [
                            self._paces[rank]._replace(sample_seconds=slower * self._paces[rank].sample_seconds)
                            for rank in workers
                        ],
                        [self._room_bytes[rank] for rank in workers],
                        [is_gpu(self._fleet.devices[rank]) for rank in workers],
                        self.network.among(workers),
                        requested.sync,
                        activations,
                        requested.microbatch_size or math.inf,
                    ),
                )

    def _activations(self, demands: Demands) -> list[Activations]:
        wished = self._requested.layout
        is_tight = demands.stored_bytes + demands.samples * demands.sample_bytes["keep"] > min(self._room_bytes)
        if (
            isinstance(wished, Auto)
            and wished.activations == "keep"
            and is_tight
            and "recompute" in demands.sample_bytes
        ):
            return ["keep", "recompute"]
        return [wished.activations]
