"""A checkpoint's folder, as one process reads and writes it.

Tensor files get new names, and the manifest that names them replaces the old one in a single rename. So whenever a
writer is killed, the folder holds the old checkpoint or the new one, whole.
"""

import contextlib
import os
import secrets
import warnings
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from oddfleet.checkpoint.state import Checked, History
from oddfleet.checkpoint.tensor_file import verify, write_tensors
from oddfleet.pieces.tensor_reader import Entry, TensorReader
from oddfleet.spec import disk
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import MANIFEST, UNFINISHED, Manifest, StoredFile, manifest_from_json, manifest_to_json
from oddfleet.spec.stored import flush_to_disk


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
        self._run, self._overwrite, self._checked = run, overwrite, history.checked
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

    def write(self, kind: str, entries: Sequence[Entry], tensors: Iterable[Tensor], *, trim: bool = True) -> StoredFile:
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
