"""What the local syncs share: an agreed model, no waiting for the fleet, and failures that still reach all."""

import contextlib
import dataclasses
import math
import os
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import oddfleet
from tests import inside, toy
from tests.engine.test_measuring import Device
from tests.exactness import table
from tests.exactness.suite import Fleet, in_one_process, with_oddfleet
from tests.ranks import assert_refused, attempt, distributed, on_ranks, outcomes, rank
from tests.sync import runs

GOSSIP = "powergossip:rank=1,topology=0-1/1-2"
DILOCO = "diloco:every=4,fragments=2,delay=2,reducer=powersgd,rank=2"
SPARSELOCO = "sparseloco:saving=20,fragments=2"
each_kind = pytest.mark.parametrize("sync", [GOSSIP, DILOCO, SPARSELOCO], ids=["gossip", "diloco", "sparseloco"])
SHARES = (2, 0, 1)


def states_of_all(trainer, weights="local"):
    return {name: runs.of_all_ranks(trainer, t) for name, t in trainer.state_dict(weights=weights).items()}


def averaged(states, sync):
    """Gossip keeps the plain mean of the parameters. All else weighs as the ranks' rows do."""
    by_rows = torch.tensor(SHARES).double() / 3
    return {
        name: each.mean(0)
        if sync == GOSSIP and name.endswith(("weight", "bias"))
        else torch.tensordot(by_rows, each.double(), 1).to(each.dtype if each.is_floating_point() else torch.float64)
        for name, each in states.items()
    }


@each_kind
@distributed(3)
def test_users_get_the_average_model_or_ask_for_their_own(sync, tmp_path):
    net, twin = runs.model(nn.BatchNorm1d(8)), runs.model(nn.BatchNorm1d(8)).eval()
    trainer = toy.trainer(net, sync=sync, shares=SHARES, ema="mean")
    history = []
    for step in range(5):
        trainer.step(toy.batch(step))
        history.append(states_of_all(trainer))
    runs.assert_equal(trainer.state_dict(weights="local"), net.state_dict())
    assert not torch.allclose(*history[-1]["0.weight"][:2])

    means = {name: sum(states[name] for states in history) / 5 for name in history[0]}
    means["5.num_batches_tracked"] = history[-1]["5.num_batches_tracked"]
    expected = {None: averaged(history[-1], sync), "ema": averaged(means, sync), "local": toy.snapshot(net)}
    for weights, state in expected.items():
        twin.load_state_dict({name: t.round() if "tracked" in name else t for name, t in state.items()})
        batch = toy.batch(9)
        assert trainer.evaluate([batch], weights=weights).loss == pytest.approx(toy.loss(twin, batch).item(), 1e-9)
        toy.assert_close(trainer.predict(batch[0], weights=weights), twin(batch[0]).detach())
        trainer.export(tmp_path / str(weights), weights=weights)
        given = trainer.state_dict(weights=weights)
        if rank() == 0:
            toy.assert_close(given, twin.state_dict())
            toy.assert_close(load_file(tmp_path / str(weights) / "model.safetensors"), dict(twin.state_dict()))


@each_kind
@distributed(3)
def test_looking_at_the_model_does_not_disturb_training(sync, tmp_path):
    def loss(model, batch):
        if not model.training and len(batch[0]) > 40:  # All ranks then start that batch afresh.
            raise torch.OutOfMemoryError("full")
        return toy.loss(model, batch)

    ends = []
    for looks in (False, True):
        with toy.trainer(net := runs.model(nn.BatchNorm1d(8)), loss, runs.adam, sync=sync, shares=SHARES) as trainer:
            for step in range(8):
                trainer.step(toy.batch(step))
                if looks and step in (1, 3, 4):
                    trainer.evaluate([toy.batch(rows=90)])
                    trainer.evaluate([toy.batch()], weights="local")
                    trainer.state_dict()
                    trainer.save(tmp_path / "saved")
        ends.append(toy.snapshot(net))
    runs.assert_equal(*ends)


