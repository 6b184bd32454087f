"""Streams a text file as the same characters, however it was saved.

UTF-8, UTF-16 and UTF-32 are told apart, byte-order marks are dropped, and every line ends in a line feed.
Older encodings cannot be told from one another, so they are refused.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.files import open_bytes

CHUNK_CHARACTERS = 2**16
_MARKS = {  # UTF-32's first mark begins with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]")


def detect_encoding(path: Path) -> str | None:
    """The encoding that the file's start shows, or None for a binary file."""
    with open_bytes(path) as file:
        start = file.read(2**14)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if b"\0" not in start:
        is_text = len(_CONTROL.findall(start.decode("latin-1"))) <= len(start) / 20
        return "utf-8" if is_text and not start.startswith(b"%PDF-") else None
    if _is_utf8_with_stray_nuls(start):
        return "utf-8"
    blanks = {}
    for encoding in _MARKS.values():
        try:
            text = codecs.getincrementaldecoder(encoding)().decode(start)
        except UnicodeDecodeError:
            continue
        if not _CONTROL.search(text):
            blanks[encoding] = text.count(" ") + text.count("\n")
    # In the wrong byte order UTF-16 still decodes, but to no spaces or line ends.
    return max(blanks, key=blanks.__getitem__) if any(blanks.values()) else None


def _is_utf8_with_stray_nuls(start: bytes) -> bool:
    """Such a file would decode as UTF-16 too, into nonsense. As UTF-8 it is refused, with the line."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return False
    blanks = text.count(" ") + text.count("\n")  # In UTF-16, each would come with a NUL.
    return text.count("\0") < blanks / 2 and not _CONTROL.search(text.replace("\0", ""))


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text in parts of bounded size, however long its lines are."""
    return _read(path, lambda file: file.read(CHUNK_CHARACTERS))


def read_lines(path: Path) -> Iterator[str]:
    return _read(path, lambda file: file.readline())


def _read(path: Path, take: Callable[[TextIO], str]) -> Iterator[str]:
    encoding = detect_encoding(path)
    if encoding is None:
        raise Error(
            f"{path} is a binary file, not text. Give plain text, JSON Lines or CSV; "
            "for images, choose an image model such as resnet20."
        )
    # Both handlers turn a bad byte into a lone surrogate, whose line can then be named.
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    line = 1
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, errors) as file:
        try:
            while text := take(file):
                _check(text, path, line, encoding)
                line += text.count("\n")
                yield text.replace("\ufeff", "").replace("\x1a", "")  # Joining files leaves these marks inside.
        except UnicodeDecodeError as error:
            raise Error(f"{path} is not whole {encoding.upper()}: {error.reason}. Save it again as UTF-8.") from error


def _check(text: str, path: Path, first_line: int, encoding: str) -> None:
    if (position := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, position)
        raise Error(f"{path}, line {line}: a NUL byte, so the file is binary or damaged. Give a text file.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise Error(
            f"{path}, line {line}: the text is not valid {encoding.upper()}. Save the file as UTF-8; "
            "from Windows' Western encoding, `iconv -f cp1252 -t utf-8` converts it."
        ) from None
