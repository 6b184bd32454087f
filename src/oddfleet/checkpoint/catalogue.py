"""The checkpoints inside a folder, across all machines: which are complete, which is newest, and which may go."""

import contextlib
import fnmatch
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from oddfleet.checkpoint.folder import read_manifest
from oddfleet.comm.group import Group
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import DRAFT_FILE, MANIFEST


class Found(NamedTuple):
    saved_at: float
    steps: int
    name: str
    """Inside the folder. Empty for the folder itself."""
    run: str


def find_checkpoints(group: Group, folder: Path, pattern: str = "*") -> list[Found]:
    """Those that some rank has complete, oldest first, of the run that saved last. The folder itself may be one."""
    mine = {path.name: path for path in _inside(folder, pattern)} | {"": folder}
    found = _pooled(group, [each for name, path in mine.items() if (each := _complete(name, path))])
    return _newest_of_each_name([each for each in found if each.run == found[-1].run])


def prune_checkpoints(group: Group, run: str, folder: Path, keep: int, pattern: str, spare: Collection[str]) -> None:
    """Remove the run's but for the newest `keep` and the names in `spare`, and what cut-off saves left."""
    paths = [path for path in _inside(folder, pattern) if not path.is_symlink()]
    mine = [each for path in paths if (each := _complete(path.name, path)) and each.run == run]
    staying = {each.name for each in _newest_of_each_name(_pooled(group, mine))[-keep:]}.union(spare)
    old = {each.name for each in mine} - staying
    try:
        for path in paths:
            if path.name in old:
                _remove(path)
            elif not (path / MANIFEST).exists():
                _remove_draft(path)
    except OSError as error:
        raise Error(f"An old checkpoint could not be removed from {folder}: {error}. Remove it yourself.") from error
    group.exchange("the end")


def _inside(folder: Path, pattern: str) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, pattern) and path.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise Error(f"{folder} can't be searched for checkpoints: {error.strerror}. Choose another.") from error


def _complete(name: str, path: Path) -> Found | None:
    """By the files' sizes. Loading checks their contents."""
    with contextlib.suppress(Error, OSError):
        if (path / MANIFEST).exists():
            manifest = read_manifest(path)
            if all((path / file.name).stat().st_size == file.size_bytes for file in manifest.files):
                return Found(manifest.saved_at, manifest.steps, name, manifest.run)
    return None


def _pooled(group: Group, mine: list[Found]) -> list[Found]:
    return sorted({Found(*each) for listed in group.exchange("the checkpoints", mine) for each in listed})


def _newest_of_each_name(found: list[Found]) -> list[Found]:
    return sorted({each.name: each for each in found}.values())


def _remove(path: Path) -> None:
    """Of the ranks that share a disk, the one that unlinks the manifest removes the rest."""
    with contextlib.suppress(FileNotFoundError):
        (path / MANIFEST).unlink()  # First, so that a kill leaves nothing that passes for complete.
        shutil.rmtree(path, ignore_errors=True)


def _remove_draft(path: Path) -> None:
    with contextlib.suppress(OSError):  # Another rank came first, or the folder holds other files too.
        if files := [file for file in path.iterdir() if DRAFT_FILE.fullmatch(file.name)]:
            for file in files:
                file.unlink(missing_ok=True)
            path.rmdir()
