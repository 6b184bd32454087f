"""One rule for the disk: oddfleet replaces or deletes only what the same run wrote.

Three kinds of folder say which run that was: a run folder in `run.json`, a checkpoint in its manifest, and an export in
its record. A file that none of them accounts for is foreign, and is never changed. What a killed save or export left
belongs to nobody, and is cleared. A writer holds a lock on its folder, so that work under way never passes for that.
"""

import contextlib
import fcntl
import functools
import hashlib
import itertools
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.manifest import (
    DRAFT_FILE,
    MANIFEST,
    TENSOR_FILE,
    UNFINISHED,
    USE_ANOTHER,
    Manifest,
    manifest_from_json,
)
from oddfleet.config.units import format_names

RUN_FILE = "run.json"
EXPORT_RECORD = "oddfleet-export.json"
FIGURES = "figures.json"
TRAINER_FILES = (RUN_FILE, "metrics.jsonl", "fleet.json", "plan.json", "timings.json", "report.html")
JOB_FILES = ("config.toml", "epochs.jsonl", "comparison.json", "assets", "checkpoints", "model", "tensorboard", "wandb")
"""What `oddfleet train` adds to a trainer's files."""

# A loader prefers these to an export's own weights, or applies them on top.
_MODEL_FILE = re.compile(r"(adapter_|pytorch_)?model\.(safetensors|bin)(\.index\.json)?|adapter_config\.json")
_STAGE = re.compile(r"\.export-[0-9a-f]{8}")


# ---- Run folders -----------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class FileIdentity:
    """What `run.json` holds. Its version is also that of `metrics.jsonl`."""

    id: str
    launch: str | None = None
    """The launcher's name for the job that began the run, if it has one. The first version's files lack the key."""
    attempt: str = ""
    """Tells the process that began it from those that the launcher starts later."""


def new_run() -> str:
    return secrets.token_hex(8)


def run_in(folder: Path) -> str | None:
    """The run whose folder this is, if it is any's."""
    identity = _identity_in(folder)
    return identity.id if identity else None


def _identity_in(folder: Path) -> FileIdentity | None:
    path = folder / RUN_FILE
    try:
        text = path.read_bytes()
    except OSError:
        return None
    return stored.from_json(FileIdentity, text, "run", 1, str(path)) if text else None


def _present_identity(run: str) -> FileIdentity:
    launch = os.environ.get("TORCHELASTIC_RUN_ID", "")
    if "TORCHELASTIC_ERROR_FILE" in os.environ:
        # torchrun's run id may be used again. But each launch has its own LOGS/attempt_N/RANK/error.json.
        launch = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parent.parent.parent.name
    return FileIdentity(run, launch, f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}-{os.getpid()}")


def check_absent(folder: Path, names: Collection[str], advice: str) -> None:
    """An empty `run.json` is what a kill leaves of a claim."""
    for name in names:
        path = folder / name
        if os.path.lexists(path) and not (name == RUN_FILE and path.lstat().st_size == 0):
            raise Error(f"{folder} already holds {name}, which a run would overwrite. {advice}")


def claim_run_folder(folder: Path, run: str) -> None:
    """From here on, the files that a run writes there are this run's."""
    owner = _identity_in(folder)
    own = _present_identity(run)
    with explained("run", folder):
        if owner is None:
            check_absent(folder, TRAINER_FILES, "Choose another folder.")
            (folder / RUN_FILE).unlink(missing_ok=True)
            with (folder / RUN_FILE).open("x") as file:
                file.write(stored.to_json(own, "run", 1))
        elif owner.id != run and _is_false_start(folder, owner, own):
            stored.write_whole(folder / RUN_FILE, stored.to_json(replace(owner, id=run), "run", 1))
        elif owner.id != run:
            raise Error(
                f"{folder} holds another run. Choose a new folder, or load one of that run's checkpoints before the "
                "first step, to continue it."
            )
    with contextlib.suppress(OSError):
        stored.clear_partials(folder, (*TRAINER_FILES, *JOB_FILES))


