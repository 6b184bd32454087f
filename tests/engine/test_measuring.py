"""Devices are played by a clock that the loss winds on, so nothing here depends on real time."""

import copy

import pytest
import torch
from torch import nn

from oddfleet.profiler import profiler
from oddfleet.system.limits import Memory
from tests import inside, toy
from tests.clock import wind
from tests.ranks import distributed, rank


class Device:
    def __init__(self, seconds_per_sample):
        self.seconds_per_sample, self.rows = seconds_per_sample, []

    def __call__(self, model, batch):
        self.rows.append(len(batch[0]))
        wind(self.seconds_per_sample * len(batch[0]))
        return toy.loss(model, batch)


def run(trainer, steps):
    for step in range(steps):
        trainer.step(toy.batch(step, rows=32))
    return trainer.plan.shares


@distributed(2)
def test_shares_settle_then_follow_a_device_that_throttles_and_recovers():
    device = Device([10, 30][rank()])
    trainer = toy.trainer(loss=device)
    settled = run(trainer, 4)
    assert settled == pytest.approx((0.75, 0.25), abs=0.01)
    assert trainer.plan.predicted_seconds == pytest.approx(240, rel=0.02)
    assert run(trainer, 30) == settled
    assert device.rows[-1] == [24, 8][rank()]

    device.seconds_per_sample = [90, 30][rank()]
    assert run(trainer, 9) == pytest.approx((0.25, 0.75), abs=0.01)
    device.seconds_per_sample = 30
    assert run(trainer, 9) == pytest.approx((0.5, 0.5), abs=0.01)


@distributed(2)
def test_a_device_too_slow_for_one_row_gets_none():
    device = Device([10, 1000][rank()])
    trainer = toy.trainer(loss=device)
    assert run(trainer, 1) == (1, 0)
    passes = len(device.rows)
    run(trainer, 10)
    assert device.rows[passes:] == [[32] * 10, []][rank()]


@distributed(2)
def test_a_batch_too_large_for_a_device_goes_in_microbatches_unasked():
    profiler.rank_memory = lambda group: Memory(0, [10**9, 1_500_000][group.rank])
    device, net = Device(0), toy.model(nn.Linear(8, 1000), nn.Tanh(), nn.Linear(1000, 8))
    reference = copy.deepcopy(net)
    trainer = toy.trainer(net, device, shares=(1, 1))
    trainer.step(toy.batch(rows=400))
    assert max(device.rows) == 200 if rank() == 0 else 20 < max(device.rows) < 80
    toy.plain(reference, [toy.batch(rows=400)])
    toy.assert_close(net.state_dict(), reference.state_dict())


def test_no_pass_exceeds_the_microbatch_size():
    rows = []

    def loss(model, batch):
        rows.append((len(batch[0]), inside.is_a_trial()))
        return toy.loss(model, batch)

    trainer = toy.trainer(loss=loss, microbatch_size=5)
    trainer.step(toy.batch())
    trainer.evaluate([toy.batch()])
    assert max(rows)[0] == 5
    assert [count for count, is_a_trial in rows if not is_a_trial][-6:] == [4] * 6


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@distributed(2)
def test_memory_that_runs_out_in_the_dry_run_and_with_batch_norm_is_survived(error):
    def loss(model, batch):
        hidden = model[:2](batch[0])
        if rank() == 1 and len(hidden) > 3:
            raise error
        return toy.loss(model[2:], (hidden, batch[1]))

    net = toy.model(nn.BatchNorm1d(8))
    trainer = toy.trainer(net, loss, shares=(1, 1))
    for step in range(2):
        assert not trainer.step(toy.batch(step, rows=24)).skipped
    reference = toy.model(nn.BatchNorm1d(8))
    toy.plain(reference, [toy.batch(step, rows=24) for step in range(2)])
    toy.assert_close(net.state_dict(), reference.state_dict())


@distributed(2)
def test_a_row_that_never_fits_is_an_error_on_every_rank():
    def loss(model, batch):
        if rank() == 1:
            raise torch.OutOfMemoryError("full")
        return toy.loss(model, batch)

    with pytest.raises(Exception, match="Not even one row fits"):
        toy.trainer(loss=loss, shares=(1, 1)).step(toy.batch())
    assert not toy.trainer(loss=loss, shares=(1, 0)).step(toy.batch()).skipped


def test_a_loss_that_needs_its_whole_batch_works_on_one_rank():
    assert not toy.trainer(loss=lambda model, batch: model(batch[0]).view(12, 2).mean()).step(toy.batch()).skipped
