"""Ordinary programs at the edges of the interface."""

import copy
import json
import math
import os
import signal
import time
import warnings

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import oddfleet
from oddfleet.comm import connections
from oddfleet.profiler import profiler
from oddfleet.system.limits import Memory
from tests import inside, toy
from tests.checkpoint.test_resume import Counting
from tests.clock import wind
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank

CALLS = {
    "an array": lambda y: y.argmax(1).numpy(),
    "pairs": lambda y: [(int(row.argmax()), round(float(row.max()), 6)) for row in y],
    "a tensor a row": lambda y: [torch.arange(3 + int(row.argmax())) for row in y],
    "a record a row": lambda y: [{"scores": row.repeat(3).round(decimals=6)} for row in y],
    "strings": lambda y: tuple(f"{row[0]:.3f}" for row in y),
    "a number": lambda y: (y > 0).double().mean().item(),
    "several results": lambda y: (y.argmax(1), y.argmin(1)),
    "three tensors of rows": lambda y: [y.argmax(1)] * 3,
}


@pytest.mark.parametrize("shares", [(1, 1), (3, 1)])
@distributed(2)
def test_predictions_of_any_kind_equal_one_processs(shares):
    trainer, x = toy.trainer(shares=shares), toy.batch(rows=4)[0]
    for call in CALLS.values():
        got = trainer.predict(x, lambda model, rows, call=call: call(model(rows)))
        assert repr(got) == repr(call(toy.model()(x).detach()))


@distributed(2)
def test_what_cant_be_joined_is_refused():
    trainer, x = toy.trainer(shares=(1, 1)), toy.batch(rows=4)[0]
    with pytest.raises(oddfleet.Error, match="whose parts can't be joined"):
        trainer.predict(x, lambda _, rows: object())
    assert trainer.predict(x, lambda _, rows: str(len(rows))) == "4"
    with pytest.raises(oddfleet.Error, match="may hold a tensor a row"):
        trainer.predict(x, lambda _, rows: [rows, rows])
    with pytest.raises(oddfleet.Error, match="Put rows in its first dimension"):
        toy.trainer(loss=lambda m, b: oddfleet.Loss(toy.loss(m, b), carry=b[1].T)).step(toy.batch(rows=4))


@distributed(2)
def test_much_text_is_held_back_from_a_busy_rank_which_tcp_would_take_for_dead(tmp_path):
    def decode(_, rows):
        if rank():
            time.sleep(0.3)
            (tmp_path / "listening").touch()
        return ["x" * 4_000_000] * len(rows)

    def checked(self, message, ranks=None, post=connections.Connections.post):
        assert (tmp_path / "listening").exists() or len(repr(message)) < 50_000
        return post(self, message, ranks)

    connections.Connections.post = checked
    assert len(toy.trainer(shares=(1, 1)).predict(torch.ones(2, 1), decode)) == 2


def die_and_leave_a_child(folder):
    trainer = toy.trainer(timeout=1000)
    if rank():
        if not os.fork():
            for _ in range(2500):
                if (folder / "done").exists():
                    break
                time.sleep(0.1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    trainer.step(toy.batch())


def test_a_dead_ranks_child_does_not_keep_it_alive(tmp_path):
    try:
        assert_refused(outcomes(2, die_and_leave_a_child, tmp_path, silent=[1])[:1], "Rank 1", "is gone")
    finally:
        (tmp_path / "done").touch()


@distributed(2)
def test_the_dry_run_calls_the_loss_equally_often_on_unequal_ranks_and_spares_sync_batch_norm():
    def loss(model, batch):
        dist.all_reduce(torch.ones(1))
        wind(100 * rank() * (len(batch[0]) == 2 and torch.is_grad_enabled()))
        return toy.loss(model, batch)

    dist.init_process_group("gloo")
    trainer = toy.trainer(toy.model(nn.SyncBatchNorm(8)), loss, shares=(1, 1))
    assert not trainer.step(toy.batch(rows=64)).skipped
    assert inside.parallelism(trainer).profile.gradient_order


def test_passes_of_one_row_still_get_the_split_check():
    def summed(model, batch):
        return model(batch[0]).square().sum()

    result = toy.trainer(loss=summed, microbatch_size=1).step(toy.batch())
    toy.assert_close([result.loss], toy.plain(toy.model(), [toy.batch()], summed))


def test_a_resumed_run_does_not_reserve_its_optimizers_memory_twice(tmp_path, monkeypatch):
    def passes(free_in_weights, resume):
        rows, net = [], toy.model(nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 8))
        monkeypatch.setattr(profiler, "rank_memory", lambda _: Memory(0, free_in_weights * 800_000))
        trainer = toy.trainer(
            net, lambda m, b: rows.append(len(b[0])) or toy.loss(m, b), lambda m: torch.optim.Adam(m.parameters())
        )
        if resume:
            trainer.load(tmp_path)
        trainer.step(toy.batch(rows=100))
        trainer.save(tmp_path)
        return rows[-1]

    assert passes(5, resume=False) == passes(3, resume=True) == 100


