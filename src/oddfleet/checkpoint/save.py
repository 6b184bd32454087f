"""Saving, in two halves: `begin_save` reads the training state, and `finish_save`, which may run in a thread, doesn't.

Each keeper gathers one whole tensor at a time and writes it. So each copy is a checkpoint by itself, and no rank holds
a split model whole.
"""

import contextlib
import dataclasses
import functools
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from oddfleet.checkpoint.catalogue import Draft
from oddfleet.checkpoint.optimizers import take_apart
from oddfleet.checkpoint.state import CheckpointState, FrozenFile, History
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error, PeerError
from oddfleet.config.manifest import Manifest, Recipe, StoredFile, manifest_from_json, manifest_to_json
from oddfleet.data.modes import generator_states
from oddfleet.state.serialization import TensorEntry, encode, file_order
from oddfleet.state.shard import Box, Distribution, Shard, by_name, move, survey_shards, whole_box
from oddfleet.system.disk import explained


class Contents:
    """What goes into a checkpoint: the training state as shards, under their stored names, and JSON.

    This rank's part. A box is listed by its first holder, and by any of `readers` that has a replica of it.
    """

    def __init__(self, group: Group, readers: Collection[int]) -> None:
        self._group = group
        self._readers = readers
        self.shards: list[Shard] = []
        self.follows: dict[str, str] = {}

    def collect(self, state: CheckpointState, extra: Any) -> dict[str, Any]:
        """Returns the manifest's values, which are complete on the main rank."""
        group = self._group
        model = state.shards()
        replica = self._weights(state)
        settings = []
        by_shard = []
        for index, (optimizer, names) in enumerate(zip(state.optimizers, state.groups(), strict=True)):
            whole, states = take_apart(optimizer, model, names)
            settings.append(whole)
            listed = {shard: value for shard, value in states.items() if group.rank in self._holders(shard)}
            by_shard.append({p.name: self._encode(s, f"optimizer/{index}/{p.name}", p) for p, s in listed.items()})
            if state.sync.local and group.rank:
                replica[f"optimizer {index}"] = {shard.label: value for shard, value in states.items()}
        own = {
            "generators": generator_states(group.device),
            **{name: part.state_dict() for name, part in state.own.items()},
            "sync": state.sync.state_dict(),
            "replica": replica,
        }
        mine = {"rank": self._encode(own, f"rank/{group.rank}"), "states": by_shard, "follows": self.follows}
        reports = group.exchange("each rank's state", mine)
        self.follows = {name: followed for report in reports for name, followed in report["follows"].items()}
        if group.rank:
            return {}

        for scheduler in state.schedulers:
            if not hasattr(scheduler, "state_dict"):
                raise Error(f"The scheduler {type(scheduler).__name__} can't be saved. Give it a state_dict method.")
        common = {
            "extra": extra,
            "module_state": state.weights.keys()[1],
            "optimizers": settings,
            "schedulers": [{"kind": type(each).__name__, "state": each.state_dict()} for each in state.schedulers],
            "ema_updates": state.average.updates if state.average else 0,
            "sync": state.sync_name,
            "layout": {"name": state.placement_name, "state": state.layout.state_dict()},
            **{name: part.state_dict() for name, part in {"progress": state.progress, **state.shared}.items()},
        }
        return {
            **{name: self._encode(value, name) for name, value in common.items()},
            "ranks": [report["rank"] for report in reports],
            "optimizer_states": [
                {name: value for report in reports for name, value in report["states"][index].items()}
                for index in range(len(state.optimizers))
            ],
        }

    def _weights(self, state: CheckpointState) -> dict[str, Any]:
        """Add the agreed model and its running average. Returns this replica's own, where they differ from those."""
        entries = []
        for live, shard in zip(state.weights.shards(), state.shards(), strict=True):
            entries.append((f"model/{shard.name}", live, shard))
            if state.average and (average := state.average.tensors.get((live.name, live.box))) is not None:
                tensor = nn.Parameter(average) if isinstance(live.tensor, nn.Parameter) else average.detach()
                entries.append((f"ema/{shard.name}", dataclasses.replace(live, tensor=tensor), shard))
        own = [live.tensor.detach() for _, live, _ in entries]
        replica = {}
        with state.sync.agreed([live for _, live, _ in entries]):
            for (name, live, shard), tensor in zip(entries, own, strict=True):
                self._cut_like(shard, name, live.tensor.detach())
                if live.tensor.data_ptr() != tensor.data_ptr():
                    replica[name.removesuffix(shard.name) + shard.label] = tensor
        return replica

    def _encode(self, value: Any, name: str, of: Shard | None = None) -> Any:
        """A tensor with the shape of the shard that it is `of` is cut like it. Any other is whole."""
        tensors: dict[str, Tensor] = {}
        encoded = encode(value, name, tensors)
        for path, tensor in tensors.items():
            if of is not None and tensor.shape == of.tensor.shape:
                self._cut_like(of, path, tensor)
            else:
                self.shards.append(Shard.whole(path, tensor, self._holders(of) if of else [self._group.rank]))
        return encoded

    def _cut_like(self, shard: Shard, name: str, tensor: Tensor) -> None:
        if self._group.rank in (holders := self._holders(shard)):
            self.shards.append(Shard(name, shard.shape, shard.box, holders, tensor))
            self.follows[name] = shard.name

    def _holders(self, shard: Shard) -> tuple[int, ...]:
        first, *others = shard.ranks
        return (first, *(rank for rank in others if rank in self._readers and isinstance(shard.tensor, nn.Parameter)))


