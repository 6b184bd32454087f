"""A Hugging Face tokenizer as a `Tokenizer`, with the replies found in what its chat template renders."""

import hashlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import digest
from oddfleet.zoo.readers.hub import import_extra
from oddfleet.zoo.readers.records import REPLIER, Chat
from oddfleet.zoo.readers.text import Passage
from oddfleet.zoo.readers.tokenizers import Dialogue, Ids, encode_plain_chat


@dataclass(frozen=True)
class HubTokenizer:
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
            return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files])

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        start = self.inner.bos_token_id
        uses_start = start is not None and self.inner("a")["input_ids"][:1] == [start]
        ends = [token for token in (self.inner.eos_token_id, self.inner.sep_token_id) if token is not None]
        return [start] if uses_start else [], ends[:1]

    def encode(self, passages: Sequence[Passage]) -> list[Ids]:
        start, end = self._ends
        encoded = self._tokenize([passage.text for passage in passages])["input_ids"]
        return [
            np.array(start * passage.is_first + ids + end * passage.is_last, np.int32)
            for passage, ids in zip(passages, encoded, strict=True)
        ]

    def encode_chat(self, chat: Chat) -> Dialogue:
        if not self.inner.chat_template:
            return encode_plain_chat(self, chat)
        if not self.inner.is_fast:
            raise Error(f"The tokenizer of {self.inner.name_or_path} cannot locate replies: it has no tokenizer.json.")
        text = self._render(chat, len(chat.messages))
        encoded = self._tokenize(text, return_offsets_mapping=True)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        is_reply = np.zeros(len(starts), bool)
        for index, message in enumerate(chat.messages):
            if message["role"] == REPLIER:
                start, stop = self._find_reply(chat, index, text)
                is_reply |= (stops > start) & (starts < stop)
        return np.array(encoded["input_ids"], np.int32), is_reply

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.inner.decode(ids))

    def save(self, folder: Path) -> None:
        self.inner.save_pretrained(folder)

    def _tokenize(self, text: str | list[str], **options: bool) -> Any:
        return self.inner(text, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _render(self, chat: Chat, messages: int, *, prompt: bool = False) -> str:
        try:
            return str(
                self.inner.apply_chat_template(chat.messages[:messages], tokenize=False, add_generation_prompt=prompt)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Error(f"{chat.where}: the tokenizer's chat template refuses this conversation: {error}") from error

    def _find_reply(self, chat: Chat, index: int, text: str) -> tuple[int, int]:
        """The characters that the model would have to write: from its prompt to the end of its turn."""
        prompt = self._render(chat, index, prompt=True) if index else ""
        through = self._render(chat, index + 1)
        if prompt and through.startswith(prompt) and text.startswith(through):
            return len(prompt), len(through)
        # Some templates render the last turn differently, or drop the reasoning of earlier ones.
        reply = chat.messages[index]["content"].rpartition("</think>")[2].strip()
        start = text.find(reply, len(commonprefix([text, prompt])))  # noqa: RUF071  These are not paths.
        if start < 0:
            raise Error(
                f"{chat.where}: the chat template rewrites message {index + 1}, so the reply cannot be labelled. "
                "Render the conversations yourself, into a `text` field."
            )
        stop = start + len(reply)
        after = text[stop:].lstrip()
        closing = next((token for token in self.inner.get_added_vocab() if after.startswith(token)), None)
        return start, len(text) - len(after) + len(closing) if closing else stop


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
