"""What the experts layout does beside being exact: where experts sit, what travels, and the trainer's other calls."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from transformers import MixtralForCausalLM

import oddfleet
from tests import hf_models as hf
from tests import inside, mixtures, toy
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank


def built(model=mixtures.Mixture):
    torch.manual_seed(0)
    return model().double()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def trainer(layout="experts", model=mixtures.Mixture, loss=mixtures.loss, **options):
    return toy.trainer(built(model), loss, adam, layout=layout, **options)


def in_one_process(steps, model=mixtures.Mixture):
    net = built(model)
    return net, toy.plain(net, map(mixtures.batch, range(steps)), lambda *both: mixtures.loss(*both).mean, adam)


def total(results, name):
    return sum(result.diagnostics[name] for result in results)


@distributed(2)
def test_experts_move_with_their_state_and_average_and_the_result_stays(tmp_path):
    net, losses = in_one_process(6)
    averages = []
    for layout, moves in (("experts:rebalance=1", True), ("experts:rebalance=0", False)):
        with trainer(layout, shares=(1, 1), ema=0.5, run_dir=tmp_path / str(moves)) as fleet:
            results = [fleet.step(mixtures.batch(step)) for step in range(6)]
            assert (total(results[1:], "experts_moved") > 0) == moves
            assert all(math.isfinite(value) for result in results for value in result.diagnostics.values())
            toy.assert_close([result.loss for result in results], losses)
            toy.assert_close(fleet.state_dict(), net.state_dict() if fleet.is_main else {})
            averages.append(fleet.state_dict(weights="ema"))
    toy.assert_close(*averages)


@distributed(2)
def test_a_loan_evens_out_what_no_placement_can():
    served = {}
    for lend in (False, True):
        with trainer(f"experts:lend={lend}", partial(mixtures.Mixture, 1, 1), shares=(2, 1)) as fleet:
            served[lend] = fleet.step(mixtures.batch()).diagnostics["choices_served"]
    assert served[False] == [1, 0][rank()]
    assert served[True] == pytest.approx([2 / 3, 1 / 3][rank()], abs=0.05)


@distributed(2)
def test_shares_and_memory_set_how_many_experts_a_rank_holds():
    def model():
        return oddfleet.nn.MoE([nn.Linear(100, 100) for _ in range(8)], 100)

    expert_bytes = 4 * 8 * 101 * 100
    for options, held in (({"shares": (3, 1)}, (6, 2)), ({"memory": (3.5 * expert_bytes, 1e8)}, (2, 6))):
        with trainer(model=model, **options) as fleet:
            assert f"of 8 in 1 layer: {held[0]}, {held[1]}" in str(fleet.plan)
            assert (
                sum(shard.tensor.dim() == 2 for shard in inside.state(fleet).sharded_state.shards) == held[rank()] + 1
            )
    assert_refused([attempt(trainer, model=model, memory=3.5 * expert_bytes)], "doesn't fit", "Add ranks")


@distributed(2)
def test_a_token_travels_once_to_a_rank_and_no_experts_gradient_does():
    def model():
        return oddfleet.nn.MoE([nn.Linear(256, 256) for _ in range(4)], 256, k=4, balance=0)

    x = torch.randn(64, 256, dtype=torch.float64)
    with trainer(model=model, loss=lambda net, x: net(x).square().mean(), shares=(1, 1)) as fleet:
        sent = [fleet.step(x).bytes_sent for _ in range(2)][1]
    # Half of the tokens, the answers to the other half, and the gradients of the answers: the input needs none.
    assert 3 * x.nbytes / 2 < sent < 3.5 * x.nbytes / 2


def _resumed(folder, layout, shares, first, last):
    with trainer(layout, shares=shares) as fleet:
        if first:
            fleet.load(folder / str(first))
        losses = [fleet.step(mixtures.batch(step)).loss for step in range(first, last)]
        fleet.save(folder / str(last), overwrite=True)
    return losses


def _in_two_runs_and_in_one(folder):
    run = partial(_resumed, folder, "experts:rebalance=2,lend=true", (2, 1, 1))
    whole = run(0, 5)
    assert run(0, 3) + run(3, 5) == whole
    return whole


def _under_other_layouts(folder):
    return _resumed(folder, "experts", (1, 3), 5, 6) + _resumed(folder, "data", None, 6, 7)


@pytest.mark.thorough
def test_a_checkpoint_resumes_exactly_and_on_other_ranks_and_layouts(tmp_path):
    losses = on_ranks(3, _in_two_runs_and_in_one, tmp_path)[0] + on_ranks(2, _under_other_layouts, tmp_path)[0]
    toy.assert_close(losses + _resumed(tmp_path, "experts", None, 7, 8), in_one_process(8)[1])


@pytest.mark.thorough
@distributed(3)
def test_mixtral_is_evaluated_generates_and_is_exported(tmp_path):
    net, batch = built(mixtures.mixtral), hf.text(9)
    toy.plain(net, [hf.text(0)], lambda model, rows: model(**rows).loss, adam)
    net.eval()

    def generate(model, ids):
        """The second rank's row is over at once."""
        return model.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=stop, output_router_logits=False)

    ids = batch["input_ids"][:2]
    stop = int(net(ids[1:]).logits[0, -1].argmax())
    with trainer(model=mixtures.mixtral, loss=None, shares=(1, 1, 0)) as fleet:
        fleet.step(hf.text(0))
        toy.assert_close(fleet.evaluate([batch]).loss, net(**batch).loss.item(), 1e-5)
        assert torch.equal(fleet.predict(ids, generate), generate(net, ids))
        for _ in range(2):
            sums = fleet.predict(ids, lambda model, ids: model.model.layers[1].mlp.experts.down_proj.sum() + 0 * ids)
            toy.assert_close(sums[0, 0], net.model.layers[1].mlp.experts.down_proj.sum(), 1e-4)
        fleet.export(tmp_path)
    if rank() == 0:
        loaded = MixtralForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
        toy.assert_close(loaded.state_dict(), net.state_dict(), 1e-5)


