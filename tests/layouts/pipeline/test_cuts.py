"""Any graph, cut anywhere, gives its own loss and gradients; and the chosen cuts are the best."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from oddfleet.data.batch import read_batch
from oddfleet.layouts.pipeline.planning import StagePlan
from oddfleet.layouts.pipeline.program import Chunk, Recomputing
from oddfleet.layouts.pipeline.split_points import Flow, SplitPoints, rank_parameters
from oddfleet.layouts.pipeline.stages import Chain, Stages, busy_seconds, choose_stages
from tests import hf_models as hf
from tests import toy
from tests.graph.test_trace import CPU, captured, with_gradients

OPERATIONS = {
    "layer": lambda layer, a, b: layer(a),
    "sum": lambda layer, a, b: a + b,
    "in place": lambda layer, a, b: (a + 1).add_(b).sub_(layer.bias),
    "through a view": lambda layer, a, b: (c := a + 0, c[:, :2].add_(layer(b)[:, 2:]), c)[2],
    "transposed": lambda layer, a, b: a.tanh() @ layer.weight.T,
    "detached": lambda layer, a, b: a * b.detach(),
    "free": lambda layer, a, b: a * torch.arange(4),
    "picked": lambda layer, a, b: a.gather(1, b.argsort(1)),
}
STEPS = st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 4), st.integers(1, 3), st.integers(1, 6))


def levels_of(model, loss, batch):
    flow = Flow(captured(model, loss, batch))
    of_parameter = rank_parameters(flow, dict(model.named_parameters()))
    return SplitPoints(flow, of_parameter), of_parameter


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=3, max_size=10), st.sets(st.integers(1, 4)), st.sampled_from(["keep", "recompute"]))
def test_random_graphs_at_random_cuts(steps, cuts, activations):
    def loss(model, batch):
        values = [batch[0], model[0](batch[0])]
        for name, layer, a, b in steps:
            values.append(OPERATIONS[name](model[layer], values[-a % len(values)], values[-b % len(values)]))
        return F.mse_loss((values[-1] + values[1] + values[-2])[:, :2], batch[1])

    model, batch = nn.ModuleList(nn.Linear(4, 4) for _ in range(5)).double(), toy.batch()
    expected, (levels, _) = with_gradients(model, loss(model, batch)), levels_of(model, loss, batch)
    edges = [0, *(cut for cut in sorted(cuts) if cut < levels.count and levels.can_cut_after(cut - 1)), levels.count]
    tasks, passed = [], []
    for some in itertools.starmap(slice, itertools.pairwise(edges)):
        chunk = Chunk(levels, some, some.stop == levels.count, Recomputing(activations, (), {}), CPU)
        tensors = levels.flow.graph.bind(read_batch(batch), range(12), CPU, chunk.sources)
        tensors |= {index: model.get_parameter(name) for name, index in chunk.parameters.items()}
        for value, tensor in zip(chunk.inputs, passed, strict=True):
            tensors[value.index] = (tensor if value in chunk.differentiated else tensor.detach()).clone()
        passed = chunk.forward(tensors, tasks)
    mean, _ = with_gradients(model, passed[0])
    with torch.no_grad():
        for task in tasks:
            task()
    toy.assert_close((mean, {name: p.grad for name, p in model.named_parameters()}), expected)


def test_only_the_residual_stream_crosses_before_a_norm_that_is_written_out():
    levels, of_parameter = levels_of(hf.llama(), None, hf.text(0))
    for norm in ("input_layernorm", "post_attention_layernorm"):
        assert [value.shape for value in levels.crossing[of_parameter[f"model.layers.0.{norm}.weight"] - 1]] == [
            (7, 6, 16)
        ]


def chain(work, slowness, crossing=None, budgets=None, rate=1e9):
    ranks, levels = range(len(slowness)), len(work)
    seconds = [[[part * factor] * 3 for part in work] for factor in slowness]
    links = [[0.0 for _ in ranks] for _ in ranks], [[rate for _ in ranks] for _ in ranks]
    sizes = [10.0] * levels, [0.0] * levels, [0.0] * levels, crossing or [0.0] * levels
    return Chain(16, seconds, [0.0 for _ in ranks], *sizes, *links, budgets or [1e9 for _ in ranks])


@settings(max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=3, max_size=7), st.lists(st.integers(1, 5), min_size=2, max_size=3))
def test_the_cuts_have_the_least_bottleneck(work, slowness):
    costs, order = chain(work, slowness), tuple(range(len(slowness)))

    def bottleneck(cuts):
        return max(busy_seconds(costs, Stages("1f1b", order, cuts), 1).values())

    stages, _ = choose_stages(costs, Stages("1f1b", order, ()), False, True, [8])
    assert bottleneck(stages.cuts) <= 1.005 * min(
        map(bottleneck, itertools.combinations(range(1, len(work)), len(order) - 1))
    )


def test_links_memory_and_the_order_of_devices_count():
    def chosen(costs):
        stages, _ = choose_stages(costs, Stages("auto", (0, 1), ()), True, True, [1, 16])
        return stages.order, stages.cuts, stages.microbatches

    assert chosen(chain([1] * 6, [1, 1])) == ((0, 1), (3,), 16)
    assert chosen(chain([1] * 6, [1, 1], crossing=[99, 1, 99, 99, 99, 0], rate=1))[1] == (2,)
    assert chosen(chain([1] * 6, [1, 1], crossing=[0, 0, None, 0, 0, 0]))[1] in ((2,), (4,))
    assert chosen(chain([1] * 6, [1, 1], budgets=[55, 15]))[:2] in (((0, 1), (5,)), ((1, 0), (1,)))
    assert chosen(chain([1, 5], [1, 5]))[0] == (1, 0)


def settled(slowness):
    """A plan for two equal ranks, after its first steps have taken so many times as long as was timed."""
    seconds = [[[0.1, 0.1, 0.1]] * 4] * 2
    links = [[0.001] * 2] * 2, [[1e9] * 2] * 2
    chain = Chain(64, seconds, [0.0004] * 2, [1] * 4, [1] * 4, [1] * 4, [1] * 4, *links, [1e9] * 2)
    counts = [4, 8, 16, 32, 64]
    stages, _ = choose_stages(chain, Stages("auto", (0, 1), ()), False, True, counts)
    plan = StagePlan({}, chain, stages, counts, False, False)
    timed = busy_seconds(chain, stages, stages.microbatches).values()
    for factor in slowness:
        took = [factor * each for each in timed]
        plan.follow(took, stages.microbatches, 1)
    learnt = list(busy_seconds(plan.chain, stages, stages.microbatches).values())
    assert learnt == pytest.approx(took, rel=1e-6 if len(set(slowness)) == 1 else 0.1)
    return stages.microbatches, plan.stages.microbatches


def test_a_delay_that_all_stages_share_leads_to_fewer_microbatches():
    planned, kept = settled([1] * 4)
    assert kept == planned
    assert settled([1.3] * 4)[1] < planned
    assert settled([1.3, 1, 1.3, 1.3])[1] == planned
