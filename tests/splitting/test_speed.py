"""Caution costs nothing where none is needed, and what is split less still uses what it can."""

import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import oddfleet
from oddfleet.profiler.split_check import SplitCheck
from tests import hf_models as hf
from tests import mixtures, toy
from tests.ranks import distributed, rank


def rows_seen(module):
    """Of each call from now on."""
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    return seen


def padded(items):
    ids = nn.utils.rnn.pad_sequence(items, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class _Untraceable(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(2 * x.detach().numpy())

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def _with_a_kernel():
    model = hf.llama()
    model.model.norm.register_forward_hook(lambda _, inputs, output: _Untraceable.apply(output))
    return model


def _noisy_bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**hf.ENCODER, vocab_size=32))


def _resnet():
    return transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], num_labels=3)
    )


@distributed(2)
def test_stock_models_use_every_rank():
    warnings.simplefilter("error", UserWarning)
    texts = [torch.randint(3, 32, (3 + place % 5,)) for place in range(48)]
    images = [{"pixel_values": torch.randn(3, 8, 8), "labels": place % 3} for place in range(48)]
    for make in (hf.gpt2, hf.llama, _with_a_kernel, _noisy_bert, hf.t5, mixtures.mixtral, hf.vit, _resnet):
        for precision in (None, "bf16"):
            model = make().float().train()
            is_text = model.main_input_name == "input_ids"
            first = (
                (model.encoder if make is hf.t5 else model).get_input_embeddings()
                if is_text
                else next(m for m in model.modules() if type(m) is nn.Conv2d)
            )
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "bfloat16 is emulated")
                trainer = toy.trainer(model, None, shares=(5, 3), precision=precision)
            with trainer:
                batches = list(trainer.batches(texts if is_text else images, 8, collate=padded if is_text else None))
                seen = rows_seen(first)
                for batch in batches:
                    seen.clear()
                    result = trainer.step(batch)
                assert seen[0] == (5, 3)[rank()], (make, precision, seen)
                assert result.bytes_sent < 1.5 * sum(p.nbytes for p in model.parameters()) + 20_000


@distributed(2)
def test_a_step_calls_the_loss_once_when_nothing_is_new():
    calls = []

    def loss(model, batch):
        calls.append(len(batch[0]))
        scores = model(batch[0])
        return F.cross_entropy(scores, batch[1].argmax(1), torch.tensor([1.0, 9.0]).double()) + scores.square().mean()

    with toy.trainer(loss=loss, shares=(2, 1)) as trainer:
        for step in range(8):
            calls.clear()
            trainer.step(toy.batch(step))
            assert step < 2 or calls == [(8, 4)[rank()]]


def negatives(model, batch):
    left, right = model(batch[0]), model(batch[0].flip(1))
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


@distributed(2)
def test_in_batch_negatives_fit_where_one_pass_holds_a_few_rows():
    model, reference = toy.model(), toy.model()
    batches = [toy.batch(step, 64) for step in range(3)]
    with toy.trainer(model, negatives, shares=(3, 1), microbatch_size=4) as trainer:
        seen = rows_seen(model[0])
        losses = [trainer.step(batches[0]).loss]
        seen.clear()
        losses += [trainer.step(batch).loss for batch in batches[1:]]
    assert set(seen) == {4}
    assert sum(seen) == 2 * 2 * 2 * (48, 16)[rank()]  # Two steps of two calls, each run again in backward.
    toy.assert_close(losses, toy.plain(reference, batches, negatives))
    toy.assert_close(model.state_dict(), reference.state_dict())


@distributed(2)
def test_a_language_models_logits_are_never_gathered():
    def loss(model, ids):
        scores = model(ids).logits.log_softmax(-1).gather(2, ids[..., None]).sum((1, 2))
        return -F.logsigmoid(torch.sub(*scores.chunk(2))).mean()

    def make():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**hf.ENCODER | {"num_hidden_layers": 4}, vocab_size=300, use_cache=False)
        model = transformers.LlamaForCausalLM(config).double()
        model.requires_grad_(False).model.norm.requires_grad_(True)
        return model

    model, batches = make(), [torch.randint(300, (8, 10)) for _ in range(3)]
    with toy.trainer(model, loss, shares=(1, 1)) as trainer:
        seen = rows_seen(model.model.norm)
        results = [trainer.step(batches[0])]
        seen.clear()
        results += [trainer.step(batch) for batch in batches[1:]]
    assert seen == [4, 4]
    assert results[-1].bytes_sent < 4 * 10 * 300 * 8 / 2
    toy.assert_close([result.loss for result in results], toy.plain(make(), batches, loss), 1e-5)