@distributed(3)
def test_constants_stay_as_they_are_in_the_average_even_if_infinite():
    def loss(model, batch):
        model.least.copy_(model.least.minimum(batch[0].min() * 0 + 3))
        return toy.loss(model, batch)

    net = toy.model()
    net.register_buffer("mask", torch.tensor([-math.inf, torch.finfo().min, 0.1, 0.7, 1.1]))
    net.register_buffer("seed", torch.tensor(2**62 + 1))
    net.register_buffer("least", torch.tensor(math.inf))
    start = toy.snapshot(net)
    trainer = toy.trainer(net, loss, sync="diloco:every=2,fragments=1,delay=0", shares=SHARES)
    runs.assert_equal(trainer.state_dict(), start if rank() == 0 else {})
    assert math.isfinite(runs.train(trainer, 2)[-1].diagnostics["state_consensus_distance"])
    assert math.isfinite(trainer.evaluate([toy.batch()]).diagnostics["state_consensus_distance"])
    if state := trainer.state_dict():
        runs.assert_equal([state["mask"], state["seed"]], [start["mask"], start["seed"]])
        assert state["least"] == pytest.approx(3)


@each_kind
@distributed(3)
def test_loaded_weights_replace_every_replica_and_what_was_under_way(sync):
    ends = []
    for earlier_steps in (0, 6):
        with toy.trainer(net := runs.model(), optimizer=runs.bare_sgd, sync=sync, shares=SHARES) as trainer:
            runs.train(trainer, earlier_steps)
            trainer.load_state_dict(runs.model(seed=1).state_dict())
            runs.train(trainer, 6)
        ends.append(runs.flat(net))
    runs.assert_equal(*ends)


@pytest.mark.parametrize(
    ("sync", "shares"), [("gossip:gamma=1", (3, 1)), ("diloco:every=1,outer_lr=1,outer_momentum=0", (3, 0, 1))]
)
def test_awkward_jobs_end_as_in_one_process_if_every_step_is_averaged(sync, shares):
    for states in on_ranks(len(shares), awkward_jobs, sync, shares):
        for name, state in states.items():
            toy.assert_close(state, in_one_process(table.JOBS[name], "sgd")["state"])


def awkward_jobs(sync, shares):
    names = ["out of memory in backward", "thawing and edited groups", "carried state in microbatches"]
    for name in names:
        table.JOBS[name] = dataclasses.replace(table.JOBS[name], options=table.JOBS[name].options | {"sync": sync})
    return {name: with_oddfleet(Fleet("data", len(shares), shares), table.JOBS[name], "sgd")["state"] for name in names}


def await_file(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came: a rank waits for one that is held"
        time.sleep(0.005)


@distributed(2)
def test_under_diloco_a_rank_goes_on_while_another_is_held(tmp_path):
    trainer = toy.trainer(sync="diloco:every=6,fragments=1,delay=3,reducer=powersgd,rank=1")
    runs.train(trainer, 1)
    if rank() == 1:
        await_file(tmp_path / "gate")
    runs.train(trainer, range(1, 8))  # Past the step at which the model leaves, up to the one before it lands.
    (tmp_path / "gate").touch()
    runs.train(trainer, range(8, 10))
    assert math.isfinite(trainer.evaluate([toy.batch()]).loss)


def anchors_of_all(trainer):
    anchors = inside.parallelism(trainer).sync._across[0].sync._anchors
    return runs.of_all_ranks(trainer, torch.cat([anchor.flatten() for anchor in anchors.values()]))


@pytest.mark.parametrize("sync", ["sparseloco:saving=20,every=2", "diloco:every=2,delay=1,reducer=powersgd,rank=1"])
@distributed(2)
def test_a_late_replica_stalls_no_other_and_they_agree_afterwards(sync, tmp_path):
    def with_rank_1_held(steps, gate):
        trainer.state_dict()  # Nothing is late so far.
        if rank() == 1:
            await_file(tmp_path / gate)
        runs.train(trainer, steps)  # Three syncs' worth.
        (tmp_path / gate).touch()

    trainer = toy.trainer(runs.model(), sync=sync)
    runs.train(trainer, 32)
    with_rank_1_held(range(32, 39), "first gate")
    trainer.save(tmp_path / "saved")
    trainer.load(tmp_path / "saved")
    runs.train(trainer, range(39, 44))
    with_rank_1_held(range(44, 49), "second gate")
    with contextlib.suppress(oddfleet.Error):  # It ends flights that only the late rank has received.
        trainer.load(tmp_path / "missing")
    runs.train(trainer, range(49, 56))
    inside.parallelism(trainer).sync._across[0].sync._patience = 0  # So that both land the last one.
    trainer.step(toy.batch())
    runs.assert_equal(*anchors_of_all(trainer))


@pytest.mark.parametrize("sync", ["gossip", "gossip:delay=1", "powergossip:rank=1,iterations=2", "choco"])
@distributed(3)
def test_under_gossip_a_late_replica_stalls_no_neighbour_and_the_mean_is_kept(sync, tmp_path):
    def still(net):
        return torch.optim.SGD(net.parameters(), lr=0)

    trainer = toy.trainer(net := runs.model(), optimizer=still, sync=sync)
    runs.train(trainer, 32)
    trainer.state_dict()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(rank())) / 10)
    before = runs.of_all_ranks(trainer, runs.flat(net))
    if rank() == 1:
        await_file(tmp_path / "gate")
    runs.train(trainer, range(32, 38))
    (tmp_path / "gate").touch()
    trainer.state_dict()
    after = runs.of_all_ranks(trainer, runs.flat(net))
    toy.assert_close(after.mean(0), before.mean(0))
    assert after.std(0).norm() < 0.9 * before.std(0).norm()


