"""The proof that samples stay apart, against the true Jacobian of programs that are drawn at random."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.profiler.dependencies import Dependencies

SIZE = 4
_DICE = torch.Generator().manual_seed(0)
W = torch.randn(SIZE, SIZE, generator=_DICE, dtype=torch.float64)
ORDER = torch.tensor([2, 0, 3, 1])


def _written(x, dim):
    result = x.clone()
    result.select(dim, 0).add_(x.select(dim, 2))
    return result


# Each keeps a cube a cube, and works along one dimension, which may have come to be that of the samples.
OPERATORS = {
    "transpose": lambda x, dim: x.transpose(dim, (dim + 1) % 3),
    "softmax": lambda x, dim: x.softmax(dim),
    "cumsum": lambda x, dim: x.cumsum(dim),
    "centre": lambda x, dim: x - x.mean(dim, keepdim=True) / 2,
    "flip": lambda x, dim: x.flip(dim),
    "blend": lambda x, dim: x + x.roll(1, dim),
    "product": lambda x, dim: (x.movedim(dim, -1) @ W).movedim(-1, dim),
    "gram": lambda x, dim: x @ x.transpose(1, 2) / 4,
    "index": lambda x, dim: x[(slice(None),) * dim + (ORDER,)],
    "gather": lambda x, dim: x.gather(dim, ORDER.view([-1 if d == dim else 1 for d in range(3)]).expand_as(x)),
    "index_add": lambda x, dim: torch.zeros_like(x).index_add(dim, ORDER // 2, x) + x,
    "halves": lambda x, dim: torch.cat(x.chunk(2, dim)[::-1], dim),
    "written": _written,
    "reshape": lambda x, dim: x.reshape(SIZE * SIZE, SIZE).t().reshape(x.shape),
    "layer_norm": lambda x, dim: F.layer_norm(x, x.shape[dim:]),
    "conv": lambda x, dim: F.conv1d(x, W[..., None]),
    "batch_norm": lambda x, dim: F.batch_norm(x, None, None, training=True),
    "instance_norm": lambda x, dim: F.instance_norm(x),
    "attention": lambda x, dim: F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None])[:, 0],
    "tanh": lambda x, dim: x.tanh(),
}


def followed(program, x):
    with Dependencies() as dependencies:
        dependencies.own(x)
        result = program(x)
    return {tag.kind for tag in dependencies.tags(result)}, dependencies.is_by_rows(result, SIZE)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(list(OPERATORS)), st.integers(0, 2)), min_size=1, max_size=4))
def test_what_is_proven_apart_has_no_gradient_between_samples(steps):
    def program(x):
        for name, dim in steps:
            x = OPERATORS[name](x, dim)
        return x

    x = torch.randn(SIZE, SIZE, SIZE, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    kinds, is_by_rows = followed(program, x.clone())
    assert "doubtful" not in kinds
    if "mixed" not in kinds and is_by_rows:
        between = torch.autograd.functional.jacobian(program, x).abs().sum((1, 2, 4, 5))
        assert torch.equal(between, between.diag().diag())


def test_every_operator_is_proven_apart_along_other_dimensions():
    for name in OPERATORS.keys() - {"batch_norm", "reshape"}:
        operator = OPERATORS[name]
        assert followed(lambda x, operator=operator: operator(x, 1), torch.randn(SIZE, SIZE, SIZE).double()) == (
            set(),
            True,
        )


def test_no_value_hides_that_samples_meet():
    kinds, _ = followed(lambda x: x + 0 * x.flip(0), torch.zeros(SIZE, 2))
    assert kinds == {"mixed"}
