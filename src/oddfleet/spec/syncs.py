"""The options of the syncs under which all replicas take the same step: `exact`, and the reducers."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from oddfleet.spec.errors import Error
from oddfleet.spec.options import Options, bounded


@dataclass(frozen=True, kw_only=True)
class SyncOptions(Options):
    inspect_every: int | None = bounded(None, at_least=1)
    """Add each tensor's figures to the diagnostics of every so many steps."""
    spectra: str | None = None
    """Weights, as in `a.weight/b.weight`, whose difference between two ranks is inspected for its singular values."""
    between: str = "0-1"
    """Those two ranks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spectra and not self.inspect_every:
            raise Error(f"The option spectra of {self.name} needs an interval. Add one, such as inspect_every=100.")

    def method(self) -> str:
        """The options that shape training, as text."""
        return str(dataclasses.replace(self, inspect_every=None, spectra=None, between="0-1"))


@dataclass(frozen=True, kw_only=True)
class Exact(SyncOptions):
    """Replicas sum their gradients, uncompressed."""

    name = "exact"
    bucket_mb: float | None = bounded(None, above=0)
    """Megabytes of gradients in one message. Default: sized from the measured link."""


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

    def gradient_defaults(self) -> dict[str, Any]:
        return {name: value for name, value in self.for_gradients.items() if getattr(self, name) is None}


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


@dataclass(frozen=True, kw_only=True)
class PowerSGD(ReducerOptions):
    """A low-rank approximation, by one step of power iteration that starts where the last one ended."""

    name = "powersgd"
    rank: int = bounded(16, at_least=1)
    iterations: int = bounded(1, at_least=1)
    warm_start: bool = True


@dataclass(frozen=True, kw_only=True)
class HalfRank(ReducerOptions):
    """Half of PowerSGD's iteration in each step."""

    name = "halfrank"
    rank: int = bounded(32, at_least=1)


@dataclass(frozen=True, kw_only=True)
class RandomRank(ReducerOptions):
    """A projection on random directions that all ranks share. Unbiased."""

    name = "randomrank"
    for_gradients: ClassVar = {"rank": 64}
    rank: int | None = bounded(None, at_least=1)
    """Default: 64, or 32 inside DiLoCo."""


@dataclass(frozen=True, kw_only=True)
class SVD(ReducerOptions):
    """Each rank's best low-rank approximation."""

    name = "svd"
    rank: int = bounded(16, at_least=1)


@dataclass(frozen=True, kw_only=True)
class Atomo(ReducerOptions):
    """A sample of each rank's singular triplets. Unbiased."""

    name = "atomo"
    rank: int = bounded(16, at_least=1)


@dataclass(frozen=True, kw_only=True)
class TopK(ReducerOptions):
    """The largest entries of each tensor."""

    name = "topk"
    for_gradients: ClassVar = {"fraction": 0.2}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.2, or 0.05 inside gossip and DiLoCo."""
    chunk: int | None = bounded(None, at_least=2)
    """Choose within runs of so many entries, which makes indices shorter. Default: within the tensor."""
    bits: int | None = bounded(None, at_least=1, at_most=16)
    """Round each value to so many bits. Default: leave it."""


@dataclass(frozen=True, kw_only=True)
class GlobalTopK(ReducerOptions):
    """The largest entries of all tensors together."""

    name = "globaltopk"
    for_gradients: ClassVar = {"fraction": 0.1}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.1, or 0.05 inside DiLoCo."""


@dataclass(frozen=True, kw_only=True)
class RandomK(ReducerOptions):
    """Random entries, the same on all ranks. They are scaled to be unbiased, unless error feedback is on."""

    name = "randomk"
    fraction: float = bounded(0.25, above=0, at_most=1)


@dataclass(frozen=True, kw_only=True)
class RandomBlock(ReducerOptions):
    """Like `RandomK`, with one run of entries."""

    name = "randomblock"
    for_gradients: ClassVar = {"fraction": 0.5}
    fraction: float | None = bounded(None, above=0, at_most=1)
    """Default: 0.5, or 0.25 inside DiLoCo."""


@dataclass(frozen=True, kw_only=True)
class Sign(ReducerOptions):
    """The mean of the ranks' signs."""

    name = "sign"


@dataclass(frozen=True, kw_only=True)
class SignNorm(ReducerOptions):
    """Signs, times each tensor's mean magnitude."""

    name = "signnorm"


@dataclass(frozen=True, kw_only=True)
class Signum(ReducerOptions):
    """A majority vote on the signs of the ranks' momentum."""

    name = "signum"
    momentum: float = bounded(0.9, at_least=0, below=1)
    momentum_kind: Literal["heavy_ball", "average", "nesterov"] = "average"


@dataclass(frozen=True, kw_only=True)
class QSGD(ReducerOptions):
    """Random rounding to a few levels of the norm. Unbiased."""

    name = "qsgd"
    levels: int = bounded(7, at_least=1, at_most=32767)
    chunk: int = bounded(256, at_least=1)
    """Each run of so many entries has a norm of its own."""


@dataclass(frozen=True, kw_only=True)
class Natural(ReducerOptions):
    """Random rounding to a power of two. Unbiased."""

    name = "natural"


@dataclass(frozen=True, kw_only=True)
class HintQuant(ReducerOptions):
    """Integers, scaled by the largest entry of any rank."""

    name = "hintquant"
    bits: Literal[8, 32] = 8
    rounding: Literal["random", "nearest"] = "random"


@dataclass(frozen=True, kw_only=True)
class IntSGD(HintQuant):
    """Integers, scaled by a running mean of the gradient's norm."""

    name = "intsgd"
    overflow: Literal["clip", "rescale"] = "clip"
    """What happens to an entry that doesn't fit: it is clipped, or the scale is lowered until all fit."""


CODECS: list[type[ReducerOptions]] = [TopK, SignNorm, QSGD, Natural, SVD, Atomo]
"""The reducers that compress one rank's tensor on its own, and so can serve gossip too."""
REDUCERS: list[type[ReducerOptions]] = [
    *[Half, PowerSGD, HalfRank, RandomRank, GlobalTopK, RandomK, RandomBlock, Sign, Signum, IntSGD, HintQuant],
    *CODECS,
]
