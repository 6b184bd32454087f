"""Each mistake gets one clear error on every rank, before any update."""

import pytest
import torch
from torch import nn

import oddfleet
from tests import toy
from tests.ranks import assert_refused, attempt, on_ranks, rank


def stepped(batch=None, net=None, **options):
    net = toy.model() if net is None else net
    with toy.trainer(net, **options) as trainer:
        before = toy.snapshot(net)
        try:
            trainer.step(toy.batch() if batch is None else batch)
        finally:
            assert trainer.steps == 0
            toy.assert_close(net.state_dict(), before, 0)


def with_scheduler(make, other=False):
    net = toy.model()
    optimizer = toy.sgd(net)
    oddfleet.Trainer(net, optimizer, toy.loss, scheduler=make(toy.sgd(net) if other else optimizer))


def twice():
    net = toy.model()
    with toy.trainer(net):
        toy.trainer(net)


def after_close():
    with toy.trainer() as trainer:
        pass
    trainer.step(toy.batch())


def other_calls():
    with toy.trainer() as trainer:
        trainer.step(toy.batch())
        trainer.step(toy.batch()) if rank() else trainer.state_dict()


def frozen_on_one_rank():
    net = toy.model()
    with toy.trainer(net) as trainer:
        trainer.step(toy.batch())
        net[0].requires_grad_(rank() == 0)
        trainer.step(toy.batch())


def quantised():
    net = toy.model()
    net[0].weight = type("Params4bit", (nn.Parameter,), {})(torch.zeros(16, 1, dtype=torch.uint8), requires_grad=False)
    net[0].weight.quant_state = None
    toy.trainer(net)


def one_value_off():
    x, y = toy.batch()
    x[7, 2] += 0.01 * rank()
    return x, y


def batch_norm_on_one_rank(model, batch):
    return toy.loss(model if rank() else lambda x: model[-1](model[0](x)), batch)


MISTAKES = {
    "shares of the wrong length": (lambda: stepped(shares=(1, 2, 3)), "3 entries for 2 ranks"),
    "shares all zero": (lambda: stepped(shares=(0, 0)), "All shares are zero"),
    "negative shares": (lambda: stepped(shares=(2, -1)), "0 or more"),
    "shares wrong on one rank": (lambda: stepped(shares=(1, 1) if rank() else (1,)), "1 entries for 2 ranks"),
    "different shares": (lambda: stepped(shares=(1, 1 + rank())), "differ in their arguments: shares"),
    "unknown layout": (lambda: stepped(layout="dta"), "Unknown layout 'dta'. The known ones: auto, data"),
    "unknown option": (lambda: stepped(sync="exact:buckets=3"), "The known ones: bucket_mb, "),
    "unknown precision": (lambda: stepped(precision="fp8"), "'bf16', 'fp16'"),
    "negative clipping": (lambda: stepped(clip_norm=-1), "clip_norm must be a number above 0"),
    "no microbatch": (lambda: stepped(microbatch_size=0), "microbatch_size must be a whole number"),
    "no tensors": (lambda: stepped({"text": "a"}), "holds no tensor with rows"),
    "no rows": (lambda: stepped(toy.batch(rows=0)), "has no rows"),
    "a loss by rows": (lambda: stepped(loss=lambda m, b: m(b[0]).sum(1)), "not a scalar"),
    "a float for a loss": (lambda: stepped(loss=lambda m, b: 1.0), "not a scalar tensor"),
    "a negative count": (lambda: stepped(loss=lambda m, b: (toy.loss(m, b), -1)), "count is -1"),
    "a detached loss": (lambda: stepped(loss=lambda m, b: toy.loss(m, b).detach()), "depends on no parameter"),
    "no loss and no mapping": (lambda: stepped(loss=None), "Pass loss="),
    "a carry with time first": (
        lambda: stepped(loss=lambda m, b: oddfleet.Loss(toy.loss(m, b), carry=b[0].T), shares=(1, 1)),
        "Put rows in its first dimension",
    ),
    "another model's optimizer": (lambda: stepped(optimizer=lambda _: toy.sgd(toy.model())), "not parameters of this"),
    "an optimizer with a closure": (
        lambda: stepped(optimizer=lambda net: torch.optim.LBFGS(net.parameters())),
        "needs the argument 'closure'",
    ),
    "a scheduler with an argument": (
        lambda: with_scheduler(lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max")),
        "needs the argument 'metrics'",
    ),
    "another optimizer's scheduler": (
        lambda: with_scheduler(torch.optim.lr_scheduler.ConstantLR, other=True),
        "belongs to another optimizer",
    ),
    "different models": (
        lambda: stepped(net=nn.Linear(4, 2 + rank())),
        "weight is float32 of shape (3, 4) on rank 1",
    ),
    "different learning rates": (
        lambda: stepped(optimizer=lambda net: torch.optim.SGD(net.parameters(), lr=0.1 + rank())),
        "lr of group 0 of optimizer 0 is 1.1 on rank 1",
    ),
    "different batches": (lambda: stepped(toy.batch(rank()), toy.model(nn.BatchNorm1d(8))), "passed another batch"),
    "batches that differ in one value": (
        lambda: stepped(one_value_off()),
        "passed another batch than rank 0 at step 1",
    ),
    "batches of different sizes": (lambda: stepped(toy.batch(rows=1 + 6 * rank())), "passed another batch"),
    "different calls": (other_calls, "called step 2 while rank 0"),
    "different frozen weights": (frozen_on_one_rank, "train the same parameters"),
    "batch norm on one rank only": (
        lambda: stepped(net=toy.model(nn.BatchNorm1d(8)), loss=batch_norm_on_one_rank),
        "reached the BatchNorm 1",
    ),
    "a lazy model": (lambda: toy.trainer(nn.LazyLinear(2)), "weight is lazy"),
    "a model without values": (
        lambda: toy.trainer(nn.ParameterDict({"w": torch.empty(2, device="meta")})),
        "Nothing fills w",
    ),
    "4-bit weights outside their layer": (quantised, "0.weight is a Params4bit"),
    "two trainers of one model": (twice, "belongs to another trainer"),
    "a closed trainer": (after_close, "after close()"),
    "an average that isn't kept": (lambda: toy.trainer().state_dict(weights="ema"), "such as ema=0.999"),
}


def all_mistakes():
    return {name: attempt(make) for name, (make, _) in MISTAKES.items()}


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, all_mistakes)


@pytest.mark.parametrize("name", MISTAKES)
def test_every_rank_is_told(results, name):
    assert_refused([result[name] for result in results], MISTAKES[name][1])
