"""The options of the syncs under which all replicas take the same step: `exact`, and the reducers."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.options import Options, bounded

# What a sync costs a replica in a step, worked out from the shapes of the parameters.

Shapes = Sequence[tuple[int, ...]]

_PASS_FLOPS = 32  # Memory bounds a pass over a tensor. An entry takes about as long as so many FLOP of a product.
_OWN_PASSES = 6  # Around any compressor: scaling, the residual, norms, and writing the result back.


BUCKET_ENDS = (0.5, 0.85, 1)
"""A reducer's buckets, as parts of the gradients. The last is small, as nothing is left to hide it behind."""


class SyncTraffic(NamedTuple):
    """Means over many steps."""

    bytes_sent: float
    rounds: float
    """Transfers that follow one another, so that a step pays the latency so often."""
    overlaps: bool
    """Whether the bytes can travel while the replica computes."""
    flops: float
    """Of compressing. It is rough, and counts work that memory bounds as the products that would take as long."""
    window: float = 1
    """The part of the steps during which its bytes may be under way."""
    held_bytes: float = 0
    """Of its own state, at its peak, where that is as large as the model."""


class Compressed(NamedTuple):
    """One matrix, or all parameters."""

    size_bytes: float
    flops: float


def is_matrix(shape: Sequence[int]) -> bool:
    """Its first dimension by the rest. Nothing else is compressed."""
    return min(math.prod(shape[:1]), math.prod(shape[1:])) > 1


def by_entry(entries: int, size_bytes: float, passes: float) -> Compressed:
    """A message that takes so many passes over the entries to make and to read."""
    return Compressed(size_bytes, passes * _PASS_FLOPS * entries)


def by_factors(rows: int, columns: int, width: int, rank: int, factors: float, flops: float) -> Compressed | None:
    """So many of a matrix's two factors, for `flops` an entry. None if the matrix itself is no larger."""
    if rank * (rows + columns) >= rows * columns:
        return None
    return Compressed(factors * rank * (rows + columns) * width / 2, flops * rows * columns)


def compress_all(
    shapes: Shapes, element_bytes: int, compress: Callable[[int, int, int], Compressed | None]
) -> tuple[Compressed, int]:
    """All that is compressed, which happens in 32 bits or more, and the bytes of what goes whole."""
    size_bytes = 0.0
    flops = 0.0
    whole_bytes = 0
    for shape in shapes:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        if is_matrix(shape) and (message := compress(rows, columns, max(element_bytes, 4))):
            size_bytes += message.size_bytes
            flops += message.flops + _OWN_PASSES * _PASS_FLOPS * rows * columns
        else:
            whole_bytes += rows * columns * element_bytes
    return Compressed(size_bytes, flops), whole_bytes


def summed_bytes(size_bytes: float, replicas: int) -> float:
    """What each sends in an all-reduce."""
    return 2 * size_bytes * (replicas - 1) / replicas


_SVD_FLOPS = 40  # For each entry and each singular value.


