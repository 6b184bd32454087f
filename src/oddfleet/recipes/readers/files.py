"""Finding the files that a path stands for, telling training files from held-out ones, and opening them."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from charset_normalizer import from_bytes

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names

TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("validation", "valid", "val", "dev", "eval", "evaluation", "holdout", "test", "testing", "t10k")
"""In order of preference, so that a test set stays unseen where there is a validation set."""

_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(TRAINING_NAMES + HELD_OUT_NAMES)})(?=set|data|[^a-z]|$)")
# What a split's name may hold besides, and still mean nothing else: endings, a shard's number, and a few words.
_FILLER = re.compile(r"(\.[a-z]\w*)+$|-\d+-of-\d+.*|data|sets?|split|images|part|[\W\d_]")
_LIKE_HELD_OUT = re.compile("test|tst|val|dev|h[eo]ld.?out", re.IGNORECASE)
_STRAY = re.compile(
    r"\..*|~\$.*|.*~|thumbs\.db|desktop\.ini|__macosx|__pycache__|(readme|licen[cs]e)(\.(md|txt|rst|html))?"
    r"|dataset_(dict|infos?)\.json",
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
    real = folder.resolve()
    if real in above:  # A link back up the tree.
        return
    for child in sorted(folder.iterdir()):
        if _STRAY.fullmatch(child.name) or (child.name == "state.json" and any(folder.glob("*.arrow"))):
            continue
        if child.is_dir():
            yield from _walk(child, above | {real})
        elif child.is_file():
            yield child


def _words(name: str) -> str:
    return re.sub(r"h[eo]ld.?out", "holdout", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def split_of(name: str) -> str | None:
    """The one split that the name of a file or folder mentions."""
    found = set(_SPLIT.findall(_words(name)))
    return found.pop() if len(found) == 1 else None


def split_files(files: Sequence[Path], folder: Path, *, strict: bool = True) -> tuple[list[Path], list[Path]]:
    """Training and held-out files. If their names leave that unclear, they are refused, or else all train.

    A name clearly means a held-out split if it says nothing else, as `test.txt`, or if it differs from another file's
    only in the split, as `wiki.test.tokens` does from `wiki.train.tokens`. `test-results.txt` may be just a note,
    unless another name has the word `train`.
    """
    paths = {file: file.relative_to(folder).parts or ("",) for file in files}
    named = {file: [part for part in parts if split_of(part)] or [parts[0]] for file, parts in paths.items()}
    # The outermost name counts, unless nothing would then be held out, as with `training_data/test.txt`.
    level = -1 if strict and all(split_of(names[0]) not in HELD_OUT_NAMES for names in named.values()) else 0
    splits: dict[str | None, list[Path]] = {}
    entries: dict[str, tuple[str | None, str]] = {}
    for file, names in named.items():
        name = names[level]
        splits.setdefault(split_of(name), []).append(file)
        entries[name] = split_of(name), _FILLER.sub("", _SPLIT.sub("-", _words(name)))
    others = {"", *(rest for split, rest in entries.values() if split not in HELD_OUT_NAMES)}
    are_clear = [rest in others for split, rest in entries.values() if split in HELD_OUT_NAMES]
    training = [file for name in TRAINING_NAMES for file in splits.get(name, [])]
    all_named = bool(training) and None not in splits
    if all_named and all(are_clear):
        return training, next((splits[name] for name in HELD_OUT_NAMES if name in splits), [])
    are_twins = any("test" in name and name.replace("test", "train") in entries for name in entries)
    is_hinted = are_twins or ("train" in splits and any(_LIKE_HELD_OUT.search(name) for name in entries))
    if strict and (all_named or any(are_clear) or is_hinted):
        found = format_names(sorted(entries, key=lambda name: entries[name][0] not in HELD_OUT_NAMES))
        raise Error(
            f"{folder} holds {found}, and it is unclear what to train on. Give the training data as --data and the "
            "held-out data as --eval-data, or add --all-files to train on all of it."
        )
    return list(files), []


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


# Streams a text file as the same characters, in any Unicode encoding and with any line ends.
#
# Older encodings are refused: they can only be guessed, and a wrong guess would train on garbled text without a word.

CHUNK_CHARACTERS = 2**16
MOST_RECORD_CHARACTERS = 100_000_000
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_detect = partial(from_bytes, cp_isolation=_UNICODE, threshold=1, steps=1, preemptive_behaviour=False)
_LINE = re.compile(r".*+\n|.+")
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def read_start(path: Path) -> tuple[str, str | None]:
    """The file's encoding, and its first few pages, which are None if it is binary."""
    with open_bytes(path) as file:
        start = file.read(2**14)
    # One of the two samples ends between characters of UTF-16.
    matches = chain.from_iterable(map(_detect, (start, start[:-2])))
    # Most bytes decode as UTF-16, but to no blanks.
    encoding = next((each.encoding for each in matches if each.bom or re.search("[ \n]", str(each))), "utf_8")
    text = start.decode(encoding, "replace").lstrip("\ufeff")
    is_binary = len(_CONTROL.findall(text)) > len(text) / 20 or text.startswith("%PDF-")
    return encoding, None if is_binary else text


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text in parts of bounded size, however long its lines are."""
    return _read(path, lambda file: file.read(CHUNK_CHARACTERS))


def read_lines(path: Path) -> Iterator[str]:
    """Many are checked at once, which is several times faster than one by one."""
    blocks = _read(path, lambda file: file.read(CHUNK_CHARACTERS) + file.readline(MOST_RECORD_CHARACTERS + 1))
    return chain.from_iterable(map(_LINE.findall, blocks))


def too_large(where: str) -> Error:
    return Error(f"{where}: a record may have at most {MOST_RECORD_CHARACTERS:,} characters. Split or remove this one.")


def _read(path: Path, take: Callable[[TextIO], str]) -> Iterator[str]:
    encoding, start = read_start(path)
    if start is None:
        raise Error(
            f"{path} is a binary file, or damaged text. Give plain text, JSON, CSV, Parquet or Arrow; "
            "for images, choose an image model such as resnet20."
        )
    line = 1
    name = encoding.upper().replace("_", "-")
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape") as file:
        try:
            while text := take(file):
                if len(text) > MOST_RECORD_CHARACTERS:
                    line += text.count("\n", 0, CHUNK_CHARACTERS)
                    raise too_large(f"{path}, line {line}")
                text.encode()  # A bad byte has become a lone surrogate, whose line can so be named.
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise Error(f"{path}, line {line}: a NUL byte, so the file is binary or damaged. Give a text file.")
                line += text.count("\n")
                yield text.replace("\ufeff", "").replace("\x1a", "")  # Joining files leaves these marks inside.
        except UnicodeDecodeError as error:
            raise Error(f"{path} is not whole {name}: {error.reason}. Save it again as UTF-8.") from None
        except UnicodeEncodeError as error:
            line += text.count("\n", 0, error.start)
            raise Error(
                f"{path}, line {line}: the text is not valid {name}. Save the file as UTF-8; "
                "from Windows' Western encoding, `iconv -f cp1252 -t utf-8` converts it."
            ) from None
