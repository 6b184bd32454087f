"""Saving, in two halves: `begin_save` reads the training state, and `finish_save`, which may run in a thread, doesn't.

Each keeper gathers one whole tensor at a time and writes it. So each copy is a checkpoint by itself, and no rank holds
a split model whole.
"""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from oddfleet.checkpoint import frozen
from oddfleet.checkpoint.contents import Contents
from oddfleet.checkpoint.folder import Draft
from oddfleet.checkpoint.keepers import Keepers, choose_keepers
from oddfleet.checkpoint.state import CheckpointState, History
from oddfleet.checkpoint.tensor_file import file_order
from oddfleet.comm.group import Group
from oddfleet.pieces.move import Spread, by_name, move, survey
from oddfleet.pieces.piece import Box, Piece, whole_box
from oddfleet.pieces.tensor_reader import Entry
from oddfleet.spec.disk import explained
from oddfleet.spec.errors import Error, PeerError
from oddfleet.spec.manifest import Manifest, Recipe, StoredFile, manifest_from_json, manifest_to_json

_TICK_SECONDS = 0.001


@dataclass(frozen=True)
class Save:
    """This rank's part of a save that has begun."""

    folder: Path
    keepers: Keepers
    pieces: list[Piece]
    manifest: Manifest
    """Without its files. It is complete on the main rank only."""
    frozen_checksums: dict[str, list[int]]
    frozen_writers: tuple[int, ...]
    """The keepers that have no earlier file of the frozen weights to share."""


def begin_save(
    group: Group,
    state: CheckpointState,
    folder: Path,
    extra: Any,
    recipe: Recipe | None,
    history: History,
    *,
    overwrite: bool,
) -> Save:
    """The pieces of the result are the live tensors."""
    keepers = choose_keepers(group, folder, state.progress.run, history, overwrite=overwrite)
    contents = Contents(group, () if state.sync.local else keepers.ranks)
    values = contents.collect(state, extra)
    history.saved_at = values["saved_at"] = max(time.time(), history.saved_at + _TICK_SECONDS)
    values["saved_as"] = folder.resolve().name  # Under another name it is a copy, which `prune` leaves.
    manifest = Manifest(state.progress.run, state.progress.steps, [], contents.follows, values, recipe)

    checksums, writers = frozen.frozen_checksums(group, state.pieces()), tuple[int, ...]()
    if checksums:
        lacks = keepers.draft is not None and not frozen.share(keepers.draft, history.frozen_file, checksums)
        writers = tuple(rank for rank, writes in enumerate(group.exchange("sharing", lacks)) if writes)
    pieces = [piece for piece in contents.pieces if writers or not _is_frozen(piece.name, checksums)]
    return Save(folder.absolute(), keepers, pieces, manifest, checksums, writers)


def finish_save(group: Group, save: Save, history: History, *, trim: bool = True) -> str:
    """Returns why there is one copy where there should be two, or nothing."""
    spreads, held = survey(group, save.pieces), by_name(save.pieces)
    cold = {name: spreads.pop(name) for name in list(spreads) if _is_frozen(name, save.frozen_checksums)}
    copy, files = _Copy(save, essential=group.rank == 0), list[StoredFile]()
    with copy.swept():
        for kind, part, writers in (("state", spreads, save.keepers.ranks), ("frozen", cold, save.frozen_writers)):
            entries = file_order(Entry(name, spread.shape, spread.dtype) for name, spread in part.items())
            arriving = (_gathered(group, part[name], held.get(name, {}), writers) for name, _, _ in entries)
            if group.rank in writers:
                with copy.writing():
                    files += [copy.draft.write(kind, entries, arriving, trim=trim)] if copy.draft else []
            for _ in arriving:
                pass
        if save.frozen_checksums and group.rank not in save.frozen_writers and history.frozen_file:
            files.append(history.frozen_file.stored)
        manifest = dataclasses.replace(_main_ranks_manifest(group, save), files=files)
        if copy.draft:
            with copy.writing():
                copy.draft.commit(manifest)
                checksums = save.frozen_checksums
                history.frozen_file = frozen.remember(save.folder, files[-1], checksums) if checksums else None
    for rank, failure in enumerate(group.exchange("the end", copy.failure)):
        if failure:
            return f"On rank {group.name(rank)}: {failure}"
    return save.keepers.obstacle


class _Copy:
    """What this rank writes, if anything. One that isn't essential is given up when its disk fails."""

    def __init__(self, save: Save, *, essential: bool) -> None:
        self._save, self._essential = save, essential
        self.draft: Draft | None = save.keepers.draft
        self.failure = ""

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            with explained("checkpoint", self._save.folder):
                yield
        except Error as error:
            if self._essential or isinstance(error, PeerError):
                raise
            self.draft, self.failure = None, str(error)

    @contextlib.contextmanager
    def swept(self) -> Iterator[None]:
        try:
            yield
        finally:
            if draft := self._save.keepers.draft:
                draft.close()


def _is_frozen(name: str, checksums: Mapping[str, object]) -> bool:
    return name.startswith("model/") and name.removeprefix("model/") in checksums


def _gathered(group: Group, spread: Spread, held: Mapping[Box, Tensor], ranks: tuple[int, ...]) -> Any:
    """The whole tensor on `ranks`, and None elsewhere."""
    assert all(box in held for box, holders in spread.places.items() if group.rank in holders)
    box = whole_box(spread.shape)
    return move(group, spread, held, {box: ranks}).get(box)


def _main_ranks_manifest(group: Group, save: Save) -> Manifest:
    """It leaves once that rank's files are written. So the second copy never holds a save that failed there."""
    manifest = save.manifest
    if len(save.keepers.ranks) == 1:
        return manifest
    text = group.exchange("the manifest", None if group.rank else manifest_to_json(manifest))[0]
    return manifest_from_json(text, "The main rank's manifest") if group.rank in save.keepers.ranks[1:] else manifest
