"""Tokenises a text once, as a stream, into the cache. Memory use does not depend on the text's size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped, cached
from oddfleet.zoo.readers.records import Chat
from oddfleet.zoo.readers.text import Passage, Source
from oddfleet.zoo.readers.tokenizers import Tokenizer

BATCH_CHARACTERS = 2**18


@dataclass(frozen=True)
class Corpus:
    name: str
    tokens: Mapped
    chats: Mapped
    """The start and stop of each conversation among the tokens. Plain text has none."""
    replies: Mapped
    """The start and stop of each reply."""

    @property
    def is_chat(self) -> bool:
        return len(self.chats.array) > 0


def tokenize(source: Source, tokenizer: Tokenizer) -> Corpus:
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<").str
    folder, _ = cached("tokens", [source.key, tokenizer.key], lambda draft: _write(source, tokenizer, dtype, draft))
    return Corpus(
        source.name,
        Mapped(folder / "tokens", dtype),
        Mapped(folder / "chats", "<i8", (2,)),
        Mapped(folder / "replies", "<i8", (2,)),
    )


def _write(source: Source, tokenizer: Tokenizer, dtype: str, folder: Path) -> None:
    written = 0
    with (
        (folder / "tokens").open("wb") as tokens,
        (folder / "chats").open("wb") as chats,
        (folder / "replies").open("wb") as replies,
    ):
        for part in _batched(_of_one_kind(source)):
            if isinstance(part, Chat):
                ids, is_reply = tokenizer.encode_chat(part)
                is_reply[:1] = False  # Nothing comes before the first token to predict it from.
                edges = np.flatnonzero(np.diff(is_reply, prepend=False, append=False))
                replies.write((written + edges).astype("<i8").tobytes())
                chats.write(np.array([written, written + len(ids)], "<i8").tobytes())
            else:
                ids = np.concatenate(tokenizer.encode(part))
            tokens.write(ids.astype(dtype).tobytes())
            written += len(ids)
    if not written:
        raise Error(f"{source.name} is empty: it holds no text to train on.")


def _of_one_kind(source: Source) -> Iterator[Passage | Chat]:
    chat, has_text = None, False
    for part in source.read():
        if isinstance(part, Chat):
            chat = part
        else:
            has_text = True
        if chat and has_text:
            raise Error(f"{source.name} mixes plain text with conversations, such as {chat.where}. Give one kind.")
        yield part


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
