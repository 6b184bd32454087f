"""A language model's rows, from `--data`: their tokenizer and length, their prompts, and an overview of them."""

import itertools
import logging
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from oddfleet.config.errors import Error
from oddfleet.data.loss import DefaultLoss, Loss, LossFunction
from oddfleet.nn import Routing
from oddfleet.nn.moe import is_fused
from oddfleet.recipes.models.language import LSTM, MoEGPT
from oddfleet.recipes.readers.cache import Mapped
from oddfleet.recipes.readers.text import Bytes, Corpus, Tokenizer, learn_words, open_text, tokenize
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.recipes.tasks.task import Predict
from oddfleet.recipes.tasks.tokenizer import HubTokenizer, load_tokenizer

# Cuts a tokenised corpus into rows, and holds some out.
#
# A row is a pair: its tokens, and as labels the same tokens, with IGNORED where one is not to be predicted. Models
# that predict the next token get rows that overlap by one, so that each token is predicted exactly once.

IGNORED = -100
HELD_OUT_FRACTION = 0.05
MOST_HELD_OUT_TOKENS = 2**18
MOST_HELD_OUT_CHATS = 1000
USUAL_CHAT_TOKENS, MOST_CHAT_TOKENS = 2048, 8192

Row = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Windows:
    """Consecutive rows of `span` tokens from `start` to `stop`. The last may be shorter."""

    tokens: Mapped
    start: int
    stop: int
    span: int
    overlap: int

    @property
    def mean_span(self) -> float:
        return self.span

    @property
    def whole_rows(self) -> int:
        return (self.stop - self.start - self.overlap) // (self.span - self.overlap)

    def __len__(self) -> int:
        return len(range(self.start, self.stop - self.overlap, self.span - self.overlap))

    def __getitem__(self, index: int) -> Row:
        first = self.start + range(len(self))[index] * (self.span - self.overlap)
        ids = _read(self.tokens, first, min(first + self.span, self.stop))
        return ids, ids


