"""The cost model's terms: what a model demands, what some ranks offer, and what a layout makes of the two."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import numpy
from numpy.typing import NDArray
from torch import nn

from oddfleet.config.errors import Error, NoRoom
from oddfleet.config.fleet import Collective, Fleet, sites_by_label, sites_of
from oddfleet.config.fleet_file import known_collectives
from oddfleet.config.local_syncs import SparseLoCo
from oddfleet.config.options import Activations, LayoutOptions, SplitOptions
from oddfleet.config.syncs import Exact, Shapes, SyncOptions, SyncTraffic
from oddfleet.config.units import format_bytes
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Objective
from oddfleet.graph.capture import capture
from oddfleet.graph.ir import Graph
from oddfleet.state.optimizer import CUTS, Granularity, Sizes

if TYPE_CHECKING:
    from oddfleet.layouts.pipeline.trace import Trace

# A fleet's links, as the cost model asks about them. The ranks of a host share its one connection to other hosts,
# and those of a site share its uplink.

Matrix = NDArray[numpy.float64]


@dataclass(frozen=True)
class Network:
    bytes_per_second: Matrix
    """From each rank to each, and infinite to itself."""
    latency_seconds: Matrix
    hosts: tuple[str, ...]
    sites: tuple[int, ...]
    staged_bytes_per_second: Matrix
    """Through the hosts' memory, as a pipeline sends."""
    staged_latency_seconds: Matrix
    uplinks: tuple[float, ...]
    """By site: the bytes that all its ranks together can send to the others in a second."""
    collectives: Mapping[str, Collective]
    """Among exactly these ranks, where they were measured or written. They replace what the links would give."""

    @classmethod
    def of(cls, fleet: Fleet) -> Self:
        size = len(fleet.devices)
        rates = numpy.full((size, size), numpy.inf)
        latencies = numpy.zeros((size, size))
        staged_rates = rates.copy()
        staged_latencies = latencies.copy()
        for link in fleet.links:
            staged_rates[link.source, link.target], staged_latencies[link.source, link.target] = fleet.staged(link)
            rates[link.source, link.target] = link.bytes_per_second
            latencies[link.source, link.target] = link.latency_seconds
        sites = sites_of(fleet)
        site_of = {rank: number for number, site in enumerate(sites) for rank in site}
        measured = {uplink.ranks: uplink.bytes_per_second for uplink in fleet.uplinks}
        leaving = [numpy.delete(rates[list(site)], site, axis=1) for site in sites]
        return cls(
            rates,
            latencies,
            tuple(d.host for d in fleet.devices),
            tuple(site_of[rank] for rank in range(size)),
            staged_rates,
            staged_latencies,
            tuple(
                measured.get(site) or out.max(initial=0) or math.inf for site, out in zip(sites, leaving, strict=True)
            ),
            # A probe's collectives take no account of sites, and a sync does.
            known_collectives(fleet) if len(sites) in (1, size) or not fleet.measured else {},
        )

    def among(self, ranks: Sequence[int]) -> Self:
        """Numbered from 0."""
        pairs = numpy.ix_(ranks, ranks)
        return dataclasses.replace(
            self,
            bytes_per_second=self.bytes_per_second[pairs],
            latency_seconds=self.latency_seconds[pairs],
            staged_bytes_per_second=self.staged_bytes_per_second[pairs],
            staged_latency_seconds=self.staged_latency_seconds[pairs],
            hosts=tuple(self.hosts[rank] for rank in ranks),
            sites=tuple(self.sites[rank] for rank in ranks),
            collectives=self.collectives if len(ranks) == len(self.hosts) else {},
        )

    @property
    def lap_seconds(self) -> float:
        """The latency of the way round all ranks."""
        return float(numpy.roll(self.latency_seconds, -1, axis=1).diagonal().sum())

    @functools.cached_property
    def _places(self) -> list[NDArray[numpy.intp]]:
        """Each rank's host and site, as numbers."""
        return [numpy.unique(self.hosts, return_inverse=True)[1], numpy.array(self.sites)]

    def dealing_seconds(self, size_bytes: Matrix, collective: str = "") -> float:
        """For each rank to send each so many bytes, all at once. That may be the work of a `collective`."""
        size = len(self.hosts)
        if known := self.collectives.get(collective):
            most_bytes = max((size_bytes.sum(axis) - size_bytes.diagonal()).max() for axis in (0, 1))
            return float(most_bytes * size / (size - 1) / known.bytes_per_second)
        hosts, sites = self._places
        seconds = size_bytes / self.bytes_per_second
        between = seconds * (hosts[:, None] != hosts[None, :])
        leaving = (size_bytes * (sites[:, None] != sites[None, :])).sum(1)
        loads = [(seconds - between).sum(axis) for axis in (0, 1)]
        loads += [numpy.bincount(hosts, between.sum(axis)) for axis in (0, 1)]
        loads.append(numpy.bincount(sites, leaving, len(self.uplinks)) / self.uplinks)
        return float(max(load.max() for load in loads))