@distributed(2)
def test_split_always_gives_each_rank_its_own_negatives_and_statistics():
    warnings.simplefilter("error", UserWarning)
    model, reference = toy.model(nn.BatchNorm1d(8)), toy.model(nn.BatchNorm1d(8))
    batch = toy.batch()
    with toy.trainer(model, negatives, shares=(2, 1), split="always") as trainer:
        result = trainer.step(batch)

    def as_ddp(model, batch):
        return (2 * negatives(model, (batch[0][:8],)) + negatives(model, (batch[0][8:],))) / 3

    toy.assert_close([result.loss], toy.plain(reference, [batch], as_ddp))
    toy.assert_close(list(model.parameters()), list(reference.parameters()))


def test_an_unknown_split_is_refused():
    with pytest.raises(oddfleet.Error, match="'safe', 'always'"):
        toy.trainer(split="never")


@distributed(2)
def test_replicas_that_step_apart_refuse_a_coupled_loss_unless_told_to_split_it():
    with pytest.raises(oddfleet.Error, match="split='always'"), toy.trainer(loss=negatives, sync="diloco") as trainer:
        trainer.step(toy.batch())
    with toy.trainer(loss=negatives, sync="diloco", split="always") as trainer:
        assert not trainer.step(toy.batch()).skipped


class _Cramped:
    """Has room for so many rows on each rank, or for more if the blocks keep no activations."""

    def __init__(self, rooms, when_recomputed=0):
        self.room, self.when_recomputed = rooms[rank()], when_recomputed

    def __call__(self, model, batch):
        is_recomputed = "recompute" in repr(vars(model[0]).get("forward"))
        if len(batch[0]) > max(self.room, self.when_recomputed * is_recomputed):
            raise torch.OutOfMemoryError("out of memory")
        return toy.loss(model, batch)


@distributed(2)
def test_batch_norm_keeps_its_statistics_when_memory_runs_out():
    batches = [toy.batch(step, 32) for step in range(3)]
    reference = toy.model(nn.BatchNorm1d(8))
    losses = toy.plain(reference, batches)
    for loss in (_Cramped((32, 7)), _Cramped((8, 8), when_recomputed=16)):
        model = toy.model(nn.BatchNorm1d(8))
        with toy.trainer(model, loss, shares=(1, 1)) as trainer:
            toy.assert_close([trainer.step(batch).loss for batch in batches], losses)
        toy.assert_close(model.state_dict(), reference.state_dict())

    model = toy.model(nn.BatchNorm1d(8))
    before = toy.snapshot(model)
    with (
        pytest.raises(oddfleet.Error, match=r"statistics of the whole batch.*microbatch_size"),
        toy.trainer(model, _Cramped((8, 8)), shares=(1, 1)) as trainer,
    ):
        trainer.step(batches[0])
    toy.assert_close(model.state_dict(), before)


@distributed(2)
def test_calls_of_one_loss_accumulate_by_its_inferred_count_and_sums_add_up():
    x, y = toy.batch()
    labels = y.argmax(1).masked_fill(torch.arange(12) % 5 < 1 + 3 * (torch.arange(12) < 6), -100)
    for reduction in ("mean", "sum"):

        def loss(model, batch, reduction=reduction):
            return F.cross_entropy(model(batch[0]), batch[1], reduction=reduction)

        model, reference = toy.model(), toy.model()
        with toy.trainer(model, loss, shares=(2, 1)) as trainer:
            trainer.backward((x[:6], labels[:6]))
            trainer.backward((x[6:], labels[6:]), last=True)
            toy.assert_close([trainer.update().loss], toy.plain(reference, [(x, labels)], loss))
        toy.assert_close(model.state_dict(), reference.state_dict())


@distributed(2)
def test_calls_that_cannot_be_split_are_tried_once_and_not_at_every_later_check():
    def loss(model, ids):
        assert ids.max().item() < 300
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(300, 4), nn.Linear(4, 300)).double()

    def counted(name):
        return mock.patch.object(SplitCheck, name, autospec=True, side_effect=getattr(SplitCheck, name))

    batches = torch.randint(300, (5, 8, 3), generator=torch.Generator().manual_seed(0))
    with counted("_by_calls") as tried, counted("_by_samples") as checked:
        trainer = toy.trainer(build(), loss, shares=(1, 1))
        toy.assert_close([trainer.step(ids).loss for ids in batches], toy.plain(build(), batches, loss))
    assert (tried.call_count, checked.call_count) == (1, 2)
