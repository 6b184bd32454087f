"""Stages without a graph."""

import contextlib

import pytest
import torch
from torch import nn

from oddfleet.data.batch import read_batch
from oddfleet.data.loss import Objective
from oddfleet.layouts.pipeline.trace import Trace
from tests import mixtures, toy
from tests.exactness.suite import Fleet, exactness_test
from tests.layouts.pipeline import models
from tests.layouts.pipeline.architectures import JOBS, Stack
from tests.ranks import distributed, needs_gpus, on_ranks, rank

EAGER = "pipeline:stages=eager"

test_stages_without_a_graph_get_what_one_process_gets = exactness_test(
    {
        "the architectures on 3": Fleet(f"{EAGER},microbatches=3", 3, (3, 1, 2), "^(deep|hidden)"),
        "the table on 2": Fleet(EAGER, 2, (3, 1), "^(?!deep|hidden).*(sgd|sparse adam)|mlp", without="checkpointing"),
        "measured": Fleet(EAGER, 2, only="deep (llama|t5|flux)|checkpointing"),
        "zb-v, recomputing": Fleet(f"{EAGER},schedule=zb-v,activations=recompute", 2, (1, 1), "deep (llama/|t5|bert)"),
        "2 replicas": Fleet(f"{EAGER},replicas=2", 4, (3, 3, 1, 1), "deep(, (tied|with fewer|with a skip)| llama/)"),
        "groups": Fleet(
            f"{EAGER},order=0+3/1+2", 4, (2, 1, 1, 1), "deep(, (tied|with a skip|with branches)| llama/sgd)"
        ),
        "unequal replicas": Fleet(
            f"{EAGER},order=0/2:1", 3, only="deep(, (tied|with a skip)| llama/sgd| llama with lora)"
        ),
        "one idle": Fleet(f"{EAGER},schedule=1f1b", 3, (1, 0, 2), "deep(, with (a skip|branches)| llama/sgd)"),
        "a GPU and a CPU": Fleet(EAGER, ["cuda:0", "cpu"], (1, 1), "deep (llama|t5).*sgd"),
    },
    refused={
        "gradient penalty": ["takes a gradient itself"],
        "buffers that change": ["changes the buffer"],
        "an annealed weight": ["again after later blocks"],
        "reentrant checkpoints|arrives twice": ["use_reentrant=False"],
        "an attribute|logits": ["another way than its result"],
        "^branches|complex": ["1 stage at most"],  # The dry run calls one unit of these.
        "a list": ["must hand on more than their results"],
    },
    jobs=JOBS,
    home="tests.layouts.pipeline.architectures",
    quick="the architectures on 3",
)


def _losses(trainer, steps):
    return [trainer.step(toy.batch(step)).loss for step in steps]


def _branching(model, batch):
    output = model(batch[0])
    return toy.loss(lambda _: output if output.isfinite().all() else 0 * output, batch)


@distributed(2)
def test_they_take_over_where_a_loss_has_no_graph_and_resume_under_another_layout(tmp_path):
    expected = toy.plain(models.deep(), map(toy.batch, range(5)))
    with toy.trainer(models.deep(), layout="pipeline", shares=(1, 1)) as trainer:
        got = _losses(trainer, [0])
        assert "without a graph" not in trainer.plan.details
        with pytest.warns(UserWarning, match="give way") if rank() == 0 else contextlib.nullcontext():
            got.append(trainer.step(toy.batch(1), loss=_branching).loss)
        assert "without a graph" in trainer.plan.details
        trainer.save(tmp_path / "a")
    with toy.trainer(models.deep(), _branching, layout="pipeline", shares=(1, 2)) as trainer:
        trainer.load(tmp_path / "a")
        toy.assert_close(trainer.evaluate([toy.batch(2)]).loss, expected[2])
        got += _losses(trainer, [2, 3])
        trainer.save(tmp_path / "b")
    with toy.trainer(models.deep(), layout="sharded", shares=(1, 2)) as trainer:
        trainer.load(tmp_path / "b")
        toy.assert_close(got + _losses(trainer, [4]), expected)


def _noisy(model, x):
    """The noise cancels only if every stage draws the same, whatever its own blocks have drawn."""
    for block in model.blocks:
        noise = 100 * torch.rand_like(x)
        x = block(x + noise) - noise
    return x


class _Drawing(nn.Linear):
    def forward(self, x):
        return x + 0 * super().forward(x) * torch.rand(3).sum()


@pytest.mark.parametrize(
    "devices", ["cpu,cpu", pytest.param("cuda:0,cpu", marks=[pytest.mark.thorough, needs_gpus(["cuda:0"])])]
)
def test_all_stages_draw_the_same_between_the_blocks(devices):
    for got, expected in on_ranks(2, _with_noise, devices=devices.split(",")):
        toy.assert_close(got, expected)


def _with_noise():
    def build():
        torch.manual_seed(0)
        return Stack(_noisy, lambda: _Drawing(4, 4)).double()

    with toy.trainer(build(), layout=EAGER, shares=(1, 1), split="always") as trainer:
        return _losses(trainer, range(2)), toy.plain(build(), map(toy.batch, range(2)))


def test_fused_experts_and_attention_count_as_the_work_that_plain_ones_do():
    def loss(net, ids):
        return net(ids, labels=ids, use_cache=False).loss

    def work(**implementations):
        net = mixtures.mixtral(output_router_logits=False, **implementations).float()
        batch = read_batch(torch.arange(16).view(2, 8))
        trace = Trace(Objective(net, loss, torch.device("cpu"), None), batch, range(2))
        return trace.costs({}, "keep").work[:, 0].sum()

    plain = work(experts_implementation="eager", attn_implementation="eager")
    assert work(experts_implementation="grouped_mm", attn_implementation="sdpa") == pytest.approx(plain)