@dataclass(frozen=True, kw_only=True)
class SyncOptions(Options):
    inspect_every: int | None = bounded(None, at_least=1)
    """Add each tensor's figures to the diagnostics of every so many steps."""
    spectra: str | None = None
    """Weights, as in `a.weight/b.weight`, whose difference between two ranks is inspected for its singular values."""
    between: str = "0-1"
    """Those two ranks, or several pairs, as in `0-1/0-2`."""

    steps_apart: ClassVar[bool] = False
    """Whether each replica steps a model of its own."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spectra and not self.inspect_every:
            raise Error(f"The option spectra of {self.name} needs an interval. Add one, such as inspect_every=100.")

    def method(self) -> str:
        """The options that shape training, as text."""
        return str(dataclasses.replace(self, inspect_every=None, spectra=None, between="0-1"))

    def check_optimizer(self, lr: float, momentum: float, *, is_adaptive: bool) -> None:
        """Refuse one with which training would diverge. An adaptive one divides the gradient by its recent size."""

    def traffic(self, shapes: Shapes, element_bytes: int, replicas: int) -> SyncTraffic:
        """What it costs to keep so many replicas of parameters of these shapes alike."""
        size_bytes = sum(map(math.prod, shapes)) * element_bytes
        return SyncTraffic(summed_bytes(size_bytes, replicas), rounds=min(1, replicas - 1), overlaps=True, flops=0)


@dataclass(frozen=True, kw_only=True)
class Exact(SyncOptions):
    """Replicas sum their gradients, uncompressed."""

    name = "exact"
    bucket_mb: float | None = bounded(None, above=0)
    """Megabytes of gradients in one message. Default: sized from the measured link."""


@dataclass(frozen=True, kw_only=True)
class AutoSync(SyncOptions):
    """The least lossy method whose traffic hides behind computing on the measured links, which may be `exact`."""

    name = "auto"


@dataclass(frozen=True, kw_only=True)
class ReducerOptions(SyncOptions):
    error_feedback: bool | None = None
    """Whether what was not sent is added to the next gradient. Default: the method's own choice."""
    error_decay: float = bounded(1.0, at_least=0, at_most=1)
    """The part of that residual which is kept."""
    momentum: float = bounded(0.0, at_least=0, below=1)
    """Applied on each rank, before the reduction."""
    momentum_kind: Literal["heavy_ball", "average", "nesterov"] = "heavy_ball"
    weight_decay: float = bounded(0.0, at_least=0)
    """Added to each rank's gradient, before the momentum."""
    exact_steps: int = bounded(0, at_least=0)
    """So many first updates go uncompressed."""

    for_gradients: ClassVar[Mapping[str, float]] = {}
    """Defaults that hold only where gradients are compressed, since an optimizer's momentum magnifies their error."""
    gathers: ClassVar[bool] = False
    """Whether every rank gets every other's message, since messages can't be summed on the way."""

    def gradient_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in self.for_gradients.items() if getattr(self, name) is None}

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        """What becomes of a matrix with entries of `width` bytes. None if it goes whole, or if nobody knows."""
        return None

    def rounds(self) -> int:
        return 1

    def traffic(self, shapes: Shapes, element_bytes: int, replicas: int) -> SyncTraffic:
        return dataclasses.replace(self, **self.gradient_defaults()).reduction(shapes, element_bytes, replicas)

    def reduction(self, shapes: Shapes, element_bytes: int, replicas: int) -> SyncTraffic:
        """The traffic of reducing any tensors of these shapes once."""
        (size_bytes, flops), whole_bytes = compress_all(shapes, element_bytes, self.compressed)
        sent = size_bytes * (replicas - 1) if self.gathers else summed_bytes(size_bytes, replicas)
        rounds = self.rounds() * (replicas > 1)
        return SyncTraffic(sent + summed_bytes(whole_bytes, replicas), rounds, overlaps=True, flops=flops)


@dataclass(frozen=True, kw_only=True)
class Custom(ReducerOptions):
    """The user's own `Reducer`, with the options that all reducers have."""

    name = "custom"
    reducer: Any = None
    """The object, or the dotted path of its class."""
    arguments: str = ""
    """For that class, as in `rank=4,kind=fast`."""

    def __str__(self) -> str:
        path = self.reducer if isinstance(self.reducer, str) else type(self.reducer).__qualname__
        common = Options.__str__(dataclasses.replace(self, reducer=None, arguments="")).partition(":")[2]
        return f"{path}:{','.join(filter(None, [self.arguments, common]))}".removesuffix(":")


@dataclass(frozen=True, kw_only=True)
class Half(ReducerOptions):
    """The gradient in 16 bits."""

    name = "half"
    dtype: Literal["bf16", "fp16"] = "bf16"

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, 2 * rows * columns, passes=4)


