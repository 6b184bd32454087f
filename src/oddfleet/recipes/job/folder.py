"""The job's files in a run folder, and the claim that keeps two runs out of one folder. The main rank's alone."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from oddfleet.config.errors import Error
from oddfleet.config.settings import parse_sync
from oddfleet.config.stored import clear_partials, write_whole
from oddfleet.system import disk
from oddfleet.system.disk import checkpoint_in

CONFIG = "config.toml"
EPOCHS = "epochs.jsonl"
COMPARISON = "comparison.json"
ASSETS = "assets"
CHECKPOINTS = "checkpoints"
MODEL = "model"
TENSORBOARD = "tensorboard"
METRICS = "metrics.jsonl"
_LONGEST_NAME = 80


def check_unused(folder: Path, *, but_for_checkpoints: bool = False) -> None:
    """A machine may hold second copies of the run's checkpoints, and nothing else of it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise Error(f"Can't write a run to {folder}: {nearest} is no folder that you may write to. Choose another.")
    if (folder / CONFIG).exists():
        raise Error(f"{folder} already holds a run's {CONFIG}. Continue it with --resume, or choose another --out.")
    names = [name for name in (*disk.TRAINER_FILES, *disk.JOB_FILES) if name != CHECKPOINTS or not but_for_checkpoints]
    disk.check_absent(folder, names, "Choose another --out.")


def make_fresh(model: str) -> Path:
    name = re.sub(r"[^\w.-]", "-", Path(model).name) + time.strftime("-%Y%m%d-%H%M%S")
    numbers = itertools.count(2)
    folder = Path("runs", name)
    with writing(folder):
        folder.parent.mkdir(exist_ok=True)
        while True:
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = Path("runs", f"{name}-{next(numbers)}")


def folder_of(comparison: Path, sync: str) -> Path:
    """That of one run. It follows from the sync alone, so a comparison may resume with more syncs, or fewer."""
    text = str(parse_sync(sync)).replace(":", "-")
    name = re.sub(r"[^\w.,=-]", "_", text)[:_LONGEST_NAME]
    return comparison / (name if name == text else f"{name}-{zlib.crc32(text.encode()):08x}")


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system ends the claim when its process dies, so a killed run leaves nothing to clear away."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("a")
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other says that the file system has no locks.
                raise Error(f"A run is still going on in {folder}. Stop it first, or choose another --out.") from None
        yield


def start_over(folder: Path) -> None:
    """Forget the steps of a run that ended before its first checkpoint."""
    if (folder / MODEL).exists():
        raise Error(f"The run in {folder} has finished, and its checkpoints are gone. Start another in a new folder.")
    with writing(folder):
        (folder / METRICS).unlink(missing_ok=True)


def keep_epochs(folder: Path, count: int) -> None:
    """Drop the lines of epochs that ended after the checkpoint, and one that was cut short."""
    path = folder / EPOCHS
    if path.exists():
        lines = re.findall(r'^(\{"epoch": ([0-9]+),.*\}\n)', path.read_text(encoding="utf-8"), re.MULTILINE)
        replace_log(path, "".join(line for line, epoch in lines if int(epoch) <= count))


def add_epoch(folder: Path, line: str) -> None:
    with disk.Log(folder).writing(), (folder / EPOCHS).open("ab", buffering=0) as file:
        start = file.tell()
        content = f"{line}\n".encode()
        if file.write(content) < len(content):  # Half a line would spoil the next.
            file.truncate(start)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def replace_log(path: Path, text: str) -> None:
    with disk.Log(path.parent).writing():
        _replace(path, text)


def replace_text(path: Path, text: str) -> None:
    with writing(path.parent):
        _replace(path, text)


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partials(path.parent, [path.name])
    write_whole(path, text)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"Can't write to {folder}: {error.strerror or error}. Make room, or choose another.") from error


def checkpoint_at(folder: Path, step: int) -> Path:
    return folder / CHECKPOINTS / f"step-{step:08}"


def step_of(name: str) -> int | None:
    """None for a folder that the user has named."""
    match = re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,})", name)
    return int(match[1]) if match else None


def names_like(checkpoint: Path) -> str:
    """A shell pattern for it and its like, which no folder that the user has named matches."""
    return re.sub(r"[0-9]", "[0-9]", checkpoint.name)


def run_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.resolve().parent
    return parent.parent if parent.name == CHECKPOINTS else None


def saved_steps(folder: Path) -> list[int]:
    """Those whose save was completed on this machine, oldest first. They may have been damaged since."""
    names = (path.name for path in (folder / CHECKPOINTS).glob("step-*") if checkpoint_in(path))
    return sorted(step for name in names if (step := step_of(name)) is not None)
