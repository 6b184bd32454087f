"""A head that is tied to the embedding stays on one rank with it, where sending it would cost more."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oddfleet.layouts.pipeline import stages
from tests import toy
from tests.ranks import distributed


def chain(tied_bytes, ranks=2):
    """An embedding, eight blocks and a head that costs as much as three, at 10 MB a second."""
    levels = [[x, x, x] for x in (0.001, *[0.03] * 8, 0.09)]
    return stages.Chain(
        rows=16,
        seconds=[levels] * ranks,
        overhead=[0.002] * ranks,
        stored_bytes=[1e6] * 10,
        held_bytes=[1e6] * 10,
        kept_bytes=[1e5] * 10,
        crossing_bytes=[1e6] * 10,
        latency_seconds=[[0.0] * ranks] * ranks,
        bytes_per_second=[[1e7] * ranks] * ranks,
        budgets=[1e9] * ranks,
        loans=[[0, 9, tied_bytes]],
    )


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("tied_bytes", "schedule"), [(1000, "auto"), (20_000_000, "zb-v")])
def test_the_pipeline_is_folded_only_where_that_is_faster(tied_bytes, schedule, ranks):
    costs = chain(tied_bytes, ranks)
    straight, _ = stages.choose_stages(costs, stages.Stages("auto", tuple(range(ranks)), ()), True, True, [4, 8, 16])
    chosen = stages.folded(costs, straight, True, [4, 8, 16])
    assert chosen.kind == schedule
    assert stages.step_seconds(costs, chosen) < 1.5 * sum(costs.totals[0][-1]) / ranks


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(20, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.tokens.weight
        self.double()

    def forward(self, tokens):
        x = self.tokens(tokens)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("kind", ["captured", "eager"])
@distributed(2)
def test_a_folded_pipeline_is_exact_and_its_plan_repeats(kind):
    batches = [tuple(torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(step))) for step in range(7)]
    expected = toy.plain(Tied(), batches, loss)
    lending = stages._lending_seconds
    with (
        mock.patch.object(stages, "_lending_seconds", lambda *arguments: 1e6 * lending(*arguments)),
        toy.trainer(Tied(), loss, layout=f"pipeline:stages={kind}") as trainer,
    ):
        toy.assert_close([trainer.step(batch).loss for batch in batches], expected)
        plan = trainer.plan
    assert "schedule=zb-v" in plan.options
    with toy.trainer(Tied(), loss, layout=plan) as trainer:
        toy.assert_close([trainer.step(batch).loss for batch in batches], expected)
        assert "Schedule zb-v" in trainer.plan.details
