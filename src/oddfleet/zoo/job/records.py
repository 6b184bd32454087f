"""Copies of a run's settings and figures on every machine, so that the run folder outlives the main rank's."""

import itertools
import os
import warnings
import zlib
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.spec.disk import RUN_FILE
from oddfleet.spec.stored import flush_to_disk, write_whole
from oddfleet.zoo.job.folder import CONFIG, EPOCHS, METRICS, writing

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
        if not (behind := {rank: start for rank, start in starts.items() if start is not None}):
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