@distributed(2)
def test_gossip_with_a_delay_applies_the_mean_a_step_later_and_resumes(tmp_path):
    def make(net):
        return toy.trainer(net, optimizer=runs.bare_sgd, sync="gossip:delay=1", shares=(1, 1))

    nets = [runs.model(), runs.model()]
    pulls = [0, 0]
    for step in range(6):
        runs.step_apart(nets, [*map(runs.bare_sgd, nets)], [slice(0, 6), slice(6, 12)], toy.batch(step, rows=12))
        weights = [runs.flat(net) + pull for net, pull in zip(nets, pulls, strict=True)]
        pulls = [sum(weights) / 2 - own for own in weights]
        for net, own in zip(nets, weights, strict=True):
            nn.utils.vector_to_parameters(own, net.parameters())

    with make(runs.model()) as trainer:
        runs.train(trainer, 3, lambda step: toy.batch(step, rows=12))
        trainer.save(tmp_path / "saved")
    with make(net := runs.model(seed=1)) as trainer:
        trainer.load(tmp_path / "saved")
        runs.train(trainer, range(3, 6), lambda step: toy.batch(step, rows=12))
    toy.assert_close(runs.flat(net), runs.flat(nets[rank()]))


@pytest.mark.parametrize("sync", ["gossip", "diloco:every=2,delay=1", "sparseloco:saving=20,every=2"])
@distributed(2)
def test_parameters_may_be_frozen_while_a_replica_is_late(sync, tmp_path):
    trainer = toy.trainer(net := runs.model(), sync=sync)
    runs.train(trainer, 32)
    trainer.state_dict()
    if rank() == 1:
        await_file(tmp_path / "gate")
    runs.train(trainer, range(32, 38))
    (tmp_path / "gate").touch()
    net[0].requires_grad_(False)
    runs.train(trainer, range(38, 44))
    assert math.isfinite(trainer.evaluate([toy.batch()]).loss)


@distributed(4)
def test_under_gossip_a_rank_gets_ahead_of_a_held_one_by_their_distance(tmp_path):
    trainer = toy.trainer(sync="gossip:topology=0-1/1-2/2-3,patience=0")
    runs.train(trainer, 3)
    if rank() == 3:
        await_file(tmp_path / "gate")
    runs.train(trainer, range(3, 5))  # A check is posted on the way.
    if rank() == 0:
        (tmp_path / "gate").touch()
    runs.train(trainer, range(5, 9))


def finish_first(folder):
    sync = "diloco:every=2,fragments=1,delay=2,reducer=powersgd,rank=1"
    with toy.trainer(net := toy.model(), sync=sync, shares=(1, 1, 1)) as trainer:
        runs.train(trainer, 4)
        if folder and rank():
            await_file(folder / "gate")
        runs.train(trainer, [4])
    if folder:
        (folder / "gate").touch()
    return runs.flat(net)


