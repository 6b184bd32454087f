"""Training through a reducer."""

import dataclasses
import functools
import math
import os

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.comm.coroutines import Job
from oddfleet.data.trees import leaves
from oddfleet.sync import compressed
from oddfleet.sync.reducers.low_rank import PowerSGDReducer
from tests import inside, toy
from tests.exactness import models, table
from tests.exactness.suite import Fleet, in_one_process, with_oddfleet
from tests.ranks import attempt, distributed, on_ranks, rank, succeeded
from tests.sync import runs

SHARES = (3, 0, 1)
JOBS = [
    name
    for name, job in table.JOBS.items()
    if job.loss and name not in ("a bucket a tensor", "an annealed weight", "a nested batch", "a scheduler")
]
OPTIMIZERS = {"mlp": "adamw", "batch norm": "fused", "branches": "adamw", "sparse gradients": "sparse adam"}
LOSSLESS = {"one bucket": ("topk:fraction=1,exact_steps=1", math.inf), "overlapped": ("randomk:fraction=1", 0)}


def lossless_jobs(kind):
    sync, compressed._OVERLAP_BYTES = LOSSLESS[kind]
    for name in JOBS:
        table.JOBS[name] = dataclasses.replace(table.JOBS[name], options=table.JOBS[name].options | {"sync": sync})
    fleet = Fleet("data", 3, SHARES)
    return {name: attempt(with_oddfleet, fleet, table.JOBS[name], OPTIMIZERS.get(name, "sgd")) for name in JOBS}


@pytest.fixture(scope="module", params=LOSSLESS)
def lossless(request):
    return on_ranks(3, lossless_jobs, request.param)


@pytest.mark.parametrize("name", JOBS)
def test_with_nothing_left_out_it_is_one_process(lossless, name):
    for result in lossless:
        toy.assert_close(succeeded(result[name]), in_one_process(table.JOBS[name], OPTIMIZERS.get(name, "sgd")))


@distributed(2)
def test_buckets_are_reduced_while_backward_still_runs():
    class Watching(oddfleet.Reducer):
        async def reduce(self, matrices, step):
            events.append(sorted(matrices))
            return {name: (torch.ones_like(matrix), matrix) for name, matrix in matrices.items()}

    def loss(model, batch):
        hidden = model[0](batch[0])
        hidden.register_hook(lambda _: events.append("the first layer"))
        return toy.loss(model[1:], (hidden, batch[1]))

    compressed._OVERLAP_BYTES, events = 0, []
    # The count travels first, and the hook of a later layer must find it there.
    Job.advance = functools.partialmethod(wait_and_advance, Job.advance)
    trainer = toy.trainer(runs.model(), loss, sync=Watching(), shares=(1, 1))
    trainer.step(toy.batch())
    events.clear()
    trainer.step(toy.batch())
    assert events == [["4.weight", "6.weight"], ["2.weight"], "the first layer", ["0.weight"]]


def wait_and_advance(job, advance):
    while job._pause and not callable(job._pause.until):
        job._pause.until.wait()
        advance(job)
    advance(job)


def low_rank(sync, optimizer, shares, overlap_bytes=math.inf):
    compressed._OVERLAP_BYTES = overlap_bytes
    with toy.trainer(net := runs.model(), optimizer=optimizer, sync=sync, shares=shares) as trainer:
        runs.train(trainer, 6)
    return runs.flat(net)


def low_rank_runs(shares):
    return [
        low_rank(sync, optimizer, shares, overlap_bytes)
        for sync in ("powersgd:rank=2", "powersgd:rank=1,iterations=2,warm_start=false", "halfrank:rank=2")
        for optimizer, overlap_bytes in ((toy.sgd, 0), (runs.adam, math.inf))
    ]


def near_and_far(shares):
    near = low_rank_runs(shares)
    os.environ["ODDFLEET_SITE"] = str(rank())
    return near, low_rank_runs(shares)


def test_power_iteration_on_unequal_ranks_is_that_on_one():
    (alone,) = on_ranks(1, low_rank_runs, None)
    for near, far in on_ranks(3, near_and_far, SHARES):
        toy.assert_close([near, far], [alone, alone])


