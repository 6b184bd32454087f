"""Nothing goes bad in silence: ranks that drift apart, a run that learns nothing, epochs that repeat."""

import math

import pytest
import torch

import oddfleet
from tests import toy
from tests.ranks import assert_refused, attempt, distributed, rank


class Weighted:
    weight = 1.0

    def __call__(self, model, batch):
        return self.weight * toy.loss(model, batch)


def _lower_the_rate(model, optimizer, loss):
    optimizer.param_groups[0]["lr"] /= 2


def _edit_a_weight(model, optimizer, loss):
    model[0].weight.data[0, 0] += 0.001


def _reweight(model, optimizer, loss):
    loss.weight = 0.5


DRIFTS = {"optimizer": _lower_the_rate, "0.weight has other values": _edit_a_weight, "the loss is": _reweight}


@distributed(2)
def test_a_change_on_one_rank_is_caught_within_100_steps_and_before_saving_or_evaluating(tmp_path):
    uses = [
        lambda trainer: [trainer.step(toy.batch(step)) for step in range(100)],
        lambda trainer: trainer.save(tmp_path / "checkpoint"),
        lambda trainer: trainer.evaluate([toy.batch()]),
        lambda trainer: trainer.export(tmp_path / "export"),
    ]
    for words, change in DRIFTS.items():
        for use in uses:
            model, loss = toy.model(), Weighted()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with oddfleet.Trainer(model, optimizer, loss, layout="data", shares=(1, 1)) as trainer:
                trainer.step(toy.batch())
                if trainer.is_main:
                    change(model, optimizer, loss)
                assert_refused([attempt(use, trainer)], words, "is_main")
    assert not list(tmp_path.iterdir())


@distributed(2)
def test_other_settings_are_caught_under_every_layout_and_sync():
    for options in (
        {"layout": "pipeline"},
        {"layout": "sharded"},
        {"layout": "data:ranks=1"},
        {"sync": "diloco:every=3"},
    ):
        optimizer = toy.sgd(model := toy.model())
        with oddfleet.Trainer(model, optimizer, toy.loss, **options) as trainer:
            trainer.step(toy.batch())
            optimizer.param_groups[0]["lr"] /= 1 + trainer.is_main
            with pytest.raises(oddfleet.Error, match="optimizer settings"):
                [trainer.step(toy.batch(step)) for step in range(10)]


@distributed(2)
def test_drift_from_rounding_is_mended():
    model = toy.model().float()
    with toy.trainer(model, shares=(1, 1)) as trainer:
        trainer.step([x.float() for x in toy.batch()])
        before = toy.snapshot(model)
        model[0].weight.data *= 1 + 2e-7 * rank()
        assert rank() == 0 or not torch.equal(model[0].weight, before["0.weight"])
        trainer.evaluate([[x.float() for x in toy.batch()]])
    assert torch.equal(model[0].weight, before["0.weight"])


@distributed(2)
def test_a_run_that_skips_every_step_stops():
    model = toy.model()
    model[0].weight.register_hook(lambda gradient: gradient * math.nan)
    with toy.trainer(model, shares=(1, 1)) as trainer:
        for _ in range(49):
            assert trainer.step(toy.batch()).skipped
        with pytest.raises(oddfleet.Error, match=r"all skipped.*gradient was not finite"):
            trainer.step(toy.batch())


def orders(trainer, batches):
    result = []
    for batch in batches:
        trainer.step(batch)
        result.append(batch.data[0][:, 0].tolist())
    return result


@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_that_are_made_anew_go_on_to_the_next_epoch(drop_last):
    data = toy.dataset(14)
    with toy.trainer() as trainer:
        wanted = orders(trainer, trainer.batches(data, 4, epochs=3, drop_last=drop_last))
    with toy.trainer() as trainer:
        seen = []
        for _ in range(3):
            trainer.evaluate(trainer.batches(data, 4, drop_last=drop_last))
            next(iter(trainer.batches(data, 4, drop_last=drop_last)))
            seen += orders(trainer, trainer.batches(data, 4, drop_last=drop_last))
    assert seen == wanted


def test_a_loop_that_was_cut_short_repeats_its_epoch_and_a_resumed_one_goes_on(tmp_path):
    data = toy.dataset(12)
    with toy.trainer() as trainer:
        wanted = orders(trainer, trainer.batches(data, 4, epochs=3))
    with toy.trainer() as trainer:
        assert orders(trainer, trainer.batches(data, 4)) == wanted[:3]
        for _ in range(2):
            assert orders(trainer, [next(iter(trainer.batches(data, 4)))]) == wanted[3:4]
        trainer.save(tmp_path / "checkpoint")
    with toy.trainer() as trainer:
        trainer.load(tmp_path / "checkpoint")
        assert orders(trainer, trainer.batches(data, 4)) + orders(trainer, trainer.batches(data, 4)) == wanted[4:]
