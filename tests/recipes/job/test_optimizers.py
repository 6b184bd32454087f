import warnings

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.config.errors import Error
from oddfleet.recipes.job.config import Config
from oddfleet.recipes.job.optimizers import check_syncs, make_optimization


def model():
    return nn.ModuleDict({"body": nn.Linear(2, 2), "norm": nn.LayerNorm(2), "head": nn.Linear(2, 2)})


def rates_and_decays(model, *override):
    optimization = make_optimization(model, Config(optimizer="adamw", lr=1, weight_decay=0.1, override=override))
    optimization.set_rates(0.5)
    groups = {parameter: group for group in optimization.optimizer.param_groups for parameter in group["params"]}
    return {name: (groups[p]["lr"], groups[p]["weight_decay"]) for name, p in model.named_parameters() if p in groups}


def test_weight_decay_spares_norms_and_biases():
    assert [name for name, (_, decay) in rates_and_decays(model()).items() if decay] == ["body.weight", "head.weight"]


def test_overrides_set_values_by_name_and_freeze_and_later_ones_win():
    net = model()
    found = rates_and_decays(net, "head.*:lr=4,weight_decay=0.3", "*.bias:weight_decay=0.2", "body.*:lr=0")
    assert found == {"norm.weight": (0.5, 0), "norm.bias": (0.5, 0.2), "head.weight": (2, 0.3), "head.bias": (2, 0.2)}
    assert not net["body"].weight.requires_grad


def test_a_tied_weight_answers_to_either_name():
    net = model()
    net["head"].weight = net["body"].weight
    assert rates_and_decays(net, "head.weight:lr=4")["body.weight"] == (2, 0.1)


@pytest.mark.parametrize(("override", "message"), [("head:lr=1", r"closest: head\."), ("*:lr=0", "nothing would")])
def test_an_override_that_matches_nothing_or_freezes_all_is_refused(override, message):
    with pytest.raises(Error, match=message):
        rates_and_decays(model(), override)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("adamw", torch.optim.AdamW, {"betas": (0.8, 0.7)}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.7)}),
        ("sgd", torch.optim.SGD, {"momentum": 0.8}),
        ("nesterov", torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
    ],
)
def test_each_optimizer_steps_as_torchs_own(name, kind, options):
    ours, theirs = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    theirs.load_state_dict(ours.state_dict())
    config = Config(optimizer=name, lr=0.1, weight_decay=0.5, momentum=0.8, beta2=0.7)
    optimizers = make_optimization(ours, config).optimizer, kind(theirs.parameters(), 0.1, weight_decay=0.5, **options)
    for net, optimizer in zip((ours, theirs), optimizers, strict=True):
        for _ in range(3):
            net.weight.grad = net.weight.detach().cos()
            optimizer.step()
    torch.testing.assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize(
    ("settings", "advice", "mended"),
    [
        ({"sync": "signum", "lr": 0.001}, "a momentum of 0", {"momentum": 0.0}),
        ({"sync": "sign", "optimizer": "sgd", "lr": 0.1}, "rate of 0.0002", {"lr": 0.0002}),
        ({"sync": "signum", "optimizer": "sgd", "lr": 0.1, "momentum": 0.0}, "rate of 0.002", {"lr": 0.002}),
    ],
)
def test_a_sync_that_needs_another_optimizer_says_which(settings, advice, mended):
    with pytest.raises(oddfleet.Error, match=advice):
        check_syncs(Config(**settings))
    with warnings.catch_warnings(action="error"):
        check_syncs(Config(**settings | mended))


def test_two_momenta_get_a_warning():
    with pytest.warns(UserWarning, match="--momentum 0"):
        check_syncs(Config(sync="powersgd:momentum=0.9"))
