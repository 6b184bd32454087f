"""Streams a text file as the same characters, in any Unicode encoding and with any line ends.

Older encodings are refused: they can only be guessed, and a wrong guess would train on garbled text without a word.
"""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.files import open_bytes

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
    line, name = 1, encoding.upper().replace("_", "-")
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
