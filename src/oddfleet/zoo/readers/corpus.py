"""Tokenises a text once, as a stream, into the cache. Memory use does not depend on the text's size."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached
from oddfleet.zoo.readers.records import REPLIER, Chat
from oddfleet.zoo.readers.text import Passage, Source
from oddfleet.zoo.readers.tokenizers import Tokenizer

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
    key = [source.key, tokenizer.key, "with notes"]
    folder, notes = cached("tokens", key, lambda draft: _write(source, tokenizer, dtype, draft))
    return Corpus(
        source.name,
        Mapped(folder / "tokens", dtype),
        Mapped(folder / "chats", "<i8", (2,)),
        Mapped(folder / "replies", "<i8", (2,)),
        notes,
    )


def _write(source: Source, tokenizer: Tokenizer, dtype: str, folder: Path) -> Counter[str]:
    written = 0
    notes: Counter[str] = Counter()
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "chats").open("wb") as chats,
        (folder / "replies").open("wb") as replies,
    ):
        for part in _batched(_of_one_kind(source, notes)):
            _log.info("Tokenising %s: %d %s so far", source.name, written, tokenizer.unit)
            if not isinstance(part, Chat):
                ids = np.concatenate(tokenizer.encode(part))
                tokens.write(ids.astype(dtype).tobytes())
                written += len(ids)
                continue
            for ids, is_reply in tokenizer.encode_chat(part, notes):
                is_reply[:1] = False  # Nothing comes before the first token to predict it from.
                edges = np.flatnonzero(np.diff(is_reply, prepend=False, append=False))
                replies.write((written + edges).astype("<i8").tobytes())
                chats.write(np.array([written, written + len(ids)], "<i8").tobytes())
                tokens.write(ids.astype(dtype).tobytes())
                written += len(ids)
    if not written:
        raise Error(f"{source.name} is empty: it holds no text to train on.")
    return notes


def _of_one_kind(source: Source, notes: Counter[str]) -> Iterator[Passage | Chat]:
    chat, has_text, has_reply = None, False, False
    for part in source.read(notes):
        if isinstance(part, Chat):
            chat, has_reply = part, has_reply or bool(part.trained)
        else:
            has_text = True
        if chat and has_text:
            raise Error(f"{source.name} mixes plain text with conversations, such as {chat.where}. Give one kind.")
        if has_text or (chat and chat.trained):
            yield part
        else:
            notes["conversations dropped, which have no reply to learn"] += 1
    if chat and not has_reply:
        raise Error(f"{chat.where}: no message has the role `{REPLIER}` and a weight, here or before. Add replies.")


def _batched(parts: Iterable[Passage | Chat]) -> Iterator[list[Passage] | Chat]:
    """Tokenizers are much faster on many passages at once."""
    batch: list[Passage] = []
    characters = 0
    for part in parts:
        if isinstance(part, Chat):
            yield part
            continue
        batch.append(part)
        characters += len(part.text)
        if characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
