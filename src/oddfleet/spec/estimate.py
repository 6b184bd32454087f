"""The cost model's terms: what a model demands, what some ranks offer, and what a layout makes of the two."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from oddfleet.spec.errors import Error
from oddfleet.spec.local_syncs import LOCAL_SYNCS
from oddfleet.spec.network import Network
from oddfleet.spec.options import Activations, LayoutOptions
from oddfleet.spec.syncs import SyncOptions
from oddfleet.spec.text import format_bytes
from oddfleet.spec.traffic import Shapes

_MOST_TURNS = 1024  # In which rows are dealt out.
_CAPTURE_SECONDS = 1e-4  # Of one operator, on a GPU's host.
_CAPTURE_FLOPS = 4e6  # What a CPU could compute in that time.


class Pace(NamedTuple):
    """One rank's seconds for the whole model."""

    row_seconds: float
    """Forward and backward."""
    pass_seconds: float
    """What a pass costs, however few its rows."""
    update_seconds: float
    flop_seconds: float
    byte_seconds: float
    """What sending a byte, or receiving one, takes from its computing. A GPU's transfers take nothing."""


@dataclass(frozen=True)
class Demands:
    """Of one model, its optimizer and its batches."""

    rows: int
    flops: float
    """Of a row, forward and backward. So are the bytes that it reads and writes."""
    moved_bytes: float
    forward_part: float
    operators: int
    row_bytes: Mapping[Activations, float]
    """A row's activations at their peak, under each option that the model allows."""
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
    in_parts: bool = False
    """Whether a layer sees only a part of the batch at a time."""
    decided: Mapping[str, Any] = field(default_factory=dict)
    """Options that the layout chooses itself on a real fleet, and that a stored plan must name."""
    details: str = ""


class Dealt(NamedTuple):
    """Rows, dealt out to ranks that each run the whole model."""

    rows: list[int]
    passes: list[int]
    seconds: list[float]
    activation_bytes: list[float]


@dataclass(frozen=True)
class Situation:
    """Some ranks, numbered from 0, and what they are asked to do."""

    demands: Demands
    paces: Sequence[Pace]
    """They include any recomputing."""
    room_bytes: Sequence[float]
    """For tensors."""
    on_gpu: Sequence[bool]
    network: Network
    sync: SyncOptions
    activations: Activations
    most_rows: float
    """In a pass."""
    seconds_to_beat: float = math.inf

    @property
    def size(self) -> int:
        return len(self.paces)

    @property
    def row_bytes(self) -> float:
        return self.demands.row_bytes[self.activations]

    def replica_rooms(self, size: int) -> list[float]:
        """For each place in a replica, less the temporary of an update or of a weight's gradient."""
        return [min(self.room_bytes[place::size]) - self.demands.largest_bytes for place in range(size)]

    @property
    def least_seconds(self) -> float:
        """With all work split perfectly, and links that cost nothing."""
        whole = (p.row_seconds * self.demands.rows + p.update_seconds for p in self.paces)
        return 1 / sum(1 / seconds for seconds in whole)

    def capture_seconds(self, rank: int) -> float:
        each = _CAPTURE_SECONDS if self.on_gpu[rank] else min(_CAPTURE_FLOPS * self.paces[rank].flop_seconds, 1e-3)
        return self.demands.operators * each

    def deal_rows(self, lead_seconds: Sequence[float], held_bytes: Sequence[float], work: float = 1) -> Dealt:
        """Each rank has so much else to do and to hold, and `work` is the part of a row's that it does itself."""
        rows, free = self.demands.rows, [room - held for room, held in zip(self.room_bytes, held_bytes, strict=True)]
        most = [int(min(each / (self.row_bytes or 1), self.most_rows, rows)) for each in free]
        if min(free) < 0 or max(most) < 1:
            rank = free.index(min(free) if min(free) < 0 else max(free))
            raise no_room(held_bytes[rank] + self.row_bytes, self.room_bytes[rank])

        def seconds(rank: int, count: int) -> float:
            if count > most[rank] and (not most[rank] or self.demands.splitting == "coupled"):
                return math.inf
            pace, passes = self.paces[rank], count and -(-count // most[rank])
            return lead_seconds[rank] + work * (count * pace.row_seconds + passes * pace.pass_seconds)

        counts, turn = [0] * self.size, -(-rows // _MOST_TURNS)
        queue = sorted((seconds(rank, turn), rank) for rank in range(self.size))
        for dealt in range(0, rows, turn):
            finish, rank = queue[0]
            if finish == math.inf:
                raise Error("all_rows needs the batch in one pass, and its activations don't fit.")
            counts[rank] += min(turn, rows - dealt)
            heapq.heapreplace(queue, (seconds(rank, counts[rank] + turn), rank))
        passes = [count and -(-count // each) for count, each in zip(counts, most, strict=True)]
        at_once = [count and -(-count // each) * self.row_bytes for count, each in zip(counts, passes, strict=True)]
        return Dealt(counts, passes, [seconds(*each) for each in enumerate(counts)], at_once)

    def syncing(self, replicas: int, part: float = 1) -> "Syncing":
        """Between replicas of consecutive ranks, each of which holds that part of the gradients."""
        if replicas == 1:
            return Syncing(0, 0, [0.0] * self.size, True, False)
        demands, size = self.demands, self.size // replicas
        width = max(1, round(demands.gradient_bytes / max(1, sum(map(math.prod, demands.shapes)))))
        traffic, seconds, latency = self.sync.traffic(demands.shapes, width, replicas), 0.0, 0.0
        for team in (self.network.among(range(place, self.size, size)) for place in {0, size - 1}):
            sent, sites = traffic.bytes_sent, len(set(team.sites))
            if 1 < sites < replicas and not getattr(self.sync, "gathers", False):  # Each site sums its own first.
                sent = self.sync.traffic(demands.shapes, width, sites).bytes_sent
            sharers = self.network.among(range(size)).most_on_a_host if len(set(team.hosts)) > 1 else 1
            seconds = max(seconds, part * sent * sharers / team.ring_bytes_per_second)
            latency = max(latency, 2 * traffic.rounds * team.lap_seconds)
        own = [part * (2 * traffic.bytes_sent * p.byte_seconds + traffic.flops * p.flop_seconds) for p in self.paces]
        return Syncing(seconds, latency, own, traffic.overlaps, isinstance(self.sync, tuple(LOCAL_SYNCS)))


class Syncing(NamedTuple):
    """What a sync costs in a step."""

    link_seconds: float
    latency_seconds: float
    own_seconds: Sequence[float]
    """Of each rank's computing."""
    overlaps: bool
    is_local: bool

    def exposed_seconds(self, step: float, backward: float = 0, arrivals: Sequence[tuple[float, float]] = ()) -> float:
        """What it adds to a step of so many seconds, if gradients arrive during a backward pass of so many."""
        if self.overlaps and self.is_local:
            return max(0, self.link_seconds + self.latency_seconds - step)
        moments = arrivals if self.overlaps and arrivals else [(1, 1)]
        return self.latency_seconds + max(0, *(self.link_seconds * left - backward * (1 - t) for t, left in moments))


def no_room(needed_bytes: float, room_bytes: float) -> Error:
    return Error(f"A rank would need {format_bytes(needed_bytes)}, and has {format_bytes(max(room_bytes, 0))} for it.")