@distributed(2)
def test_on_a_long_link_no_bucket_waits_for_the_round_trips_of_another():
    async def noting(self, matrices, step):
        events.append("sets out")
        reduced = await reduce(self, matrices, step)
        events.append("is back")
        return reduced

    os.environ["ODDFLEET_SITE"] = str(rank())
    compressed._OVERLAP_BYTES, events = 0, []
    reduce, PowerSGDReducer.reduce = PowerSGDReducer.reduce, noting
    toy.trainer(runs.model(), sync="powersgd:rank=1", shares=(1, 1)).step(toy.batch())
    assert events == ["sets out"] * 3 + ["is back"] * 3


@pytest.mark.parametrize("method", ["powersgd", "halfrank"])
@distributed(3)
def test_power_iteration_is_the_papers(method):
    net, reference = runs.model(), runs.model()
    trainer = toy.trainer(net, sync=f"{method}:rank=2,error_feedback=true,exact_steps=0", shares=SHARES)
    first = toy.batch(9)
    trainer.step(first)

    # The reference takes over after the one step that draws at random.
    optimizer, state = toy.sgd(reference), inside.parallelism(trainer).sync.state_dict()["feedback"]
    reference.load_state_dict(net.state_dict())
    for ours, theirs in zip(reference.parameters(), net.parameters(), strict=True):
        optimizer.state[ours]["momentum_buffer"] = (
            inside.state(trainer).update.optimizers[0].state[theirs]["momentum_buffer"].clone()
        )
    errors = {name: runs.of_all_ranks(trainer, error).mean(0) for name, error in state["residuals"].items()}
    factors = {name: kept if method == "powersgd" else kept["factor"] for name, kept in state["reducer"].items()}
    assert sorted(factors) == ["0.weight", "2.weight", "4.weight"]
    for step in range(4):
        optimizer.zero_grad()
        toy.loss(reference, toy.batch(step)).backward()
        for name, factor in factors.items():
            m = (weight := reference.get_parameter(name)).grad + errors[name]
            if method == "powersgd":
                p = torch.linalg.qr(m @ factor).Q
                q = factors[name] = m.T @ p
            elif step % 2 == 0:
                p = torch.linalg.qr(factor).Q
                q = factors[name] = m.T @ p
            else:
                q = torch.linalg.qr(factor).Q
                p = factors[name] = m @ q
            weight.grad, errors[name] = p @ q.T, m - p @ q.T
        optimizer.step()
        trainer.step(toy.batch(step))
    toy.assert_close(runs.flat(net), runs.flat(reference))


@distributed(3)
def test_momentum_and_weight_decay_before_the_reduction_are_torchs():
    compressed._OVERLAP_BYTES = 0
    for kind in ("heavy_ball", "average", "nesterov"):
        # A moving average is the heavy ball with a shorter step.
        options = {"lr": 0.02 if kind == "average" else 0.1, "momentum": 0.8, "nesterov": kind == "nesterov"}
        for job in (table.JOBS["branches"], table.Job(_LateFirst)):
            sync = f"topk:fraction=1,momentum=0.8,momentum_kind={kind},weight_decay=0.1,exact_steps=1"
            net, reference = (torch.manual_seed(0) and job.model().double() for _ in range(2))
            with toy.trainer(net, job.loss, runs.bare_sgd, sync=sync, shares=SHARES) as trainer:
                runs.train(trainer, 4, job.batch)
            sgd = functools.partial(torch.optim.SGD, weight_decay=0.1, **options)
            toy.plain(reference, map(job.batch, range(4)), job.loss, lambda model, sgd=sgd: sgd(model.parameters()))
            toy.assert_close(runs.flat(net), runs.flat(reference))


