"""The checkpoints inside a folder, across all machines: which are whole, which is newest, and which may go."""

import contextlib
import fnmatch
import os
import re
import secrets
import warnings
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from oddfleet.checkpoint.state import Checked, History
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.manifest import MANIFEST, UNFINISHED, Manifest, StoredFile, manifest_from_json, manifest_to_json
from oddfleet.config.stored import flush_to_disk
from oddfleet.state.serialization import TensorEntry, TensorReader, verify, write_tensors
from oddfleet.system import disk
from oddfleet.system.disk import checkpoint_in, remove_checkpoint

# A checkpoint's folder, as one process reads and writes it.
#
# Tensor files get new names, and the manifest that names them replaces the old one in a single rename. So whenever a
# writer is killed, the folder holds the old checkpoint or the new one, whole.


def read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST).read_bytes()
    except OSError as error:
        inside = sorted(path.parent for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/{MANIFEST}"))
        advice = f"Did you mean {inside[-1]}?" if inside else "Check the path; a first save that was cut off has none."
        raise Error(
            f"{folder} holds no checkpoint: its {MANIFEST} can't be read ({error.strerror}). {advice}"
        ) from None
    return manifest_from_json(text, str(folder / MANIFEST))


def open_tensors(folder: Path, manifest: Manifest) -> TensorReader:
    for stored in manifest.files:
        verify(folder, stored)
    return TensorReader(folder / stored.name for stored in manifest.files)


def find_damage(folder: Path, checked: Checked) -> str:
    """Why the checkpoint would not load, or nothing. A file that is known to be whole isn't read again."""
    try:
        for stored in read_manifest(folder).files:
            if _state_of(folder, stored) not in checked:
                verify(folder, stored)
                checked.add(_state_of(folder, stored))
    except (Error, OSError) as error:
        return str(error)
    return ""


def _state_of(folder: Path, stored: StoredFile) -> tuple[object, ...]:
    status = (folder / stored.name).stat()
    return stored.sha256, status.st_ino, status.st_size, status.st_mtime_ns


class Draft:
    """A checkpoint that is being written. It refuses a folder that the run may not replace, before any change."""

    def __init__(self, folder: Path, run: str, history: History, *, overwrite: bool) -> None:
        self._folder = folder.absolute()  # The working folder may change while a thread writes.
        self._run = run
        self._overwrite = overwrite
        self._checked = history.checked
        # A damaged checkpoint that the run has passed over must neither be lost nor stop the run.
        found = disk.checkpoint_in(folder) if folder.resolve() in history.passed_over else None
        if found and found.run in (run, "") and find_damage(folder, set()):
            warnings.warn(f"The damaged checkpoint in {folder} is now in {disk.set_aside(folder)}.", stacklevel=2)
        history.passed_over.discard(folder.resolve())
        disk.check_save(folder, run, overwrite=overwrite)
        self._is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = contextlib.ExitStack()
        weakref.finalize(self, self._lock.close).atexit = False  # At exit, a thread may still be writing.

    def begin(self) -> None:
        """Once it is sure that no other rank writes to this folder."""
        disk.clear_drafts(self._folder)
        self._lock.enter_context(disk.locked(self._folder))
        (self._folder / UNFINISHED).touch()

    def write(
        self, kind: str, entries: Sequence[TensorEntry], tensors: Iterable[Tensor], *, trim: bool = True
    ) -> StoredFile:
        path = self._folder / f"{kind}-{secrets.token_hex(6)}.safetensors"
        stored = write_tensors(path, entries, tensors, trim=trim)
        self._checked.add(_state_of(self._folder, stored))
        return stored

    def link(self, path: Path) -> bool:
        """Share a file of an earlier checkpoint, if the disk allows. Either may then be deleted without the other."""
        target = self._folder / path.name
        try:
            if not target.exists():
                target.hardlink_to(path)
            return target.samefile(path)
        except OSError:
            return False

    def commit(self, manifest: Manifest) -> None:
        disk.check_save(self._folder, self._run, overwrite=self._overwrite)  # Another run may have come meanwhile.
        partial = self._folder / UNFINISHED
        with partial.open("w") as file:
            file.write(manifest_to_json(manifest))
            file.flush()
            flush_to_disk(file.fileno())
        sync_folder(self._folder)
        partial.replace(self._folder / MANIFEST)
        sync_folder(self._folder)
        sync_folder(self._folder.parent)

    def close(self) -> None:
        """Removes the files that the manifest doesn't name: the old ones, or after a failure the new ones."""
        self._lock.close()
        disk.clear_drafts(self._folder)
        if self._is_new:
            disk.remove_if_empty(self._folder)


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems can't.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            flush_to_disk(descriptor)
        finally:
            os.close(descriptor)


class FoundCheckpoint(NamedTuple):
    """One rank's copy of a checkpoint. They sort by age."""

    saved_at: float
    steps: int
    name: str
    """Inside the folder. Empty for the folder itself."""
    rank: int
    run: str
    damage: str
    saved_as: str | None
    """The name that its save gave it, if the manifest says."""


def find_checkpoints(group: Group, folder: Path, pattern: str, history: History) -> list[str]:
    """The names of one run's, oldest first. The newest has passed its checksums, and the others have their sizes."""
    paths = {path.name: path for path in _inside(folder, pattern)} | {"": folder}
    found = _of_one_run(_survey(group, paths), history)
    whole, damaged = _verify_newest(group, folder, found, 1, history)
    if damaged and not whole:
        raise Error(
            f"{folder} has no whole checkpoint to go on from. {_damage_of(group, damaged[-1])} To start afresh, save "
            "to another folder."
        )
    _pass_over(group, folder, damaged, history)
    return [each.name for each in whole]


def open_newest(group: Group, folder: Path, history: History) -> tuple[int, Manifest | None, TensorReader | None]:
    """The rank with the newest copy of this checkpoint that passes its checksums, and on that rank the copy."""
    everything = _survey(group, {"": folder})
    copies = _of_one_run(everything, history)
    if not copies:
        problem = f"{folder} holds a checkpoint of another run."
        try:
            read_manifest(folder)
        except Error as error:
            problem = str(error)
        raise Error(max(group.exchange("the problems", [folder.exists(), problem]), key=lambda each: each[0])[1])

    damaged = [each for each in copies if each.damage]
    for copy in _newest_first([each for each in copies if not each.damage]):
        manifest = None
        reader = None
        problem = ""
        if group.rank == copy.rank:
            try:
                manifest = read_manifest(folder)
                reader = open_tensors(folder, manifest)
            except Error as error:
                problem = str(error)
        if problem := group.exchange("the check of the files", problem)[copy.rank]:
            damaged.append(copy._replace(damage=problem))
            continue
        _pass_over(group, folder, damaged, history)
        others = [each for each in everything if each not in copies]
        if others and group.rank == 0:
            warnings.warn(
                f"{folder} is loaded from rank {group.name(copy.rank)}, at step {copy.steps}. Rank "
                f"{group.name(others[0].rank)} has one of another run there.",
                stacklevel=5,
            )
        return copy.rank, manifest, reader
    raise Error(_damage_of(group, damaged[0]))


def prune_checkpoints(
    group: Group, run: str, folder: Path, keep: int, pattern: str, spare: Collection[str], history: History
) -> None:
    """Of the series that the run saved to last, remove all but the newest `keep` whole ones and those in `spare`."""
    try:
        paths = {path.name: path for path in _inside(folder, pattern) if not path.is_symlink()}
    except Error:
        paths = {}
    everything = _survey(group, paths)
    own = [each for each in everything if each.run == run and each.saved_as in (None, each.name)]
    series = _series(own[-1].name) if own and own[-1] in _without_twins(own) else None
    own = _without_twins([each for each in own if _series(each.name) == series])
    # An old checkpoint goes only for newer ones that would load.
    whole, damaged = _verify_newest(group, folder, own, keep if len({each.name for each in own}) > keep else 0, history)
    old = {each.name for each in whole[:-keep]} - {each.name for each in damaged} - set(spare)
    with_manifest = {each.name for each in everything if each.rank == group.rank}
    for name, path in paths.items():
        if name in old or (name not in with_manifest and _series(name) == series):
            try:
                remove_checkpoint(path, run)
            except OSError as error:
                warnings.warn(f"The old checkpoint {path} could not be removed: {error.strerror}.", stacklevel=4)
    group.exchange("the end")


def _inside(folder: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern) and path.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Error(f"{folder} can't be searched for checkpoints: {error.strerror}. Choose another.") from error


def _survey(group: Group, paths: Mapping[str, Path]) -> list[FoundCheckpoint]:
    """All ranks' copies, oldest first."""
    mine = []
    for name, path in paths.items():
        if stored := checkpoint_in(path):
            manifest = stored.manifest
            steps, saved_as = (manifest.steps, manifest.values.get("saved_as")) if manifest else (0, None)
            mine.append(FoundCheckpoint(stored.saved_at, steps, name, group.rank, stored.run, stored.damage, saved_as))
    return sorted(FoundCheckpoint(*each) for listed in group.exchange("the checkpoints", mine) for each in listed)


def _of_one_run(found: Sequence[FoundCheckpoint], history: History) -> list[FoundCheckpoint]:
    """That which saved last, with the checkpoints that are too damaged to say whose they are."""
    known = [each for each in found if each.run]
    if known and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        # A newcomer has the last ranks, and must not bring its own run into one that is going on.
        first = min(each.rank for each in known)
        known = [each for each in known if each.rank == first]
    run = history.only_run or (known[-1].run if known else "")
    return [each for each in found if each.run in (run, "")]


def _verify_newest(
    group: Group, folder: Path, found: Sequence[FoundCheckpoint], count: int, history: History
) -> tuple[list[FoundCheckpoint], list[FoundCheckpoint]]:
    """The newest undamaged copy of each name, and the damaged ones. It checks contents until `count` have passed."""
    whole: dict[str, FoundCheckpoint] = {}
    damaged = []
    for copy in _newest_first(found):
        damage = copy.damage
        if not damage and copy.name not in whole and len(whole) < count:
            own = find_damage(folder / copy.name, history.checked) if group.rank == copy.rank else ""
            damage = group.exchange("the check of a checkpoint", own)[copy.rank]
        if damage:
            damaged.append(copy._replace(damage=damage))
        else:
            whole.setdefault(copy.name, copy)
    return list(reversed(whole.values())), sorted(damaged)


def _newest_first(found: Sequence[FoundCheckpoint]) -> list[FoundCheckpoint]:
    """Among equals, one made by hand comes after its original, and the first rank's before the others'."""
    return sorted(found, key=lambda each: (-each.saved_at, -each.steps, each.name != each.saved_as, each.rank))


def _pass_over(group: Group, folder: Path, damaged: Sequence[FoundCheckpoint], history: History) -> None:
    by_name = {each.name: each for each in reversed(damaged)}
    for name, copy in by_name.items():
        history.passed_over.add((folder / name).resolve())
        if group.rank == 0:
            warnings.warn(f"{folder / name} is kept, but passed over. {_damage_of(group, copy)}", stacklevel=5)


def _damage_of(group: Group, copy: FoundCheckpoint) -> str:
    return f"On rank {group.name(copy.rank)}: {copy.damage}" if group.size > 1 else copy.damage


def _series(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)


def _without_twins(found: Sequence[FoundCheckpoint]) -> list[FoundCheckpoint]:
    """Of one save under two names, either may be a copy made by hand, unless the manifest gives its name."""
    names: dict[float, set[str]] = {}
    for each in found:
        names.setdefault(each.saved_at, set()).add(each.name)
    return [each for each in found if each.saved_as or len(names[each.saved_at]) == 1]
