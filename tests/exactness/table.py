"""The jobs and optimizers that every layout must train exactly as one process does."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from tests import hf_models as hf
from tests import toy
from tests.exactness import models
from tests.ranks import rank


def _nothing(step, model, optimizers):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    model: Callable = toy.model
    loss: Callable | None = toy.loss
    batch: Callable = toy.batch
    """From the step's number."""
    options: dict = dataclasses.field(default_factory=dict)
    """Of the trainer."""
    before_step: Callable = _nothing
    optimizers: tuple = ("sgd", "adamw")
    scheduler: Callable | None = None
    carries: bool = False
    tolerance: float = 1e-9


def _two(model):
    first, *rest = model.parameters()
    return [torch.optim.SGD([first], lr=0.1), torch.optim.RMSprop(rest[:-1], lr=0.01)]


# Adam's epsilon is large, since it would blow up the rounding noise of a gradient that is zero in theory.
OPTIMIZERS = {
    "sgd": lambda model: [toy.sgd(model)],
    "adamw": lambda model: [torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)],
    "fused": lambda model: [torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-4, fused=True)],
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "adagrad": lambda model: [torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)],
    "two over a part": _two,
    "sparse adam": lambda m: [torch.optim.SparseAdam(m.table.parameters()), torch.optim.SGD(m.head.parameters(), 0.1)],
}


def _tokens(step):
    """The length changes every step. Rows have from all to none of their tokens labelled."""
    ids = torch.randint(11, (8, 3 + 2 * step), generator=torch.Generator().manual_seed(step))
    labelled = torch.arange(ids.shape[1]) < torch.tensor([99, 1, 2, 99, 1, 0, 0, 0])[:, None]
    return {"ids": ids, "labels": ids.roll(1, 1), "labelled": labelled}


def _token_loss(model, batch):
    logits, labelled = model(batch["ids"]), batch["labelled"]
    terms = F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
    right = (logits.argmax(-1) == batch["labels"]).double()
    count = labelled.sum()
    return oddfleet.Loss((terms * labelled).sum() / count, count, {"accuracy": (right * labelled).sum() / count})


def _first_rows_loss(model, batch):
    """The last rows have no weight of their own, but reach the loss through BatchNorm."""
    x, y, weights = batch
    return (((model(x) - y) ** 2).mean(1) * weights).sum() / weights.sum(), weights.sum()


def _contrastive(model, batch):
    left, right, scale = model(*batch)
    logits = oddfleet.all_rows(left) @ oddfleet.all_rows(right).T * scale
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def _second_term(model, batch):
    """From the third step on, it adds a mean with another count."""
    x, y, step = batch
    output = model(x)
    return F.mse_loss(output, y) + (oddfleet.all_rows(output[y > 0]).square().mean() if step >= 2 else 0)


def _flagged(step):
    flagged = torch.zeros(12, dtype=torch.bool)
    flagged[[[11], [], [0], [5, 11]][step]] = True
    return *toy.batch(step), flagged


def _poisoned(step):
    x, y = toy.batch(step)
    x[-1, 0] = math.nan if step == 1 else x[-1, 0]
    return x, y


def _carrying(model, batch):
    (x, y), carry = batch
    output, carry = model(x, carry)
    return oddfleet.Loss(F.mse_loss(output, y), carry=carry)


def _penalised(model, batch):
    x = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return slope.square().mean()


class _Annealed:
    weight = 0.0

    def __call__(self, model, batch):
        return toy.loss(model, batch) + self.weight * model(batch[0]).abs().mean()

    def set(self, step, *_):
        self.weight = 0.5 * step


class _Cramped:
    """From the second step on, the last rank with rows has room for one row, which it learns in forward or backward."""

    tight = False

    def __init__(self, in_backward):
        self.in_backward = in_backward

    def __call__(self, model, batch):
        x, y, place = batch
        x = x.requires_grad_()
        if self.tight and len(x) > 1 and place[-1] == 11 and hasattr(model, "on_fleet"):
            x.register_hook(self.run_out) if self.in_backward else self.run_out()
        return toy.loss(model, (x, y))

    def set(self, step, *_):
        self.tight = step > 0

    def run_out(self, *_):
        raise torch.OutOfMemoryError(f"Out of memory on rank {rank()}")


def _thaw_and_edit(step, model, optimizers):
    model[0].requires_grad_(step >= 2)
    optimizers[0].param_groups[0]["lr"] *= 0.5


