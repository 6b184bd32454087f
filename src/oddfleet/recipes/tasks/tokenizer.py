"""A Hugging Face tokenizer as a `Tokenizer`."""

import hashlib
import importlib.metadata
import importlib.util
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oddfleet.config.errors import Error
from oddfleet.recipes.readers.cache import digest
from oddfleet.recipes.readers.formats import REPLIER, Chat, ChatMessage
from oddfleet.recipes.readers.hub import import_extra
from oddfleet.recipes.readers.text import Dialogue, Ids, Passage, Tokenizer

# Which tokens of a conversation the model is to write, under a tokenizer's chat template.
#
# A template says so itself with `{% generation %}` marks, and TRL has marked versions of the common ones. With any
# other, a reply is what rendering it adds to the conversation before it. The text of a reply is never searched for.

_PLACEHOLDER = "\ue000"  # From Unicode's private area, so no reply begins with it.
_PROBE = Chat(
    [{"role": role, "content": text} for role, text in (("user", "a"), (REPLIER, "placeholder"), ("user", "b"))],
    trained=[1],
    where="A trial conversation",
)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.is_fast:
            raise Error(f"The tokenizer of {tokenizer.name_or_path} cannot locate replies: it has no tokenizer.json.")
        trl = import_extra("trl.chat_template_utils", "A chat template")
        self._tokenizer = tokenizer
        self._special = set(tokenizer.get_added_vocab().values())
        self._rendered_parts = {"user", REPLIER}
        """The roles and fields that the template was seen to write out."""
        try:
            self._template = trl.get_training_chat_template(tokenizer, require_prefix_preservation=False)
            self._has_marks = True
        except ValueError:
            self._template = None
            self._has_marks = False
        # Some templates of models that also see images write out only content that is a list of parts.
        self._wants_parts = False
        if not self._writes_content():
            self._wants_parts = True
            self._wants_parts = self._writes_content()

    def encode(self, chat: Chat, notes: Counter[str]) -> list[Dialogue]:
        dialogues = self._encode(chat)
        for part in self._parts_left_out(chat):
            if part != "reasoning_content":
                raise Error(
                    f"{chat.where}: the chat template of {self._tokenizer.name_or_path} would leave out `{part}`. "
                    "Choose a model whose template has a place for it, or move it into other messages' `content`."
                )
            notes["conversations lose their reasoning, for which the chat template has no place"] += 1
        if len(dialogues) > 1:
            notes["conversations take several rows, since the chat template rewrites earlier replies"] += 1
        # TRL's templates are known to end each reply with its stop token.
        if self._template is None and self._missing_stop is not None:
            return [self._with_stops(*dialogue, self._missing_stop) for dialogue in dialogues]
        return dialogues

    def _writes_content(self) -> bool:
        try:
            return "placeholder" in self._render(_PROBE, _PROBE.messages)
        except Error:
            return False

    def _encode(self, chat: Chat) -> list[Dialogue]:
        return [self._by_marks(chat)] if self._has_marks else list(self._by_growth(chat))

    def _by_marks(self, chat: Chat) -> Dialogue:
        ids, is_reply = self._marked(chat, chat.messages)
        spans = _spans(is_reply)
        if not len(spans):
            raise Error(f"{chat.where}: the chat template marks no token of this conversation as a reply.")
        for index, message in enumerate(chat.messages):
            if message["role"] == REPLIER and index not in chat.trained:
                # Its spans are those that the conversation gains with it.
                before, through = (self._count_spans(chat, stop) for stop in (index, index + 1))
                if before == through or (index + 1 in chat.trained and self._count_spans(chat, index + 2) == through):
                    raise Error(f"{chat.where}: message {index + 1} has no weight, but adjoins a reply. Join the two.")
                for start, stop in spans[before:through]:
                    is_reply[start:stop] = False
        return ids, is_reply

    def _count_spans(self, chat: Chat, messages: int) -> int:
        earlier = chat.messages[:messages]
        has_reply = any(message["role"] == REPLIER for message in earlier)
        return len(_spans(self._marked(chat, earlier)[1])) if has_reply else 0

    def _marked(self, chat: Chat, messages: Sequence[ChatMessage]) -> Dialogue:
        encoded = self._apply(chat, messages, return_dict=True, return_assistant_tokens_mask=True)
        return np.array(encoded["input_ids"], np.int32), np.array(encoded["assistant_masks"], bool)

    def _by_growth(self, chat: Chat) -> Iterator[Dialogue]:
        """A new row begins wherever the template rewrites what came before, so each reply is learned as it is made."""
        text = ""
        spans: list[tuple[int, int]] = []
        for index in chat.trained:
            earlier = chat.messages[:index]
            through = self._render(chat, chat.messages[: index + 1])
            if not through.startswith(text):
                yield self._labelled(text, spans)
                spans = []
            prompt = self._render(chat, earlier, add_generation_prompt=True) if earlier else ""
            if not prompt or not through.startswith(prompt):  # Then the reply begins where another one would differ.
                other = self._render(chat, [*earlier, {"role": REPLIER, "content": _PLACEHOLDER}])
                prompt = commonprefix([other, through])  # noqa: RUF071  These are not paths.
            text = through
            spans.append((len(prompt), len(through)))
        whole = self._render(chat, chat.messages)
        yield self._labelled(whole if whole.startswith(text) else text, spans)

    def _labelled(self, text: str, spans: Sequence[tuple[int, int]]) -> Dialogue:
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        is_reply = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0)
        return np.array(encoded["input_ids"], np.int32), is_reply

    @cached_property
    def _missing_stop(self) -> int | None:
        """Where a reply ends with its own last word: the token that opens the next turn, or else the end token."""
        ((ids, is_reply),) = self._encode(_PROBE)
        end = _spans(is_reply)[-1, 1]
        reply = self._tokenizer.decode(ids[is_reply]).rstrip()
        last_word = self._tokenizer.decode(self._tokenizer.encode("placeholder", add_special_tokens=False)).strip()
        if not reply.endswith(last_word):
            return None
        stop = self._next_special(ids, end)
        return self._tokenizer.eos_token_id if stop is None else int(ids[stop])

    def _next_special(self, ids: NDArray[Any], start: int) -> int | None:
        """The place of the next token that is not blank, if it is a special one."""
        place = next((i for i in range(start, len(ids)) if self._tokenizer.decode(ids[i : i + 1]).strip()), None)
        return place if place is not None and ids[place] in self._special else None

    def _with_stops(self, ids: NDArray[Any], is_reply: NDArray[np.bool_], stop: int) -> Dialogue:
        for _, end in _spans(is_reply)[::-1]:
            place = self._next_special(ids, end)
            if place is not None:
                is_reply[end : place + 1] = True
            else:
                ids = np.insert(ids, end, stop)
                is_reply = np.insert(is_reply, end, True)
        return ids, is_reply

    def _parts_left_out(self, chat: Chat) -> Iterator[str]:
        """Templates skip what they don't know without a word. A part is left out if changing it changes nothing."""
        fields = {name for message in chat.messages for name in message} & {"tool_calls", "reasoning_content"}
        roles = {message["role"] for message in chat.messages}
        for part in sorted((fields | roles) - self._rendered_parts):
            changed = [{name: value for name, value in each.items() if name != part} for each in chat.messages]
            changed = [each | {"content": _PLACEHOLDER} if each["role"] == part else each for each in changed]
            try:
                is_left_out = self._render(chat, changed) == self._render(chat, chat.messages)
            except Error:
                is_left_out = False
            if is_left_out:
                yield part
            else:
                self._rendered_parts.add(part)

    def _render(self, chat: Chat, messages: Sequence[ChatMessage], **options: bool) -> str:
        return str(self._apply(chat, messages, tokenize=False, **options))

    def _apply(self, chat: Chat, messages: Sequence[ChatMessage], **options: bool) -> Any:
        # Templates read reasoning under either name.
        named = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
        if self._wants_parts:
            named = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in named]
        try:
            return self._tokenizer.apply_chat_template(
                named, chat_template=self._template, tokenizer_kwargs={"verbose": False}, **chat.options, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Error(f"{chat.where}: the tokenizer's chat template refuses this conversation: {error}") from error


def _spans(is_reply: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The start and stop of each run of True."""
    return np.flatnonzero(np.diff(is_reply, prepend=False, append=False)).reshape(-1, 2)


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
