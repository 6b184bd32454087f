"""A checkpoint's folder, as one process reads and writes it.

Tensor files get new names, and the manifest that names them replaces the old one in a single rename. So whenever a
writer is killed, the folder holds the old checkpoint or the new one, whole.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from oddfleet.checkpoint.tensor_file import verify, write_tensors
from oddfleet.pieces.tensor_reader import Entry, TensorReader
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import DRAFT_FILE, MANIFEST, Manifest, StoredFile, manifest_from_json, manifest_to_json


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


@contextlib.contextmanager
def explained(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"The {what} could not be written to {folder}: {error.strerror or error}. What was saved before is "
            "untouched. Make room, or choose another folder."
        ) from error


class Draft:
    """A checkpoint that is being written. Files that no manifest names are removed when it starts and ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()  # The working folder may change while a thread writes.
        folder.mkdir(parents=True, exist_ok=True)
        manifest = folder / MANIFEST
        if (
            manifest.exists()
            and b"oddfleet-checkpoint" not in (text := manifest.read_bytes())
            and text.endswith((b"}", b"\n"))
        ):
            raise Error(f"{manifest} belongs to something else, and would be overwritten. Save to another folder.")
        self.sweep()

    def write(self, kind: str, entries: Sequence[Entry], tensors: Iterable[Tensor], *, trim: bool = True) -> StoredFile:
        return write_tensors(self._folder / f"{kind}-{secrets.token_hex(6)}.safetensors", entries, tensors, trim=trim)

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
        partial = self._folder / f".{MANIFEST}.partial"
        with partial.open("w") as file:
            file.write(manifest_to_json(manifest))
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self._folder)
        partial.replace(self._folder / MANIFEST)
        sync_folder(self._folder)
        sync_folder(self._folder.parent)

    def sweep(self) -> None:
        try:
            kept = (
                {file.name for file in read_manifest(self._folder).files} if (self._folder / MANIFEST).exists() else ()
            )
        except Error:  # Damaged, or of a newer format: there is no telling which files it needs.
            return
        for path in self._folder.iterdir():
            if DRAFT_FILE.fullmatch(path.name) and path.name not in kept:
                path.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Some network file systems can't.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
