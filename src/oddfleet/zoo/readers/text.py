"""Turns what `--data` names into streams of documents, for training and held out."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers import hub
from oddfleet.zoo.readers.cache import digest, fingerprint
from oddfleet.zoo.readers.decoding import CHUNK_CHARACTERS, detect_encoding, read_chunks
from oddfleet.zoo.readers.files import list_files, split_files
from oddfleet.zoo.readers.jsonl import read_jsonl
from oddfleet.zoo.readers.records import Chat, find_field, parse_record
from oddfleet.zoo.readers.table import read_column

RECORD_READERS: dict[str, Callable[[Path, str], Iterator[str | Chat]]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_jsonl,
    ".csv": read_column,
    ".tsv": read_column,
}


@dataclass(frozen=True)
class Passage:
    """A part of a document, short enough to tokenise at once, and cut between words if it has any."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Source:
    name: str
    key: str
    """It changes whenever what `read` yields does."""
    read: Callable[[], Iterator[Passage | Chat]]


def open_text(data: str | None, field: str = "text") -> tuple[Source, Source | None]:
    """The training text, and the held-out text if the data has a split for it. None is Python's own help topics."""
    if data is None:
        return _python_topics(), None
    if data.startswith(hub.PREFIX):
        training, held_out = hub.open_splits(data)
        return _from_split(data, training, field), None if held_out is None else _from_split(data, held_out, field)
    path = Path(data).expanduser()
    training, held_out = split_files(_text_files(path), path)
    return _from_files(data, training, field), _from_files(data, held_out, field) if held_out else None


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


def _documents(records: Iterable[str | Chat]) -> Iterator[Passage | Chat]:
    for record in records:
        yield from [record] if isinstance(record, Chat) else passages([record])


def _python_topics() -> Source:
    from pydoc_data.topics import topics

    # Topics quote one another at length, which would put training text among the held-out text.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs)
    return Source("Python's help topics", digest(text), lambda: passages([text]))


def _from_split(name: str, split: Any, field: str) -> Source:
    def read() -> Iterator[Passage | Chat]:
        columns = [column for wanted in ("messages", field) if (column := find_field(split.column_names, wanted))]
        rows = (split.select_columns(list(set(columns))) if columns else split).with_format(None)
        return _documents(parse_record(row, field, f"{name}, row {number}") for number, row in enumerate(rows, 1))

    return Source(name, digest([hub.split_fingerprint(split), field]), read)


def _text_files(path: Path) -> list[Path]:
    files = list_files(path)
    if not path.is_dir():
        return files
    texts = [file for file in files if detect_encoding(file)]
    if not texts:
        raise Error(f"{path} holds no text files. If it holds images, choose an image model such as resnet20.")
    if binary := sorted(set(files) - set(texts)):
        logging.getLogger(__name__).warning("Skipped %d binary file(s), such as %s.", len(binary), binary[0])
    return texts


def _from_files(name: str, files: Sequence[Path], field: str) -> Source:
    return Source(name, digest([fingerprint(files), field]), partial(_read_files, files, field))


def _read_files(files: Sequence[Path], field: str) -> Iterator[Passage | Chat]:
    for file in files:
        reader = RECORD_READERS.get(Path(file.name.lower().removesuffix(".gz")).suffix)
        yield from _documents(reader(file, field)) if reader else passages(read_chunks(file))