@dataclasses.dataclass(frozen=True)
class _Record:
    pair: Any
    scale: torch.Tensor
    note: str


def _nested_loss(model, batch):
    assert batch["record"].note == "unchanged"
    return toy.loss(model, batch["record"].pair) * batch["record"].scale


def _cramped(in_backward):
    loss = _Cramped(in_backward)
    return Job(loss=loss, batch=lambda step: (*toy.batch(step), torch.arange(12)), before_step=loss.set)


def _hf(model, batch=hf.text, **changes):
    return Job(model, None, batch, tolerance=2e-5, **changes)


_ANNEALED = _Annealed()
_SMALL_BUCKETS = {"sync": "exact:bucket_mb=0.00001"}

JOBS = {
    "mlp": Job(optimizers=("sgd", "adamw", "adafactor", "adagrad", "two over a part")),
    "a bucket a tensor": Job(options=_SMALL_BUCKETS),
    "fewer rows than ranks": Job(batch=lambda step: toy.batch(step, rows=[5, 1, 2, 3][step])),
    "unequal labels and changing lengths": Job(models.Language, _token_loss, _tokens),
    "microbatches": Job(models.Language, _token_loss, _tokens, {"microbatch_size": 2, **_SMALL_BUCKETS}),
    "contrastive": Job(models.Towers, _contrastive),
    "a late second term": Job(loss=_second_term, batch=lambda step: (*toy.batch(step), step), options=_SMALL_BUCKETS),
    "branches": Job(models.Branches, lambda m, b: F.mse_loss(m(b[0], b[2]), b[1]), _flagged, _SMALL_BUCKETS),
    "batch norm": Job(
        models.convolutional,
        batch=lambda step: toy.batch(step, rows=[5, 3, 9, 4][step]),
        options=_SMALL_BUCKETS,
        optimizers=("sgd", "adamw", "fused"),
    ),
    "batch norm over unlabelled rows": Job(
        models.convolutional, _first_rows_loss, lambda step: (*toy.batch(step), (torch.arange(12) < 4).double())
    ),
    "batch norm under a gradient penalty": Job(lambda: toy.model(nn.BatchNorm1d(8)), _penalised),
    "one row is not a number": Job(lambda: toy.model(nn.BatchNorm1d(8)), batch=_poisoned),
    "out of memory in forward": _cramped(in_backward=False),
    "out of memory in backward": dataclasses.replace(_cramped(in_backward=True), options=_SMALL_BUCKETS),
    "carried state": Job(models.Recurrent, _carrying, carries=True),
    "carried state in microbatches": Job(models.Recurrent, _carrying, options={"microbatch_size": 2}, carries=True),
    "an annealed weight": Job(loss=_ANNEALED, before_step=_ANNEALED.set),
    "clipping by norm": Job(options={"clip_norm": 0.1}),
    "clipping by value": Job(models.Language, _token_loss, _tokens, {"clip_value": 0.02}),
    "a scheduler": Job(scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), batch=_poisoned),
    "thawing and edited groups": Job(before_step=_thaw_and_edit),
    "buffers that change": Job(models.Bookkeeping),
    "buffers that change in microbatches": Job(models.Bookkeeping, options={"microbatch_size": 4}),
    "a gradient that arrives twice": Job(models.Recomputed, options=_SMALL_BUCKETS),
    "sparse gradients": Job(models.Sparse, optimizers=("sparse adam",)),
    "complex weights": Job(models.Complex, options={"clip_norm": 1.0}),
    "a nested batch": Job(
        loss=_nested_loss, batch=lambda step: {"record": _Record(toy.batch(step), torch.tensor(2.0), "unchanged")}
    ),
    "gpt2": _hf(hf.gpt2),
    "llama with gradient checkpointing": _hf(lambda: hf.checkpointed(hf.llama())),
    "lora with reentrant checkpointing": _hf(lambda: hf.lora(hf.checkpointed(hf.gpt2(), reentrant=True))),
    "a causal model that doesn't shift": _hf(hf.bart_decoder, optimizers=("sgd",)),
    "masked bert": _hf(hf.masked_bert),
    "bert classifier": _hf(hf.bert_classifier, hf.labelled_text, optimizers=("sgd",)),
    "bert regression": _hf(lambda: hf.bert_classifier(1), hf.scored_text, optimizers=("sgd",)),
    "t5": _hf(hf.t5, optimizers=("sgd",)),
    "vit": _hf(hf.vit, hf.images, optimizers=("sgd",)),
}
