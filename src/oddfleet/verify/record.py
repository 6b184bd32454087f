"""What a watched run is told to do, and what it leaves behind in its folder."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

Role = Literal["alone", "nudged", "fleet", "spread"]
"""One plain process; the same with its first weights moved by a rounding error; the ranks as the script has them;
and the ranks with a share for each."""
Flaw = Literal["", "sum", "count", "coupled"]
"""Why the losses of a batch's parts don't add up to that of the whole."""


@dataclass(frozen=True)
class Orders:
    role: Role
    ranks: int
    steps: int
    layout: str | None = None
    sync: str | None = None
    dropout: bool = True


@dataclass
class Step:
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
    steps: list[Step] = field(default_factory=list)
    changed: list[list[str]] = field(default_factory=list)
    """The tensors that the main rank stored: all at the start, and after each step those that it changed."""
    warnings: list[str] = field(default_factory=list)
    is_random: bool = False
    flaw: Flaw = ""
    loaded: str = ""
    has_saved: bool = False


@dataclass(frozen=True)
class Run:
    folder: Path

    def write(self, rank: int, records: list[Record]) -> None:
        draft = self.folder / f"rank-{rank}.draft"
        draft.write_text(json.dumps([asdict(record) for record in records]))
        draft.replace(draft.with_suffix(".json"))

    def records(self, rank: int = 0) -> list[Record]:
        """In the order in which the script made its trainers."""
        path = self.folder / f"rank-{rank}.json"
        found = json.loads(path.read_text()) if path.exists() else []
        return [Record(**fields | {"steps": [Step(**step) for step in fields["steps"]]}) for fields in found]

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