def _is_false_start(folder: Path, owner: FileIdentity, own: FileIdentity) -> bool:
    """Whether the launcher has restarted this very job, which had saved nothing there to go on from."""
    if not own.launch or own.launch != owner.launch or own.attempt == owner.attempt:
        return False
    found = (checkpoint_in(path.parent) for depth in ("", "*/", "*/*/") for path in folder.glob(depth + MANIFEST))
    return not any(each and each.run in (owner.id, "") for each in found)


def _run_around(folder: Path) -> str | None:
    """The run of which this is the folder, the `model/` or a step's checkpoint."""
    folder = folder.resolve()
    if folder.name == "model":
        folder = folder.parent
    elif folder.parent.name == "checkpoints" and re.fullmatch(r"step-[0-9]{8,}", folder.name):
        folder = folder.parent.parent
    try:
        return run_in(folder)
    except Error:  # Some other program's file of that name.
        return None


class Log:
    """Figures are worth less than the run: if their disk fails, it warns once and goes on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_failed = False

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                warnings.warn(
                    f"Can't write to {self._path}: {error.strerror or error}. Training goes on, and the records there "
                    "are incomplete until there is room.",
                    stacklevel=3,
                )
            self._has_failed = True


# ---- Checkpoints -----------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class StoredCheckpoint:
    run: str
    """Empty if damage hides it."""
    saved_at: float
    manifest: Manifest | None
    damage: str
    """As far as the manifest and the files' sizes show."""


def checkpoint_in(folder: Path) -> StoredCheckpoint | None:
    """None if the folder holds none, or only what a cut-off save left, or another program's manifest."""
    path = folder / MANIFEST
    text = b""
    try:
        text = path.read_bytes()
        manifest = manifest_from_json(text, str(path))
    except (FileNotFoundError, NotADirectoryError):
        return _without_manifest(folder)
    except (OSError, Error) as error:
        if b"oddfleet-checkpoint" not in text and not _files_like(folder, TENSOR_FILE):
            return None
        # Each key has a line of its own, so these two often survive.
        run = re.search(rb'"run": "([0-9a-f]{16})"', text)
        saved_at = re.search(rb'"saved_at": ([0-9]+\.[0-9]+)[,}]', text)
        when = float(saved_at[1]) if saved_at else path.lstat().st_mtime
        return StoredCheckpoint(run[1].decode() if run else "", when, None, str(error))
    damage = next(filter(None, (file.size_problem(folder) for file in manifest.files)), "")
    return StoredCheckpoint(manifest.run, manifest.saved_at, manifest, damage)


def _without_manifest(folder: Path) -> StoredCheckpoint | None:
    if (folder / UNFINISHED).exists():
        return None
    for path in _files_like(folder, re.compile(r"state-[0-9a-f]{12}\.safetensors")):
        with contextlib.suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "numpy"):
            if (folder / MANIFEST).exists():  # Another process has just ended its save.
                return None
            damage = f"{folder / MANIFEST} is missing from its checkpoint. {USE_ANOTHER}"
            return StoredCheckpoint("", path.stat().st_mtime, None, damage)
    return None


def check_save(folder: Path, run: str, *, overwrite: bool) -> None:
    """Raises unless `run` may commit a checkpoint there."""
    found = checkpoint_in(folder)
    if found is None and ((folder / MANIFEST).exists() or (folder / MANIFEST).is_symlink()):
        raise Error(f"{folder / MANIFEST} belongs to something else, and would be overwritten. Save to another folder.")
    if overwrite:
        return
    advice = "Save to another folder, or pass overwrite=True to replace it."
    if found and found.manifest is None:
        raise Error(f"{folder} holds a checkpoint that can't be read: {found.damage} {advice}")
    if found and found.run != run:
        raise Error(f"{folder} holds a checkpoint of another run. Load it to continue that run. {advice}")
    if _run_around(folder) not in (None, run):
        raise Error(f"{folder} is part of the folder of another run. Save to another folder.")


