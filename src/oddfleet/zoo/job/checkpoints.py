"""A run's checkpoints: their names, and which are whole."""

import re
from pathlib import Path

from oddfleet.spec.disk import checkpoint_in
from oddfleet.zoo.job.folder import CHECKPOINTS


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08}"


def step_of(name: str) -> int | None:
    """None for a folder that the user has named."""
    return int(match[1]) if (match := re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", name)) else None


def names_like(checkpoint: Path) -> str:
    """A shell pattern for it and its like, which no folder that the user has named matches."""
    return re.sub(r"[0-9]", "[0-9]", checkpoint.name)


def run_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.resolve().parent
    return parent.parent if parent.name == CHECKPOINTS else None


def saved_steps(folder: Path) -> list[int]:
    """Those whose save was completed on this machine, oldest first. They may have been damaged since."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("step-*") if checkpoint_in(path))
    return sorted(step for name in names if (step := step_of(name)) is not None)
