"""Finding the files that a path stands for, telling training files from held-out ones, and opening them."""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from oddfleet.spec.errors import Error

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("validation", "valid", "val", "dev", "eval", "test", "testing", "t10k")
"""In order of preference, so that a test set stays unseen where there is a validation set."""

_STRAY = re.compile(
    r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx|__pycache__|(readme|licen[cs]e)(\.(md|txt|rst|html))?",
    re.IGNORECASE,
)


def list_files(path: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth, without those that systems and editors leave behind."""
    try:
        if path.is_file():
            return [path]
        if path.is_dir():
            return list(_walk(path, above=frozenset()))
    except OSError as error:
        raise Error(f"Cannot read {error.filename}: {error.strerror}.") from error
    if path.exists():
        raise Error(f"{path} is a pipe or a device. Save the data to a file, and give that.")
    raise Error(f"There is no file or folder {path}. Check the path, or write hf:NAME for a Hugging Face data set.")


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    for child in sorted(folder.iterdir()):
        if _STRAY.fullmatch(child.name):
            continue
        if child.is_dir():
            yield from _walk(child, above | {real})
        elif child.is_file():
            yield child


def split_files(files: Sequence[Path], folder: Path) -> tuple[list[Path], list[Path]]:
    """Training and held-out files, if the folder's entries are all named for a split; else all files, and none."""
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        words = re.split(r"[\W_]+", file.relative_to(folder).parts[0].lower()) if file != folder else []
        split = next((name for name in (*TRAINING_NAMES, *HELD_OUT_NAMES) if name in words), None)
        splits.setdefault(split, []).append(file)
    training = [file for name in TRAINING_NAMES for file in splits.get(name, [])]
    if None in splits or not training:
        return list(files), []
    return training, next((splits[name] for name in HELD_OUT_NAMES if name in splits), [])


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, unpacked if it is gzipped."""
    try:
        with path.open("rb") as file:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise Error(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
