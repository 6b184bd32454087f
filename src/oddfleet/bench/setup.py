"""What a benchmark is asked to do. It is plain data, since every contender's process gets a copy."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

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
    return contextlib.closing(ForkServer("oddfleet.bench.worker", model, stdout=2, env={"KINETO_LOG_LEVEL": "6"}))