@dataclass(frozen=True, kw_only=True)
class PowerSGD(ReducerOptions):
    """A low-rank approximation, by one step of power iteration that starts where the last one ended."""

    name = "powersgd"
    rank: int = bounded(16, at_least=1)
    iterations: int = bounded(1, at_least=1)
    warm_start: bool = True

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        flops = (4 * self.iterations + 4) * self.rank
        return by_factors(rows, columns, width, self.rank, 2 * self.iterations, flops)

    def rounds(self) -> int:
        return 2 * self.iterations


@dataclass(frozen=True, kw_only=True)
class HalfRank(ReducerOptions):
    """Half of PowerSGD's iteration in each step."""

    name = "halfrank"
    rank: int = bounded(32, at_least=1)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_factors(rows, columns, width, self.rank, 1, 6 * self.rank)


@dataclass(frozen=True, kw_only=True)
class RandomRank(ReducerOptions):
    """A projection on random directions that all ranks share. Unbiased."""

    name = "randomrank"
    for_gradients: ClassVar = {"rank": 64}
    rank: int | None = bounded(None, at_least=1)
    """Default: 64, or 32 inside DiLoCo."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        rank = self.rank or 32
        return Compressed(rows * rank * width, 6 * rank * rows * columns) if rank < columns else None


@dataclass(frozen=True, kw_only=True)
class SVD(ReducerOptions):
    """Each rank's best low-rank approximation."""

    name = "svd"
    gathers = True
    rank: int = bounded(16, at_least=1)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_factors(rows, columns, width, self.rank, 2, _SVD_FLOPS * min(rows, columns))


@dataclass(frozen=True, kw_only=True)
class Atomo(ReducerOptions):
    """A sample of each rank's singular triplets. Unbiased."""

    name = "atomo"
    gathers = True
    rank: int = bounded(16, at_least=1)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_factors(rows, columns, width, self.rank, 2, _SVD_FLOPS * min(rows, columns))


@dataclass(frozen=True, kw_only=True)
class TopK(ReducerOptions):
    """The largest entries of each tensor."""

    name = "topk"
    gathers = True
    for_gradients: ClassVar = {"fraction": 0.2}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.2, or 0.05 inside gossip and DiLoCo."""
    chunk: int | None = bounded(None, at_least=2)
    """Choose within runs of so many entries, which makes indices shorter. Default: within the tensor."""
    bits: int | None = bounded(None, at_least=1, at_most=16)
    """Round each value to so many bits. Default: leave it."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        chunk = min(self.chunk or rows * columns, rows * columns)
        chunks = math.ceil(rows * columns / chunk)
        kept = max(1, round((self.fraction or 0.05) * chunk))
        bits = kept * ((chunk - 1).bit_length() + (self.bits or 8 * width)) + (64 if self.bits else 0)
        return by_entry(rows * columns, chunks * bits / 8, passes=30)