_MOST_TURNS = 1024  # In which samples are dealt out.
_CAPTURE_SECONDS = 1e-4  # Of one operator, on a GPU's host.
_CAPTURE_FLOPS = 4e6  # What a CPU could compute in that time.


class Throughput(NamedTuple):
    """One rank's seconds for the whole model."""

    sample_seconds: float
    """Forward and backward."""
    pass_seconds: float
    """What a pass costs, however few its samples."""
    update_seconds: float
    flop_seconds: float
    byte_seconds: float
    """What sending a byte, or receiving one, takes from its computing. A GPU's transfers take nothing."""


@dataclass(frozen=True)
class Demands:
    """Of one model, its optimizer and its batches."""

    samples: int
    flops: float
    """Of a sample, forward and backward. So are the bytes that it reads and writes."""
    moved_bytes: float
    forward_part: float
    operators: int
    sample_bytes: Mapping[Activations, float]
    """A sample's activations at their peak, under each option that the model allows."""
    weight_bytes: int
    gradient_bytes: int
    stored_bytes: int
    """With gradients, optimizer state and buffers."""
    largest_bytes: int
    """Of the largest trained tensor."""
    shapes: Shapes
    """Of the trained ones."""
    is_half: bool
    arrivals: Sequence[tuple[float, float]]
    """Moments of backward, as fractions of it, each with the fraction of the gradients that is not ready before."""
    splitting: Literal["free", "statistics", "coupled"]
    """Whether microbatches change nothing, change a layer's statistics, or are impossible."""
    captured_factor: float = 1
    """How much more work a captured graph does than the model itself."""
    traffics: dict[tuple[str, int], SyncTraffic] = field(default_factory=dict, compare=False)
    """Those that have been worked out."""

    def traffic(self, sync: SyncOptions, replicas: int) -> SyncTraffic:
        key = repr(sync), replicas
        if key not in self.traffics:
            width = max(1, round(self.gradient_bytes / max(1, sum(map(math.prod, self.shapes)))))
            self.traffics[key] = sync.traffic(self.shapes, width, replicas)
        return self.traffics[key]


@dataclass(frozen=True)
class Estimate:
    """Its entries are for the ranks of a `Situation`."""

    options: LayoutOptions
    shares: Sequence[float]
    seconds: float
    busy_seconds: Sequence[float]
    peak_bytes: Sequence[float]
    """Of tensors."""
    waits_for: str
    """What the rest of the step goes to."""
    decided: Mapping[str, Any] = field(default_factory=dict)
    """Options that the layout chooses itself on a real fleet, and that a stored plan must name."""
    details: str = ""
    cut_bytes: float = 0
    """What crosses a pipeline's cuts in a step, both ways together."""


class Dealt(NamedTuple):
    """Samples, dealt out to ranks that each run the whole model."""

    samples: list[int]
    passes: list[int]
    seconds: list[float]
    activation_bytes: list[float]