def test_running_out_of_memory_in_predict_leaves_training_alone():
    def call(model, batch):
        if len(batch[0]) > 2:
            raise torch.OutOfMemoryError("full")
        return model(batch[0])

    rows = []
    trainer = toy.trainer(loss=lambda m, b: rows.append(len(b[0])) or toy.loss(m, b))
    assert len(trainer.predict(toy.batch(), call)) == 12
    trainer.step(toy.batch())
    assert rows[-1] == 12


class Keeper(nn.Module):
    def __init__(self, coupled):
        super().__init__()
        self.coupled = coupled
        self.register_buffer("value", torch.tensor(math.inf if coupled else 0.0))

    def forward(self, x):
        if self.coupled:
            self.value = torch.minimum(self.value, oddfleet.all_rows(x.detach()).min())
        elif self.training:
            self.value += len(x)
        return x + 0 * F.dropout(x, 0.5, self.training)


@pytest.mark.parametrize("coupled", [False, True])
@distributed(2)
def test_buffers_beside_random_layers_or_from_infinity_are_right(coupled):
    net, reference = toy.model(Keeper(coupled)), toy.model(Keeper(coupled))
    trainer = toy.trainer(net, shares=(2, 1))
    for step in range(2):
        trainer.step(toy.batch(step))
    toy.plain(reference, map(toy.batch, range(2)))
    toy.assert_close(net.state_dict(), reference.state_dict())


def test_gradients_that_share_memory_are_scaled_once():
    def loss(model, batch):
        return ((model[0][None] + model[1][None]) * batch).sum(), 3

    net = nn.ParameterList([torch.ones(4), torch.ones(4)]).double()
    reference = copy.deepcopy(net)
    toy.trainer(net, loss).step(toy.batch(rows=1)[0])
    toy.plain(reference, [toy.batch(rows=1)[0]], lambda m, b: loss(m, b)[0])
    toy.assert_close(net.state_dict(), reference.state_dict())


@distributed(2)
def test_models_with_other_layers_and_unseeded_splits_are_refused():
    with pytest.raises(oddfleet.Error, match="1 is a Sigmoid on rank 1"):
        toy.trainer(toy.model([nn.ReLU(), nn.Sigmoid()][rank()]))
    trainer = toy.trainer()
    torch.manual_seed(rank())
    with pytest.raises(oddfleet.Error, match="seed any random split"):
        trainer.batches(torch.utils.data.random_split(toy.dataset(20), [15, 5])[0], 5)


@distributed(2)
def test_load_state_dict_brings_a_modules_extra_state():
    net = toy.model(Counting())
    trainer = toy.trainer(net)
    trainer.load_state_dict(trainer.state_dict() | {"1._extra_state": {"calls": torch.tensor(4 + rank())}})
    assert net[1].calls == 4


class Named:
    keys = ("as an LMDB dataset has them",)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"x": torch.full((4,), float(index)), "name": f"row {index}"}


def masked(items):
    batch = torch.utils.data.default_collate(items)
    return batch | {"x": batch["x"] * (torch.rand(len(items), 4) < 0.5), "lengths": numpy.arange(len(items)) * 0 + 4}


def collated(collate, **options):
    trainer = toy.trainer(**options)
    seen = [trainer.predict(batch, lambda _, rows: rows) for batch in trainer.batches(Named(), 6, collate=collate)]
    return repr(seen)


@pytest.mark.parametrize("collate", [None, masked])
def test_a_collates_strings_follow_their_rows_and_its_draws_ignore_the_fleet(collate):
    assert on_ranks(2, _in_microbatches, collate) == [collated(collate)] * 2


def _in_microbatches(collate):
    return collated(collate, shares=(2, 1), microbatch_size=2)


def test_evaluating_an_earlier_checkpoint_keeps_the_later_figures(tmp_path):
    def lines():
        return [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    trainer = toy.trainer(run_dir=tmp_path)
    trainer.step(toy.batch())
    trainer.save(tmp_path / "best")
    for step in range(3):
        trainer.step(toy.batch(step))
    before = lines()
    trainer.load(tmp_path / "best")
    trainer.evaluate([toy.batch()])
    assert lines() == before
    trainer.step(toy.batch())
    assert [(line["step"], "eval_loss" in line) for line in lines()] == [(1, True), (2, False)]


def test_batches_that_a_checkpoint_had_finished_say_so_and_then_start_afresh(tmp_path):
    trainer = toy.trainer()
    batches = trainer.batches(toy.dataset(8), 4)
    for batch in batches:
        trainer.step(batch)
    trainer.save(tmp_path)
    trainer.load(tmp_path)
    with pytest.warns(UserWarning, match="none are left"):
        assert not list(batches)
    with warnings.catch_warnings(action="error"):
        assert len(list(batches)) == 2


@pytest.mark.parametrize("sync", ["powersgd:rank=2", "powergossip:rank=2"])
@distributed(2)
def test_a_lossy_sync_sends_nothing_to_measure_a_link_that_it_spares(sync):
    trainer = toy.trainer(toy.model(nn.Linear(8, 300), nn.Linear(300, 300), nn.Linear(300, 8)), sync=sync)
    assert trainer.step(toy.batch()).bytes_sent > inside.group(trainer).bytes_sent - 10_000