def clear_drafts(folder: Path) -> None:
    """Remove what saves have written there and no manifest names, unless one is under way."""
    with contextlib.suppress(OSError), locked(folder, alone=True):
        found = checkpoint_in(folder)
        if found and (found.damage or found.manifest is None):  # There is no telling which files would mend it.
            return
        needed = {file.name for file in found.manifest.files} if found and found.manifest else set()
        for path in sorted(_files_like(folder, DRAFT_FILE), key=lambda path: path.name == UNFINISHED):
            if path.name not in needed:
                path.unlink(missing_ok=True)


def remove_checkpoint(folder: Path, run: str) -> None:
    """This run's, or what a cut-off save left. The folder stays if it holds anything else."""
    found = checkpoint_in(folder)
    if found and (found.run != run or found.damage):
        return
    if not found and not _files_like(folder, DRAFT_FILE):
        return
    if found:
        with contextlib.suppress(FileNotFoundError):  # Another rank on this disk came first.
            (folder / MANIFEST).replace(folder / UNFINISHED)  # So that a kill leaves nothing that passes for damaged.
    if _run_around(folder) == run:
        (folder / FIGURES).unlink(missing_ok=True)
        stored.clear_partials(folder, [FIGURES])
    clear_drafts(folder)
    remove_if_empty(folder)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError), locked(folder, alone=True):
        folder.rmdir()


def set_aside(folder: Path) -> Path:
    """Move a damaged checkpoint out of the way of the next save, and return where to."""
    target = _unused(folder, "damaged")
    target.mkdir()
    for path in [*_files_like(folder, TENSOR_FILE), *folder.glob(MANIFEST)]:
        shutil.move(path, target)
    return target


# ---- Exports ---------------------------------------------------------------------------------------------------------


@dataclass(frozen=True)
class ExportRecord:
    run: str
    files: dict[str, str]
    """Each one's SHA-256. One that the user has changed since is the user's."""


