"""What oddfleet keeps on a machine between runs: caches, and the code that `--ray` has sent there.

A tokenised corpus is as private as the corpus, so all of it is for its owner only. The folders may hold the user's
files too, since ODDFLEET_CACHE may name any folder and sent code writes beside itself. Those are never removed.
"""

import contextlib
import fcntl
import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from oddfleet.config.stored import cache_folder, write_whole

_SECTION = re.compile(r"(planning-)?v[0-9]+")
_ENTRY = re.compile(r"\.?(?P<kind>[\w -]+)-[0-9a-f]{32}(\.lock|\.draft|\.json(\.\w+\.partial)?)?")
_SENT = ".oddfleet-sent.json"


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    folder: Path
    paths: list[Path]
    """Its files and folders, all in `folder`."""

    def size_bytes(self) -> int:
        size = 0
        for path in self.paths:
            with contextlib.suppress(FileNotFoundError):  # A run may rename or sweep it meanwhile.
                size += sum(each.lstat().st_size for each in [path, *path.rglob("*")] if not each.is_dir())
        return size


def make_private(folder: Path) -> Path:
    """Creates it, or closes one that an earlier release left open."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    return folder


def cache_section(name: str) -> Path:
    root = cache_folder()
    if root.name == "oddfleet" or not root.exists():  # Any other is the user's, and may be meant for many.
        make_private(root)
    return make_private(root / name)


def is_entry(path: Path) -> bool:
    return _ENTRY.fullmatch(path.name) is not None


def code_folder() -> Path:
    return Path.home() / ".oddfleet"


def record_sent_code(folder: Path, code: Mapping[str, bytes]) -> None:
    digests = _sent_digests(folder) | {name: hashlib.sha256(content).hexdigest() for name, content in code.items()}
    write_whole(folder / _SENT, json.dumps(digests))
    (folder / _SENT).chmod(0o600)


def find_entries() -> list[CacheEntry]:
    return [*_cache_entries(), *map(_sent_code, sorted(code_folder().glob(f"*/{_SENT}")))]


def remove(entry: CacheEntry) -> bool:
    """False if a run is writing it just now."""
    with contextlib.ExitStack() as locks:
        for path in entry.paths:
            if path.suffix == ".lock":
                try:
                    fcntl.flock(locks.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return False
        for path in entry.paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    if entry.folder.parent == code_folder():
        parents = {parent for path in entry.paths for parent in path.parents if parent.is_relative_to(entry.folder)}
        for folder in sorted(parents, reverse=True):
            with contextlib.suppress(OSError):  # It holds what a run has written.
                folder.rmdir()
    return True


def _cache_entries() -> Iterator[CacheEntry]:
    for section in sorted(cache_folder().glob("*")):
        if not _SECTION.fullmatch(section.name):
            continue
        entries: dict[str, CacheEntry] = {}
        for path in sorted(section.glob("*")):
            if match := _ENTRY.fullmatch(path.name):
                entries.setdefault(path.stem, CacheEntry(match["kind"], section, [])).paths.append(path)
        yield from entries.values()


def _sent_code(record: Path) -> CacheEntry:
    """Without the files that someone has changed since."""
    paths = []
    for name, digest in _sent_digests(record.parent).items():
        path = record.parent / name
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == digest:
            paths += [path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")]
    return CacheEntry("code", record.parent, [*paths, record])


def _sent_digests(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _SENT).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
