"""Tokenises a text once, as a stream, into the cache. Memory use does not depend on the text's size."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached
from oddfleet.zoo.readers.records import REPLIER, Chat
from oddfleet.zoo.readers.text import Passage, Source
from oddfleet.zoo.readers.tokenizers import Ids, Tokenizer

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


def tokenize(source: Source, tokenizer: Tokenizer) -> Corpus:
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<").str
    folder, notes = cached("tokens", [source.key, tokenizer.key], lambda draft: _write(source, tokenizer, dtype, draft))
    chats, replies = (Mapped(folder / name, "<i8", (2,)) for name in ("chats", "replies"))
    return Corpus(source.name, Mapped(folder / "tokens", dtype), chats, replies, notes)


def _write(source: Source, tokenizer: Tokenizer, dtype: str, folder: Path) -> Counter[str]:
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
    source: Source, tokenizer: Tokenizer, notes: Counter[str]
) -> Iterator[tuple[Ids, NDArray[np.bool_] | None]]:
    """Each conversation, with the marks of its replies; or plain text in batches, on which tokenizers are faster."""
    batch: list[Passage] = []
    characters, chat, has_reply = 0, None, False
    for part in source.read(notes):
        if not isinstance(part, Chat):
            if characters >= BATCH_CHARACTERS:
                yield np.concatenate(tokenizer.encode(batch)), None
                batch, characters = [], 0
            batch.append(part)
            characters += len(part.text)
        elif part.trained:
            chat, has_reply = part, True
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
