"""A disk cache of memory-mapped arrays, which many processes may fill and read at once.

An entry is a folder named by a hash of all that went into it. One process writes it under a lock and renames it
into place, so an entry is either whole or absent.
"""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddfleet.config.errors import Error
from oddfleet.config.stored import cache_folder, flush_to_disk
from oddfleet.system.cache import cache_section

VERSION = 1
"""Raise it whenever an entry's format changes, or a reader makes something else of the same file."""
MANIFEST = "manifest.json"
MOST_HASHED_BYTES = 2**24


@dataclass(frozen=True)
class Mapped:
    """An array in a file. It pickles as its path, so a worker process maps it again and copies nothing."""

    path: Path
    dtype: str
    row_shape: tuple[int, ...] = ()

    @cached_property
    def array(self) -> NDArray[Any]:
        flat = np.memmap(self.path, self.dtype, "r") if self.path.stat().st_size else np.empty(0, self.dtype)
        return np.asarray(flat).reshape(-1, *self.row_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.path, self.dtype, self.row_shape)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def fingerprint(files: Sequence[Path]) -> str:
    """A string that changes whenever one of the files does.

    Little data can be rewritten within one tick of the file system's clock, so its content is hashed. Much data goes
    by its times, among them the time of the last change, which no program can set back.
    """
    try:
        stats = [file.stat() for file in files]
        if sum(stat.st_size for stat in stats) <= MOST_HASHED_BYTES:
            return digest([(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files])
    except OSError as error:
        raise Error(f"Cannot read {error.filename}: {error.strerror}.") from error
    times = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return digest([[str(file.resolve()) for file in files], times])


def cached(kind: str, key: object, fill: Callable[[Path], object]) -> tuple[Path, Any]:
    """The entry's folder and its facts. If there is none, `fill(folder)` writes its files and returns its facts.

    `key` and the facts are JSON values.
    """
    try:
        entry = _entry(kind, key)
        if not _is_whole(entry):
            entry.with_suffix(".lock").touch(mode=0o600)
            with entry.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not _is_whole(entry):
                    _write(entry, fill)
        return entry, json.loads((entry / MANIFEST).read_bytes())["facts"]
    except OSError as error:
        raise Error(
            f"Cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Set ODDFLEET_CACHE to a folder of your own that has room."
        ) from error


def is_cached(kind: str, key: object) -> bool:
    return _is_whole(_entry(kind, key))


def _entry(kind: str, key: object) -> Path:
    return cache_section(f"v{VERSION}") / f"{kind}-{digest(key)}"


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / MANIFEST).read_bytes())["sizes"]
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def _write(entry: Path, fill: Callable[[Path], object]) -> None:
    draft = entry.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)
    try:
        facts = fill(draft)
        files = [path for path in draft.rglob("*") if path.is_file()]
        sizes = {file.relative_to(draft).as_posix(): file.stat().st_size for file in files}
        (draft / MANIFEST).write_text(json.dumps({"sizes": sizes, "facts": facts}))
        for file in [*files, draft / MANIFEST]:
            file.chmod(0o600)
            with file.open("rb") as written:
                flush_to_disk(written.fileno())
        shutil.rmtree(entry, ignore_errors=True)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
