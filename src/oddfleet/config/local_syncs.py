"""The options of the syncs under which each replica steps a model of its own: gossip and DiLoCo."""

import dataclasses
import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from oddfleet.config import syncs
from oddfleet.config.errors import Error
from oddfleet.config.options import Options, bounded

# The graphs along which ranks gossip.

Edge = tuple[int, int]


@dataclass(frozen=True)
class GossipGraph:
    ranks: int
    edges: tuple[Edge, ...]
    """In order, each with its lower rank first."""

    def neighbours(self, rank: int) -> list[int]:
        return sorted(a + b - rank for a, b in self.edges if rank in (a, b))

    def weights(self, rank: int) -> dict[int, float]:
        """Metropolis's. Both ends of an edge have the same, so mixing keeps the mean."""
        mine = self.neighbours(rank)
        return {peer: 1 / (1 + max(len(mine), len(self.neighbours(peer)))) for peer in mine}

    def hops(self, start: int) -> dict[int, int]:
        hops = {start: 0}
        waiting = [start]
        for rank in waiting:
            for peer in self.neighbours(rank):
                if peer not in hops:
                    hops[peer] = hops[rank] + 1
                    waiting.append(peer)
        return hops

    def diameter(self) -> int:
        return max(max(self.hops(rank).values()) for rank in range(self.ranks))


def make_gossip_graph(text: str, ranks: int) -> GossipGraph:
    edges = {(min(edge), max(edge)) for edge in _edges(text, ranks) if edge[0] != edge[1]}
    topology = GossipGraph(ranks, tuple(sorted(edges)))
    if apart := sorted(set(range(ranks)) - topology.hops(0).keys()):
        raise Error(f"The topology {text} is disconnected: no path leads from rank 0 to rank {apart[0]}. Add an edge.")
    return topology


def read_pair(text: str, ranks: int, option: str) -> Edge:
    found = re.fullmatch(r"\s*(\d+)-(\d+)\s*", text)
    if not found or int(found[1]) == int(found[2]) or max(int(found[1]), int(found[2])) >= ranks:
        raise Error(f"'{text}' in the option {option} is no pair of the {ranks} ranks. Write one as 0-1.")
    return int(found[1]), int(found[2])


