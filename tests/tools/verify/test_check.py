"""Verdicts on small scripts. All run in one process and one set of ranks, and are judged afterwards."""

import contextlib
import dataclasses
import json
import secrets
import warnings

import pytest
import torch
from torch import nn

from oddfleet import Error
from oddfleet.tools.verify.check import verify
from oddfleet.tools.verify.record import WatchedRun, WatchOrders
from oddfleet.tools.verify.watch import Watch
from tests import toy
from tests.ranks import Failure, attempt, on_ranks

SCRIPTS = {}


def script(name, model=toy.model, loss=toy.loss, batch=toy.batch, optimizer=toy.sgd, orders=None, **options):
    def run(make_trainer):
        net = model()
        with make_trainer(net, optimizer(net), loss, **{"layout": "data", "shares": (2, 1)} | options) as trainer:
            for step in range(100):
                trainer.step(batch(step))

    SCRIPTS[name] = run, orders or {}


def coupled(model, batch):
    return (model(batch[0]) @ batch[1].T).logsumexp(1).mean()


def floats(step):
    return [tensor.float() for tensor in toy.batch(step)]


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(8))

    def forward(self, x):
        if len(x) > 10:  # More than the trainer tries by itself.
            self.peak.copy_(x.detach().amax(0))
        return x


def unseeded():
    return secrets.randbits(32)


def own_dataset(make_trainer):
    net = toy.model()
    with make_trainer(net, toy.sgd(net), toy.loss, layout="data", shares=(2, 1)) as trainer:
        for batch in trainer.batches(torch.utils.data.TensorDataset(*toy.batch(unseeded(), rows=36)), 12):
            trainer.step(batch)


def two_trainers(make_trainer):
    nets = [toy.model(), toy.model()]
    pairs = zip(nets, (toy.loss, coupled), strict=True)
    trainers = [
        make_trainer(net, toy.sgd(net), loss, layout="data", shares=(2, 1), split="always") for net, loss in pairs
    ]
    for step in range(100):
        trainers[step % 3 == 2].step(toy.batch(step))


script("plain")
script("sharded", layout="sharded")
script("idle", layout="sharded:ranks=1", shares=None)
script("idle and wrong", loss=coupled, shares=(1, 0), split="always")
script(
    "noisy adam",  # A bias before BatchNorm has no gradient but for rounding, which Adam scales up.
    lambda: toy.model(nn.BatchNorm1d(8)).float(),
    batch=floats,
    optimizer=lambda net: torch.optim.Adam(net.parameters(), lr=0.01),
)
script("bf16", lambda: toy.model().float(), batch=floats, precision="bf16")
script("nan", batch=lambda step: [tensor / (step != 1) for tensor in toy.batch(step)])
script("dropout off", lambda: toy.model(nn.Dropout()), orders={"dropout": False})
script("made exact", sync="topk", orders={"sync": "exact"})
script("unseeded_model", lambda: toy.model(seed=unseeded()))
script("unseeded_data", batch=lambda step: toy.batch(unseeded()))
script("random_layers", lambda: toy.model(nn.Dropout()))
script("coupled", loss=coupled, split="always")
script("coupled and safe", loss=coupled)
script("microbatch_statistics", lambda: toy.model(nn.BatchNorm1d(8)), microbatch_size=4, shares=(3, 1))
script("lossy_sync", sync="topk")
script("buffer", lambda: toy.model(Peak()))
script("update", optimizer=lambda net: torch.optim.SGD(net.parameters(), lr=0.1 * RANKS[0]))
SCRIPTS |= {"own dataset": (own_dataset, {}), "two trainers": (two_trainers, {}), "nothing": (lambda _: None, {})}
RANKS = [1]


class Stopped(BaseException):
    pass


def stop():
    raise Stopped


def orders_of(name):
    return WatchOrders("fleet", 2, steps=3, **SCRIPTS[name][1])


def run_all(folder, ranks, roles):
    RANKS[0], failures = ranks, {}
    for role in roles:
        for name, (run, _) in SCRIPTS.items():
            if role == "spread" and "idle" not in name:
                continue
            (folder / name / role).mkdir(parents=True, exist_ok=True)
            watch = Watch(
                dataclasses.replace(orders_of(name), role=role, ranks=ranks), WatchedRun(folder / name / role), stop
            )
            outcome = None
            with contextlib.suppress(Stopped), warnings.catch_warnings(action="ignore"):
                outcome = attempt(run, watch.trainer_class())
            failures[name, role] = outcome.message if isinstance(outcome, Failure) else ""
    return failures


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    failures = on_ranks(1, run_all, folder, 1, ("alone", "nudged"))[0]
    failures |= on_ranks(2, run_all, folder, 2, ("fleet", "spread"))[0]

    def verdict(name):
        return verify(
            lambda orders: (WatchedRun(folder / name / orders.role), failures[name, orders.role]), orders_of(name)
        )

    return verdict


@pytest.mark.parametrize(
    "name", ["plain", "sharded", "noisy adam", "bf16", "nan", "dropout off", "made exact", "coupled and safe"]
)
def test_a_sound_script_passes(verdict, name):
    found = verdict(name)
    assert found.same, str(found)
    assert [row.step for row in found.checks[0].steps] == [1, 2, 3]
    assert "Same: on 2 ranks" in str(found)
    figures = json.loads(found.to_json(), parse_constant=pytest.fail)
    assert figures["same"]
    assert figures["largest_difference"] < (0.1 if name in ("noisy adam", "bf16") else 1e-9)


@pytest.mark.parametrize(
    ("name", "step", "tensor"),
    [
        ("unseeded_model", 0, "0.weight"),
        *((name, 1, "0.weight") for name in ("random_layers", "coupled", "lossy_sync", "update")),
        ("microbatch_statistics", 1, "0.weight"),
        ("buffer", 1, "1.peak"),
    ],
)
def test_a_difference_is_placed_and_explained(verdict, name, step, tensor):
    found = verdict(name)
    (check,) = found.checks
    assert [cause.name for cause in check.causes] == [name], str(found)
    assert (found.same, check.first_difference.step, check.first_tensor.name) == (False, step, tensor)
    assert f"Likely cause: {check.causes[0].advice}" in str(found)


def test_unseeded_data_is_named_though_the_ranks_refuse_it(verdict):
    (refused,), (by_batches,) = verdict("unseeded_data").checks, verdict("own dataset").checks
    assert "passed another batch" in refused.error
    assert [cause.name for cause in (*refused.causes, *by_batches.causes)] == ["unseeded_data"] * 2


def test_idle_ranks_prove_nothing_so_each_gets_a_share(verdict):
    sound, wrong = verdict("idle"), verdict("idle and wrong")
    assert [(check.steps[0].shares, check.same) for check in wrong.checks] == [((1, 0), True), ((0.6, 0.4), False)]
    assert (sound.same, len(sound.checks), wrong.same) == (True, 2, False)


def test_every_trainer_of_a_script_is_checked(verdict):
    (check,) = verdict("two trainers").checks
    assert (check.first_difference.trainer, [cause.name for cause in check.causes]) == (1, ["coupled"])
    assert len(check.steps) == 6


def test_a_script_with_no_trainer_is_refused(verdict):
    with pytest.raises(Error, match=r"made no oddfleet\.Trainer"):
        verdict("nothing")
