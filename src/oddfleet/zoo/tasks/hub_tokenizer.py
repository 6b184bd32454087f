"""A Hugging Face tokenizer as a `Tokenizer`."""

import hashlib
import importlib.metadata
import importlib.util
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import digest
from oddfleet.zoo.readers.hub import import_extra
from oddfleet.zoo.readers.records import Chat
from oddfleet.zoo.readers.text import Passage
from oddfleet.zoo.readers.tokenizers import Dialogue, Ids, Tokenizer
from oddfleet.zoo.tasks.chat_template import ChatTemplate

MOST_CHAT_CHARACTERS = 4_000_000  # A tokenizer takes a conversation whole, and needs over 100 bytes a character.


@dataclass(frozen=True)
class HubTokenizer(Tokenizer):
    """A document starts with the start token, if the tokenizer uses one, and ends with its end token or separator."""

    inner: Any
    unit = "tokens"

    @property
    def size(self) -> int:
        return len(self.inner)

    @cached_property
    def key(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
            hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
        # Another release of TRL may mark the same template differently.
        return digest([hashes, self.inner.chat_template and _version_of_trl()])

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        start = self.inner.bos_token_id
        uses_start = start is not None and self.inner("a")["input_ids"][:1] == [start]
        ends = [token for token in (self.inner.eos_token_id, self.inner.sep_token_id) if token is not None]
        return [start] if uses_start else [], ends[:1]

    def encode(self, passages: Sequence[Passage]) -> list[Ids]:
        start, end = self._ends
        texts = [passage.text for passage in passages]
        encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        return [
            np.array(start * passage.is_first + ids + end * passage.is_last, np.int32)
            for passage, ids in zip(passages, encoded, strict=True)
        ]

    def encode_chat(self, chat: Chat, notes: Counter[str]) -> list[Dialogue]:
        if sum(len(message["content"]) for message in chat.messages) > MOST_CHAT_CHARACTERS:
            raise Error(f"{chat.where}: a conversation may have at most {MOST_CHAT_CHARACTERS:,} characters. Cut it.")
        if not self.inner.chat_template:
            return super().encode_chat(chat, notes)
        return self._template.encode(chat, notes)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.inner)

    def stops_among(self, ids: Sequence[int]) -> set[int]:
        """Given the last tokens of a reply, those with which the model may end one."""
        return {*self._ends[1], *(set(ids) & set(self.inner.added_tokens_decoder))}

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(ids))

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)


def _version_of_trl() -> str | None:
    return importlib.metadata.version("trl") if importlib.util.find_spec("trl") else None


def load_tokenizer(name: str) -> HubTokenizer:
    transformers = import_extra("transformers", f"The tokenizer of {name}")
    fix = "Give --tokens bytes, words, or the hub name or folder of a tokenizer."
    try:
        inner = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, with no common base.
        raise Error(f"Cannot load a tokenizer from {name}: {error}\n{fix}") from error
    # Where the files are missing, transformers builds a tokenizer that knows only its special tokens.
    if len(inner) <= len(inner.all_special_ids):
        raise Error(f"{name} has no tokenizer files. {fix}")
    return HubTokenizer(inner)
