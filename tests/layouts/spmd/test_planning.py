"""What the search makes of real graphs. It is a pure function, so no rank runs here."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from oddfleet.config.errors import Error
from oddfleet.config.options import SPMD
from oddfleet.config.settings import parse_layout
from oddfleet.data.batch import read_batch
from oddfleet.data.loss import Objective
from oddfleet.graph.capture import capture
from oddfleet.layouts.spmd.calls import read_graph
from oddfleet.layouts.spmd.cost import Weight, cost_model, ideal_collectives
from oddfleet.layouts.spmd.planning import Decisions, Planning
from oddfleet.layouts.spmd.problem import AXES, FleetFigures, Prices, costs
from oddfleet.layouts.spmd.search import choose
from oddfleet.recipes.models.language import GPT


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def fleet(mbit, speeds=(4e10, 2e10), memory=math.inf):
    return FleetFigures(speeds, (memory,) * len(speeds), ideal_collectives(len(speeds), mbit, 1e-5))


def prepared(build, batch, options):
    with torch.device("meta"):
        model = build()
    rows, objective = read_batch(batch), Objective(model, classify, torch.device("cpu"), None)
    weights = {name: Weight(p.shape, p.nbytes, True, 4 * p.nbytes, True) for name, p in model.named_parameters()}
    return Planning(parse_layout(options), weights, False), lambda n: read_graph(capture(objective, rows, range(n), 0))


def planned(build, batch, figures, options="spmd"):
    planning, graph_of = prepared(build, batch, options)
    decisions = planning.first(graph_of, len(batch[0]), 1, figures, None)
    assert Decisions.from_json(decisions.as_json()) == decisions
    return decisions, {name: str(at) for name, at in decisions.homes.items()}


def head_heavy():
    features = nn.Conv2d(3, 64, 5), nn.Conv2d(64, 64, 5), nn.MaxPool2d(6)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(1024, 4096), nn.Linear(4096, 10))


def gpt():
    return GPT(4096, 8, layers=4, heads=6, width=384)


IMAGES = torch.zeros(128, 3, 32, 32), torch.zeros(128, dtype=torch.int64)
TEXT = (torch.zeros(4, 8, dtype=torch.int64),) * 2


def test_convolutions_go_by_rows_and_a_large_head_by_weights():
    decisions, homes = planned(head_heavy, IMAGES, fleet(1000))
    (strategy,) = decisions.strategies.values()
    assert (homes["0.weight"], strategy.ways[0]) == ("R", "S(0, rows), R, R → S(0, rows)")
    assert homes["4.weight"] == "S(0, weights 4096)"
    assert decisions.ratios["weights"][0] == pytest.approx(2 / 3, abs=0.02)


def test_few_tokens_and_wide_layers_split_by_heads_contractions_and_vocabulary():
    _, homes = planned(gpt, TEXT, fleet(1000))
    for block in range(4):
        assert homes[f"blocks.{block}.qkv.weight"] == "S(0, weights 3×6)"
        assert homes[f"blocks.{block}.out.weight"] == "S(1, weights 6)"
        assert homes[f"blocks.{block}.down.weight"] == "S(1, weights 1536)"
    assert homes["head.weight"] == "S(0, weights 4096)"


def test_many_tokens_get_data_parallelism_with_no_collective_in_the_pass():
    decisions, homes = planned(
        lambda: GPT(64, 128, layers=1, heads=4, width=64), (TEXT[0].repeat(16, 16),) * 2, fleet(300)
    )
    (strategy,) = decisions.strategies.values()
    assert set(homes.values()) == {"R"}
    assert strategy.ways[-1].endswith("→ P")
    assert not any("weights" in sharding for sharding in strategy.ways)


def test_each_choice_can_be_forced_and_forbidden():
    def homes(options):
        return " ".join(planned(head_heavy, IMAGES, fleet(1000), options)[1].values())

    assert "R" not in homes("spmd:stored=always")
    assert homes("spmd:factors=always").count("F") == 2
    assert "F" not in (neither := homes("spmd:stored=never,factors=never"))
    assert "stored" not in neither


def test_short_memory_splits_weights_then_cuts_the_batch_and_then_is_an_error():
    assert planned(head_heavy, IMAGES, fleet(1000, memory=90e6))[0].most_rows is None
    assert planned(head_heavy, IMAGES, fleet(1000, memory=40e6))[0].most_rows < 128
    with pytest.raises(Error, match=r"in the closest, [\d.]+ MB is missing \(rank \d lacks .* beyond its 30 MB"):
        planned(head_heavy, IMAGES, fleet(1000, memory=30e6))


@pytest.mark.parametrize("mbit", [30, 1000, 100_000])
def test_on_a_small_graph_the_search_equals_brute_force(mbit):
    planning, graph_of = prepared(
        lambda: nn.Linear(512, 2048, bias=False), (torch.zeros(9, 512), IMAGES[1][:9]), "spmd"
    )
    graph = graph_of(9)
    problem = cost_model(graph, planning.shardings(graph, 9), planning.weights, SPMD()).problem
    prices = Prices(fleet(mbit, (3e10, 2e10, 1e10)), dict.fromkeys(AXES, (3, 2, 1)))

    def seconds(picks):
        spent = list(costs(problem, picks))
        return sum(map(prices.seconds, spent)) + prices.exposed_seconds(sum(cost.summed_bytes for cost in spent))

    programs = list(itertools.product(*(range(len(choice.options)) for choice in problem.choices)))
    assert len(programs) > 50
    assert seconds(choose(problem, prices, 1e-3, 60)[0]) == pytest.approx(min(map(seconds, programs)), rel=1e-5)


def test_speeds_read_the_same_in_code_and_in_text_and_bad_ones_are_refused():
    assert SPMD(gflops=(50, 2.5)) == parse_layout("spmd:gflops=50/2.5") == parse_layout(str(SPMD(gflops=[50, 2.5])))
    for bad in ("50/0", "fast", "", (1, None), "inf"):
        with pytest.raises(Error, match="gflops of spmd takes a number above 0"):
            SPMD(gflops=bad)
