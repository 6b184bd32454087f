"""DiLoCo against plain references."""

import contextlib
import copy
import functools

import pytest
import torch

import oddfleet
from oddfleet.state.shard import Shard, in_parts
from tests import inside, toy
from tests.exactness import table
from tests.ranks import distributed, rank
from tests.sync import runs

ROWS = [slice(0, 9), slice(9, 9), slice(9, 12)]


@distributed(3)
def test_averaging_after_every_step_of_sgd_is_exact():
    def sgd(momentum, model):
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum, weight_decay=0.1)

    sync = "diloco:every=1,outer_lr=1,outer_momentum=0"
    # Each rank's momentum would keep the weight of an earlier step, so where counts change there is none.
    for name, momentum in {"mlp": 0.9, "unequal labels and changing lengths": 0, "complex weights": 0.9}.items():
        job, optimizer = table.JOBS[name], functools.partial(sgd, momentum)
        net = job.model().double()
        reference = copy.deepcopy(net)
        with toy.trainer(net, job.loss, optimizer, sync=sync, shares=(3, 0, 5)) as trainer:
            runs.train(trainer, 4, job.batch)
        toy.plain(reference, map(job.batch, range(4)), lambda m, b, job=job: mean_of(job.loss(m, b)), optimizer)
        toy.assert_close(net.state_dict(), reference.state_dict())


def mean_of(answer):
    return answer[0] if isinstance(answer, tuple) else answer


def top_quarter(change):
    return change * (change.abs() >= change.abs().flatten().topk(change.numel() // 4).values[-1])


def reference(options, optimizer, steps):
    """Every rank's model, in one process."""
    nets = [runs.model() for _ in ROWS]
    inner, anchor = [optimizer(net) for net in nets], runs.model()
    outer = torch.optim.SGD(anchor.parameters(), options.outer_lr, options.outer_momentum, nesterov=options.nesterov)
    shards = [Shard.whole(name, parameter, ()) for name, parameter in anchor.named_parameters()]
    fragments = in_parts(shards, [(part + 1) / options.fragments for part in range(options.fragments)])
    weights, residuals, landings = [3 * (rows.stop - rows.start) / 12 for rows in ROWS], {}, {}

    def weights_of(name):
        return [net.get_parameter(name).data for net in nets]

    def land(step):
        for shard, change, left_at in landings.pop(step, []):
            outer.zero_grad()
            shard.tensor.grad = change
            outer.step()
            for now, then in zip(weights_of(shard.name), left_at, strict=True):
                now += shard.tensor.data - then

    def leave(shard):
        changes = [weight * (shard.tensor.data - x) for weight, x in zip(weights, weights_of(shard.name), strict=True)]
        if options.reducer and shard.tensor.dim() > 1:
            wanted = torch.stack(changes) + 0.9 * residuals.get(shard.name, 0)
            changes = [top_quarter(each) for each in wanted]
            residuals[shard.name] = wanted - torch.stack(changes)
        return shard, sum(changes) / 3, [x.clone() for x in weights_of(shard.name)]

    for step in range(1, steps + 1):
        runs.step_apart(nets, inner, ROWS, toy.batch(step - 1))
        land(step)
        for number, fragment in enumerate(fragments, start=1):
            if step % options.every == number * options.every // options.fragments % options.every:
                landings[step + options.delay] = [leave(shard) for shard in fragment]
        land(step)
    return nets


@distributed(3)
def test_it_follows_its_rule_with_fragments_a_delay_momentum_and_a_reducer():
    topk = oddfleet.TopK(fraction=0.25, error_feedback=True, error_decay=0.9)
    for every, fragments, delay, nesterov, reducer, optimizer in [
        (3, 1, 0, True, None, runs.adam),
        (5, 2, 1, False, None, toy.sgd),
        (4, 2, 2, True, topk, runs.adam),
        (3, 3, 1, True, topk, toy.sgd),
    ]:
        timetable = {"every": every, "fragments": fragments, "delay": delay}
        options = oddfleet.DiLoCo(**timetable, outer_lr=0.7, outer_momentum=0.6, nesterov=nesterov, reducer=reducer)
        with toy.trainer(net := runs.model(), optimizer=optimizer, sync=options, shares=(3, 0, 1)) as trainer:
            results = runs.train(trainer, 11)
            trainer.state_dict()
        toy.assert_close(runs.flat(net), runs.flat(reference(options, optimizer, 11)[rank()]))
        if every == 4:  # Each landing reports, though the next fragment has left in the same step.
            assert [step for step in range(11) if "compression_error" in results[step].diagnostics] == [3, 5, 7, 9]


@distributed(2)
def test_between_synchronisations_nothing_is_sent():
    trainer = toy.trainer(net := runs.model(), sync="diloco:every=5,fragments=1,delay=0", shares=(1, 1))
    sent = [result.bytes_sent for result in runs.train(trainer, 10)]
    assert sent[5:9] == [0] * 4
    assert 0 < sent[9] - runs.flat(net).nbytes < 4000


@distributed(2)
def test_a_weight_that_is_frozen_while_it_travels_still_lands():
    trainer = toy.trainer(net := toy.model(), sync="diloco:every=2,fragments=1,delay=1", shares=(1, 1))
    runs.train(trainer, 2)
    net[0].requires_grad_(False)
    trainer.step(toy.batch())
    first, second = runs.of_all_ranks(trainer, net[0].weight)
    toy.assert_close(first, second)


@pytest.mark.parametrize("reducer", ["powersgd,rank=2", "randomk,fraction=0.5,error_feedback=true"])
@distributed(2)
def test_after_a_failure_that_ends_a_flight_the_ranks_still_agree(reducer, tmp_path):
    trainer = toy.trainer(runs.model(), sync=f"diloco:every=4,fragments=1,delay=2,reducer={reducer}", shares=(1, 1))
    runs.train(trainer, 4)
    # One rank's transfer is over, and the other hasn't looked at its own yet.
    sync = inside.parallelism(trainer).sync._across[0].sync
    with inside.group(trainer).call("a test"):
        sync._job.finish()
    with contextlib.suppress(oddfleet.Error):
        trainer.load(tmp_path / "missing")
    runs.train(trainer, range(4, 10))
    anchors = runs.of_all_ranks(trainer, torch.cat([anchor.flatten() for anchor in sync._anchors.values()]))
    runs.assert_equal(anchors[0], anchors[1])
    assert sync._feedback.state_dict()["number"] == 1
