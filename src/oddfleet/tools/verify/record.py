"""What a watched run is told to do, and what it leaves behind in its folder."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from oddfleet import torch_compat

Role = Literal["alone", "nudged", "fleet", "spread"]
"""One plain process; the same with its first weights moved by a rounding error; the ranks as the script has them;
and the ranks with a share for each."""


@dataclass(frozen=True)
class WatchOrders:
    role: Role
    ranks: int
    steps: int
    layout: str | None = None
    sync: str | None = None
    dropout: bool = True


@dataclass
class WatchedStep:
    loss: float
    grad_norm: float
    layout: str
    shares: list[float]
    rows: int


@dataclass
class Record:
    """Of one trainer on one rank."""

    sync: str = "exact"
    """As the script asked for it, unless the user overrode that."""
    is_lossy: bool = False
    has_fixed_shares: bool = False
    precision: str = ""
    """The coarsest that it computes in."""
    buffers: list[str] = field(default_factory=list)
    datasets: list[list[Any]] = field(default_factory=list)
    """A fingerprint of each that went to `batches`."""
    batches: list[list[Any]] = field(default_factory=list)
    """A fingerprint of each step's, taken before the step."""
    steps: list[WatchedStep] = field(default_factory=list)
    changed: list[list[str]] = field(default_factory=list)
    """The tensors that the main rank stored: all at the start, and after each step those that it changed."""
    is_random: bool = False
    splits_always: bool = False
    has_own_statistics: bool = False
    """Whether the script asks for microbatches, of a model with BatchNorm or a router."""
    loaded: str = ""
    has_saved: bool = False


@dataclass(frozen=True)
class WatchedRun:
    folder: Path

    def write(self, rank: int, records: list[Record]) -> None:
        draft = self.folder / f"rank-{rank}.draft"
        draft.write_text(json.dumps([asdict(record) for record in records]))
        draft.replace(draft.with_suffix(".json"))

    def records(self, rank: int = 0) -> list[Record]:
        """In the order in which the script made its trainers."""
        path = self.folder / f"rank-{rank}.json"
        found = json.loads(path.read_text()) if path.exists() else []
        return [Record(**fields | {"steps": [WatchedStep(**step) for step in fields["steps"]]}) for fields in found]

    def store(self, trainer: int, step: int, tensors: Mapping[str, Tensor]) -> None:
        save_file(dict(tensors), self._file(trainer, step))

    def tensor(self, trainer: int, record: Record, step: int, name: str) -> Tensor | None:
        """As it was after that step."""
        for stored in range(step, -1, -1):
            if name in record.changed[stored]:
                with safe_open(self._file(trainer, stored), "pt") as file:
                    tensor: Tensor = file.get_tensor(name)
                return tensor
        return None

    def _file(self, trainer: int, step: int) -> Path:
        return self.folder / f"trainer-{trainer}-step-{step}.safetensors"


class Rounding(NamedTuple):
    """How much rounding may change in each precision.

    Both are relative.
    """

    tolerance: float
    """A difference below this passes with no more ado."""
    nudge: float
    """A change to the weights that does about as much as summing in another order."""


ROUNDINGS = {
    "float64": Rounding(1e-6, 1e-13),  # transformers' models always compute some parts in float32.
    "float32": Rounding(1e-4, 1e-6),
    "tf32": Rounding(1e-3, 5e-5),
    "float16": Rounding(2e-3, 2e-4),
    "bfloat16": Rounding(1e-2, 1e-3),
}
LOW_PRECISIONS = ("tf32", "float16", "bfloat16")


def coarsest_precision(model: nn.Module, autocast: str | None, on_gpu: bool) -> str:
    used = {str(parameter.dtype.to_real()).removeprefix("torch.") for parameter in model.parameters()}
    used.add({"bf16": "bfloat16", "fp16": "float16"}.get(autocast or "", "float64"))
    # cuDNN's layers round to TF32 unless told otherwise, and products only if told.
    by_cudnn = any(isinstance(module, torch_compat.Convolution | nn.RNNBase) for module in model.modules())
    if on_gpu and "float32" in used and (by_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        used.add("tf32")
    return next(name for name in reversed(ROUNDINGS) if name in used)