@dataclass(frozen=True, kw_only=True)
class GlobalTopK(ReducerOptions):
    """The largest entries of all tensors together."""

    name = "globaltopk"
    gathers = True
    for_gradients: ClassVar = {"fraction": 0.1}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.1, or 0.05 inside DiLoCo."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return TopK(fraction=self.fraction).compressed(rows, columns, width)

    def reduction(self, shapes: Shapes, element_bytes: int, replicas: int) -> SyncTraffic:
        matrices = [shape for shape in shapes if is_matrix(shape)]
        joined = [(2, sum(map(math.prod, matrices)) // 2), *(shape for shape in shapes if not is_matrix(shape))]
        return super().reduction(joined, element_bytes, replicas)._replace(overlaps=False)


@dataclass(frozen=True, kw_only=True)
class RandomK(ReducerOptions):
    """Random entries, the same on all ranks. They are scaled to be unbiased, unless error feedback is on."""

    name = "randomk"
    fraction: float = bounded(0.25, above=0, at_most=1)

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, self.fraction * rows * columns * width, passes=30)


@dataclass(frozen=True, kw_only=True)
class RandomBlock(ReducerOptions):
    """Like `RandomK`, with one run of entries."""

    name = "randomblock"
    for_gradients: ClassVar = {"fraction": 0.5}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.5, or 0.25 inside DiLoCo."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, (self.fraction or 0.25) * rows * columns * width, passes=12)


_MOST_SIGN_RATE = 0.02  # Of lr / (1 − momentum), which is how far a steady sign moves a weight in a step.


@dataclass(frozen=True, kw_only=True)
class Sign(ReducerOptions):
    """The mean of the ranks' signs."""

    name = "sign"
    gathers = True

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, rows * columns / 8, passes=20)

    def check_optimizer(self, lr: float, momentum: float, *, is_adaptive: bool) -> None:
        if self.momentum and momentum:
            raise Error(
                f"The sync {self.name} has a momentum of its own, and with the optimizer's on top training diverges. "
                "Give the optimizer a momentum of 0, which for Adam is its first beta, or use signnorm."
            )
        most = _MOST_SIGN_RATE * (1 - momentum)
        if not is_adaptive and lr > most:
            raise Error(
                f"The sync {self.name} gives gradients of about ±1, and at a learning rate of {lr:g} training "
                f"diverges. Try a rate of {most / 10:.1g}, or signnorm, which keeps the gradient's size."
            )


@dataclass(frozen=True, kw_only=True)
class SignNorm(ReducerOptions):
    """Signs, times each tensor's mean magnitude."""

    name = "signnorm"
    gathers = True

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, rows * columns / 8, passes=20)


@dataclass(frozen=True, kw_only=True)
class Signum(Sign):
    """A majority vote on the signs of the ranks' momentum."""

    name = "signum"
    momentum: float = bounded(0.9, at_least=0, below=1)
    momentum_kind: Literal["heavy_ball", "average", "nesterov"] = "average"


@dataclass(frozen=True, kw_only=True)
class QSGD(ReducerOptions):
    """Random rounding to a few levels of the norm. Unbiased."""

    name = "qsgd"
    gathers = True
    levels: int = bounded(7, at_least=1, at_most=32767)
    chunk: int = bounded(256, at_least=1)
    """Each run of so many entries has a norm of its own."""

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        chunk = min(self.chunk, rows * columns)
        chunk_bytes = chunk * (2 * self.levels).bit_length() / 8 + width
        return by_entry(rows * columns, math.ceil(rows * columns / chunk) * chunk_bytes, passes=30)


@dataclass(frozen=True, kw_only=True)
class Natural(ReducerOptions):
    """Random rounding to a power of two. Unbiased."""

    name = "natural"
    gathers = True

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, rows * columns, passes=50)


@dataclass(frozen=True, kw_only=True)
class HintQuant(ReducerOptions):
    """Integers, scaled by the largest entry of any rank."""

    name = "hintquant"
    bits: Literal[8, 32] = 8
    rounding: Literal["random", "nearest"] = "random"

    def compressed(self, rows: int, columns: int, width: int) -> Compressed | None:
        return by_entry(rows * columns, rows * columns * self.bits / 8, passes=16)

    def rounds(self) -> int:
        return 2


@dataclass(frozen=True, kw_only=True)
class IntSGD(HintQuant):
    """Integers, scaled by a running mean of the gradient's norm."""

    name = "intsgd"
    overflow: Literal["clip", "rescale"] = "clip"
    """What happens to an entry that doesn't fit: it is clipped, or the scale is lowered until all fit."""

    def rounds(self) -> int:
        return 2 if self.overflow == "rescale" else 1


CODECS: list[type[ReducerOptions]] = [TopK, SignNorm, QSGD, Natural, SVD, Atomo]
"""The reducers that compress one rank's tensor on its own, and so can serve gossip too."""
REDUCERS: list[type[ReducerOptions]] = [
    *[Half, PowerSGD, HalfRank, RandomRank, GlobalTopK, RandomK, RandomBlock, Sign, Signum, IntSGD, HintQuant],
    *CODECS,
]
