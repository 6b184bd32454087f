"""Taking a run up again, from the newest checkpoint that any machine has."""

import hashlib
import itertools
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, MismatchError, PeerError
from oddfleet.config.stored import flush_to_disk, write_whole
from oddfleet.engine.trainer import Trainer
from oddfleet.recipes.job import folder as files
from oddfleet.recipes.job.events import JobProgress
from oddfleet.recipes.job.folder import (
    CONFIG,
    EPOCHS,
    METRICS,
    checkpoint_at,
    names_like,
    saved_steps,
    step_of,
    writing,
)
from oddfleet.recipes.readers.cache import cached, fingerprint
from oddfleet.recipes.readers.files import list_files
from oddfleet.system import disk
from oddfleet.system.disk import RUN_FILE, checkpoint_in

# Copies of a run's settings and figures on every machine, so that the run folder outlives the main rank's.

_BLOCK_BYTES = 1 << 16


def speaks_for_machine() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def copy_records(group: Group, folder: Path, source: int = 0) -> None:
    """Make every machine's files like those of the rank `source`. Only what follows a common beginning travels."""
    names = (CONFIG, RUN_FILE, METRICS, EPOCHS)  # Each is of use only with those before it.
    takes_part = group.rank == source or speaks_for_machine()
    with writing(folder):
        own = {name: (folder / name).read_bytes() for name in names if takes_part and (folder / name).is_file()}
    sums = group.exchange("the records", {name: _sums(own[name]) for name in own} if takes_part else None)
    problem = ""
    for name in sums[source]:
        wanted = sums[source][name]
        starts = {
            rank: _first_difference(wanted, theirs.get(name)) for rank, theirs in enumerate(sums) if theirs is not None
        }
        behind = {rank: start for rank, start in starts.items() if start is not None}
        if not behind:
            continue
        start = min(behind.values())
        tail = group.exchange_bytes(f"the record {name}", None, own[name][start:] if group.rank == source else b"")
        if group.rank in behind and not problem:
            try:
                _write(folder / name, start, tail[source].body)
            except OSError as error:
                problem = error.strerror or str(error)
    for rank, cause in enumerate(group.exchange("the copied records", problem)):
        if cause and group.rank == 0:
            warnings.warn(
                f"Rank {group.name(rank)} can't keep a copy of the run's records in {folder}: {cause}. Training goes "
                "on without that copy.",
                stacklevel=2,
            )


def _sums(content: bytes) -> list[int]:
    return [zlib.crc32(content[start : start + _BLOCK_BYTES]) for start in range(0, len(content), _BLOCK_BYTES)]


def _first_difference(wanted: list[int], present: list[int] | None) -> int | None:
    if present is None:
        return 0
    pairs = enumerate(itertools.zip_longest(wanted, present))
    block = next((block for block, (one, other) in pairs if one != other), None)
    # The last block may be short, so a longer file is cut inside it.
    return None if block is None else min(block, max(len(wanted) - 1, 0)) * _BLOCK_BYTES


def _write(path: Path, start: int, tail: bytes) -> None:
    """Machines that share a disk may do this at once, and a kill leaves at least the old beginning."""
    if not start:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, tail)
        return
    with path.open("r+b") as file:
        file.seek(start)
        file.write(tail)
        file.truncate()
        flush_to_disk(file.fileno())


# Which run a folder holds, and which data a run trains on. Machines compare both before anything is written.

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


def find_saved_steps(group: Group, trainer: Trainer, folder: Path, elastic: bool) -> list[int]:
    """Those of the run's checkpoints, oldest first. The main rank's folder is then fit to go on from the last."""
    if run := next(filter(None, group.exchange("the run", run_held_by(folder))), None):
        trainer._continue_run(run)
    # Loading refuses a damaged one by name. An elastic run, which nobody watches, rather takes the one before.
    if elastic:
        found = trainer.checkpoints(folder / files.CHECKPOINTS, "step-*[0-9]")
        saved = sorted(step for path in found if (step := step_of(path.name)) is not None)
    else:
        saved = sorted({step for steps in group.exchange("the checkpoints", saved_steps(folder)) for step in steps})
    if elastic and saved:
        copy_records(group, folder, source=_keepers(group, folder, saved[-1])[0])
    if group.rank == 0 and not saved:
        files.start_over(folder)
    group.exchange("the start")
    return saved


def resume(trainer: Trainer, folder: Path, saved: list[int], data: str, *, relabelled: bool = False) -> dict[str, Any]:
    """Returns the checkpoint's `extra`. The same data may give other rows if it is `relabelled`."""
    checkpoint = checkpoint_at(folder, saved[-1])
    try:
        extra = trainer.load(checkpoint)
    except Error as error:
        if isinstance(error, PeerError) or len(saved) == 1:
            raise
        raise Error(f"{error}\nTo resume from step {saved[-2]}, move {checkpoint} away.") from error
    if not isinstance(extra, dict) or extra.get("version") != JobProgress.version:
        raise Error(f"{checkpoint} was not saved by this version of `oddfleet train`. Resume with what saved it.")
    if relabelled and not has_checksum(extra["data"]) and not is_same_data(extra["data"], data):
        warnings.warn(
            "The conversations give other rows than when this run began: either they have changed, or only their "
            "replies, which now come from the chat template's marks. The run goes on with these.",
            stacklevel=2,
        )
    elif not is_same_data(extra["data"], data):
        raise Error(
            f"The run in {folder} was trained on other data: {extra['data']}, where now there are {data}. Give --data "
            "the same data, or start a new run in another folder."
        )
    # This removes no checkpoint, only what a kill has left. A finished run would have no later save to do that.
    trainer.prune(checkpoint.parent, len(saved), pattern=names_like(checkpoint))
    return extra | {"data": data}


def restore_second_copy(group: Group, trainer: Trainer, folder: Path, progress: JobProgress) -> None:
    """Of the checkpoint just loaded, if a lost machine took one along."""
    if len(_keepers(group, folder, trainer.steps)) < min(2, sum(group.exchange("the machines", speaks_for_machine()))):
        trainer.save(checkpoint_at(folder, trainer.steps), progress.to_extra(), background=True)


def _keepers(group: Group, folder: Path, step: int) -> list[int]:
    """A rank of each machine that has that checkpoint."""
    found = checkpoint_in(checkpoint_at(folder, step)) if speaks_for_machine() else None
    answers = group.exchange("the keepers", found is not None and not found.damage)
    return [rank for rank, has_it in enumerate(answers) if has_it]
