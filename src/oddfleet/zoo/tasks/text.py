"""A language model's rows, from `--data`: their tokenizer and length, their prompts, and an overview of them."""

import itertools
import logging
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oddfleet.zoo.readers.corpus import Corpus, tokenize
from oddfleet.zoo.readers.text import open_text
from oddfleet.zoo.readers.tokenizers import Bytes, Tokenizer, learn_words
from oddfleet.zoo.tasks.hub_tokenizer import HubTokenizer, load_tokenizer
from oddfleet.zoo.tasks.options import TaskOptions
from oddfleet.zoo.tasks.sampling import Sampler, printable
from oddfleet.zoo.tasks.windows import IGNORED, Conversations, Row, Windows, cut_rows, fitting_span

PROMPT_TOKENS = 16
_CANDIDATE_PROMPTS = 30
_SHOWN_PARTS, _SHOWN_CHARACTERS = 8, 400


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    length: int
    train: Windows | Conversations
    held_out: Windows | Conversations
    corpus: Corpus
    held_out_corpus: Corpus | None
    """None if the end of `corpus` is held out."""

    @property
    def has_template(self) -> bool:
        return (
            self.corpus.is_chat
            and isinstance(self.tokenizer, HubTokenizer)
            and bool(self.tokenizer.inner.chat_template)
        )

    def sampler(self, logits: Callable[[Any, Tensor], Tensor], count: int) -> Sampler:
        """For the starts of held-out rows; of conversations, all before the first reply."""
        prompts, stops = [], set()
        for index in range(min(len(self.held_out), max(count, _CANDIDATE_PROMPTS))):
            ids, labels = self.held_out[index]
            first_reply = int((labels != IGNORED).int().argmax())
            prompts.append(ids[: first_reply or PROMPT_TOKENS])
            if first_reply and isinstance(self.tokenizer, HubTokenizer):
                stops |= self.tokenizer.stops_among(labels[labels != IGNORED][-2:].tolist())
        if isinstance(self.held_out, Conversations):
            prompts.sort(key=len)  # Short ones cost least.
        return Sampler(logits, self.tokenizer, prompts[:count], self.length, stops)

    def overview(self, example: Row | None = None) -> str:
        other = self.held_out_corpus
        lines = [
            *self._describe("Training", self.train, self.corpus.name, self.corpus.notes),
            *self._describe(
                "Held out", self.held_out, other.name if other else "its end", other.notes if other else {}
            ),
            "A row, with what is learned in [[double brackets]]:",
            textwrap.indent(self._marked(*(example or self.train[0])), "  "),
        ]
        return "\n".join(lines)

    def _describe(self, title: str, rows: Windows | Conversations, origin: str, notes: dict[str, int]) -> list[str]:
        unit = self.tokenizer.unit
        if isinstance(rows, Conversations):
            notes = notes | {
                "conversations lose their end to --length": rows.cut,
                "conversations dropped, whose first reply lies beyond --length": rows.dropped,
            }
        heading = f"{title}: {len(rows):,} rows of up to {self.length:,} {unit}, from {origin}"
        return [heading, *(f"  {count:,} {phrase}" for phrase, count in notes.items() if count)]

    def _marked(self, ids: Tensor, labels: Tensor) -> str:
        parts = []
        for is_trained, pairs in itertools.groupby(zip(ids.tolist(), labels.tolist(), strict=True), _has_label):
            text = self.tokenizer.decode([label if is_trained else token for token, label in pairs])
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
            parts.append(f"[[{text}]]" if is_trained else text)
        return printable("".join(parts[:_SHOWN_PARTS])) + " …" * (len(parts) > _SHOWN_PARTS)


def _has_label(pair: tuple[int, int]) -> bool:
    return pair[1] != IGNORED


def load_text(options: TaskOptions, tokens: str, *, usual: int, most: int = 2**31, extra: int, overlap: int) -> Text:
    """Without `--length`, that is the `usual` one, or what conversations need, but `most` at most.

    A row takes `extra` more tokens of the text than its length, and shares `overlap` with the next.
    """
    options.refuse("image_size", because="which is a language model")
    logging.getLogger(__name__).info("Reading %s", options.data or "the default text")
    fields = options.text_field, options.records
    without = None if options.all_files else options.eval_data
    source, held_out = open_text(options.data, *fields, strict=not options.all_files, without=without)
    if options.eval_data is not None:
        whole, split = open_text(options.eval_data, *fields, strict=False)
        held_out = split or whole
    tokenizer: Tokenizer = (
        Bytes() if tokens == "bytes" else learn_words(source) if tokens == "words" else load_tokenizer(tokens)
    )
    corpus = tokenize(source, tokenizer)
    other = tokenize(held_out, tokenizer) if held_out else None
    splits = options.overflow == "split"
    if corpus.is_chat and not splits:
        usual = max(usual, fitting_span([corpus, other] if other else [corpus]) - extra)
    length = options.length or min(usual, most)
    return Text(tokenizer, length, *cut_rows(corpus, other, length + extra, overlap, split=splits), corpus, other)
