"""SparseLoCo: its code, its rule against a plain reference, its bytes, and sites that stay exact."""

import copy
import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import oddfleet
from oddfleet.config.local_syncs import TILE, tile_bits
from oddfleet.sync.sparseloco import Tiling, decode_indices, decode_values, encode_indices, encode_values
from tests import toy
from tests.exactness import table
from tests.ranks import distributed, rank
from tests.sync import runs


@settings(max_examples=60)
@given(st.integers(1, TILE), st.floats(0, 1), st.integers(1, 3), st.sampled_from(["random", "first", "last"]))
def test_indices_come_back_as_they_were_in_the_predicted_bits(tile, density, tiles, where):
    kept = max(1, round(density * tile))
    order = {"random": torch.rand(tiles, tile), "first": -torch.arange(tile), "last": torch.arange(tile)}[where]
    indices = order.expand(tiles, tile).topk(kept).indices.sort().values
    payload = encode_indices(indices, tile)
    assert torch.equal(decode_indices(payload, tiles, kept, tile), indices)
    size_bytes = sum(part.nbytes for part in [*payload, *encode_values(torch.ones(tiles, kept))[:2]])
    assert 0 <= size_bytes - tiles * tile_bits(kept, tile) / 8 < 3


@pytest.mark.parametrize("kept", [16, 45, 128, 200, 700])
def test_an_index_takes_little_more_than_its_entropy(kept):
    assert (tile_bits(kept, TILE) - 8) / kept - 2 < math.log2(math.comb(TILE, kept)) / kept + 0.8


def test_values_keep_their_signs_and_tiles_their_own_scales():
    torch.manual_seed(0)
    values = torch.randn(4, TILE).sort().values[:, :100] * torch.tensor([[1e3], [-1], [1e-4], [0]])
    decoded = decode_values(encode_values(values), 100)
    assert torch.equal(decoded.sign(), values.sign())
    assert ((decoded - values).norm(dim=1) <= 0.15 * values.norm(dim=1)).all()
    for alike in (torch.zeros(2, 5), torch.full((2, 5), -3.0)):
        assert torch.equal(decode_values(encode_values(alike), 5), alike)


def test_tiles_are_squares_where_a_matrix_divides_into_them():
    matrices = {"bias": torch.randn(7, 1), "square": torch.randn(128, 192), "odd": torch.randn(65, 70).double()}
    tiling = Tiling(matrices)
    tiles = tiling.cut(matrices)
    assert torch.equal(tiles[4], matrices["square"][64:, 64:128].flatten().double())
    runs.assert_equal(tiling.join(tiles), matrices)


def reference(options, optimizer, rows, steps):
    """Every replica's weights, in one process. The model is a single tile."""
    nets = [runs.model() for _ in rows]
    steppers = [optimizer(net) for net in nets]
    anchor = runs.flat(nets[0])
    shares = torch.tensor([(own.stop - own.start) / 12 for own in rows], dtype=torch.float64)[:, None]
    residuals = torch.zeros(len(rows), len(anchor), dtype=torch.float64)
    kept = options.kept(len(anchor), len(rows))
    flight = None
    for step in range(1, steps + 1):
        runs.step_apart(nets, steppers, rows, toy.batch(step - 1))
        weights = torch.stack([runs.flat(net) for net in nets])
        if flight:
            (change, left_at), flight = flight, None
            anchor = anchor - options.outer_lr * change
            for net, now in zip(nets, anchor + weights - left_at, strict=True):
                nn.utils.vector_to_parameters(now, net.parameters())
        if step % options.every == 0:
            residuals = options.decay(len(rows)) * residuals + anchor - weights
            sent = torch.zeros_like(residuals)
            for residual, own, share in zip(residuals, sent, shares, strict=True):
                indices = residual.abs().topk(kept).indices.sort().values
                own[indices] = decode_values(encode_values(residual[indices][None]), kept)[0].double() * bool(share)
            residuals = residuals - sent
            flight = (shares * sent).sum(0) / (shares * (sent != 0)).sum(0).clamp(min=1 / 3), weights
    return [runs.flat(net) for net in nets]


