"""Turns what `--data` names into streams of documents or conversations, for training and held out."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.recipes.readers import hub
from oddfleet.recipes.readers.cache import Mapped, cached, digest, fingerprint
from oddfleet.recipes.readers.files import CHUNK_CHARACTERS, list_files, read_chunks, read_start, split_files
from oddfleet.recipes.readers.formats import (
    ARROW_SUFFIXES,
    REPLIER,
    Chat,
    Fields,
    Records,
    arrow_records,
    choose_reader,
)

_MEDIA = ("Image", "Audio", "Video", "Pdf")  # Reading a row would decode them.


class Passage(NamedTuple):
    """A part of a document, short enough to tokenise at once, and cut between words if it has any."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class TextSource:
    name: str
    key: str
    """It changes whenever what `read` yields does."""
    read: Callable[[Counter[str]], Iterator[Passage | Chat]]
    """It counts what it finds and skips, under phrases for the user."""


def open_text(
    data: str | None, field: str = "text", kind: str | None = None, *, strict: bool = True, without: str | None = None
) -> tuple[TextSource, TextSource | None]:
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
    text = ""
    is_first = True
    for chunk in chunks:
        for start in range(0, len(chunk), CHUNK_CHARACTERS):
            text += chunk[start : start + CHUNK_CHARACTERS]
            while len(text) > CHUNK_CHARACTERS:
                cut = _last_word_end(text[:CHUNK_CHARACTERS])
                yield Passage(text[:cut], is_first, is_last=False)
                text = text[cut:]
                is_first = False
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


