"""The options of the syncs under which each replica steps a model of its own: gossip, DiLoCo and SparseLoCo."""

import bisect
import dataclasses
import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from oddfleet.config import syncs
from oddfleet.config.errors import Error
from oddfleet.config.fleet import Sites, neighbouring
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


def read_pairs(text: str, ranks: int, option: str) -> list[Edge]:
    return [_read_pair(pair, ranks, option) for pair in text.split("/")]


def _read_pair(text: str, ranks: int, option: str) -> Edge:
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
        return read_pairs(text, ranks, "topology")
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
class LocalOptions(syncs.SyncOptions):
    steps_apart = True
    patience: int | None = bounded(None, at_least=0)
    """Steps for which a replica goes on without a message that is late. Default: 8, or 0 with fixed shares."""


@dataclass(frozen=True, kw_only=True)
class Gossip(LocalOptions):
    """After each step, neighbours mix their whole models."""

    name = "gossip"
    topology: str = "ring"
    """`ring`, `complete`, `torus`, a torus's sides such as `2x3`, or edges such as `0-1/1-2`."""
    gamma: float = bounded(1.0, above=0, at_most=1)
    """How far a rank moves toward its neighbours."""
    delay: int = bounded(0, at_least=0, at_most=1)
    """With 1, a message travels while the next step computes."""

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
        return syncs.SyncTraffic(
            neighbours * (size_bytes + whole_bytes),
            rounds=self.rounds() if size_bytes else 1,
            overlaps=self.delay > 0,
            flops=neighbours * flops,
            held_bytes=2 * max(element_bytes, 4) * sum(map(math.prod, shapes)),  # The weights as they left, and mixed.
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


_FRAGMENT_COPIES = 3  # Of a fragment that is under way: its weights when it left, its change, and the mean of those.


@dataclass(frozen=True, kw_only=True)
class OuterStep(LocalOptions):
    """Replicas train alone, and now and then an outer optimizer applies their mean change."""

    every: int = bounded(10, at_least=1)
    """Steps between two synchronisations of a weight."""
    outer_lr: float = bounded(1.0, above=0)
    fragments: int | None = bounded(None, at_least=1)
    """The model synchronises in so many parts, which take turns. Default: up to 4."""
    delay: int | None = bounded(None, at_least=0)
    """Steps for which a fragment travels while training goes on. Default: 1, if there is room."""

    def __post_init__(self) -> None:
        super().__post_init__()
        fragments, delay = self.timetable()
        if fragments > self.every or delay > self.every // fragments:
            raise Error(
                f"With every={self.every}, {self.name} has no room for {fragments} fragments with a delay of {delay} "
                "steps. Keep fragments and fragments × delay at or below every."
            )

    def timetable(self) -> tuple[int, int]:
        """The fragments and the delay, with their defaults filled in."""
        fragments = self.fragments or max(1, min(4, self.every // max(self.delay or 0, 2)))
        return fragments, int(self.every // fragments > 1) if self.delay is None else self.delay

    def fragments_for(self, entries: int, replicas: int) -> int:
        """Of a model with so many trained entries."""
        return self.timetable()[0]

    def check_every(self) -> int:
        """The steps between two comparisons of the ranks' batches and speeds."""
        return self.every

    def _spread(self, once: syncs.SyncTraffic, entries: int, replicas: int) -> syncs.SyncTraffic:
        """From the traffic of one synchronisation of the whole model. `held_bytes` are those beside the anchors."""
        fragments = self.fragments_for(entries, replicas)
        delay = self.timetable()[1]
        return syncs.SyncTraffic(
            once.bytes_sent / self.every,
            once.rounds * fragments / self.every,
            overlaps=delay > 0,
            flops=once.flops / self.every,
            window=fragments * delay / self.every,
            held_bytes=once.held_bytes + 4 * entries * (1 + _FRAGMENT_COPIES / fragments),
        )


@dataclass(frozen=True, kw_only=True)
class DiLoCo(OuterStep):
    """The change goes whole, or through any reducer, and the outer optimizer may have a momentum."""

    name = "diloco"
    outer_momentum: float = bounded(0.0, at_least=0, below=1)
    nesterov: bool = True
    reducer: syncs.ReducerOptions | None = None
    """What compresses the change. Default: nothing."""

    def __post_init__(self) -> None:
        if hasattr(self.reducer, "reduce"):
            object.__setattr__(self, "reducer", syncs.Custom(reducer=self.reducer))
        super().__post_init__()
        if self.reducer:
            _refuse(self, self.reducer, "momentum", "momentum_kind", "weight_decay", "exact_steps", "inspect_every")
            dataclasses.replace(self.reducer, momentum=0).check_optimizer(
                self.outer_lr, self.outer_momentum, is_adaptive=False
            )

    def traffic(self, shapes: syncs.Shapes, element_bytes: int, replicas: int) -> syncs.SyncTraffic:
        reduction = self.reducer.reduction if self.reducer else super().traffic
        once = reduction(shapes, max(element_bytes, 4), replicas)
        rounds = once.rounds + (self.reducer is not None and replicas > 1)  # A reducer waits for the counts.
        return self._spread(once._replace(rounds=rounds), sum(map(math.prod, shapes)), replicas)


TILE_SIDE = 64
TILE = TILE_SIDE**2
_PAYLOAD = 0.96  # Of the bytes that `saving` allows. The rest is for the checks.
_MESSAGE_BYTES = 700  # What a message costs on the wire beside its payload: handshakes, and their acknowledgements.
_LEAST_MESSAGE_BYTES = 64_000  # A model goes in more fragments only if each is at least this large.
_FORGETTING = 0.46
_SPARSE_PASSES = 50
_SPARSE_COPIES = 4  # Of a fragment, while it is compressed.


def low_bits(kept: int, tile: int) -> int:
    """Of each index, in the Elias-Fano code of `kept` sorted ones below `tile`. Its other bits go in unary."""
    return min(range(1, 13), key=lambda bits: kept * bits + ((tile - 1) >> bits))


def tile_bits(kept: int, tile: int) -> int:
    """A tile's indices, two bits for each value, and a byte for its scale."""
    bits = low_bits(kept, tile)
    return kept * (bits + 1) + ((tile - 1) >> bits) + 2 * kept + 8


@dataclass(frozen=True, kw_only=True)
class SparseLoCo(OuterStep):
    """Of each tile of the change, only the largest entries go, in two bits each. The others wait their turn."""

    name = "sparseloco"
    every: int = bounded(4, at_least=1)
    outer_lr: float = bounded(0.8, above=0)
    saving: float = bounded(300.0, at_least=10, at_most=10_000)
    """It sends so many times fewer bytes than `exact` does in float32. This sets the entries that a tile keeps."""
    error_decay: float | None = bounded(None, at_least=0, at_most=1)
    """The part of what was not sent that is kept for the next turn. Default: the more, the fewer entries go."""
    sites: str = ""
    """Ranks that sum their gradients exactly, and so are one replica, as in `0+1/2+3`, or `none`. Default: measured."""

    def replicas_among(self, measured: Sites) -> Sites:
        """Each is a run of consecutive ranks. Where all are one site, the sync acts between the ranks."""
        ranks = range(sum(map(len, measured)))
        sites = neighbouring(measured)
        if self.sites not in ("", "none"):
            words = [site.split("+") for site in self.sites.replace(" ", "").split("/")]
            if list(itertools.chain(*words)) != list(map(str, ranks)):
                raise Error(
                    f"The option sites of {self.name} is '{self.sites}'. List the ranks 0 to {ranks[-1]} in order, "
                    "with a plus inside a site and a slash between two, as in 0+1/2+3, or give none."
                )
            sites = tuple(tuple(map(int, site)) for site in words)
        return sites if len(sites) > 1 and self.sites != "none" else tuple((rank,) for rank in ranks)

    def fragments_for(self, entries: int, replicas: int) -> int:
        worthwhile = int(entries * self._bits_an_entry(replicas) / 8 / _LEAST_MESSAGE_BYTES)
        return self.fragments or max(1, min(worthwhile, 4, self.every // max(self.timetable()[1], 1)))

    def check_every(self) -> int:
        return self.every * math.ceil(self.saving / 100)

    def kept(self, entries: int, replicas: int) -> int:
        """By each tile of a fragment of so many entries."""
        tile = min(entries, TILE)
        allowed_bits = _PAYLOAD * entries * self._bits_an_entry(replicas)
        payload_bits = max(allowed_bits - 8 * _MESSAGE_BYTES, allowed_bits / 2)
        return _most_kept(payload_bits / math.ceil(entries / tile), tile)

    def decay(self, replicas: int) -> float:
        """An entry waits the longer the fewer are sent, and one that is forgotten too slowly is overshot."""
        sent_by_any = replicas * _most_kept(TILE * self._bits_an_entry(replicas), TILE) / TILE
        return 1 - _FORGETTING * math.sqrt(min(sent_by_any, 1)) if self.error_decay is None else self.error_decay

    def traffic(self, shapes: syncs.Shapes, element_bytes: int, replicas: int) -> syncs.SyncTraffic:
        entries = sum(map(math.prod, shapes))
        fragments = self.fragments_for(entries, replicas)
        each = max(entries // fragments, 1)
        tile = min(each, TILE)
        size_bytes = math.ceil(entries / tile) * tile_bits(self.kept(each, replicas), tile) / 8
        flops = syncs.by_entry(entries, size_bytes, _SPARSE_PASSES).flops
        held_bytes = 4 * entries * (1 + _SPARSE_COPIES / fragments)
        once = syncs.SyncTraffic(size_bytes * (replicas - 1), min(1, replicas - 1), True, flops, held_bytes=held_bytes)
        return self._spread(once, entries, replicas)

    def _bits_an_entry(self, replicas: int) -> float:
        """Of a message. It goes to n − 1 others, where an all-reduce sends 2 (n − 1) / n times the gradient."""
        return 2 * 32 * self.every / (max(replicas, 2) * self.saving)


def _most_kept(bits: float, tile: int) -> int:
    return max(1, bisect.bisect_right(range(1, tile + 1), bits, key=lambda kept: tile_bits(kept, tile)))


def _refuse(outer: Options, inner: Options, *names: str) -> None:
    for field in dataclasses.fields(inner):
        if field.name in names and getattr(inner, field.name) != field.default:
            raise Error(f"The option {field.name} of {inner.name} has no meaning inside {outer.name}. Leave it out.")


LOCAL_SYNCS: list[type[syncs.SyncOptions]] = [Gossip, PowerGossip, Choco, DeepSqueeze, Moniqua, DiLoCo, SparseLoCo]
