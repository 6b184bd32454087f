"""A pipeline is priced as it really sends."""

import dataclasses

import pytest
import torch

from oddfleet.config.fleet_file import fleet_from_json, fleet_from_toml
from oddfleet.layouts.cost_model import Network
from oddfleet.layouts.pipeline.stages import Stages, step_seconds
from tests import hf_models, toy
from tests.layouts.pipeline.test_cuts import chain


def test_a_pipeline_gets_nothing_of_nvlink_unless_a_probe_has_timed_its_way():
    fleet = fleet_from_toml('devices = ["2 x RTX 3090"]\nlink = "nvlink"', "f.toml")
    network = Network.of(fleet).among([1, 0])
    assert (network.bytes_per_second[0, 1], network.staged_bytes_per_second[0, 1]) == (200e9, 1.5e9)
    timed = tuple(dataclasses.replace(link, staged_bytes_per_second=3e9) for link in fleet.links)
    stored = fleet_from_json(dataclasses.replace(fleet, links=timed).to_json(), "f.json")
    assert Network.of(stored).staged_bytes_per_second[0, 1] == 3e9


@pytest.mark.parametrize(("kind", "cuts", "seconds"), [("1f1b", (2,), 10), ("auto", (2,), 10), ("zb-v", (1, 2, 3), 0)])
def test_a_tied_weight_costs_its_way_there_and_back_if_it_leaves_its_rank(kind, cuts, seconds):
    untied, stages = chain([1] * 4, [1, 1], rate=100), Stages(kind, (0, 1), cuts, 4)
    tied = dataclasses.replace(untied, loans=[[0, 3, 500]])
    assert step_seconds(tied, stages) - step_seconds(untied, stages) == pytest.approx(seconds)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_tied_embedding_is_found_unless_it_is_frozen(frozen):
    net = hf_models.gpt2()
    table = net.get_input_embeddings().weight.requires_grad_(not frozen)
    with toy.trainer(net, None, layout="pipeline", optimizer=lambda net: torch.optim.SGD(net.parameters())) as trainer:
        trainer.step(hf_models.text(0))
        assert [loan[2] for loan in trainer.plan.decisions["chain"]["loans"]] == [table.nbytes] * (not frozen)
