"""Turns what `--data` names into streams of documents or conversations, for training and held out."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from oddfleet.spec.errors import Error
from oddfleet.spec.text import format_names
from oddfleet.zoo.readers import hub
from oddfleet.zoo.readers.cache import digest, fingerprint
from oddfleet.zoo.readers.decoding import CHUNK_CHARACTERS, read_chunks, read_start
from oddfleet.zoo.readers.files import list_files, split_files
from oddfleet.zoo.readers.formats import ARROW_SUFFIXES, Records, arrow_records, choose_reader
from oddfleet.zoo.readers.records import Chat, Fields

_MEDIA = ("Image", "Audio", "Video", "Pdf")  # Reading a row would decode them.


class Passage(NamedTuple):
    """A part of a document, short enough to tokenise at once, and cut between words if it has any."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Source:
    name: str
    key: str
    """It changes whenever what `read` yields does."""
    read: Callable[[Counter[str]], Iterator[Passage | Chat]]
    """It counts what it finds and skips, under phrases for the user."""


def open_text(
    data: str | None, field: str = "text", kind: str | None = None, *, strict: bool = True, without: str | None = None
) -> tuple[Source, Source | None]:
    """The training text, and the held-out text if the data has a split for it. None is Python's own help topics.

    If `strict`, unclear splits are refused. A folder is read `without` the files of that path.
    """
    if data is None:
        return _python_topics(), None
    if data.startswith(hub.PREFIX):
        training, held_out = hub.open_splits(data, strict=strict)
        source = partial(_from_split, data)
    else:
        path = Path(data).expanduser()
        training, held_out = split_files(_text_files(path, without), path, strict=strict)
        source = partial(_from_files, path)
    return source(training, Fields(field, kind, strict)), source(held_out, Fields(field, kind)) if held_out else None


def passages(chunks: Iterable[str]) -> Iterator[Passage]:
    """One document's passages; none if it is blank."""
    text, is_first = "", True
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_CHARACTERS):
            text += chunk[start : start + CHUNK_CHARACTERS]
            while len(text) > CHUNK_CHARACTERS:
                cut = _last_word_end(text[:CHUNK_CHARACTERS])
                yield Passage(text[:cut], is_first, is_last=False)
                text, is_first = text[cut:], False
    if text.strip() or not is_first:
        yield Passage(text, is_first, is_last=True)


def _last_word_end(text: str) -> int:
    """Tokenizers join a space to the word after it, so a cut before the space changes no token."""
    for blank in " \n\t":
        if cut := len(text[: max(text.rfind(blank), 0)].rstrip()):
            return cut
    return len(text)


def _documents(records: Records, fields: Fields, notes: Counter[str]) -> Iterator[Passage | Chat]:
    for where, record in records:
        kind, content = fields.parse(record, where)
        notes[f"records of the kind `{kind}`" if content else "blank records skipped"] += 1
        if kind == "text" and "instruction" in record:
            notes["records also have an `instruction`: to learn only their replies, add --records alpaca"] += 1
        if isinstance(content, Chat):
            yield content
        elif len(content) > CHUNK_CHARACTERS:
            yield from passages([content])
        elif content:
            yield Passage(content, True, True)


def _python_topics() -> Source:
    from pydoc_data.topics import topics

    # Topics quote one another at length, which would put training text among the held-out text.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs)
    return Source("Python's help topics", digest(text), lambda notes: passages([text]))


def _from_split(name: str, split: Any, fields: Fields) -> Source:
    def read(notes: Counter[str]) -> Iterator[Passage | Chat]:
        media = [column for column, feature in split.features.items() if getattr(feature, "_type", "") in _MEDIA]
        return _documents(arrow_records(name, split.remove_columns(media).with_format(None)), fields, notes)

    key = digest([hub.split_fingerprint(split), fields.key])
    return Source(f"{name} ({split.split})" if split.split else name, key, read)


def _text_files(path: Path, without: str | None) -> list[Path]:
    files = list_files(path)
    if not path.is_dir():
        return files
    if without:
        held_out = Path(without).expanduser().resolve()
        files = [file for file in files if not file.resolve().is_relative_to(held_out)] or files
    texts = [file for file in files if file.suffix.lower() in ARROW_SUFFIXES or read_start(file)[1] is not None]
    if not texts:
        raise Error(f"{path} holds no text files. If it holds images, choose an image model such as resnet20.")
    if binary := sorted(set(files) - set(texts)):
        logging.getLogger(__name__).warning("Skipped %d binary file(s), such as %s.", len(binary), binary[0])
    return texts


def _from_files(path: Path, files: Sequence[Path], fields: Fields) -> Source:
    def read(notes: Counter[str]) -> Iterator[Passage | Chat]:
        for file in files:
            if reader := choose_reader(file, read_start(file)[1] or "", fields):
                yield from _documents(reader(file, fields), fields, notes)
            else:
                notes["file(s) of plain text"] += 1
                yield from passages(read_chunks(file))

    name = f"{path} ({format_names(str(file.relative_to(path)) for file in files)})" if path.is_dir() else str(path)
    return Source(name, digest([fingerprint(files), fields.key]), read)