def test_a_rank_that_leaves_with_a_fragment_in_flight_harms_no_one(tmp_path):
    runs.assert_equal(on_ranks(3, finish_first, tmp_path), on_ranks(3, finish_first, None))


def faulty(sync, fault, folder):
    with toy.trainer(net := toy.model(), sync=sync, shares=(1, 1, 1), timeout=60) as trainer:
        for step in range(20):
            culprit = step == 5 and rank() == (0 if fault == "save alone" else 2)
            if culprit and fault == "raise":
                raise ValueError("the disk is on fire")
            if culprit and fault == "die":
                os._exit(1)
            if culprit and fault == "save alone":
                trainer.save(folder)
            if culprit and fault == "freeze alone":
                net[0].requires_grad_(False)
            trainer.step(toy.batch(step + 99 * (culprit and fault == "another batch")))


FAULTS = {
    "raise": "the disk is on fire",
    "save alone": "Make every call",
    "freeze alone": "same",
    "another batch": "another batch",
}


def all_faults(sync, folder):
    return {fault: attempt(faulty, sync, fault, folder) for fault in FAULTS}


@each_kind
def test_a_failure_ends_every_rank_with_its_cause(sync, tmp_path):
    results = on_ranks(3, all_faults, sync, tmp_path / "saved")
    for fault, words in FAULTS.items():
        assert_refused([result[fault] for result in results[: 2 if fault == "raise" else 3]], words)


@each_kind
def test_a_rank_that_dies_is_named(sync):
    assert_refused(outcomes(3, faulty, sync, "die", None, silent=[2])[:2], "Rank 2", "gone")


@each_kind
@distributed(3)
def test_a_checkpoint_saved_after_a_failure_resumes_from_the_average(sync, tmp_path):
    def loss(model, batch):
        if rank() == 0 and trainer.steps == 5:  # Too late for it to stop at the same step as rank 2.
            (tmp_path / "gate").touch()
        if rank() == 2 and trainer.steps == 5:
            await_file(tmp_path / "gate")
            raise oddfleet.Error("no luck")
        return toy.loss(model, batch)

    trainer = toy.trainer(runs.model(), loss, sync=sync, shares=(1, 1, 1))
    with contextlib.suppress(oddfleet.Error):
        for step in range(20):
            trainer.step(toy.batch(step))
    trainer.save(tmp_path / "saved")
    average = trainer.state_dict()

    trainer = toy.trainer(net := runs.model(), sync=sync, shares=(1, 1, 1))
    with pytest.warns(UserWarning, match="after a failure") if rank() == 0 else contextlib.nullcontext():
        trainer.load(tmp_path / "saved")
    inside.state(trainer).update.optimizers[0].param_groups[0]["lr"] = 0
    runs.train(trainer, 9)
    if rank() == 0:
        toy.assert_close(net.state_dict(), average)


@pytest.mark.parametrize("sync", ["gossip", "diloco:every=4,fragments=2,delay=1"])
@distributed(2)
def test_shares_follow_the_speeds(sync):
    def shares_after(steps):
        runs.train(trainer, steps, lambda step: toy.batch(step, rows=32))
        return trainer.plan.shares

    device = Device([10, 30][rank()])
    trainer = toy.trainer(loss=device, sync=sync)
    assert shares_after(10) == pytest.approx((0.75, 0.25), abs=0.01)
    device.seconds_per_sample = [90, 30][rank()]
    assert shares_after(16) == pytest.approx((0.25, 0.75), abs=0.01)
    assert device.rows[-1] == [8, 24][rank()]


@distributed(2)
def test_a_rank_with_no_rows_reports_the_fleets_last_finite_loss():
    def batch(step):
        x, y = toy.batch(step)
        return x, y * (math.nan if step == 3 else 1)

    trainer = toy.trainer(sync="diloco:every=4,fragments=1,delay=0", shares=(0, 1))
    losses = torch.tensor([result.loss for result in runs.train(trainer, 6, batch)])
    idle, busy = runs.of_all_ranks(trainer, losses)
    assert idle.tolist() == [busy[0]] * 4 + [busy[2]] * 2