# Frozen weights go in a file of their own, which later checkpoints share for as long as the weights stay the same.


def frozen_checksums(group: Group, shards: Sequence[Shard]) -> dict[str, list[int]]:
    """Of each shard of each frozen parameter. Nothing cheaper would notice an edit through `.data`."""
    mine = [
        [shard.name, checksum(shard.tensor)]
        for shard in shards
        if isinstance(shard.tensor, nn.Parameter) and not shard.tensor.requires_grad and shard.ranks[0] == group.rank
    ]
    checksums: dict[str, list[int]] = {}
    for name, value in (entry for listed in group.exchange("the frozen weights", mine) for entry in listed):
        checksums.setdefault(name, []).append(value)
    return checksums


def remember(folder: Path, stored: StoredFile, checksums: dict[str, list[int]]) -> FrozenFile:
    path = folder.absolute() / stored.name
    return FrozenFile(path, stored, path.stat().st_mtime_ns, checksums)


def share(draft: Draft, known: FrozenFile | None, checksums: dict[str, list[int]]) -> bool:
    if known is None or known.checksums != checksums or not known.path.exists():
        return False
    status = known.path.stat()
    untouched = (status.st_size, status.st_mtime_ns) == (known.stored.size_bytes, known.modified_ns)
    return untouched and draft.link(known.path)


# Which ranks keep a copy of a checkpoint: the main rank, and one that doesn't share its disk.
#
# Host names and paths can't tell who shares a disk. So the main rank leaves a mark in its folder, and the others look.

_SHARED = "shared"


class Keepers(NamedTuple):
    ranks: tuple[int, ...]
    draft: Draft | None
    """This rank's, if it is one of them."""
    obstacle: str = ""
    """Why there is one copy, where there should be two."""


def choose_keepers(group: Group, folder: Path, run: str, history: History, *, overwrite: bool) -> Keepers:
    make_draft = functools.partial(Draft, folder, run, history, overwrite=overwrite)
    draft = None
    name = f".mark-{secrets.token_hex(6)}"
    with contextlib.ExitStack() as stack:
        if group.rank == 0:
            with explained("checkpoint", folder):
                draft = make_draft()
                draft.begin()
                (folder / name).touch()
            stack.callback((folder / name).unlink, missing_ok=True)
        mark = folder / group.exchange("the mark", name)[0]
        apart = [rank for rank, sees in enumerate(group.exchange("the disks", os.path.lexists(mark))) if not sees]
        obstacle = ""
        for rank in sorted(apart, key=lambda rank: _kinship(group, rank)):
            own = _try_drafting(mark, make_draft) if group.rank == rank else None
            refusal = group.exchange("the second copy", own if isinstance(own, str) else "")[rank]
            if not refusal:
                return Keepers((0, rank), own if isinstance(own, Draft) else draft)
            if refusal != _SHARED:
                obstacle = f"On rank {group.name(rank)}: {refusal}"
        return Keepers((0,), draft, obstacle)


