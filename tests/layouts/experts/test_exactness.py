"""The table's jobs with a mixture put into each model, and jobs of mixtures under every layout that splits rows."""

import dataclasses
from functools import partial

import torch
from torch import nn

import oddfleet
from tests import hf_models as hf
from tests import mixtures
from tests.exactness import table
from tests.exactness.suite import Fleet, exactness_test
from tests.exactness.table import Job


def _with_a_mixture(build):
    """After the model's first linear layer."""
    model = build()
    linear = next(module for module in model.modules() if isinstance(module, nn.Linear))
    width = linear.out_features
    linear.moe = oddfleet.nn.MoE([mixtures.Expert(width, 3) for _ in range(3)], width, balance=0)
    linear.register_forward_hook(lambda module, _, y: y + module.moe(y))
    return model


def _ours(model=mixtures.Mixture, loss=mixtures.loss, batch=mixtures.batch, **changes):
    return Job(model, loss, batch, **changes)


def _theirs(model, **changes):
    return Job(model, None, hf.text, tolerance=2e-5, **changes)


def _unbalanced(**options):
    return partial(mixtures.Mixture, balance=0, z_loss=0, **options)


def _skipping(model, batch):
    """Some rows skip a layer, so that ranks reach different ones, and different numbers of them."""
    x, y, mask, labelled, kinds = batch
    terms = [
        (model(x[rows], mask[rows], layers) - y[rows])[labelled[rows]].square().sum()
        for kind, layers in enumerate([(1,), (0, 1), ()])
        if (rows := kinds == kind).any()
    ]
    return sum(terms) / labelled.sum(), labelled.sum()


def _freeze_in_turns(step, model, _):
    model.requires_grad_(step != 1).last.requires_grad_(True)
    model.layers[0].experts[1].requires_grad_(step < 2)
    model.layers[1].experts[0].down.requires_grad_(step % 2 == 1)


def _normed(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, width))


_SGD = {"optimizers": ("sgd",)}
JOBS = {
    f"table: {name}": dataclasses.replace(job, model=partial(_with_a_mixture, job.model))
    for name, job in table.JOBS.items()
    if job.loss is not None and name != "complex weights"
} | {
    "ours": _ours(optimizers=("sgd", "adamw", "adafactor")),
    "ours with capacity": _ours(partial(mixtures.Mixture, capacity=0.9), options={"clip_norm": 0.1}),
    "ours, top-1 of one expert": _ours(partial(mixtures.Mixture, 1, 1), **_SGD),
    "ours, top-3 with few tokens": _ours(
        partial(mixtures.Mixture, 9, 3), batch=lambda step: mixtures.batch(step, [1, 2, 5, 1][step], 2)
    ),
    "ours, lopsided": _ours(mixtures.lopsided, options={"clip_value": 0.02}),
    "ours, checkpointed": _ours(partial(mixtures.Mixture, capacity=1.2, reentrant=False), **_SGD),
    "ours, checkpointed reentrantly": _ours(_unbalanced(reentrant=True), mixtures.plain_loss, **_SGD),
    "ours in microbatches": _ours(_unbalanced(), mixtures.plain_loss, options={"microbatch_size": 2}),
    "ours, frozen in turns": _ours(before_step=_freeze_in_turns, optimizers=("adamw",)),
    "ours, skipped by some rows": _ours(
        _unbalanced(), _skipping, lambda step: (*mixtures.batch(step), (torch.arange(12) // 4 + step) % 3), **_SGD
    ),
    "ours with batch norm": _ours(partial(mixtures.Mixture, 3, expert=_normed), **_SGD),
    "mixtral": _theirs(mixtures.mixtral, optimizers=("sgd", "adamw", "adafactor")),
    "mixtral, checkpointed": _theirs(lambda: hf.checkpointed(mixtures.mixtral()), options={"clip_norm": 0.1}, **_SGD),
    "mixtral with lora": _theirs(lambda: hf.lora(mixtures.mixtral(initializer_range=0.1)), **_SGD),
    "qwen": _theirs(mixtures.qwen, optimizers=("adamw",)),
    "olmoe": _theirs(mixtures.olmoe, **_SGD),
    "gpt-oss": _theirs(mixtures.gpt_oss, **_SGD),
}

_OF_THE_DENSE_REST = "^table.*(/ada|/fused|in forward|annealed|nested|scheduler|clipping|. in microbatches|unlabelled)"
_RESTLESS = "rebalance=1,lend=true"
_CHIEF = "^(ours with capacity|ours, top-1.*|mixtral)/sgd|^ours, top-3.*/adamw"

test_experts_apart_get_what_one_process_gets = exactness_test(
    {
        "2 ranks, changing": Fleet(
            f"experts:{_RESTLESS},chunks=2", 2, [(3, 1), (0, 1), (1, 2), (1, 0)], without=_OF_THE_DENSE_REST
        ),
        "2 ranks, measured": Fleet("experts", 2, only="^(ours|mixtral)/sgd"),
        "3 ranks, one idle": Fleet("experts", 3, (3, 1, 0), only="^(ours|mixtral)/sgd"),
        "4 ranks, the main one idle": Fleet(f"experts:{_RESTLESS}", 4, (0, 5, 1, 2), only=f"{_CHIEF}|skipped"),
        "2 replicas of 2": Fleet(
            f"experts:replicas=2,{_RESTLESS}", 4, (2, 1, 1, 1), only="^(ours, top-3.*|mixtral)/adamw"
        ),
        "a GPU and a CPU": Fleet(f"experts:{_RESTLESS},chunks=2", ["cuda:0", "cpu"], (3, 1)),
        "two ranks on a GPU": Fleet("experts", ["cuda:0", "cuda:0"], only="^(ours|mixtral)/sgd"),
        "2 GPUs": Fleet(f"experts:{_RESTLESS},chunks=2", ["cuda:0", "cuda:1"], (1, 2)),
    },
    refused={
        "gradient penalty": ["create_graph", "layout='data'"],
        "ours with batch norm": ["BatchNorm layers.0.experts.0.1", "layout='data'"],
        "mixtral/adafactor": ["Adafactor", "data"],
    },
    jobs=JOBS,
    home=__name__,
)

test_a_router_sees_the_global_batch_under_other_layouts = exactness_test(
    {
        "data": Fleet("data", 3, (3, 0, 1), only="^(ours with.*|ours, (top-3.*|checkpointed)|mixtral)/sgd"),
        "sharded": Fleet("sharded", 2, (3, 1), only="^(ours with capacity|ours, top-3.*|mixtral)/adamw"),
        "pipeline": Fleet("pipeline:microbatches=1", 2, (1, 1), only="^(ours with capacity|ours, top-3.*)/adamw"),
        "replicas of one rank": Fleet("experts:replicas=2", 2, (3, 1), only="^mixtral/adafactor"),
    },
    jobs=JOBS,
    home=__name__,
)