@distributed(3)
def test_it_follows_its_rule_with_unequal_shares_and_an_idle_rank():
    for optimizer, settings_ in [(runs.adam, {}), (toy.sgd, {"outer_lr": 0.7, "every": 3, "error_decay": 0.9})]:
        options = oddfleet.SparseLoCo(saving=30, **settings_)
        with toy.trainer(net := runs.model(), optimizer=optimizer, sync=options, shares=(3, 0, 1)) as trainer:
            runs.train(trainer, 14)
        expected = reference(options, optimizer, [slice(0, 9), slice(9, 9), slice(9, 12)], 14)
        toy.assert_close(runs.flat(net), expected[rank()])


@distributed(4)
def test_a_site_is_one_replica_and_only_its_first_rank_sends_out(tmp_path):
    os.environ["ODDFLEET_SITE"] = "ab"[rank() == 3]
    options = oddfleet.SparseLoCo(saving=30)
    for optimizer in (runs.adam, toy.sgd):
        with toy.trainer(net := runs.model(), optimizer=optimizer, sync=options, shares=(2, 0, 1, 1)) as trainer:
            runs.train(trainer, 8)
            trainer.save(tmp_path / optimizer.__name__)
            assert math.isfinite(trainer.evaluate([toy.batch()], weights="local").loss)
        with toy.trainer(net := runs.model(), optimizer=optimizer, sync=options, shares=(2, 0, 1, 1)) as trainer:
            trainer.load(tmp_path / optimizer.__name__)
            runs.train(trainer, range(8, 14))
        toy.assert_close(runs.flat(net), reference(options, optimizer, [slice(0, 9), slice(9, 12)], 14)[rank() == 3])
    with toy.trainer(net := runs.model(), sync="sparseloco:sites=0+1/2+3") as trainer:  # Fragments may land late.
        runs.train(trainer, 20)
        runs.assert_equal(*runs.of_all_ranks(trainer, runs.flat(net))[2:])
    with pytest.raises(oddfleet.Error, match="ranks 0 to 3 in order"):
        toy.trainer(sync="sparseloco:sites=0+2/1+3")


@distributed(2)
def test_it_saves_what_it_was_asked_to_with_its_checks_counted():
    for saving in (300, 1000):
        net = toy.model(nn.Linear(8, 640), nn.Linear(640, 640), nn.Linear(640, 8)).float()
        with toy.trainer(net, optimizer=runs.adam, sync=f"sparseloco:saving={saving}", shares=(1, 1)) as trainer:
            results = runs.train(trainer, 80, lambda step: [part.float() for part in toy.batch(step)])
        assert saving < 40 * runs.flat(net).nbytes / sum(result.bytes_sent for result in results[40:]) < 1.25 * saving


@pytest.mark.thorough
@distributed(2)
def test_awkward_models_learn_and_their_replicas_stay_close():
    for name in ("complex weights", "branches", "unequal labels and changing lengths"):
        job = table.JOBS[name]
        torch.manual_seed(0)
        net = job.model().double()
        net.register_parameter("scalar", nn.Parameter(torch.tensor(1.0)))
        net.register_parameter("empty", nn.Parameter(torch.ones(0, 3)))
        alone = copy.deepcopy(net)
        with toy.trainer(net, job.loss, runs.adam, sync="sparseloco:saving=10,every=2", shares=(1, 1)) as trainer:
            before = trainer.evaluate([job.batch(0)]).loss
            runs.train(trainer, 12, lambda _, job=job: job.batch(0))
            assert trainer.evaluate([job.batch(0)]).loss < before
        assert net.scalar == alone.scalar


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["pipeline:replicas=2", "sharded:replicas=2"])
@distributed(4)
def test_it_joins_replicas_that_are_split(layout):
    with toy.trainer(runs.model(), optimizer=runs.adam, layout=layout, sync="sparseloco:saving=10") as trainer:
        before = trainer.evaluate([toy.batch()]).loss
        runs.train(trainer, 13, lambda _: toy.batch())
        assert trainer.evaluate([toy.batch()]).loss < 0.9 * before
