"""Which run a folder holds, and which data a run trains on. Machines compare both before anything is written."""

import hashlib
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.spec import disk
from oddfleet.spec.errors import Error, MismatchError
from oddfleet.zoo.job.checkpoints import checkpoint_at, saved_steps
from oddfleet.zoo.job.folder import CONFIG, EPOCHS
from oddfleet.zoo.readers.cache import cached, fingerprint
from oddfleet.zoo.readers.files import list_files

_WITH_FILES = ", from files with SHA-256 "


def run_held_by(folder: Path) -> str | None:
    """A machine that only keeps second copies has no `run.json`."""
    checkpoints = (disk.checkpoint_in(checkpoint_at(folder, step)) for step in reversed(saved_steps(folder)))
    return disk.run_in(folder) or next((each.run for each in checkpoints if each and each.run), None)


def require_one_run(group: Group, folder: Path) -> None:
    """Of a folder to resume. The run is the first machine's, since that has been in it longest."""
    if own := run_held_by(folder):
        runs = [own]
    else:  # A comparison is known by its runs.
        runs = [run for config in folder.glob(f"*/{CONFIG}") if (run := run_held_by(config.parent))]
    if disk.run_in(folder) is None:
        disk.check_absent(folder, (*disk.TRAINER_FILES, EPOCHS), f"It has no {disk.RUN_FILE}. Choose another --out.")
    # A run that ended before its first step has left only its settings, which begin with their version.
    if not runs and (folder / CONFIG).is_file() and not (folder / CONFIG).read_bytes().startswith(b"version = "):
        raise Error(f"{folder} already holds {CONFIG}, which no run wrote. Choose another --out.")

    reports = group.exchange("the runs in the folders", runs)
    first = next((rank for rank, theirs in enumerate(reports) if theirs), 0)
    if odd := [rank for rank, theirs in enumerate(reports) if theirs and set(theirs).isdisjoint(reports[first])]:
        raise MismatchError(
            f"{folder} holds another run on rank {group.name(odd[0])} than on rank {group.name(first)}. Move it away "
            "there, or choose another --out.",
            odd,
        )


def describe_data(sample: str, data: str | None) -> str:
    """What a checkpoint notes of the data: the checksum of a sample of its rows, and that of all its files."""
    checksum = files_checksum(data)
    return f"{sample}{_WITH_FILES}{checksum}" if checksum else sample


def has_checksum(description: str) -> bool:
    return _WITH_FILES in description


def is_same_data(stored: str, present: str) -> bool:
    """Where either has no checksum of files, the samples decide."""
    if has_checksum(stored) and has_checksum(present):
        return stored == present
    return stored.partition(_WITH_FILES)[0] == present.partition(_WITH_FILES)[0]


def files_checksum(data: str | None) -> str:
    """Of the files' whole contents, and their names inside a folder. Empty for data from the hub."""
    root = Path(data.removeprefix("hf:").partition(":")[0] if data.startswith("hf:") else data) if data else None
    if root is None or not (root := root.expanduser()).exists():
        return ""
    # The datasets library leaves its own results beside a saved data set.
    files = [path for path in list_files(root) if not path.match("cache-*.arrow")]
    names = [path.relative_to(root).as_posix() for path in files]

    def hash_files(_: Path) -> str:
        whole = hashlib.sha256()
        for name, path in zip(names, files, strict=True):
            with path.open("rb") as file:
                whole.update(ascii(name).encode() + hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest()[:16]

    return str(cached("checksum", [names, fingerprint(files)], hash_files)[1])
