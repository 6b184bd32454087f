"""A run's checkpoints: their names, which are whole, and which stay."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from oddfleet.spec.manifest import MANIFEST
from oddfleet.zoo.job.folder import CHECKPOINTS, writing

FIGURES = "figures.json"


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08}"


def run_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.resolve().parent
    return parent.parent if parent.name == CHECKPOINTS else None


def saved_steps(folder: Path) -> list[int]:
    """Those with a whole checkpoint, oldest first. The manifest is what a save writes last."""
    return [step for step in _begun_steps(folder) if (checkpoint_at(folder, step) / MANIFEST).is_file()]


def prune(folder: Path, keep: int, spared: Collection[int]) -> None:
    """Remove all but the latest `keep` checkpoints and those at the `spared` steps, and what cut-off saves left."""
    staying = {*saved_steps(folder)[-keep:], *spared}
    with writing(folder):
        for path in (checkpoint_at(folder, step) for step in _begun_steps(folder) if step not in staying):
            (path / MANIFEST).unlink(missing_ok=True)  # First, so that a kill leaves nothing that passes for whole.
            shutil.rmtree(path)


def _begun_steps(folder: Path) -> list[int]:
    names = (path.name for path in (folder / CHECKPOINTS).glob("step-*") if path.is_dir())
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", name)))
