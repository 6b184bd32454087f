"""`backward` and `update` against one plain process, under every layout."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import oddfleet
from tests import mixtures, toy
from tests.exactness import models
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank, succeeded

FLEETS = {
    "one rank": (1, {"layout": "data"}),
    "data": (3, {"layout": "data", "shares": (3, 1, 0), "sync": "exact:bucket_mb=0.0001"}),
    "a spare": (3, {"layout": "data:ranks=0/2", "shares": (1, 0, 2)}),
    "sharded": (3, {"layout": "sharded:unit=1", "shares": (3, 0, 1)}),
    "sharded replicas": (4, {"layout": "sharded:replicas=2", "shares": (1, 2, 0, 3)}),
    "pipeline": (2, {"layout": "pipeline:microbatches=2", "shares": (2, 1)}),
    "pipeline replicas": (4, {"layout": "pipeline:replicas=2", "shares": (2, 2, 1, 1)}),
    "experts": (2, {"layout": "experts:rebalance=1", "shares": (3, 1)}),
    "spmd": (2, {"layout": "spmd:gflops=2/1,mbit=1000"}),
}
CALLING_THE_MODEL = ("one rank", "data", "a spare", "sharded", "sharded replicas")


def mixture():
    torch.manual_seed(0)
    return mixtures.Mixture().double()


def penalty(model, batch):
    return model(batch[0], batch[2]).square().mean()


def mean_of(answer, batch):
    return answer if isinstance(answer, tuple) else (answer, len(batch[0]))


def plain_step(net, optimizer, calls):
    """Each loss is one mean over all its batches. Returns each call's loss, and the step's."""
    net.zero_grad()
    answers = [(loss, *mean_of(loss(net, batch), batch)) for loss, batch in calls]
    total = sum(mean * count / sum(n for other, _, n in answers if other is loss) for loss, mean, count in answers)
    total.backward()
    optimizer.step()
    return [*(mean.item() for _, mean, _ in answers), total.item()]


def compare(net, options, calls_of, optimizer=toy.sgd):
    """Steps end in all three ways: with `last`, without it, and with `step`."""
    reference = copy.deepcopy(net)
    stepper = optimizer(reference)
    with toy.trainer(net, None, optimizer, **options) as trainer:
        for step in range(3):
            *calls, (last_loss, last_batch) = calls_of(step)
            expected = plain_step(reference, stepper, calls_of(step))
            got = [trainer.backward(batch, loss=loss).loss for loss, batch in calls]
            if step == 2:
                got += [expected[-2], trainer.step(last_batch, loss=last_loss).loss]
            else:
                got += [trainer.backward(last_batch, loss=last_loss, last=step == 0).loss, trainer.update().loss]
            toy.assert_close(got, expected)
        assert trainer.steps == 3
        state = trainer.state_dict()
    if rank() == 0:
        toy.assert_close(state, reference.state_dict())


def one_loss(options):
    compare(mixture(), options, lambda step: [(mixtures.plain_loss, mixtures.batch(step + n, n)) for n in (7, 1, 4)])


def two_losses(options):
    losses = [mixtures.plain_loss, penalty, mixtures.plain_loss, penalty]

    def calls_of(step):
        return [(loss, mixtures.batch(step + rows, rows)) for loss, rows in zip(losses, (7, 3, 2, 5), strict=True)]

    compare(mixture(), options, calls_of, lambda net: torch.optim.AdamW(net.parameters(), 0.01, eps=1e-4))


def two_optimizers(options):
    """As in a GAN: each loss reaches all parameters, and one optimizer steps."""

    def halves(net):
        parameters = list(net.parameters())
        optimizers = [torch.optim.SGD(parameters[start::2], 0.1, 0.9) for start in (0, 1)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]

    net, reference = mixture(), mixture()
    (optimizers, schedulers), plain = halves(net), halves(reference)
    with oddfleet.Trainer(net, optimizers, mixtures.plain_loss, scheduler=schedulers, **options) as trainer:
        for step, (place, loss) in enumerate([(0, mixtures.plain_loss), (1, penalty), (0, penalty)]):
            batch = mixtures.batch(step)
            plain_step(reference, plain[0][place], [(loss, batch)])
            plain[1][place].step()
            gradients = [p.grad for p in plain[0][place].param_groups[0]["params"] if p.grad is not None]
            if step == 1:
                trainer.backward(batch, loss=loss, last=True)
                result = trainer.update(optimizers[place])
            else:
                result = trainer.step(batch, loss=loss, optimizer=optimizers[place])
            toy.assert_close(result.grad_norm, torch.nn.utils.get_total_norm(gradients).item())
        state = trainer.state_dict()
    if rank() == 0:
        toy.assert_close(state, reference.state_dict())


def buffers(options):
    for make in (models.Bookkeeping, lambda: toy.model(nn.BatchNorm1d(8))):
        torch.manual_seed(0)
        compare(make().double(), options, lambda step: [(toy.loss, toy.batch(step + n, n)) for n in (9, 6)])


def a_branch_in_the_first_call_only(options):
    def loss(net, batch):
        return F.mse_loss(net(batch[0], batch[2]), batch[1])

    def calls_of(step):
        return [(loss, (*toy.batch(step + first, 6), torch.arange(6) == 5 * first - 1 + first)) for first in (1, 0)]

    torch.manual_seed(0)
    compare(models.Branches().double(), options, calls_of)


def sparse_gradients(options):
    def calls_of(step):
        return [(loss, toy.batch(step + n, n)) for loss, n in [(toy.loss, 5), (toy.loss, 7), (output, 4)][: 2 + step]]

    def output(net, batch):
        return net(batch[0]).mean()

    torch.manual_seed(0)
    compare(models.Sparse().double(), options, calls_of, lambda net: torch.optim.SGD(net.parameters(), 0.1))


CASES = [
    *((fleet, case) for fleet in FLEETS for case in (one_loss, two_losses, two_optimizers)),
    *((f, case) for f in CALLING_THE_MODEL for case in (buffers, a_branch_in_the_first_call_only, sparse_gradients)),
]


def run_cases(fleet):
    return {case.__name__: attempt(case, FLEETS[fleet][1]) for name, case in CASES if name == fleet}


@functools.cache
def results(fleet):
    return on_ranks(FLEETS[fleet][0], run_cases, fleet)


@pytest.mark.parametrize(("fleet", "case"), [(fleet, case.__name__) for fleet, case in CASES])
def test_a_step_in_halves_gets_what_one_process_gets(fleet, case):
    for result in results(fleet):
        succeeded(result[case])


@distributed(2)
def test_a_lossy_sync_sees_the_calls_as_one_batch():
    for sync in ("powersgd:rank=1", "diloco:every=2", "gossip"):
        states = []
        for in_halves in (False, True):
            with toy.trainer(sync=sync, shares=(1, 1)) as trainer:
                for step in range(4):
                    x, y = toy.batch(step)
                    if in_halves:  # Each rank gets the rows that it has of the whole batch.
                        trainer.backward((x[::2], y[::2]))
                        trainer.backward((x[1::2], y[1::2]), last=bool(step % 2))
                        trainer.update()
                    else:
                        trainer.step((x, y))
                states.append(trainer.state_dict())
        toy.assert_close(*states)


@distributed(2)
def test_gradients_stay_readable_and_the_model_may_be_evaluated_in_between():
    net, reference = toy.model(), toy.model()
    plain_step(reference, toy.sgd(reference), [(toy.loss, toy.batch(0)), (toy.loss, toy.batch(1))])
    with toy.trainer(net, shares=(2, 1)) as trainer:
        first = trainer.backward(toy.batch(0))
        toy.assert_close(trainer.evaluate([toy.batch(0)]).loss, first.loss)
        trainer.backward(toy.batch(1))
        trainer.update()
        toy.assert_close([p.grad for p in net.parameters()], [p.grad for p in reference.parameters()])


@distributed(2)
def test_a_resumed_run_goes_on_after_all_of_a_steps_batches(tmp_path):
    def trainer_and_batches():
        trainer = toy.trainer(shares=(2, 1))
        return trainer, trainer.batches(toy.dataset(24), 4)

    first, batches = trainer_and_batches()
    with first:
        stream = iter(batches)
        first.backward(next(stream))
        first.step(next(stream))
        first.save(tmp_path / "saved")
    second, batches = trainer_and_batches()
    with second:
        second.load(tmp_path / "saved")
        assert len(list(batches)) == 4


@distributed(2)
def test_halves_out_of_order_are_refused(tmp_path):
    net = toy.model()
    optimizers = [torch.optim.SGD(layer.parameters(), 0.1) for layer in (net[0], net[2])]
    with oddfleet.Trainer(net, optimizers, toy.loss, layout="data", shares=(1, 1)) as trainer:
        assert_refused([attempt(trainer.update)], "no gradients", "backward")
        assert_refused([attempt(trainer.backward, toy.batch(), loss=1)], "loss must be a function")
        trainer.backward(toy.batch(), last=True)
        assert_refused([attempt(trainer.save, tmp_path / "saved")], "between backward and update")
        assert_refused([attempt(trainer.backward, toy.batch())], "last=True", "update")
        assert_refused([attempt(trainer.step, toy.batch(), optimizer=toy.sgd(net))], "this trainer's optimizers")
        assert_refused([attempt(trainer.step, toy.batch(), optimizer=optimizers[rank()])], "of optimizer 1")
        trainer.backward(toy.batch(), last=True)
        assert_refused([attempt(trainer.update, optimizers[rank()])], "of optimizer 1")
        assert trainer.steps == 0
        toy.assert_close(net.state_dict(), toy.model().state_dict())


@distributed(2)
def test_a_repeated_batch_whose_loss_reads_a_changed_value_is_refused():
    def step(weights):
        seen = {"weight": 1, "is_full": False}

        def loss(model, batch):
            if seen["is_full"] and rank() == 1:
                seen["is_full"] = False
                raise torch.OutOfMemoryError("out of memory")
            return seen["weight"] * toy.loss(model, batch)

        with toy.trainer(None, loss, shares=(1, 1)) as trainer:
            for number, weight in enumerate(weights):
                seen |= {"weight": weight, "is_full": number == 1}
                trainer.backward(toy.batch(number))
            return trainer.update().loss

    toy.assert_close(step([1, 1]), sum(toy.loss(toy.model(), toy.batch(number)).item() for number in range(2)) / 2)
    with pytest.raises(oddfleet.Error, match="reads a value that the script has changed"):
        step([1, 2])