def _kinship(group: Group, rank: int) -> int:
    """How much suggests that this rank is on the main rank's machine."""
    main = group.members[0]
    other = group.members[rank]
    return (main.host == other.host) + (main.address == other.address)


def _try_drafting(mark: Path, make_draft: Callable[[], Draft]) -> Draft | str:
    """Or why not. A network disk may answer a look from its cache, but not the creation of a file."""
    try:
        with explained("checkpoint", mark.parent):
            draft = make_draft()  # First, since a folder that it refuses gets no mark either.
            try:
                mark.touch(exist_ok=False)
            except FileExistsError:
                return _SHARED
            mark.unlink()
            draft.begin()
            return draft
    except Error as error:
        return str(error)


_TICK_SECONDS = 0.001


@dataclass(frozen=True)
class Save:
    """This rank's part of a save that has begun."""

    folder: Path
    keepers: Keepers
    shards: list[Shard]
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
    """The shards of the result are the live tensors."""
    keepers = choose_keepers(group, folder, state.progress.run, history, overwrite=overwrite)
    contents = Contents(group, () if state.sync.local else keepers.ranks)
    values = contents.collect(state, extra)
    history.saved_at = values["saved_at"] = max(time.time(), history.saved_at + _TICK_SECONDS)
    values["saved_as"] = folder.resolve().name  # Under another name it is a copy, which `prune` leaves.
    manifest = Manifest(state.progress.run, state.progress.steps, [], contents.follows, values, recipe)

    checksums = frozen_checksums(group, state.shards())
    writers = tuple[int, ...]()
    if checksums:
        lacks = keepers.draft is not None and not share(keepers.draft, history.frozen_file, checksums)
        writers = tuple(rank for rank, writes in enumerate(group.exchange("sharing", lacks)) if writes)
    shards = [shard for shard in contents.shards if writers or not _is_frozen(shard.name, checksums)]
    return Save(folder.absolute(), keepers, shards, manifest, checksums, writers)


def finish_save(group: Group, save: Save, history: History, *, trim: bool = True) -> str:
    """Returns why there is one copy where there should be two, or nothing."""
    spreads = survey_shards(group, save.shards)
    held = by_name(save.shards)
    cold = {name: spreads.pop(name) for name in list(spreads) if _is_frozen(name, save.frozen_checksums)}
    copy = _Copy(save, essential=group.rank == 0)
    files = list[StoredFile]()
    with copy.swept():
        for kind, part, writers in (("state", spreads, save.keepers.ranks), ("frozen", cold, save.frozen_writers)):
            entries = file_order(TensorEntry(name, spread.shape, spread.dtype) for name, spread in part.items())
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
                history.frozen_file = remember(save.folder, files[-1], checksums) if checksums else None
    for rank, failure in enumerate(group.exchange("the end", copy.failure)):
        if failure:
            return f"On rank {group.name(rank)}: {failure}"
    return save.keepers.obstacle


class _Copy:
    """What this rank writes, if anything. One that isn't essential is given up when its disk fails."""

    def __init__(self, save: Save, *, essential: bool) -> None:
        self._save = save
        self._essential = essential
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
            self.draft = None
            self.failure = str(error)

    @contextlib.contextmanager
    def swept(self) -> Iterator[None]:
        try:
            yield
        finally:
            if draft := self._save.keepers.draft:
                draft.close()


def _is_frozen(name: str, checksums: Mapping[str, object]) -> bool:
    return name.startswith("model/") and name.removeprefix("model/") in checksums


def _gathered(group: Group, spread: Distribution, held: Mapping[Box, Tensor], ranks: tuple[int, ...]) -> Any:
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