@dataclass(frozen=True)
class Streams:
    """The text as `batch_size` streams side by side: row r of each batch continues row r of the one before."""

    windows: Windows
    batch_size: int

    def __len__(self) -> int:
        return self.windows.whole_rows // self.batch_size * self.batch_size

    def __getitem__(self, index: int) -> Row:
        batch, stream = divmod(range(len(self))[index], self.batch_size)
        return self.windows[stream * (len(self) // self.batch_size) + batch]


@dataclass(frozen=True)
class Conversations:
    """Each conversation starts a row. Only replies are labelled."""

    corpus: Corpus
    bounds: NDArray[np.int64]
    """The start and stop of each row."""
    cut: int = 0
    dropped: int = 0
    """How many conversations lost their end, and how many more would have kept no reply."""

    @property
    def mean_span(self) -> float:
        return float(np.diff(self.bounds).mean())

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> Row:
        start, stop = self.bounds[index]
        ids = _read(self.corpus.tokens, start, stop)
        edges_passed = np.searchsorted(self.corpus.replies.array.ravel(), np.arange(start, stop), side="right")
        return ids, ids.where(torch.from_numpy(edges_passed % 2 == 1), IGNORED)


def _read(tokens: Mapped, start: int, stop: int) -> Tensor:
    return torch.from_numpy(tokens.array[start:stop].astype(np.int64))


def fitting_span(corpora: Sequence[Corpus]) -> int:
    """One that holds every conversation, but for a few very long ones, which would set the memory for all."""
    lengths = np.concatenate([np.diff(corpus.chats.array).ravel() for corpus in corpora])
    return int(
        min(lengths.max(), max(USUAL_CHAT_TOKENS, np.percentile(lengths, 99, method="higher")), MOST_CHAT_TOKENS)
    )


def cut_rows(
    corpus: Corpus, held_out: Corpus | None, span: int, overlap: int, *, split: bool = False
) -> tuple[Windows | Conversations, Windows | Conversations]:
    """Training and held-out rows. Without a corpus for the latter, they are the end of the training corpus.

    A conversation that is longer than `span` loses its end, or with `split` goes on in more rows.
    """
    train: Windows | Conversations
    rest: Windows | Conversations
    if held_out is not None:
        train = _all_rows(corpus, span, overlap, split)
        rest = _all_rows(held_out, span, overlap, split)
    elif corpus.is_chat:
        chats = corpus.chats.array
        cut = len(chats) - min(max(int(len(chats) * HELD_OUT_FRACTION), 1), MOST_HELD_OUT_CHATS)
        if not cut:
            raise Error(f"{corpus.name} is too short: it has one conversation, and one must be held out. Add more.")
        train = _conversations(corpus, chats[:cut], span, split)
        rest = _conversations(corpus, chats[cut:], span, split)
    else:
        whole = Windows(corpus.tokens, 0, len(corpus.tokens.array), span, overlap)
        cut = whole.stop - min(max(int(whole.stop * HELD_OUT_FRACTION), 2), MOST_HELD_OUT_TOKENS)
        train = replace(whole, stop=cut)
        rest = replace(whole, start=cut)
    if isinstance(train, Windows) and train.whole_rows < 1:
        raise Error(
            f"{corpus.name} is too short: it leaves {max(train.stop, 0)} tokens to train on, and one row takes {span}. "
            "Give more text, or a smaller --length."
        )
    for rows, origin in ((train, corpus), (rest, held_out or corpus)):
        if isinstance(rows, Conversations) and not len(rows):
            raise Error(
                f"In {origin.name}, no reply to {'train on' if rows is train else 'hold out'} begins within the "
                f"{span} tokens of a row. Give a larger --length, or a model that reads more."
            )
        if not len(rows):
            raise Error(f"{origin.name} is too short: it has no token to predict. Give more text.")
    return train, rest


def _all_rows(corpus: Corpus, span: int, overlap: int, split: bool) -> Windows | Conversations:
    if corpus.is_chat:
        return _conversations(corpus, corpus.chats.array, span, split)
    return Windows(corpus.tokens, 0, len(corpus.tokens.array), span, overlap)


def _conversations(corpus: Corpus, chats: NDArray[np.int64], span: int, split: bool) -> Conversations:
    stride = span - 1
    rows = -(-(chats[:, 1] - chats[:, 0] - 1) // stride)
    if not split:
        rows = rows.clip(max=1)
    place_in_chat = np.arange(rows.sum()) - np.repeat(rows.cumsum() - rows, rows)
    starts = np.repeat(chats[:, 0], rows) + place_in_chat * stride
    stops = np.minimum(starts + span, np.repeat(chats[:, 1], rows))
    # A row with nothing to predict has no mean loss, so keep those in which a reply lies past the first token.
    replies = corpus.replies.array
    has_reply = np.searchsorted(replies[:, 0], stops) > np.searchsorted(replies[:, 1], starts + 1, side="right")
    bounds = np.stack([starts, stops], axis=1)[has_reply]
    if split:
        return Conversations(corpus, bounds)
    is_cut = stops < np.repeat(chats[:, 1], rows)
    return Conversations(corpus, bounds, cut=int((is_cut & has_reply).sum()), dropped=len(chats) - len(bounds))


# Lets a language model continue a few prompts, to show what it has learned.

TEMPERATURE = 0.7
LENGTHS = {"bytes": 300, "words": 60, "tokens": 60}
SEPARATOR = "\n\n· · ·\n\n"


@dataclass(frozen=True)
class Sampler:
    logits: Callable[[Any, Tensor], Tensor]
    tokenizer: Tokenizer
    prompts: Sequence[Tensor]
    length: int
    """The most tokens that the model reads at once."""
    stops: Collection[int] = ()
    """The tokens that end a reply. Text without any never ends, so there the prompts share one sample's length."""

    def __call__(self, predict: Predict) -> str | None:
        samples = [self.tokenizer.decode(predict(prompt[None], self.generate)[0].tolist()) for prompt in self.prompts]
        return printable(SEPARATOR.join(samples)) or None

    @torch.no_grad()
    def generate(self, model: Any, ids: Tensor) -> Tensor:
        """Draws from a generator of its own on the CPU, so the text is the same on any rank and device."""
        generator = torch.Generator().manual_seed(0)
        for _ in range(-(-LENGTHS[self.tokenizer.unit] // (1 if self.stops else len(self.prompts)))):
            logits = self.logits(model, ids[:, -self.length :])[:, -1, : self.tokenizer.size]
            odds = (logits.float().cpu() / TEMPERATURE).nan_to_num().softmax(-1)
            token = torch.multinomial(odds, 1, generator=generator)
            ids = torch.cat([ids, token.to(ids.device)], dim=1)
            if int(token) in self.stops:
                break
        return ids


def printable(text: str) -> str:
    """Data and untrained models have control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() or char in "\n\t" else "\ufffd" for char in text)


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
        prompts = []
        stops = set()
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


@dataclass(frozen=True)
class Masked:
    """Rows for masked language models (Devlin et al. 2019).

    15% of the tokens are to be predicted. Of those, 80% are masked, 10% replaced at random and 10% left as they are.
    """

    windows: Windows
    vocabulary: int
    first_id: int
    mask_id: int
    last_id: int
    is_fixed: bool
    """Held-out rows are masked alike every time, so that their losses can be compared."""

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Row:
        ids, _ = self.windows[index]
        generator = torch.Generator().manual_seed(index) if self.is_fixed else None
        chosen = torch.randperm(len(ids), generator=generator) < max(round(0.15 * len(ids)), 1)
        fate = torch.rand(len(ids), generator=generator)
        others = torch.randint(self.vocabulary, ids.shape, generator=generator)
        shown = torch.where(chosen & (fate < 0.9), torch.where(fate < 0.8, self.mask_id, others), ids)
        framed = torch.cat([torch.tensor([self.first_id]), shown, torch.tensor([self.last_id])])
        return framed, F.pad(ids.where(chosen, IGNORED), (1, 1), value=IGNORED)


def loss_of(model: nn.Module) -> LossFunction:
    """That of a preset, whose batches hold `ids` and `targets`."""
    return recurrent_loss if isinstance(model, LSTM) else routed_loss if isinstance(model, MoEGPT) else next_token_loss


def transformers_loss(model: nn.Module) -> LossFunction | None:
    """The trainer's default, and for a mixture of experts their loads too."""
    if not any(map(is_fused, model.modules())):
        return None
    default = DefaultLoss()

    def with_loads(model: nn.Module, batch: Any) -> Loss:
        with Routing(model) as routing:
            loss = default(model, batch)
        return loss._replace(metrics=routing.metrics)

    return with_loads


def next_token_loss(model: Any, batch: Mapping[str, Tensor]) -> Loss:
    return _cross_entropy(model(batch["ids"]), batch["targets"])


def routed_loss(model: Any, batch: Mapping[str, Tensor]) -> Loss:
    """The routers' loss enters the gradient but not the value, which so still gives the perplexity."""
    # What follows a row's last target is padding, and its length depends on which rows a rank has.
    mask = (batch["targets"] != IGNORED).flip(1).cumsum(1).flip(1) > 0
    with Routing(model) as routing:
        logits = model(batch["ids"], mask)
    mean, count, metrics, _ = _cross_entropy(logits, batch["targets"])
    balance = routing.loss
    return Loss(mean + (balance - balance.detach()), count, {**(metrics or {}), **routing.metrics})


def recurrent_loss(model: Any, batch: Any) -> Loss:
    """On `(batch, carry)` it continues from the carry and returns the next; on a bare batch it starts from zero."""
    if isinstance(batch, Mapping):
        return _cross_entropy(model(batch["ids"])[0], batch["targets"])
    rows, carry = batch
    logits, state = model(rows["ids"], carry)
    return _cross_entropy(logits, rows["targets"])._replace(carry=tuple(part.detach() for part in state))


def _cross_entropy(logits: Tensor, targets: Tensor) -> Loss:
    count = (targets != IGNORED).sum()
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum")
    correct = (logits.detach().max(-1).indices == targets).sum().to(total.dtype)
    return Loss(total / count.clamp(min=1), count, {"accuracy": correct / count.clamp(min=1)})