def _edges(text: str, ranks: int) -> Collection[Edge]:
    if text == "ring":
        return [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    if text == "complete":
        return list(itertools.combinations(range(ranks), 2))
    if text == "torus":
        height = max(side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
        return _torus(height, ranks // height, ranks)
    if sides := re.fullmatch(r"(\d+)x(\d+)", text):
        return _torus(int(sides[1]), int(sides[2]), ranks)
    if text[:1].isdigit():
        return [read_pair(pair, ranks, "topology") for pair in text.split("/")]
    raise Error(f"Unknown topology '{text}'. Give ring, complete, torus, sides such as 2x3, or edges such as 0-1/1-2.")


def _torus(height: int, width: int, ranks: int) -> list[Edge]:
    if height * width != ranks or min(height, width) < 2:
        raise Error(
            f"A torus of {height}x{width} doesn't fit {ranks} ranks: its sides must be 2 or more, and multiply to "
            "that number. Use other sides, or a ring."
        )
    right = [(rank, rank - rank % width + (rank + 1) % width) for rank in range(ranks)]
    return right + [(rank, (rank + width) % ranks) for rank in range(ranks)]


@dataclass(frozen=True, kw_only=True)
class Gossip(syncs.SyncOptions):
    """After each step, neighbours mix their whole models."""

    name = "gossip"
    topology: str = "ring"
    """`ring`, `complete`, `torus`, a torus's sides such as `2x3`, or edges such as `0-1/1-2`."""
    gamma: float = bounded(1.0, above=0, at_most=1)
    """How far a rank moves toward its neighbours."""

    def compressed(self, rows: int, columns: int, width: int) -> syncs.Compressed | None:
        """What becomes of a matrix with entries of `width` bytes. None if it goes whole."""
        return None

    def rounds(self) -> int:
        """For what is compressed."""
        return 1

    def traffic(self, shapes: syncs.Shapes, element_bytes: int, replicas: int) -> syncs.SyncTraffic:
        if replicas == 1:
            return syncs.SyncTraffic(0, 0, overlaps=False, flops=0)
        neighbours = 2 * len(make_gossip_graph(self.topology, replicas).edges) / replicas
        (size_bytes, flops), whole_bytes = syncs.compress_all(shapes, element_bytes, self.compressed)
        rounds = bool(whole_bytes) + bool(size_bytes) * self.rounds()
        return syncs.SyncTraffic(
            neighbours * (size_bytes + whole_bytes), rounds, overlaps=False, flops=neighbours * flops
        )


@dataclass(frozen=True, kw_only=True)
class PowerGossip(Gossip):
    """Neighbours mix a low-rank approximation of their difference."""

    name = "powergossip"
    rank: int = bounded(4, at_least=1)
    iterations: int = bounded(1, at_least=1)

    def compressed(self, rows: int, columns: int, width: int) -> syncs.Compressed | None:
        return syncs.by_factors(rows, columns, width, self.rank, self.iterations, (2 * self.iterations + 2) * self.rank)

    def rounds(self) -> int:
        return self.iterations


@dataclass(frozen=True, kw_only=True)
class Choco(Gossip):
    """Neighbours mix public copies of their models, which compressed differences keep up to date."""

    name = "choco"
    gamma: float = bounded(0.8, above=0, at_most=1)
    compressor: syncs.ReducerOptions = dataclasses.field(default=syncs.SignNorm())

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.compressor) not in syncs.CODECS:
            known = ", ".join(cls.name for cls in syncs.CODECS)
            raise Error(f"{self.name} can't use the compressor {self.compressor.name}. The known ones: {known}.")
        _refuse(self, self.compressor, *(field.name for field in dataclasses.fields(syncs.ReducerOptions)))

    def compressed(self, rows: int, columns: int, width: int) -> syncs.Compressed | None:
        return self.compressor.compressed(rows, columns, width)


@dataclass(frozen=True, kw_only=True)
class DeepSqueeze(Choco):
    """Neighbours mix compressed models, with error feedback."""

    name = "deepsqueeze"
    gamma: float = bounded(0.2, above=0, at_most=1)
    compressor: syncs.ReducerOptions = dataclasses.field(default=syncs.QSGD(levels=127))


@dataclass(frozen=True, kw_only=True)
class Moniqua(Gossip):
    """Neighbours send their weights modulo a bound on their disagreement, in a few bits."""

    name = "moniqua"
    bound: float = bounded(0.125, above=0)
    """No weight may differ between neighbours by more than this."""
    bits: int = bounded(6, at_least=2, at_most=16)

    def compressed(self, rows: int, columns: int, width: int) -> syncs.Compressed | None:
        return syncs.by_entry(rows * columns, rows * columns * self.bits / 8, passes=40)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(syncs.SyncOptions):
    """Replicas train alone, and now and then an outer optimizer applies their mean change."""

    name = "diloco"
    every: int = bounded(10, at_least=1)
    """Steps between two synchronisations of a weight."""
    outer_lr: float = bounded(1.0, above=0)
    outer_momentum: float = bounded(0.0, at_least=0, below=1)
    nesterov: bool = True
    fragments: int | None = bounded(None, at_least=1)
    """The model synchronises in so many parts, which take turns. Default: 4, or fewer if `every` is small."""
    delay: int | None = bounded(None, at_least=0)
    """Steps for which a fragment travels while training goes on. Default: 1, if there is room."""
    reducer: syncs.ReducerOptions | None = None
    """What compresses the change. Default: nothing."""

    def __post_init__(self) -> None:
        if hasattr(self.reducer, "reduce"):
            object.__setattr__(self, "reducer", syncs.Custom(reducer=self.reducer))
        super().__post_init__()
        fragments, delay = self.timetable()
        if fragments > self.every or delay > self.every // fragments:
            raise Error(
                f"With every={self.every}, diloco has no room for {fragments} fragments with a delay of {delay} steps. "
                "Keep fragments and fragments × delay at or below every."
            )
        if self.reducer:
            _refuse(self, self.reducer, "momentum", "momentum_kind", "weight_decay", "exact_steps", "inspect_every")

    def timetable(self) -> tuple[int, int]:
        """The fragments and the delay, with their defaults filled in."""
        fragments = self.fragments or max(1, min(4, self.every // max(self.delay or 0, 2)))
        return fragments, int(self.every // fragments > 1) if self.delay is None else self.delay

    def traffic(self, shapes: syncs.Shapes, element_bytes: int, replicas: int) -> syncs.SyncTraffic:
        (fragments, delay) = self.timetable()
        every = self.every
        reduction = self.reducer.reduction if self.reducer else super().traffic
        once = reduction(shapes, max(element_bytes, 4), replicas)
        rounds = once.rounds + (self.reducer is not None and replicas > 1)  # A reducer waits for the counts.
        return syncs.SyncTraffic(once.bytes_sent / every, rounds * fragments / every, delay > 0, once.flops / every)


def _refuse(outer: Options, inner: Options, *names: str) -> None:
    for field in dataclasses.fields(inner):
        if field.name in names and getattr(inner, field.name) != field.default:
            raise Error(f"The option {field.name} of {inner.name} has no meaning inside {outer.name}. Leave it out.")


LOCAL_SYNCS: list[type[syncs.SyncOptions]] = [Gossip, PowerGossip, Choco, DeepSqueeze, Moniqua, DiLoCo]