@dataclass(frozen=True)
class Situation:
    """Some ranks, numbered from 0, and what they are asked to do."""

    demands: Demands
    paces: Sequence[Throughput]
    """They include any recomputing."""
    room_bytes: Sequence[float]
    """For tensors."""
    on_gpu: Sequence[bool]
    network: Network
    sync: SyncOptions
    activations: Activations
    most_samples: float
    """In a pass."""
    seconds_to_beat: float = math.inf
    is_rough: bool = False
    """Whether a quick estimate will do, which is rather too low than too high."""

    @property
    def size(self) -> int:
        return len(self.paces)

    @property
    def sample_bytes(self) -> float:
        return self.demands.sample_bytes[self.activations]

    def replica_rooms(self, size: int) -> list[float]:
        """For each place in a replica, less the temporary of an update or of a weight's gradient."""
        return [min(self.room_bytes[place::size]) - self.demands.largest_bytes for place in range(size)]

    @property
    def least_seconds(self) -> float:
        """With all work split perfectly, and links that cost nothing."""
        whole = (p.sample_seconds * self.demands.samples + p.update_seconds for p in self.paces)
        return 1 / sum(1 / seconds for seconds in whole)

    def capture_seconds(self, rank: int) -> float:
        each = _CAPTURE_SECONDS if self.on_gpu[rank] else min(_CAPTURE_FLOPS * self.paces[rank].flop_seconds, 1e-3)
        return self.demands.operators * each

    def deal_samples(self, lead_seconds: Sequence[float], held_bytes: Sequence[float], work: float = 1) -> Dealt:
        """Each rank has so much else to do and to hold, and `work` is the part of a sample's that it does itself."""
        samples = self.demands.samples
        free = [room - held for room, held in zip(self.room_bytes, held_bytes, strict=True)]
        most = [int(min(each / (self.sample_bytes or 1), self.most_samples, samples)) for each in free]
        if min(free) < 0 or max(most) < 1:
            rank = free.index(min(free) if min(free) < 0 else max(free))
            raise no_room(held_bytes[rank] + self.sample_bytes, self.room_bytes[rank])

        def seconds(rank: int, count: int) -> float:
            if count > most[rank] and (not most[rank] or self.demands.splitting != "free"):
                return math.inf
            pace = self.paces[rank]
            passes = count and -(-count // most[rank])
            return lead_seconds[rank] + work * (count * pace.sample_seconds + passes * pace.pass_seconds)

        counts = [0] * self.size
        turn = -(-samples // _MOST_TURNS)
        queue = sorted((seconds(rank, turn), rank) for rank in range(self.size))
        for dealt in range(0, samples, turn):
            finish, rank = queue[0]
            if finish == math.inf:
                raise no_room_for_one_pass()
            counts[rank] += min(turn, samples - dealt)
            heapq.heapreplace(queue, (seconds(rank, counts[rank] + turn), rank))
        passes = [count and -(-count // each) for count, each in zip(counts, most, strict=True)]
        at_once = [count and -(-count // each) * self.sample_bytes for count, each in zip(counts, passes, strict=True)]
        return Dealt(counts, passes, [seconds(*each) for each in enumerate(counts)], at_once)

    def syncing(self, replicas: int, part: float = 1) -> "Syncing":
        """Between replicas of consecutive ranks, each of which holds that part of the gradients."""
        size = self.size // replicas
        return self.syncing_among([(range(place, self.size, size), part) for place in range(size)], self.sync)

    def syncing_by_sites(self) -> list["Syncing"]:
        """Of ranks that each hold all gradients. A sync with exact sites has a part inside them, and one between."""
        measured = sites_by_label(self.network.sites)
        sites = self.sync.replicas_among(measured) if isinstance(self.sync, SparseLoCo) else ()
        if not 1 < len(sites) < self.size:
            return [self.syncing(self.size)]
        between = self.syncing_among([([site[0] for site in sites], 1)], self.sync)
        compressing = [between.own_seconds[site[0]] * self.slowdown(rank, site[0]) for site in sites for rank in site]
        return [self.syncing_among([(site, 1) for site in sites], Exact()), between._replace(own_seconds=compressing)]

    def slowdown(self, rank: int, other: int) -> float:
        return self.paces[rank].flop_seconds / self.paces[other].flop_seconds

    def syncing_among(self, groups: Iterable[tuple[Sequence[int], float]], sync: SyncOptions) -> "Syncing":
        """Each of these groups of ranks has that part of the gradients in common, and all sync at once."""
        network = self.network
        sent = numpy.zeros((self.size, self.size))
        own = [0.0] * self.size
        latency = 0.0
        seconds = 0.0
        overlaps = True
        window = 1.0
        for ranks, part in groups:
            if len(ranks) == 1:
                continue
            traffic = self.demands.traffic(sync, len(ranks))
            overlaps = traffic.overlaps
            window = traffic.window
            rings = [list(ranks)]
            sites = [[ranks[place] for place in site] for site in sites_by_label([network.sites[r] for r in ranks])]
            if 1 < len(sites) < len(ranks) and not getattr(sync, "gathers", False):  # Each site sums its own first.
                rings = [*sites, [site[0] for site in sites]]
            known = network.collectives.get("all_reduce") if len(ranks) == self.size else None
            if known:
                seconds += part * traffic.bytes_sent * self.size / (2 * self.size - 2) / known.bytes_per_second
            for ring in rings if not known else ():
                sent[ring, [*ring[1:], ring[0]]] += part * self.demands.traffic(sync, len(ring)).bytes_sent
            latency = max(latency, 2 * traffic.rounds * network.latency_seconds[ranks, [*ranks[1:], ranks[0]]].sum())
            for rank in ranks:
                pace = self.paces[rank]
                own[rank] += part * (2 * traffic.bytes_sent * pace.byte_seconds + traffic.flops * pace.flop_seconds)
        seconds += network.dealing_seconds(sent)
        return Syncing(seconds, float(latency), own, overlaps, bool(seconds) and sync.steps_apart, window)


class Syncing(NamedTuple):
    """What a sync costs in a step."""

    link_seconds: float
    latency_seconds: float
    own_seconds: Sequence[float]
    """Of each rank's computing."""
    overlaps: bool
    is_local: bool
    window: float

    def exposed_seconds(self, step: float, backward: float = 0, arrivals: Sequence[tuple[float, float]] = ()) -> float:
        """What it adds to a step of so many seconds, if gradients arrive during a backward pass of so many."""
        if self.overlaps and self.is_local:
            return max(0, self.link_seconds + self.latency_seconds - self.window * step)
        moments = arrivals if self.overlaps and arrivals else [(1, 1)]
        return self.latency_seconds + max(0, *(self.link_seconds * left - backward * (1 - t) for t, left in moments))


def no_room(needed_bytes: float, room_bytes: float) -> Error:
    return NoRoom(f"A rank would need {format_bytes(needed_bytes)}, and has {format_bytes(max(room_bytes, 0))} for it.")


# What the planner asks of a layout before there is one: what a step would take, in time and in memory.

FEW_SAMPLES = 2  # The fewest that BatchNorm takes.


@dataclass
class Subject:
    """A model with its loss, its optimizers and a batch. Nothing here needs the values of its weights."""

    objective: Objective
    batch: Batch
    sizes: Sizes
    refusal: str = ""
    """Why no layout may rely on a graph of the loss, if so."""
    trace: "Trace | None" = None
    """Where there is no graph, and stages without one can run the loss."""
    is_packed: bool = False
    """Whether the model stands for one with 4-bit weights, which only a graph of the plain one can tell about."""
    _graphs: dict[int, Graph] = field(default_factory=dict)

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    @property
    def few(self) -> int:
        return len(self.batch.first(FEW_SAMPLES))

    def graph(self, samples: int) -> Graph:
        if self.refusal:
            raise Error(self.refusal)
        if samples not in self._graphs:
            self._graphs[samples] = capture(self.objective, self.batch, self.batch.held[:samples], 0)
        return self._graphs[samples]

    def require_cut(self, cut: Granularity) -> None:
        if CUTS.index(self.sizes.cut) < CUTS.index(cut):
            joined = "different tensors" if self.sizes.cut == "none" else "the elements of a tensor"
            raise Error(f"A trial did not show that the optimizer updates {joined} independently.")


class Estimator(Protocol):
    """Where a layout can't take the model, or doesn't fit, it raises an `Error` whose first sentence says why."""

    doubt: ClassVar[float]
    """By how much it must be predicted to win, since its estimate is rougher than another's or its start slower."""
    searches: ClassVar[bool] = False
    """Whether each estimate takes seconds."""
    has_rough_estimates: ClassVar[bool] = False
    """Whether all its variants are to be estimated roughly first, and only the most promising in full."""

    def __init__(self, subject: Subject) -> None: ...

    def variants(self, plain: Any, situation: Situation) -> list[LayoutOptions]:
        """The options that are worth an estimate. `plain` has the layout's defaults, or what the user asked for."""
        return with_replicas(plain, situation)

    def estimate(self, options: Any, situation: Situation) -> Estimate: ...


def no_room_for_one_pass() -> Error:
    return NoRoom("BatchNorm, a router or all_rows needs the batch in one pass, and its activations don't fit.")


def with_replicas(plain: SplitOptions, situation: Situation) -> list[LayoutOptions]:
    """Each number of replicas of two ranks or more that could hold the model, or else just one."""
    size = situation.size
    room_bytes = sum(situation.room_bytes)
    counts = [n for n in range(1, size) if not size % n and (n == 1 or n * situation.demands.stored_bytes < room_bytes)]
    return [dataclasses.replace(plain, replicas=count) for count in counts]