@distributed(2)
def test_mixed_precision_follows_the_data_layout():
    for precision in ("bf16", "fp16"):
        losses = []
        for layout in ("data", "experts:lend=true"):
            net = built(mixtures.mixtral).float()
            with toy.trainer(net, None, layout=layout, shares=(2, 1), precision=precision) as fleet:
                losses.append([fleet.step(hf.text(step)).loss for step in range(2)])
        toy.assert_close(*losses, 0.02)


@pytest.mark.thorough
@distributed(4)
def test_any_sync_joins_the_dense_rest_and_the_replicas():
    for layout, sync in (
        ("experts:rebalance=1", "powersgd:rank=1"),
        ("experts:replicas=2,rebalance=1", "intsgd"),
        ("experts:rebalance=1", "gossip"),
        ("experts:replicas=2", "diloco:every=2"),
    ):
        with trainer(layout, sync=sync, shares=(2, 1, 1, 1)) as fleet:
            before = fleet.evaluate([mixtures.batch()]).loss
            for _ in range(4):
                fleet.step(mixtures.batch())
            assert fleet.evaluate([mixtures.batch()]).loss < 0.9 * before, (layout, sync)


@pytest.mark.thorough
@distributed(2)
def test_a_compiled_model_trains_alike():
    with trainer(model=lambda: torch.compile(mixtures.Mixture(capacity=1), backend="eager"), shares=(2, 1)) as fleet:
        losses = [fleet.step(mixtures.batch(step)).loss for step in range(2)]
    toy.assert_close(losses, in_one_process(2, partial(mixtures.Mixture, capacity=1))[1])


@distributed(2)
def test_a_model_on_the_meta_device_is_filled_expert_by_expert(tmp_path):
    with trainer(model=mixtures.mixtral, loss=None, layout="data") as fleet:
        fleet.export(tmp_path)
        expected = fleet.step(hf.text(0)).loss
    with torch.device("meta"):
        net = built(mixtures.mixtral)
    with toy.trainer(net, None, layout="experts", weights=tmp_path) as fleet:
        toy.assert_close(fleet.step(hf.text(0)).loss, expected, 1e-5)


class _Counting(mixtures.Expert):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x)
        return super().forward(x)


def _tied():
    model = mixtures.Mixture()
    model.layers[0].experts[2].up = model.layers[0].experts[0].up
    return model


def _penalised(model, batch):
    return mixtures.loss(model, batch).mean + sum(weight.square().sum() for weight in model.parameters())


@distributed(2)
def test_what_it_cannot_do_is_refused_by_name():
    def step(**options):
        with trainer(shares=(1, 1), **options) as fleet:
            fleet.step(mixtures.batch())

    for options, words in (
        ({"model": toy.model}, ["no experts in this Sequential", "layout='data'"]),
        ({"model": partial(mixtures.mixtral, num_experts_per_tok=6)}, ["num_experts_per_tok=6", "number, 5"]),
        ({"model": partial(mixtures.Mixture, expert=_Counting)}, ["buffer layers.0.experts.", "seen"]),
        ({"model": _tied}, ["shares the trained parameter layers.0.experts.0.up.weight"]),
        ({"loss": _penalised}, ["outside its layer"]),
        ({"model": lambda: mixtures.with_adapted_experts(mixtures.mixtral())}, ["adapter", "target_parameters"]),
        ({"layout": "experts:replicas=3"}, ["replicas=3"]),
    ):
        assert_refused([attempt(step, **options)], *words)
