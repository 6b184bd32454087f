"""What researchers log, in results and in the run folder."""

import json
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from oddfleet.report.run_folder import Timings
from tests import toy
from tests.engine.test_measuring import Device
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank
from tests.sync import runs


def gradients(net, batch):
    names, parameters = zip(*net.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(toy.loss(net, batch), parameters), strict=True))


@distributed(2)
def test_each_tensors_figures_come_at_their_interval():
    net, reference = toy.model(), toy.model()
    trainer = toy.trainer(net, sync="topk:fraction=0.25,error_feedback=true,inspect_every=1", shares=(2, 1))
    figures = trainer.step(toy.batch()).diagnostics

    rows, weight = [(slice(8), 4 / 3), (slice(8, 12), 2 / 3)][rank()]
    own = gradients(reference, [part[rows] for part in toy.batch()])
    sizes = {name: weight * own[name].abs().flatten().sort().values for name in ("0.weight", "2.weight")}
    left = {name: values[: len(values) * 3 // 4] for name, values in sizes.items()}
    residual = torch.cat(list(left.values())).norm()
    expected = {"residual_norm": residual, "compression_error": residual / torch.cat(list(sizes.values())).norm()}
    expected |= {f"compression_error/{name}": left[name].norm() / sizes[name].norm() for name in sizes}
    expected |= {f"effective_lr/{name}": 0.1 / p.norm() ** 2 for name, p in net.named_parameters()}
    expected["grad_norm/0.bias"] = gradients(reference, toy.batch())["0.bias"].norm()
    assert {name: figures[name] for name in expected} == pytest.approx({n: v.item() for n, v in expected.items()})

    for sync in ("exact:", "powersgd:rank=1,", "gossip:", "diloco:every=3,fragments=1,delay=0,reducer=topk,"):
        with toy.trainer(sync=f"{sync}inspect_every=3", shares=(2, 1)) as trainer:
            detailed = [any("/" in name for name in result.diagnostics) for result in runs.train(trainer, 6)]
        assert detailed == [False, False, True] * 2


@distributed(3)
def test_spectra_are_of_the_difference_between_the_chosen_ranks():
    sync = "diloco:every=9,fragments=1,inspect_every=2,spectra=0.weight/2.bias,between=2-1"
    trainer = toy.trainer(net := toy.model(), sync=sync, shares=(1, 2, 3))
    figures = runs.train(trainer, 2)[-1].diagnostics
    weights, biases = runs.of_all_ranks(trainer, net[0].weight), runs.of_all_ranks(trainer, net[2].bias)
    expected = [*torch.linalg.svdvals(weights[2] - weights[1]).tolist(), (biases[2] - biases[1]).norm().item()]
    assert [value for name, value in figures.items() if name.startswith("singular_value/")] == pytest.approx(expected)
    assert "singular_value/0.weight/3" in figures


@distributed(3)
def test_spectra_of_several_pairs_add_nothing_to_the_methods_traffic():
    sent = []
    for inspection in ("", ",inspect_every=2,spectra=1.weight,between=0-1/2-0"):
        net = toy.model(nn.Linear(8, 300), nn.Linear(300, 8))
        with toy.trainer(net, sync=f"diloco:every=9,fragments=1{inspection}", shares=(1, 2, 3)) as trainer:
            result = runs.train(trainer, 2)[-1]
            weights = runs.of_all_ranks(trainer, net[1].weight)
        sent.append((result.bytes_sent, result.diagnostics["messages_sent"]))
    assert sent[0] == sent[1]
    for one, other in [(0, 1), (2, 0)]:
        largest = torch.linalg.svdvals(weights[one] - weights[other])[0].item()
        assert result.diagnostics[f"singular_value/1.weight/{one}-{other}/0"] == pytest.approx(largest)


@distributed(3)
def test_consensus_distances_are_exact_on_request_and_near_that_from_the_sketch():
    net = toy.model(nn.Linear(8, 60), nn.BatchNorm1d(60), nn.Linear(60, 60), nn.Linear(60, 8))
    trainer = toy.trainer(net, sync="gossip:gamma=0.1,topology=complete", shares=(1, 1, 1))
    runs.train(trainer, 4)
    exact = trainer.evaluate([toy.batch()]).diagnostics
    sketched = trainer.step(toy.batch()).diagnostics  # Posted a step ago.
    trainer.close()

    trainer = toy.trainer(net, sync="gossip:gamma=0.1,topology=complete,inspect_every=2", shares=(1, 1, 1))
    inspected = runs.train(trainer, 2)[-1].diagnostics
    evaluated = trainer.evaluate([toy.batch()]).diagnostics
    state = torch.cat([runs.flat(net), net[2].running_mean, net[2].running_var])
    for name, values in {"consensus_distance": runs.flat(net), "state_consensus_distance": state}.items():
        distance = (values - runs.of_all_ranks(trainer, values).mean(0)).norm().item()
        assert [inspected[name], evaluated[name]] == pytest.approx([distance] * 2)
        assert sketched[name] == pytest.approx(exact[name], rel=0.2)


@distributed(2)
def test_the_run_folder_has_the_figures_the_totals_and_the_timings(tmp_path):
    device = Device([10, 30][rank()])
    with toy.trainer(loss=device, sync="intsgd:exact_steps=0", shares=(1, 1), run_dir=tmp_path) as trainer:
        results = runs.train(trainer, 4)
        totals = trainer.evaluate([toy.batch()]).diagnostics
    assert totals == {
        "total_bytes_sent": sum(result.bytes_sent for result in results),
        "total_messages_sent": sum(result.diagnostics["messages_sent"] for result in results),
    }
    last = results[-1].diagnostics
    assert last["integer_scale"] > 0 <= last["clipped_fraction"]
    assert last["forward_seconds"] == pytest.approx([60, 180][rank()], rel=0.1)
    phases = [f"{name}_seconds" for name in ("forward", "backward", "sync", "optimizer", "wait")]
    assert 0.9 * results[-1].seconds < sum(last[name] for name in phases) <= results[-1].seconds
    if rank():
        return
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["bytes_sent"], line["diagnostics"]) for line in lines] == [
        (result.bytes_sent, result.diagnostics) for result in results
    ]
    assert lines[-1]["eval_diagnostics"] == totals
    timings = json.loads((tmp_path / "timings.json").read_text())["phases"]
    for name in [*phases, "compress_seconds"]:
        seconds = [result.diagnostics[name] for result in results]
        expected = {"mean": statistics.fmean(seconds), "deviation": statistics.pstdev(seconds), "count": 4}
        assert timings[name] == pytest.approx(expected, abs=1e-9)


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=30))
def test_timings_are_the_mean_and_deviation_of_all_steps(seconds):
    timings = Timings()
    for each in seconds:
        timings.add({"seconds": each, "diagnostics": {"messages_sent": 1}})
        timings.add({"eval_loss": 1})
    expected = {"mean": statistics.fmean(seconds), "deviation": statistics.pstdev(seconds), "count": len(seconds)}
    assert timings.phases == {"step_seconds": pytest.approx(expected, abs=1e-6)}


MISTAKES = {
    "gossip:spectra=0.weight": "needs an interval",
    "gossip:inspect_every=1,spectra=first": "the parameters are 0.weight",
    "gossip:inspect_every=1,spectra=0.weight,between=0-3": "no pair of the 3 ranks",
    "gossip:topology=0-1": "disconnected",
    "powergossip:topology=2x2": "doesn't fit 3 ranks",
}


def all_mistakes():
    return [attempt(toy.trainer, sync=sync) for sync in MISTAKES]


def test_options_that_do_not_fit_the_model_or_the_fleet_are_refused_on_every_rank():
    for words, *results in zip(MISTAKES.values(), *on_ranks(3, all_mistakes), strict=True):
        assert_refused(results, words)
