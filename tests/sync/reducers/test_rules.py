"""Each reducer against its rule, on given matrices."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import oddfleet
from oddfleet.comm.connect import connect
from oddfleet.comm.coroutines import Job
from oddfleet.config.settings import parse_sync
from oddfleet.sync.reducers.base import Reduction, orthonormal
from oddfleet.sync.reducers.error_feedback import Feedback
from oddfleet.sync.reducers.registry import make_reducer
from tests import toy
from tests.ranks import distributed, rank
from tests.sync.runs import REDUCERS


def matrix(seed, rows=9, columns=7):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@contextlib.contextmanager
def ranks():
    with connect() as group, group.call("a test"):
        yield group


class Reducing:
    """Calls of it are steps, which give (mean, sent)."""

    def __init__(self, group, sync):
        self.group, self.state, self.number = group, {}, 0
        self.reducer = Feedback(options := parse_sync(sync), make_reducer(options), group).reducer

    def all(self, matrices, weight=1.0):
        self.step = Reduction(self.group, 0, self.number, weight, self.state)
        self.number += 1
        return Job(self.group, self.reducer.reduce(matrices, self.step)).finish()

    def __call__(self, given, weight=1.0):
        return self.all({"w": given}, weight)["w"]


def largest(values, count):
    return values * (values.abs() >= values.abs().flatten().topk(count).values[-1])


@pytest.mark.parametrize(
    "sync",
    [
        "randomrank:rank=3",
        "atomo:rank=2",
        "qsgd:levels=2,chunk=8",
        "natural",
        "randomk:fraction=0.5,error_feedback=false",
        "randomblock:fraction=0.5,error_feedback=false",
        "intsgd:bits=8,rounding=random",
        "hintquant:bits=8,rounding=random",
    ],
)
def test_unbiased_reducers_are_unbiased(sync):
    given, draws = matrix(0, 6, 5), 600
    with ranks() as group:
        reducing = Reducing(group, sync)
        estimates = torch.stack([reducing(given)[0] for _ in range(draws + 1)][1:])
    assert estimates.std(0).mean() > 1e-3
    standard_errors = estimates.std(0) / math.sqrt(draws)
    assert ((estimates.mean(0) - given).abs() < 4.5 * standard_errors + 1e-3).all()


@distributed(3)
def test_the_estimate_is_the_mean_of_what_was_sent_and_the_residual_is_the_rest():
    with ranks() as group:
        for sync in (each for each in REDUCERS if each != "signum"):
            options = parse_sync(sync)
            options = type(options)(**vars(options) | {"error_feedback": True, "error_decay": 0.5})
            feedback, residuals = Feedback(options, make_reducer(options), group), torch.zeros(3, 9, 7).double()
            for step in range(3):
                inputs = torch.stack([matrix(3 * step + each) for each in range(3)])
                feedback.begin(0, 1.0)
                mean = Job(group, feedback.reduce({"w": inputs[rank()].clone()})).finish()["w"]
                feedback.commit()
                both = [mean.tolist(), feedback.state_dict()["residuals"]["w"].tolist()]
                means, left = torch.tensor(group.exchange(sync, both), dtype=torch.float64).unbind(1)
                assert (means == mean).all(), sync
                sent = inputs + 0.5 * residuals - left
                toy.assert_close(mean, sent.mean(0), 0.02 if sync.startswith("half:") else 1e-9)
                residuals = left


@distributed(3)
def test_each_reducer_follows_its_rule():
    inputs = torch.stack([matrix(each) for each in range(3)])
    mine = inputs[rank()]
    u, values, vh = torch.linalg.svd(inputs, full_matrices=False)
    rules = {
        "half:dtype=bf16": mine.bfloat16(),
        "half:dtype=fp16": mine.half(),
        "svd:rank=2": (u[..., :2] * values[:, None, :2] @ vh[:, :2])[rank()],
        "topk:fraction=0.1": largest(mine, 6),
        "topk:fraction=0.3,chunk=7": torch.stack([largest(row, 2) for row in mine]),
        "sign": mine.sign(),
        "signnorm": mine.sign() * mine.abs().mean(),
        "hintquant:bits=8,rounding=nearest": (mine * (scale := 42 / 2 ** inputs.abs().max().log2().ceil())).round()
        / scale,
    }
    with ranks() as group:
        for sync, expected in rules.items():
            toy.assert_close(Reducing(group, sync)(mine)[1], expected)

        both = Reducing(group, "globaltopk:fraction=0.1").all({"a": mine, "b": 2 * mine})
        toy.assert_close(torch.cat([both["a"][1], both["b"][1]]), largest(torch.cat([mine, 2 * mine]), 13))

        for sync in ("randomk", "randomblock"):
            mean, _ = Reducing(group, f"{sync}:fraction=0.2,error_feedback=true")(mine)
            toy.assert_close(mean, inputs.mean(0) * (mean != 0))
            kept = mean.flatten() != 0
            assert kept.sum() == 13
            assert ((kept != kept.roll(1)).sum() == 2) == (sync == "randomblock")

        powers = Reducing(group, "natural")(mine)[1]
        assert ((powers / mine > 0.5) & (powers / mine < 2) & (powers.abs().log2() % 1 == 0)).all()

        levels = Reducing(group, "qsgd:levels=3,chunk=7")(mine)[1] / (unit := mine.norm(dim=1, keepdim=True) / 3)
        toy.assert_close(levels, levels.round())
        assert (levels - mine / unit).abs().max() < 1

        for sync in ("atomo:rank=2", "randomrank:rank=2"):
            assert torch.linalg.matrix_rank(Reducing(group, sync)(mine)[1]) == 2


@distributed(3)
def test_a_rank_with_no_rows_abstains_from_signs():
    inputs, weights = torch.stack([matrix(each) for each in range(3)]), torch.tensor([2.25, 0.75, 0]).double()
    signs = inputs.sign()[:2]
    expected = {
        "sign": (signs * weights[:2, None, None]).sum(0) / 3,
        "signum": signs.sum(0).sign(),
        "signnorm": (signs * inputs[:2].abs().mean((1, 2), keepdim=True)).sum(0) / 3,
    }
    with ranks() as group:
        for sync, mean in expected.items():
            toy.assert_close(Reducing(group, sync)(inputs[rank()], float(weights[rank()]))[0], mean)


@distributed(2)
def test_intsgd_is_exact_at_first_and_then_scales_by_a_running_norm():
    with ranks() as group:
        reducing, s = Reducing(group, "intsgd:bits=8,rounding=nearest,overflow=clip"), None
        for step, size in enumerate([1, 2, 0.5, 100]):
            inputs = size * torch.stack([matrix(2 * step + each) for each in range(2)])
            expected = inputs.mean(0)
            if s is not None:
                scale = math.sqrt(63 / (2 * 2 * s))
                integers = (scale * inputs).round()
                expected = integers.clamp(-63, 63).sum(0) / (2 * scale)
            toy.assert_close(reducing(inputs[rank()])[0], expected)
            s = 0.9 * (s or float(expected.square().sum())) + 0.1 * float(expected.square().sum())
        clipped = float((integers[rank()].abs() > 63).double().mean())
        assert clipped > 0
        assert reducing.step.diagnostics["clipped_fraction"] == pytest.approx(clipped)
        assert reducing.step.diagnostics["integer_scale"] == pytest.approx(scale)


@distributed(3)
def test_sums_never_overflow():
    syncs = ["hintquant:bits=8", "hintquant:bits=32", "half:dtype=fp16"]
    syncs += [f"intsgd:bits={bits},overflow={overflow}" for bits in (8, 32) for overflow in ("clip", "rescale")]
    signs = matrix(0).sign().float()
    with ranks() as group:
        for sync in syncs:
            reducing = Reducing(group, sync)
            reducing(1e-6 * signs)
            for size in (2.0**20, 1e12):
                mean, _ = reducing(size * signs)
                assert (mean.sign() == signs).all(), sync
                assert (mean.abs() <= 1.05 * size).all(), sync
                if "clip" not in sync and "half" not in sync:
                    torch.testing.assert_close(mean, size * signs, rtol=0.05, atol=0)


def test_more_ranks_than_the_integers_hold_are_refused():
    with ranks() as group:
        step = Reduction(group, 0, 0, 1, {})
    step.ranks = 128
    with pytest.raises(oddfleet.Error, match="bits=32"):
        make_reducer(oddfleet.IntSGD(bits=8)).limit(step)


@pytest.mark.parametrize("sync", REDUCERS)
def test_zero_tiny_and_huge_matrices_stay_finite(sync):
    with ranks() as group:
        reducing = Reducing(group, sync)
        for size in (0, 1e-42, 1e-30, 1, 0, 1e-42, 1e17, 1):
            assert all(part.isfinite().all() for part in reducing(size * matrix(1).float())), size


@pytest.mark.parametrize("sync", ["powersgd:rank=2", "halfrank:rank=2"])
def test_power_iteration_finds_the_best_approximation_even_after_zeros_and_too_low_a_rank(sync):
    u, _, vh = torch.linalg.svd(matrix(0), full_matrices=False)
    values = torch.tensor([9, 5, 1, 1, 0.5, 0.1, 0.1]).double()
    with ranks() as group:
        reducing = Reducing(group, sync)
        for each in [torch.zeros(9, 7).double(), u[:, :1] @ vh[:1]] * 2 + [u * values @ vh] * 30:
            mean, _ = reducing(each)
    toy.assert_close(mean, u[:, :2] * values[:2] @ vh[:2])


@settings(max_examples=30)
@given(st.lists(st.sampled_from([None, 0, 1, 2, 3]), min_size=1, max_size=5))
def test_a_basis_spans_its_columns_whichever_are_zero_or_repeated(picks):
    factor = torch.stack([torch.zeros(9).double() if pick is None else matrix(0)[:, pick] for pick in picks], 1)
    (basis,) = orthonormal([factor])
    toy.assert_close(basis @ basis.T @ factor, factor)
    assert float(basis.square().sum()) == pytest.approx(len(set(picks) - {None}))


@settings(max_examples=60)
@given(st.integers(2, 30), st.integers(2, 30), st.integers(2, 99), st.integers(1, 16), st.floats(0.01, 1))
def test_topk_in_few_bits_keeps_places_and_signs_and_rounds_within_a_step(rows, columns, chunk, bits, fraction):
    given, decoded = matrix(0, rows, columns), []
    for options in (oddfleet.TopK(fraction=fraction, chunk=chunk, bits=each) for each in (None, bits)):
        codec = make_reducer(options)
        decoded.append(codec.decode(codec.encode(given, None), given))
    plain, rounded = decoded
    assert torch.equal(plain, given * (plain != 0))
    assert torch.equal(rounded.sign(), plain.sign())
    assert (rounded - plain).abs().max() <= given.abs().max() / (2**bits if bits > 1 else 1) + 1e-6


@distributed(2)
def test_what_goes_on_the_wire_is_packed():
    size = 256 * 256
    expected_bytes = {
        "half": 2 * size,
        "powersgd:rank=4,iterations=1": 4 * 4 * 512,
        "halfrank:rank=4": 4 * 4 * 256,
        "randomrank:rank=4": 4 * 4 * 256,
        "svd:rank=4": 4 * 4 * 512,
        "atomo:rank=4": 4 * 4 * 512,
        "topk:fraction=0.125": size / 8 * (4 + 2),
        "topk:fraction=0.015625,chunk=4096,bits=2": size / 64 * (12 + 2) / 8 + 16 * 8,
        "globaltopk:fraction=0.125": size / 8 * (4 + 2),
        "randomk:fraction=0.125": size / 8 * 4,
        "randomblock:fraction=0.125": size / 8 * 4,
        **dict.fromkeys(["sign", "signnorm", "signum"], size / 8),
        "qsgd:levels=3,chunk=256": size * 3 / 8 + 256 * 4,
        **dict.fromkeys(["natural", "intsgd:bits=8", "hintquant:bits=8"], size),
    }
    with ranks() as group:
        for sync, expected in expected_bytes.items():
            reducing, given = Reducing(group, sync), matrix(rank(), 256, 256).float()
            reducing(given)
            before = group.bytes_sent
            reducing(given)
            assert 0 <= group.bytes_sent - before - expected <= 8, sync
