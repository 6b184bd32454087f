"""`Checkpoints`: a trainer's saves and loads, and what lives from one to the next."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oddfleet.checkpoint.background import Background, wait_for_folder
from oddfleet.checkpoint.catalogue import find_checkpoints, prune_checkpoints
from oddfleet.checkpoint.load import load_checkpoint, load_weights
from oddfleet.checkpoint.recipe import make_recipe
from oddfleet.checkpoint.save import Save, begin_save, finish_save
from oddfleet.checkpoint.staging import Staging
from oddfleet.checkpoint.state import CheckpointState, History
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.probe.memory import free_host_bytes
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import Recipe
from oddfleet.spec.options import check_positive
from oddfleet.spec.text import format_bytes

_MOST_OF_FREE_MEMORY = 0.5  # The steps need the rest.


class Checkpoints:
    """All ranks call each method, inside a call of the group. Only `close` needs none."""

    def __init__(self, group: Group) -> None:
        self._group, self._history = group, History()
        self._background, self._staging = Background(group), Staging()
        self._obstacle = ""
        self._warned: set[str] = set()
        self._recipes: dict[frozenset[str], Recipe | None] = {}

    def consider_only(self, run: str) -> None:
        self._history.only_run = run

    def save(
        self, state: CheckpointState, folder: Path, extra: Any, *, background: bool = False, overwrite: bool = False
    ) -> None:
        self._wait(folder)
        recipe = self._recipe(state.weights) if self._group.rank == 0 else None
        save = begin_save(self._group, state, folder, extra, recipe, self._history, overwrite=overwrite)
        if self._may_stage(save, background):
            staged = dataclasses.replace(save, pieces=self._staging.copy(save.pieces))
            self._background.connect()
            self._background.start("save", folder, functools.partial(self._finish, staged, trim=False))
        else:
            self._finish(save, self._group, trim=True)
            self._wait()

    def load(self, state: CheckpointState, folder: Path, only: str | None = None) -> Any:
        if only not in (None, "weights"):
            raise Error(f"Unknown only={only!r}. Pass only='weights' for the model alone, or leave it out to resume.")
        self._wait(folder)
        return (load_weights if only else load_checkpoint)(self._group, state, folder, self._history)

    def find(self, folder: Path, pattern: str) -> list[Path]:
        _check_pattern(pattern)
        self._wait(folder)
        return [folder / name for name in find_checkpoints(self._group, folder, pattern, self._history)]

    def prune(self, run: str, folder: Path, keep: int, pattern: str, spare: Iterable[str | os.PathLike[str]]) -> None:
        """It follows a save that is under way, without waiting for it."""
        check_positive("keep", 0 if keep is None else keep, whole=True)
        _check_pattern(pattern)
        names = sorted(Path(each).name for each in ([spare] if isinstance(spare, str | os.PathLike) else spare))
        facts = {"keep": str(keep), "pattern": pattern, "spare": str(names)}
        require_same(self._group, "their arguments to prune", facts, "Give the same ones on every rank.")
        job = functools.partial(
            prune_checkpoints,
            run=run,
            folder=folder.absolute(),
            keep=keep,
            pattern=pattern,
            spare=names,
            history=self._history,
        )
        if self._background.pending:
            self._background.start("prune", folder, job)
        else:
            self._wait(folder)
            job(self._group)

    def close(self) -> None:
        """A save's failure is only a warning where it would hide an exception that is on its way."""
        in_flight = sys.exception()
        try:
            self._wait()
        except Error as error:
            if in_flight is None:
                raise
            warnings.warn(str(error), stacklevel=2)
        self._background.disconnect()
        self._staging.release()

    def _recipe(self, weights: Weights) -> Recipe | None:
        """Making one may ask the hub, so it is kept until other tensors have changed."""
        changed = weights.changed()
        if changed not in self._recipes:
            self._recipes = {changed: make_recipe(weights)}
        return self._recipes[changed]

    def _finish(self, save: Save, group: Group, *, trim: bool) -> None:
        self._obstacle = finish_save(group, save, self._history, trim=trim)

    def _wait(self, folder: Path | None = None) -> None:
        self._background.wait()
        if folder:
            wait_for_folder(folder)
        if self._obstacle:
            self._warn_once("one copy", f"Only the main rank has a copy of the checkpoint. {self._obstacle}")

    def _may_stage(self, save: Save, wanted: bool) -> bool:
        needed = self._staging.missing_bytes(save.pieces) if wanted else 0
        fits = needed <= 0 or needed <= _MOST_OF_FREE_MEMORY * free_host_bytes(self._group)
        reports = self._group.exchange("the room for a copy", [bool(wanted), 0 if fits else needed])
        for rank, (_, lacking) in enumerate(reports):
            if lacking:
                self._warn_once(
                    "memory",
                    f"Training waits for this save, since rank {self._group.name(rank)} can't spare "
                    f"{format_bytes(lacking)} of host memory for a copy of its part.",
                )
        return all(wants and not lacking for wants, lacking in reports)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned and self._group.rank == 0:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=5)


def _check_pattern(pattern: object) -> None:
    if not isinstance(pattern, str) or not pattern or os.sep in pattern:
        raise Error(f"pattern must match names directly inside the folder, as 'step-*' does, not {pattern!r}.")
