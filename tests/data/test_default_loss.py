from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oddfleet.data.loss import DefaultLoss
from tests import toy
from tests.ranks import distributed

LABELS = torch.tensor([[1, 2, 3, 4], [4, -100, -100, -100], [-100, 0, 2, -100], [3, 3, -100, -100]])
BATCH = {"input_ids": LABELS.clamp(min=0), "labels": LABELS}


def fused(logits, targets):
    """Cross-entropy, without a call of torch's."""
    kept = targets != -100
    terms = logits.logsumexp(-1) - logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return (terms * kept).sum() / kept.sum()


def chunked(logits, targets):
    pairs = zip(logits.flatten(0, 1).chunk(2), targets.flatten().chunk(2), strict=True)
    return sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) / (targets != -100).sum()


# Each with its count for LABELS.
LOSSES = {
    "a keyword": (lambda x, y: F.cross_entropy(x.flatten(0, 1), target=y.flatten()), 9),
    "fused, sliced": (lambda x, y: fused(x[:, :-1], y[:, 1:]), 6),
    "fused, padded": (
        lambda x, y: fused(x.flatten(0, 1), F.pad(y, (0, 1), value=-100)[..., 1:].contiguous().view(-1)),
        6,
    ),
    "fused, unshifted": (lambda x, y: fused(x.flatten(0, 1), y.view(-1)), 9),
    "in chunks": (lambda x, y: chunked(x[:, :-1], y[:, 1:]), 6),
    "a mean over rows": (lambda x, y: (x[..., 0] * (y != -100)).sum(1).mean(), None),
}


class Model(nn.Module):
    def __init__(self, criterion):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.criterion = nn.Embedding(5, 4).double(), nn.Linear(4, 5).double(), criterion

    def forward(self, input_ids, labels):
        return SimpleNamespace(loss=self.criterion(self.head(self.table(input_ids)), labels))


@pytest.mark.parametrize("name", LOSSES)
def test_the_tokens_of_any_cross_entropy_are_counted(name):
    (criterion, count), loss = LOSSES[name], DefaultLoss()
    assert [loss(Model(criterion), BATCH).count for _ in range(2)] == [count, count]


@distributed(2)
def test_a_fused_loss_trains_as_in_one_process():
    for criterion, _ in LOSSES.values():
        expected = toy.plain(Model(criterion), [BATCH] * 2, lambda model, batch: model(**batch).loss)
        for layout in ("data", "pipeline:microbatches=2"):
            with toy.trainer(Model(criterion), None, layout=layout, shares=(1, 1)) as trainer:
                toy.assert_close([trainer.step(BATCH).loss for _ in range(2)], expected)