@contextlib.contextmanager
def exporting(folder: Path, run: str, names: Collection[str], *, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Gives an empty stage to write to, and the folder that its files will end in. `names` are those known beforehand.

    If anything is in the way, the export goes beside `folder`, and the refusal is raised once it is safe there.
    """
    with explained("weights", folder):
        owner, replaceable = _earlier_export(folder, names)
        refusal_of = functools.partial(_refusal, folder, replaceable, is_allowed=overwrite or owner in (None, run))
        refusal = refusal_of(names)
        target = _unused(folder, run[:8]) if refusal else folder
        target.mkdir(parents=True, exist_ok=True)
        _clear_stages(target, but_for_recorded=True)
        stage = target / f".export-{secrets.token_hex(4)}"
        with locked(target):
            stage.mkdir()
            try:
                yield stage, target
                written = sorted(str(path.relative_to(stage)) for path in stage.rglob("*") if path.is_file())
                if not refusal and (refusal := refusal_of(written)):
                    target = _unused(folder, run[:8])
                record = ExportRecord(run, {name: _sha256(stage / name) for name in written})
                stored.write_whole(stage / EXPORT_RECORD, stored.to_json(record, "export", 1))
            except BaseException:
                shutil.rmtree(stage, ignore_errors=True)
                raise
            _install(stage, target, written, stale=set() if refusal else replaceable - {*written, EXPORT_RECORD})
        _clear_stages(target)
    if refusal:
        raise Error(f"{refusal} Nothing there was changed, and the weights are in {target}.")


def _earlier_export(folder: Path, names: Collection[str]) -> tuple[str | None, set[str]]:
    """The run that has a claim to the folder, if any has, and the files that exports have left there."""
    owner = _run_around(folder)
    record = _record_in(folder)
    if record is None and owner and _is_runs_model(folder.resolve()):
        present = {name for name in names if (folder / name).is_file()}
        return owner, present | {path.name for path in _files_like(folder, _MODEL_FILE)}
    files = _unchanged(folder, record) if record else set()
    owner = record.run if record and files else owner
    for stage in _files_like(folder, _STAGE):  # One that was killed may have moved some of its files in.
        if unfinished := _record_in(stage):
            files |= _unchanged(folder, unfinished)
    return owner, files | ({EXPORT_RECORD} if record else set())


def _is_runs_model(folder: Path) -> bool:
    """With no record, that holds only where `train` keeps the folder, or the first version, which wrote none.

    A script's run folder may have a `model/` of the user's, such as the very base that it trains.
    """
    identity = _identity_in(folder.parent) if folder.name == "model" else None
    is_of_train = all((folder.parent / name).exists() for name in ("config.toml", "assets"))
    return identity is not None and (identity.launch is None or is_of_train)


def _record_in(folder: Path) -> ExportRecord | None:
    try:
        return stored.from_json(ExportRecord, (folder / EXPORT_RECORD).read_bytes(), "export", 1, EXPORT_RECORD)
    except (OSError, Error):
        return None


def _unchanged(folder: Path, record: ExportRecord) -> set[str]:
    inside = folder.resolve()
    return {
        name
        for name, sha256 in record.files.items()
        if inside in (path := inside / name).parents and path.resolve() == path
        if path.is_file() and _sha256(path) == sha256
    }


def _refusal(folder: Path, replaceable: Collection[str], names: Collection[str], *, is_allowed: bool) -> str:
    """Why files of these names can't go there, or nothing."""
    if os.path.lexists(folder) and not folder.is_dir():
        return f"{folder} is no folder. Choose another."
    if folder.is_dir() and not os.access(folder, os.W_OK | os.X_OK):
        return f"You may not write to {folder}. Choose another."
    taken = {name for name in (*names, EXPORT_RECORD) if os.path.lexists(folder / name)}
    taken |= {path.name for path in _files_like(folder, _MODEL_FILE)}
    for parent in {parent for name in names for parent in Path(name).parents[:-1]}:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            taken.add(str(parent))
    if foreign := sorted(taken.difference(replaceable)):
        return f"{folder} holds {format_names(foreign)}, which this run did not write. Move that, or choose another."
    if not is_allowed:
        return f"{folder} is another run's. Replace its export with overwrite=True or --overwrite."
    return ""


def _install(stage: Path, target: Path, names: Collection[str], stale: Collection[str]) -> None:
    """The record moves last. Until then, the old one and the stage's account for every file between them."""
    for name in stale:
        (target / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (target / parent).rmdir()
    for name in (*names, EXPORT_RECORD):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(stage / name, target / name)
    shutil.rmtree(stage)


def _clear_stages(folder: Path, *, but_for_recorded: bool = False) -> None:
    """One with a record may account for files in the folder, until another export has replaced those."""
    with contextlib.suppress(OSError), locked(folder, alone=True):
        for stage in _files_like(folder, _STAGE):
            if not (but_for_recorded and (stage / EXPORT_RECORD).exists()):
                shutil.rmtree(stage)


# ---- For all three ---------------------------------------------------------------------------------------------------


@contextlib.contextmanager
def locked(folder: Path, *, alone: bool = False) -> Iterator[None]:
    """Writers share the lock. To have it `alone` raises `BlockingIOError` while there is one. A kill ends it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise
        except OSError:  # Some network file systems have no locks on folders.
            pass
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing isn't enough if a data worker has forked meanwhile.
        os.close(descriptor)


@contextlib.contextmanager
def explained(what: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"The {what} could not be written to {folder}: {error.strerror or error}. What was saved before is "
            "untouched. Make room, or choose another folder."
        ) from error


def _files_like(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))
    except OSError:
        return []


def _unused(folder: Path, label: str) -> Path:
    """A free name beside the folder."""
    folder = folder.resolve() if folder.name in ("", "..") else folder
    names = (f"{folder.name}.{label}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
    return next(folder.with_name(name) for name in names if not os.path.lexists(folder.with_name(name)))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
