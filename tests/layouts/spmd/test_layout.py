"""The layout as users meet it, beyond exact steps."""

import re
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import fx, nn

import oddfleet
from oddfleet.config.settings import MemoryBudget
from oddfleet.layouts.spmd import planning
from oddfleet.recipes.models.language import GPT
from tests import inside, toy
from tests.ranks import distributed, on_ranks, rank

FREE = "mbit=1e6,latency_ms=0"
SPLIT = f"spmd:gflops=0.002/0.001,{FREE}"
WHOLE = "spmd:gflops=1000,mbit=1,latency_ms=100"


def gpt(layers=1):
    torch.manual_seed(0)
    return GPT(16, 8, layers=layers, heads=4, width=16).double()


def text(step, rows=3, length=4):
    ids = torch.randint(16, (rows, length + 1), generator=torch.Generator().manual_seed(step))
    return ids[:, :-1], ids[:, 1:]


def next_token(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


@distributed(2)
def test_other_rows_and_lengths_need_no_new_search_and_the_plan_shows_the_program():
    batches = [text(0), text(1, length=7), text(2, rows=2), text(3, rows=1, length=1), text(4)]
    with mock.patch.object(planning, "search", wraps=planning.search) as search:
        with toy.trainer(gpt(), next_token, layout=SPLIT) as trainer:
            toy.assert_close([trainer.step(batch).loss for batch in batches], toy.plain(gpt(), batches, next_token))
            assert isinstance(inside.parallelism(trainer).layout._latest.module, fx.GraphModule)
            plan = trainer.plan
        assert search.call_count == (rank() == 0)
    assert plan.layout == "spmd"
    assert not re.search(
        r"layer_norm .*weights", plan.details
    )  # No split by positions, which would hold for one length only.
    assert plan.predicted_seconds > 0
    assert plan.shares[0] > plan.shares[1] > 0
    for words in ("blocks.0.up.weight", "S(0, weights 64)", "11 + 5", "all_gather of 1.54 kB", "2 MFLOP/s"):
        assert words in str(plan), str(plan)


def _resumed(folder, layout, first, last, **options):
    with toy.trainer(gpt(), next_token, adam, layout=layout, ema=0.5, clip_norm=0.5, **options) as trainer:
        if first:
            trainer.load(folder / str(first))
        losses = [trainer.step(text(step)).loss for step in range(first, last)]
        trainer.save(folder / str(last))
        return losses, trainer.state_dict(weights="ema")


@distributed(2)
def test_checkpoints_resume_to_the_bit_and_cross_layouts(tmp_path):
    expected, average = _resumed(tmp_path / "data", "data", 0, 4)
    with toy.trainer(gpt(), next_token, adam, layout=SPLIT, ema=0.5) as trainer:
        trainer.load(tmp_path / "data/4")
        before = trainer.state_dict()
        trainer.evaluate([text(0)], weights="ema")  # It plans, while the average stands in for the weights.
        toy.assert_close((trainer.state_dict(), trainer.state_dict(weights="ema")), (before, average))
    losses = _resumed(tmp_path, SPLIT, 0, 1)[0] + _resumed(tmp_path, "data", 1, 2)[0]
    rest, state = _resumed(tmp_path, f"{SPLIT},stored=always", 2, 4)
    toy.assert_close((losses + rest, state), (expected, average))

    with toy.trainer(gpt(), next_token, adam, layout="spmd", shares=(3, 1)) as trainer:
        trainer.step(text(0))
        trainer.save(tmp_path / "measured")
        loss, details = trainer.step(text(1)).loss, trainer.plan.details
    with toy.trainer(gpt(), next_token, adam, layout="spmd", shares=(3, 1)) as trainer:
        trainer.load(tmp_path / "measured")
        assert (trainer.step(text(1)).loss, trainer.plan.details) == (loss, details)


@distributed(2)
def test_a_split_model_is_evaluated_asked_and_exported_before_and_after_a_step(tmp_path):
    def loss(model, batch):
        mean = next_token(model, batch)
        return oddfleet.Loss(mean, batch[1].numel(), {"twice": 2 * mean, "plain": 0.25})

    plain, batches = gpt(), [text(5), text(6, rows=1)]
    with toy.trainer(model := gpt(), loss, layout=SPLIT) as trainer:
        for step in range(2):
            expected = next_token(plain, [torch.cat(parts) for parts in zip(*batches, strict=True)]).item()
            result = trainer.evaluate(batches)
            toy.assert_close((result.loss, result.metrics), (expected, {"twice": 2 * expected, "plain": 0.25}))
            toy.assert_close(trainer.predict(text(7)[0]), plain(text(7)[0]))
            trainer.step(text(step))
            toy.plain(plain := gpt(), map(text, range(step + 1)), next_token)
        with pytest.raises(oddfleet.Error, match="split over several ranks"):
            model(text(0)[0])
        trainer.export(tmp_path)
    if rank() == 0:
        toy.assert_close(load_file(tmp_path / "model.safetensors"), plain.state_dict())


@distributed(2)
def test_mixed_precision_stays_near_the_data_layout():
    for precision in ("bf16", "fp16"):
        losses = []
        for layout in ("data", SPLIT):
            with toy.trainer(gpt().float(), next_token, layout=layout, precision=precision) as trainer:
                losses.append([trainer.step(text(step)).loss for step in range(2)])
        toy.assert_close(*losses, 0.02)
        assert losses[1][0] != pytest.approx(next_token(gpt().float(), text(0)).item(), abs=1e-6)


OWN = torch.Generator()


class Noisy(nn.Module):
    """Its carry shows each kind of draw, as the rank has it."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(64, dtype=torch.float64))

    def forward(self, x):
        y, pinned = F.dropout(self.weight.expand(len(x), -1), 0.5), self.weight.repeat(len(x), 1)
        pinned[:, :32].uniform_()
        return oddfleet.Loss(
            (y * x[:, :1]).mean() + 0 * pinned.sum(), carry=(y, pinned, torch.rand(len(x), 9, generator=OWN))
        )


def _draws():
    found = []
    for layout in (WHOLE, SPLIT):
        with toy.trainer(Noisy(), nn.Module.__call__, lambda m: torch.optim.SGD(m.parameters(), 1), layout=layout) as t:
            found.append(
                (t.step(torch.ones(6, 1)).carry, t.predict(torch.ones(1), lambda model, _: model.weight[None] * 1))
            )
    return found


def test_all_ranks_see_one_draw_and_the_gradient_follows_its_mask():
    first, second = on_ranks(2, _draws)
    toy.assert_close(first, second, 0)
    for (y, _, _), weight in first:
        assert 0.3 < (y == 0).double().mean() < 0.7
        assert len(y.unique(dim=0)) == len(y)
        toy.assert_close(weight[0], 1 - y.mean(0) / 64)


@distributed(2)
def test_rows_follow_the_measured_speeds_unless_those_are_given():
    speeds = mock.patch("oddfleet.profiler.profiler.measure_flops", return_value=1e6)
    for layout, follows in [("spmd:mbit=100,latency_ms=5", True), ("spmd:gflops=0.001,mbit=100,latency_ms=5", False)]:
        with speeds, toy.trainer(layout=layout) as trainer:
            # Whatever it does takes rank 1 three times as long.
            with mock.patch("oddfleet.timer.Stopwatch.read", return_value=1 + 2 * rank()):
                for step in range(2):
                    trainer.step(toy.batch(step, rows=512))
            assert trainer.plan.shares[0] == pytest.approx(0.75 if follows else 0.5, abs=0.02)


def _recomputed():
    def run(layout):
        saved = []
        with toy.trainer(gpt(), next_token, layout=layout) as trainer:
            trainer.step(text(0))
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
                return trainer.step(text(1, rows=32, length=8)).loss, sum(saved)

    layout = "spmd:gflops=0.001,mbit=1e6,latency_ms=0,stored=always"
    return run(layout), run(f"{layout},activations=recompute")


def test_recomputing_saves_less_and_changes_nothing():
    for (kept_loss, kept), (loss, saved) in on_ranks(2, _recomputed):
        toy.assert_close(loss, kept_loss)
        assert saved < 0.7 * kept


@distributed(2)
def test_a_batch_that_the_plan_has_no_room_for_runs_in_passes():
    rooms = mock.patch("oddfleet.profiler.profiler.Profiler.rooms", return_value=[MemoryBudget(12_000)] * 2)
    batches = [toy.batch(step, rows=256) for step in range(2)]
    with rooms, toy.trainer(layout=SPLIT, microbatch_size=200) as trainer:
        toy.assert_close([trainer.step(batch).loss for batch in batches], toy.plain(toy.model(), batches))
        assert inside.parallelism(trainer).layout._latest_count > 2


@distributed(4)
def test_any_sync_joins_the_replicas():
    def losses(layout, sync):
        with toy.trainer(layout=layout, sync=sync, shares=(1, 1, 1, 1)) as trainer:
            for _ in range(6):
                trainer.step(toy.batch(0))
            return trainer.evaluate([toy.batch(0)]).loss

    start = toy.loss(toy.model(), toy.batch(0)).item()
    for sync in ("powersgd:rank=2,exact_steps=0", "diloco:every=2", "powergossip"):
        assert (
            losses(f"{SPLIT},replicas=2,factors=always" if "gossip" in sync else f"{SPLIT},replicas=2", sync)
            < 0.9 * start
        )


@distributed(2)
def test_what_goes_wrong_is_named_on_every_rank():
    def run(batch=None, layout=SPLIT, **options):
        with toy.trainer(layout=layout, **options) as trainer:
            trainer.step(toy.batch())
            trainer.step(batch or toy.batch())

    def refused(words, *batch, **options):
        with pytest.raises(oddfleet.Error, match=words):
            run(*batch, **options)

    def by_value(model, batch):
        return value if (value := toy.loss(model, batch)) > 0 else -value

    refused("(?s)can't be captured.*test_layout.py.*data and sharded", loss=by_value)
    refused("3 speeds for 2 ranks", layout="spmd:gflops=1/2/3")
    refused("No spmd program fits the memory.* is missing", memory=1000)
    refused(
        "another graph", loss=lambda model, batch: toy.loss(model, batch).abs() if rank() else toy.loss(model, batch)
    )
    refused("same batch", toy.batch(rows=5 + rank()))
    refused("another batch", toy.batch(rank()))
    refused("Adafactor", layout="spmd:stored=always", optimizer=lambda model: torch.optim.Adafactor(model.parameters()))

    with warnings.catch_warnings(record=True) as seen, toy.trainer(layout=f"{SPLIT},search_seconds=0") as trainer:
        warnings.simplefilter("always")
        toy.assert_close([trainer.step(toy.batch()).loss], toy.plain(toy.model(), [toy.batch()]))
        assert "reached its time limit" in str(trainer.plan)
    assert any("best so far" in str(warning.message) for warning in seen) == (rank() == 0)
