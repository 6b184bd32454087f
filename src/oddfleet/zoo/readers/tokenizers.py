"""What a tokenizer is to oddfleet, and the two built-in ones: by bytes and by words."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from oddfleet.zoo.readers.cache import cached, digest
from oddfleet.zoo.readers.records import REPLIER, Chat
from oddfleet.zoo.readers.text import Passage, Source

Ids = NDArray[np.integer[Any]]
Dialogue = tuple[Ids, NDArray[np.bool_]]
"""A conversation's tokens, and for each whether it is part of a reply."""

UNKNOWN, LINE_END = "<unk>", "<eos>"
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


def learn_words(source: Source) -> Words:
    """The source's commonest words, from the cache if they have been counted before."""
    _, words = cached("words", source.key, lambda _: _commonest_words(source))
    return Words(tuple(words))


def _commonest_words(source: Source) -> list[str]:
    counts: Counter[str] = Counter()
    for part in source.read(Counter()):
        text = part.text if isinstance(part, Passage) else "".join(passage.text for passage, _ in _plain_chat(part))
        counts.update([word for word in text.split() if len(word) <= MOST_WORD_CHARACTERS])
        if len(counts) > MOST_COUNTED_WORDS:  # Forgetting the rarest bounds the memory, whatever the corpus.
            counts = Counter(dict(counts.most_common(MOST_COUNTED_WORDS // 2)))
    commonest = [word for word, _ in counts.most_common(MOST_WORDS)]
    return list(dict.fromkeys([UNKNOWN, LINE_END, *commonest]))[:MOST_WORDS]
