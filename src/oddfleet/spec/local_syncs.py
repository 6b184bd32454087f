"""The options of the syncs under which each replica steps a model of its own: gossip and DiLoCo."""

import dataclasses
from dataclasses import dataclass

from oddfleet.spec.errors import Error
from oddfleet.spec.gossip_graph import make_gossip_graph
from oddfleet.spec.options import Options, bounded
from oddfleet.spec.syncs import CODECS, QSGD, Custom, ReducerOptions, SignNorm, SyncOptions
from oddfleet.spec.traffic import Compressed, Shapes, Traffic, by_entry, by_factors, compress_all


@dataclass(frozen=True, kw_only=True)
class Gossip(SyncOptions):
    """After each step, neighbours mix their whole models."""

    name = "gossip"
    topology: str = "ring"
    """`ring`, `complete`, `torus`, a torus's sides such as `2x3`, or edges such as `0-1/1-2`."""
    gamma: float = bounded(1.0, above=0, at_most=1)
    """How far a rank moves toward its neighbours."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        """What becomes of a matrix with entries of `width` bytes. None if it goes whole."""
        return None

    def rounds(self) -> int:
        """For what is compressed."""
        return 1

    def traffic(self, shapes: Shapes, element_bytes: int, replicas: int) -> Traffic:
        if replicas == 1:
            return Traffic(0, 0, overlaps=False, flops=0)
        neighbours = 2 * len(make_gossip_graph(self.topology, replicas).edges) / replicas
        (size_bytes, flops), whole_bytes = compress_all(shapes, element_bytes, self.compressed)
        rounds = bool(whole_bytes) + bool(size_bytes) * self.rounds()
        return Traffic(neighbours * (size_bytes + whole_bytes), rounds, overlaps=False, flops=neighbours * flops)


@dataclass(frozen=True, kw_only=True)
class PowerGossip(Gossip):
    """Neighbours mix a low-rank approximation of their difference."""

    name = "powergossip"
    rank: int = bounded(4, at_least=1)
    iterations: int = bounded(1, at_least=1)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_factors(rows, columns, width, self.rank, self.iterations, (2 * self.iterations + 2) * self.rank)

    def rounds(self) -> int:
        return self.iterations


@dataclass(frozen=True, kw_only=True)
class Choco(Gossip):
    """Neighbours mix public copies of their models, which compressed differences keep up to date."""

    name = "choco"
    gamma: float = bounded(0.8, above=0, at_most=1)
    compressor: ReducerOptions = dataclasses.field(default=SignNorm())

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.compressor) not in CODECS:
            known = ", ".join(cls.name for cls in CODECS)
            raise Error(f"{self.name} can't use the compressor {self.compressor.name}. The known ones: {known}.")
        _refuse(self, self.compressor, *(field.name for field in dataclasses.fields(ReducerOptions)))

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return self.compressor.compressed(rows, columns, width)


@dataclass(frozen=True, kw_only=True)
class DeepSqueeze(Choco):
    """Neighbours mix compressed models, with error feedback."""

    name = "deepsqueeze"
    gamma: float = bounded(0.2, above=0, at_most=1)
    compressor: ReducerOptions = dataclasses.field(default=QSGD(levels=127))


@dataclass(frozen=True, kw_only=True)
class Moniqua(Gossip):
    """Neighbours send their weights modulo a bound on their disagreement, in a few bits."""

    name = "moniqua"
    bound: float = bounded(0.125, above=0)
    """No weight may differ between neighbours by more than this."""
    bits: int = bounded(6, at_least=2, at_most=16)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, rows * columns * self.bits / 8, passes=40)


@dataclass(frozen=True, kw_only=True)
class DiLoCo(SyncOptions):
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
    reducer: ReducerOptions | None = None
    """What compresses the change. Default: nothing."""

    def __post_init__(self) -> None:
        if hasattr(self.reducer, "reduce"):
            object.__setattr__(self, "reducer", Custom(reducer=self.reducer))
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

    def traffic(self, shapes: Shapes, element_bytes: int, replicas: int) -> Traffic:
        (fragments, delay), every = self.timetable(), self.every
        reduction = self.reducer.reduction if self.reducer else super().traffic
        once = reduction(shapes, max(element_bytes, 4), replicas)
        rounds = once.rounds + (self.reducer is not None and replicas > 1)  # A reducer waits for the counts.
        return Traffic(once.bytes_sent / every, rounds * fragments / every, delay > 0, once.flops / every)


def _refuse(outer: Options, inner: Options, *names: str) -> None:
    for field in dataclasses.fields(inner):
        if field.name in names and getattr(inner, field.name) != field.default:
            raise Error(f"The option {field.name} of {inner.name} has no meaning inside {outer.name}. Leave it out.")


LOCAL_SYNCS: list[type[SyncOptions]] = [Gossip, PowerGossip, Choco, DeepSqueeze, Moniqua, DiLoCo]
