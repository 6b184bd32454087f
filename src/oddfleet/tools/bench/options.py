"""What a benchmark is asked to do. It is plain data, since every contender's process gets a copy."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from oddfleet.config.errors import Error
from oddfleet.config.options import Options, bounded
from oddfleet.config.settings import parse_layout, parse_options, parse_sync
from oddfleet.config.syncs import SyncOptions
from oddfleet.launch.fork_server import ForkServer

OptimizerName = Literal["adamw", "adam", "sgd", "nesterov"]
Precision = Literal["none", "bf16", "fp16"]
DtypeName = Literal["float32", "bfloat16", "float16", "float64"]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """None leaves a size to the model."""

    model: str = "gpt-mini"
    rows: int = 32
    length: int = 128
    vocabulary: int | None = None
    image_size: int | None = None
    classes: int | None = None
    experts: int | None = None
    optimizer: OptimizerName = "adamw"
    precision: Precision = "none"
    dtype: DtypeName = "float32"
    meta: bool = False
    """Whether contenders that split the model build it on the meta device even if it would fit."""
    memory: str | None = None
    shares: Sequence[float] | None = None
    """Of oddfleet's contenders."""
    warmup: int = 4
    rounds: int = 3
    steps: int = 2
    """In a turn."""
    timeout_seconds: float = 600


def start_fork_server(model: str) -> contextlib.closing[ForkServer]:
    """For the contenders' workers. Their output goes to standard error, since standard output is for the figures."""
    return contextlib.closing(ForkServer("oddfleet.tools.bench.worker", model, stdout=2, env={"KINETO_LOG_LEVEL": "6"}))


@dataclass(frozen=True, kw_only=True)
class Alone(Options):
    """Plain PyTorch on the whole batch, on each rank by itself."""

    name = "alone"


@dataclass(frozen=True, kw_only=True)
class DDP(Options):
    name = "ddp"
    bucket_mb: int | None = bounded(None, at_least=1)
    activations: Literal["keep", "recompute"] = "keep"


@dataclass(frozen=True, kw_only=True)
class SmallBucketDDP(DDP):
    name = "ddp-1mb"
    bucket_mb: int | None = bounded(1, at_least=1)


@dataclass(frozen=True, kw_only=True)
class HalfDDP(SmallBucketDDP):
    name = "ddp-fp16"


@dataclass(frozen=True, kw_only=True)
class PowerSGDDDP(DDP):
    name = "ddp-powersgd"
    # One bucket: with several, this hook's collectives can cross on Gloo and abort the process.
    bucket_mb: int | None = bounded(1_000_000, at_least=1)
    rank: int = bounded(16, at_least=1)


@dataclass(frozen=True, kw_only=True)
class FSDP2(Options):
    name = "fsdp2"
    keep: Literal["none", "forward"] = "none"
    prefetch: Literal["none", "backward", "both"] = "backward"
    offload: bool = False
    activations: Literal["keep", "recompute"] = "keep"


@dataclass(frozen=True, kw_only=True)
class Pipelining(Options):
    microbatches: int | None = bounded(None, at_least=1)
    replicas: int = bounded(1, at_least=1)


@dataclass(frozen=True, kw_only=True)
class GPipe(Pipelining):
    name = "gpipe"


@dataclass(frozen=True, kw_only=True)
class OneFOneB(Pipelining):
    name = "1f1b"


@dataclass(frozen=True, kw_only=True)
class ZBV(Pipelining):
    name = "zbv"


class Ours(NamedTuple):
    layout: Options
    sync: SyncOptions


Contender = Ours | Options

_PEERS: list[type[Options]] = [DDP, SmallBucketDDP, HalfDDP, PowerSGDDDP, FSDP2, GPipe, OneFOneB, ZBV, Alone]


def find_contender(name: str) -> Contender:
    """`name` is `PEER`, `PEER:OPTIONS`, `oddfleet`, `oddfleet=LAYOUT` or `oddfleet=LAYOUT+SYNC`."""
    library, _, choice = name.partition("=")
    if library == "oddfleet":
        layout, sync = [*re.split(r"\+(?!\d)", choice, maxsplit=1), ""][:2]  # The ranks of a stage have a plus too.
        return Ours(parse_layout(layout or "auto"), parse_sync(sync or "exact"))
    known = [peer.name for peer in _PEERS]
    if name.partition(":")[0] not in known:
        raise Error(f"Unknown contender '{name}'. The known ones: {', '.join(known)}, oddfleet[=LAYOUT[+SYNC]].")
    return parse_options("contender", name, _PEERS)


def option(contender: Contender, name: str, default: object) -> object:
    """An option that ours and PyTorch's spell alike, if this contender has it."""
    return getattr(contender.layout if isinstance(contender, Ours) else contender, name, default)


def recomputes(contender: Contender) -> bool:
    return option(contender, "activations", "keep") in ("recompute", "offload")


def splits_model(contender: Contender) -> bool:
    """Whether a rank may hold less than the whole model."""
    if isinstance(contender, Ours):
        return contender.layout.name != "data"
    return isinstance(contender, FSDP2 | Pipelining)
