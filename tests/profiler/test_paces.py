"""A row's time must not include what a pass costs for its weights. The clocks here are made up."""

import os
from unittest import mock

import pytest
import torch

from oddfleet.engine import measured_search, planning
from oddfleet.profiler import dry_run, profiler
from tests import toy
from tests.planner.fleets import fleet
from tests.ranks import distributed, rank


def measure(pass_seconds, sample_seconds):
    """The paces of the dry run and those that `auto` plans with, if rank 1 is half as fast."""
    seen, found = [2], {}

    def loss(net, batch):
        seen.append(len(batch))
        return net(batch).square().mean()

    def seconds(rows):
        return (1 + rank()) * (pass_seconds + rows * sample_seconds)

    def both_clocks(run, device):
        run()
        return seconds(seen[-1]), seconds(seen[-1])

    def spy(chooser, present, *args, real=measured_search.LayoutSearch._paces):
        found.update(rehearsed=present.paces, timed=real(chooser, present, *args))
        return found["timed"]

    with (
        mock.patch.dict(os.environ, ODDFLEET_PLAN_CACHE="off"),
        mock.patch.object(planning, "_SMALL_BYTES", 0),
        mock.patch.object(dry_run, "_time", lambda *args: seconds(len(args[3]))),
        mock.patch.object(dry_run, "both_clocks", both_clocks),
        mock.patch.object(profiler, "probe_fleet", return_value=fleet()),
        mock.patch.object(measured_search.LayoutSearch, "_paces", spy),
        toy.trainer(torch.nn.Linear(256, 256).double(), loss, layout="auto") as trainer,
    ):
        trainer.step(torch.ones(128, 256, dtype=torch.float64))
    return found["rehearsed"], found["timed"]


@distributed(2)
def test_a_slow_rank_is_not_charged_its_pass_for_each_row():
    rehearsed, timed = measure(pass_seconds=0.13, sample_seconds=0.006)
    assert 1.5 < rehearsed[1] / rehearsed[0] < 3
    assert [pace.sample_seconds for pace in timed] == pytest.approx([0.006, 0.012], rel=1e-3)
    assert [pace.pass_seconds for pace in timed] == pytest.approx([0.13, 0.26], rel=1e-3)


@distributed(2)
def test_a_pass_too_long_to_time_twice_is_divided_as_its_work_is():
    _, timed = measure(pass_seconds=2, sample_seconds=0.1)
    assert timed[0].pass_seconds + 2 * timed[0].sample_seconds == pytest.approx(2.2, rel=1e-3)
    assert timed[0].pass_seconds > timed[0].sample_seconds