class _LateFirst(models.Recomputed):
    """The gradient that arrives twice is in the first bucket, which has left by the second time."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 2)


@distributed(3)
def test_all_replicas_stay_alike_to_the_bit_and_learn():
    compressed._OVERLAP_BYTES = 0
    for sync in runs.REDUCERS:
        net = runs.model().float()
        with toy.trainer(net, optimizer=runs.fitting(sync, runs.adam), sync=sync, shares=SHARES) as trainer:
            results = runs.train(trainer, 4, lambda _: [part.float() for part in toy.batch()])
            assert (runs.of_all_ranks(trainer, runs.flat(net)) == runs.flat(net)).all(), sync
        assert results[-1].loss < results[0].loss, sync


@distributed(2)
def test_under_fp16_the_loss_scale_falls_and_never_reaches_the_residuals():
    def run(sync):
        with toy.trainer(net := runs.model().float(), loss, sync=sync, shares=(3, 1), precision="fp16") as trainer:
            results = runs.train(trainer, 12, lambda step: [part.float() for part in toy.batch(step)])
        return runs.flat(net), results

    def loss(model, batch):
        return 4 * toy.loss(model, batch)

    (exact, expected), (lossless, results) = run("exact"), run("topk:fraction=1")
    assert [result.skipped for result in results] == [result.skipped for result in expected]
    assert (results[0].skipped, results[-1].skipped) == (True, False)
    toy.assert_close(lossless, exact, 2e-3)
    last = run("topk:fraction=0.5")[1][-1]
    assert 0 < last.diagnostics["residual_norm"] < 10 * last.grad_norm


@distributed(2)
def test_a_step_that_is_not_finite_on_one_rank_leaves_no_trace():
    def loss(model, batch):
        hidden = model[0](batch[0])
        if batch[2] and rank() == 1:  # The loss is finite, and so are the buckets that have left.
            hidden.register_hook(lambda gradient: gradient * batch[2])
        return toy.loss(model[1:], (hidden, batch[1]))

    compressed._OVERLAP_BYTES = 0
    for sync in ("powersgd:rank=2,momentum=0.5", "halfrank:rank=2", "svd:rank=2", "intsgd", "signum", "half"):
        ends = []
        for poisons in ([0, 0, 0], [math.inf, 0, 0, math.nan, 0]):
            with toy.trainer(
                net := runs.model(), loss, runs.fitting(sync, toy.sgd), sync=sync, shares=(1, 2)
            ) as trainer:
                for poison in poisons:
                    assert trainer.step((*toy.batch(trainer.steps), poison)).skipped == bool(poison), sync
            ends.append(runs.flat(net))
        runs.assert_equal(*ends)


@distributed(2)
def test_factors_keep_32_bits_with_16_bit_weights_and_under_the_users_autocast():
    for sync in ("powersgd:rank=1,momentum=0.5", "powergossip:rank=1", "diloco:every=2,reducer=powersgd,rank=1"):
        for dtype in (torch.bfloat16, torch.float32):
            batch = [part.to(dtype) for part in toy.batch()]
            with toy.trainer(toy.model().to(dtype), sync=sync, shares=(2, 1)) as trainer:
                with torch.autocast("cpu", enabled=dtype == torch.float32, cache_enabled=False):
                    results = [trainer.step(batch) for _ in range(4)]
                assert results[-1].loss < results[0].loss, sync
                with inside.group(trainer).call("a test"):
                    state = inside.parallelism(trainer).sync.state_dict()
            assert {leaf.dtype for _, leaf in leaves(state, "") if torch.is_tensor(leaf)} == {torch.float32}, sync


@pytest.mark.parametrize("sync", ["powersgd", "powergossip", "diloco:every=2,reducer=topk"])
def test_a_lossy_sync_on_one_rank_warns_and_trains(sync):
    with pytest.warns(UserWarning, match="no replicas to act on"):
        trainer = toy.trainer(sync=sync)
    results = runs.train(trainer, 9, lambda _: toy.batch())
    assert results[-1].loss < results[0].loss
    assert trainer.evaluate([toy.batch()]).diagnostics["total_bytes_sent"] == 0


def test_signs_are_refused_beside_an_optimizer_with_which_they_diverge():
    def warming_up(net):
        optimizer = runs.bare_sgd(net)
        torch.optim.lr_scheduler.LinearLR(optimizer, 1e-3)
        return optimizer

    for sync, optimizer, words in [("sign", warming_up, "rate of 0.002"), ("signum", runs.adam, "momentum of 0")]:
        with pytest.raises(oddfleet.Error, match=words):
            toy.trainer(optimizer=optimizer, sync=sync)
    with pytest.raises(oddfleet.Error, match="diverges"):
        oddfleet.DiLoCo(reducer=oddfleet.Sign())
    with pytest.warns(UserWarning, match="no replicas"):
        trainer = toy.trainer(optimizer=runs.fitting("sign", None), sync="sign")
    with trainer:
        trainer.step(toy.batch())
        inside.state(trainer).update.optimizers[0].param_groups[0]["lr"] = 0.1
        with pytest.raises(oddfleet.Error, match="diverges"):
            trainer.step(toy.batch())