def _python_topics() -> TextSource:
    from pydoc_data.topics import topics

    # Topics quote one another at length, which would put training text among the held-out text.
    paragraphs = dict.fromkeys(paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    text = "\n\n".join(paragraphs)
    return TextSource("Python's help topics", digest(text), lambda notes: passages([text]))


def _from_split(name: str, split: Any, fields: Fields) -> TextSource:
    def read(notes: Counter[str]) -> Iterator[Passage | Chat]:
        media = [column for column, feature in split.features.items() if getattr(feature, "_type", "") in _MEDIA]
        return _documents(arrow_records(name, split.remove_columns(media).with_format(None)), fields, notes)

    key = digest([hub.split_fingerprint(split), fields.key])
    return TextSource(f"{name} ({split.split})" if split.split else name, key, read)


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


def _from_files(path: Path, files: Sequence[Path], fields: Fields) -> TextSource:
    def read(notes: Counter[str]) -> Iterator[Passage | Chat]:
        for file in files:
            if reader := choose_reader(file, read_start(file)[1] or "", fields):
                yield from _documents(reader(file, fields), fields, notes)
            else:
                notes["file(s) of plain text"] += 1
                yield from passages(read_chunks(file))

    name = f"{path} ({format_names(str(file.relative_to(path)) for file in files)})" if path.is_dir() else str(path)
    return TextSource(name, digest([fingerprint(files), fields.key]), read)


# Tokenises a text once, as a stream, into the cache. Memory use does not depend on the text's size.

# What a tokenizer is to oddfleet, and the two built-in ones: by bytes and by words.

Ids = NDArray[np.integer[Any]]
Dialogue = tuple[Ids, NDArray[np.bool_]]
"""A conversation's tokens, and for each whether it is part of a reply."""

UNKNOWN = "<unk>"
LINE_END = "<eos>"
MOST_WORDS = 50_000
MOST_COUNTED_WORDS = 500_000
MOST_WORD_CHARACTERS = 100


class Tokenizer(Protocol):
    unit: ClassVar[str]
    """What its tokens are called: bytes, words or tokens."""

    @property
    def size(self) -> int: ...

    @property
    def key(self) -> str:
        """It changes whenever the tokens of some text would."""

    def encode(self, passages: Sequence[Passage]) -> list[Ids]: ...

    def encode_chat(self, chat: Chat, notes: Counter[str]) -> list[Dialogue]:
        """More than one if earlier replies look different once the conversation has gone on."""
        passages, are_trained = zip(*_plain_chat(chat), strict=True)
        ids = self.encode(passages)
        return [(np.concatenate(ids), np.repeat(are_trained, [len(part) for part in ids]))]

    def decode(self, ids: Sequence[int]) -> str: ...

    def save(self, folder: Path) -> None:
        """Writes what a user of the exported weights needs to get the same tokens. Bytes need nothing."""
        return


def _plain_chat(chat: Chat) -> Iterator[tuple[Passage, bool]]:
    """Each message as its role and a colon on one line, then its content. A reply ends as a document does."""
    tools = f"tools:\n{json.dumps(chat.options['tools'], ensure_ascii=False)}\n" if "tools" in chat.options else ""
    for index, message in enumerate(chat.messages):
        lines = [f"<think>{message['reasoning_content']}</think>"] if "reasoning_content" in message else []
        lines += [message["content"]] if message["content"] else []
        lines += [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        yield Passage(f"{'' if index else tools}{message['role']}:\n", is_first=not index, is_last=False), False
        yield Passage("\n".join(lines) + "\n", False, is_last=message["role"] == REPLIER), index in chat.trained


def _with_line_end(passage: Passage) -> str:
    return passage.text + "\n" if passage.is_last and not passage.text.endswith("\n") else passage.text


@dataclass(frozen=True)
class Bytes(Tokenizer):
    """A token is a byte of UTF-8, and a document ends with a line feed."""

    unit = key = "bytes"
    size = 256

    def encode(self, passages: Sequence[Passage]) -> list[Ids]:
        return [np.frombuffer(_with_line_end(passage).encode(), np.uint8) for passage in passages]

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


@dataclass(frozen=True)
class Words(Tokenizer):
    """A token is what stands between blanks, or the end of a line: the convention of WikiText and Penn Treebank."""

    words: tuple[str, ...]
    """UNKNOWN is the first."""
    unit = "words"

    @property
    def size(self) -> int:
        return len(self.words)

    @property
    def key(self) -> str:
        return digest(self.words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def encode(self, passages: Sequence[Passage]) -> list[Ids]:
        find = self._ids.get
        texts = (_with_line_end(passage).replace("\n", f" {LINE_END} ") for passage in passages)
        return [np.array([find(word, 0) for word in text.split()], np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join("\n" if self.words[index] == LINE_END else f"{self.words[index]} " for index in ids)

    def save(self, folder: Path) -> None:
        (folder / "words.json").write_text(json.dumps({"version": 1, "words": self.words}))


def learn_words(source: TextSource) -> Words:
    """The source's commonest words, from the cache if they have been counted before."""
    _, words = cached("words", source.key, lambda _: _commonest_words(source))
    return Words(tuple(words))


def _commonest_words(source: TextSource) -> list[str]:
    counts: Counter[str] = Counter()
    for part in source.read(Counter()):
        text = part.text if isinstance(part, Passage) else "".join(passage.text for passage, _ in _plain_chat(part))
        counts.update([word for word in text.split() if len(word) <= MOST_WORD_CHARACTERS])
        if len(counts) > MOST_COUNTED_WORDS:  # Forgetting the rarest bounds the memory, whatever the corpus.
            counts = Counter(dict(counts.most_common(MOST_COUNTED_WORDS // 2)))
    commonest = [word for word, _ in counts.most_common(MOST_WORDS)]
    return list(dict.fromkeys([UNKNOWN, LINE_END, *commonest]))[:MOST_WORDS]


BATCH_CHARACTERS = 2**18
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: Mapped
    chats: Mapped
    """The start and stop of each conversation among the tokens. Plain text has none."""
    replies: Mapped
    """The start and stop of each reply."""
    notes: dict[str, int]
    """What was found and what was left out, with counts."""

    @property
    def is_chat(self) -> bool:
        return len(self.chats.array) > 0


def tokenize(source: TextSource, tokenizer: Tokenizer) -> Corpus:
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<").str
    folder, notes = cached("tokens", [source.key, tokenizer.key], lambda draft: _write(source, tokenizer, dtype, draft))
    chats, replies = (Mapped(folder / name, "<i8", (2,)) for name in ("chats", "replies"))
    return Corpus(source.name, Mapped(folder / "tokens", dtype), chats, replies, notes)


def _write(source: TextSource, tokenizer: Tokenizer, dtype: str, folder: Path) -> Counter[str]:
    written = 0
    notes: Counter[str] = Counter()
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "chats").open("wb") as chats,
        (folder / "replies").open("wb") as replies,
    ):
        for ids, is_reply in _encode(source, tokenizer, notes):
            _log.info("Tokenising %s: %d %s so far", source.name, written, tokenizer.unit)
            if is_reply is not None:
                is_reply[:1] = False  # Nothing comes before the first token to predict it from.
                edges = np.flatnonzero(is_reply != np.append(is_reply[1:], False)) + 1
                replies.write((written + edges).astype("<i8").tobytes())
                chats.write(np.array([written, written + len(ids)], "<i8").tobytes())
            tokens.write(ids.astype(dtype).tobytes())
            written += len(ids)
    if not written:
        raise Error(f"{source.name} is empty: it holds no text to train on.")
    return notes


def _encode(
    source: TextSource, tokenizer: Tokenizer, notes: Counter[str]
) -> Iterator[tuple[Ids, NDArray[np.bool_] | None]]:
    """Each conversation, with the marks of its replies; or plain text in batches, on which tokenizers are faster."""
    batch: list[Passage] = []
    characters = 0
    chat = None
    has_reply = False
    for part in source.read(notes):
        if not isinstance(part, Chat):
            if characters >= BATCH_CHARACTERS:
                yield np.concatenate(tokenizer.encode(batch)), None
                batch = []
                characters = 0
            batch.append(part)
            characters += len(part.text)
        elif part.trained:
            chat = part
            has_reply = True
            yield from tokenizer.encode_chat(part, notes)
        else:
            chat = part
            notes["conversations dropped, which have no reply to learn"] += 1
        if chat and batch:
            raise Error(f"{source.name} mixes plain text with conversations, such as {chat.where}. Give one kind.")
    if batch:
        yield np.concatenate(tokenizer.encode(batch)), None
    if chat and not has_reply:
        raise Error(f"{chat.where}: no message has the role `{REPLIER}` and a weight, here or before. Add replies.")
