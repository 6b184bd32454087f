"""Cuts a tokenised corpus into rows, and holds some out.

A row is a pair: its tokens, and as labels the same tokens, with IGNORED where one is not to be predicted. Models
that predict the next token get rows that overlap by one, so that each token is predicted exactly once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped
from oddfleet.zoo.readers.corpus import Corpus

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
        train, rest = _all_rows(corpus, span, overlap, split), _all_rows(held_out, span, overlap, split)
    elif corpus.is_chat:
        chats = corpus.chats.array
        cut = len(chats) - min(max(int(len(chats) * HELD_OUT_FRACTION), 1), MOST_HELD_OUT_CHATS)
        if not cut:
            raise Error(f"{corpus.name} is too short: it has one conversation, and one must be held out. Add more.")
        train, rest = _conversations(corpus, chats[:cut], span, split), _conversations(corpus, chats[cut:], span, split)
    else:
        whole = Windows(corpus.tokens, 0, len(corpus.tokens.array), span, overlap)
        cut = whole.stop - min(max(int(whole.stop * HELD_OUT_FRACTION), 2), MOST_HELD_OUT_TOKENS)
        train, rest = replace(whole, stop=cut), replace(whole, start=cut)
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
