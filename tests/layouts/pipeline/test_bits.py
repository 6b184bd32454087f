"""Activations and their gradients in 8 and 4 bits."""

import math
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from oddfleet.layouts.pipeline.quantization import Quantizer, dequantize, quantize
from tests import inside, toy
from tests.ranks import assert_refused, distributed, outcomes, rank
from tests.sync import runs

ERRORS = {8: 0.012, 4: 0.16}


def rounded(x, bits):
    return dequantize(quantize(x, bits), bits, x.shape, x.dtype)


@settings(max_examples=40)
@given(
    st.sampled_from([8, 4]),
    st.tuples(st.integers(1, 5), st.integers(64, 200)),
    st.sampled_from([1e-12, 1, 1e9]),
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
)
def test_the_error_is_a_small_part_of_a_tensor_of_any_size(bits, shape, scale, dtype):
    x = (torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0)) * scale).to(dtype).T
    assert quantize(x, bits).shape == Quantizer(bits).on_the_wire([(x.shape, dtype)])[0][0]
    assert (rounded(x, bits) - x).double().norm() < ERRORS[bits] * x.double().norm()


def test_an_outlier_spares_its_neighbours_and_zeros_and_nans_stay():
    x = torch.randn(50, 64, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 30
    assert (rounded(x, 4) - x)[:, 1:].std() < 0.3
    assert not rounded(torch.zeros(3, 64), 4).any()
    for bad in (math.inf, math.nan):
        x[0, 1] = bad
        assert not rounded(x, 8)[0].isfinite().any()


def model():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Tanh(), nn.Linear(128, 128)) for _ in range(2)]
    return nn.Sequential(nn.Linear(4, 128), *blocks, nn.Linear(128, 2)).double()


@distributed(3)
def test_a_step_is_close_to_the_exact_one_on_fewer_bytes_and_evaluation_is_exact():
    os.environ["ODDFLEET_SITE"] = "ab"[rank() == 2]
    for stages, bits, between, cuts in [("captured", 8, "ranks", (2, 3)), ("eager", 4, "sites", (3,))]:
        layout = f"pipeline:cuts=2/3,microbatches=3,stages={stages},bits={bits},bits_between={between}"
        with toy.trainer(net := model(), layout=layout, shares=(1, 1, 1)) as trainer:
            sent_bytes = runs.train(trainer, 2)[1].bytes_sent
            held_out = trainer.evaluate([toy.batch(9)]).loss
            factors = inside.parallelism(trainer).layout._planned().chain.compression
        assert (factors[0][1] > 1, factors[1][2] > 1) == (2 in cuts, True)
        assert held_out == pytest.approx(toy.loss(net, toy.batch(9)).item(), 1e-9)
        assert rank() != 2 or 12 * 128 < sent_bytes < 12 * 128 * 8 / 2  # Gradients, which never go below 8 bits.

        toy.plain(exact := model(), map(toy.batch, range(2)))
        error = (runs.flat(net) - runs.flat(exact)).norm() / (runs.flat(exact) - runs.flat(model())).norm()
        assert 1e-4 < error < 2 * ERRORS[bits]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.head = nn.Linear(4, 64), nn.Linear(64, 64)

    def forward(self, x):
        scores = self.scores(x).masked_fill(torch.arange(64) > 60, -1e9)
        return (self.head(scores.tanh()) + scores).softmax(1)[:, :2]


def with_a_mask():
    trainer = toy.trainer(Masked().double(), layout="pipeline:cuts=head,microbatches=1,bits=8", shares=(1, 1))
    return trainer.step(toy.batch(rows=16))


def test_a_mask_that_crosses_a_cut_is_refused():
    assert_refused(outcomes(2, with_a_mask), "mask", "without bits")
