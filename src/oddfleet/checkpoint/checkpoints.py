"""`Checkpoints`: a trainer's saves and loads, and what lives from one to the next."""

import atexit
import ctypes
import dataclasses
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oddfleet.checkpoint.catalogue import find_checkpoints, prune_checkpoints
from oddfleet.checkpoint.load import load_checkpoint, load_weights
from oddfleet.checkpoint.recipe import make_recipe
from oddfleet.checkpoint.save import Save, begin_save, finish_save
from oddfleet.checkpoint.state import CheckpointState, History, Weights
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, PeerError
from oddfleet.config.manifest import Recipe
from oddfleet.config.options import check_positive
from oddfleet.config.units import format_bytes
from oddfleet.state.memory import free_host_bytes
from oddfleet.state.shard import Box, Shard

# Work that all ranks do in a thread while training goes on, over connections of its own.

_EXIT_STATUS = 2


class _Job(threading.Thread):
    """No daemon, so the process waits for it."""

    def __init__(self, folder: Path, work: Callable[[], None]) -> None:
        super().__init__(name="oddfleet checkpoint", daemon=False)
        self.folder = folder.resolve()
        self._work = work
        self.done = threading.Event()  # After a Ctrl-C in `join`, a thread may pass for ended.

    def run(self) -> None:
        try:
            self._work()
        finally:
            del self._work
            self.done.set()


def wait_for_folder(folder: Path) -> None:
    """Until no job of this process, whichever trainer's, works in this folder, inside it or around it."""
    folder = folder.resolve()
    for job in threading.enumerate():
        if isinstance(job, _Job) and (job.folder.is_relative_to(folder) or folder.is_relative_to(job.folder)):
            job.done.wait()


class Background:
    """Jobs run in turn, and none after one that failed."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._twin: Group | None = None
        self._last: _Job | None = None
        self._failure: Error | None = None

    @property
    def pending(self) -> bool:
        """Whether a job has been started since the last `wait`. That is alike on all ranks."""
        return self._last is not None

    def connect(self) -> None:
        """Before the first job after a `wait`. It ends in an exchange, so a failure up to here is known to all."""
        if not all(self._group.exchange("the background's connections", self._twin is not None)):
            self.disconnect()
            twin = self._group.twin()
            # Its process groups open here, since they meet at the store, whose client can't wait in two threads at
            # once.
            with twin.call("save"):
                self._twin = twin
            self._group.exchange("the background's process groups")

    def start(self, call: str, folder: Path, work: Callable[[Group], None]) -> None:
        twin = self._twin
        previous = self._last
        assert twin is not None

        def run() -> None:
            try:
                if previous:
                    previous.done.wait()
                if self._failure is None:
                    with twin.call(call):
                        work(twin)
            except Exception as error:
                kind = PeerError if isinstance(error, PeerError) else Error
                cause = error if isinstance(error, Error) else repr(error)
                self._failure = kind(f"{call}({str(folder)!r}) failed in the background. {cause}")
                self._failure.__cause__ = error

        job = _Job(folder, run)
        job.start()
        self._last = job
        if previous is None:
            atexit.register(self._report_at_exit)

    def wait(self) -> None:
        """Until all jobs have ended. Raises the failure of one, once."""
        if self._last is None:
            return
        self._last.done.wait()
        atexit.unregister(self._report_at_exit)
        failure = self._failure
        self._last = None
        self._failure = None
        if failure:
            self.disconnect()
            raise failure

    def disconnect(self) -> None:
        if self._twin:
            self._twin.close()
        self._twin = None

    def _report_at_exit(self) -> None:
        if self._failure is None:
            return
        print(f"oddfleet: {self._failure}", file=sys.stderr)
        if not isinstance(self._failure, PeerError):
            # Python's exit handlers can't change the status. One of C's can, and runs after Python has cleaned up.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_EXIT_STATUS), None)


class HostCopy:
    """Its memory is kept from one save to the next: most of the time of a copy into new memory goes to page faults."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, Box, torch.dtype], Tensor] = {}

    def missing_bytes(self, shards: Sequence[Shard]) -> int:
        return sum(shard.tensor.nbytes for shard in shards) - sum(tensor.nbytes for tensor in self._tensors.values())

    def copy(self, shards: Sequence[Shard]) -> list[Shard]:
        """Overwrites the previous copy."""
        keys = [(shard.name, shard.box, shard.tensor.dtype) for shard in shards]
        self._tensors = {key: self._tensors[key] for key in keys if key in self._tensors}
        with torch.inference_mode(False):
            for key, shard in zip(keys, shards, strict=True):
                if key not in self._tensors:
                    self._tensors[key] = torch.empty(shard.tensor.shape, dtype=shard.tensor.dtype, device="cpu")
                self._tensors[key].copy_(shard.tensor.detach())
        return [dataclasses.replace(shard, tensor=self._tensors[key]) for key, shard in zip(keys, shards, strict=True)]

    def release(self) -> None:
        self._tensors = {}


_MOST_OF_FREE_MEMORY = 0.5  # The steps need the rest.


class Checkpoints:
    """All ranks call each method, inside a call of the group. Only `close` needs none."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._history = History()
        self._background = Background(group)
        self._host_copy = HostCopy()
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
            staged = dataclasses.replace(save, shards=self._host_copy.copy(save.shards))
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
        self._host_copy.release()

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
        needed = self._host_copy.missing_bytes(save.shards) if wanted else 0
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
