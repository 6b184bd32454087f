import collections
import dataclasses
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.data.batch import read_batch
from oddfleet.data.fingerprint import alike, fingerprint
from oddfleet.data.trees import leaves

CPU = torch.device("cpu")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


TREES = st.recursive(
    st.sampled_from([torch.arange(5), torch.ones(5, 2), torch.tensor(3), "text", None, 2.5]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),  # With five, it would have an entry a row.
        st.tuples(inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.dictionaries(st.text(max_size=2), inner).map(collections.UserDict),
        st.dictionaries(st.integers(), inner),
    ),
    max_leaves=8,
)


@given(TREES)
def test_taking_rows_cuts_tensors_and_keeps_everything_else(tree):
    original = list(leaves(tree, ""))
    _, taken = read_batch((torch.arange(5), tree)).take(range(1, 3), CPU)
    assert type(taken) is type(tree)
    for (path, old), (new_path, new), (_, kept) in zip(original, leaves(taken, ""), leaves(tree, ""), strict=True):
        assert (new_path, kept is old) == (path, True)
        assert torch.equal(new, old[1:3] if old.dim() else old) if isinstance(old, torch.Tensor) else new is old


def same(a, b):
    pair = types.SimpleNamespace(size=2)
    return alike(fingerprint(pair, read_batch(a)), fingerprint(pair, read_batch(b)))


@pytest.mark.parametrize("seed", range(5))
def test_a_fingerprint_forgives_rounding_and_nothing_else(seed):
    x = torch.randn(16, 3, 8, generator=torch.Generator().manual_seed(seed))
    x[0, 0, 0] = -torch.inf
    ids = torch.arange(16)
    assert same({"x": x, "ids": ids}, {"ids": ids, "x": x * (1 + 1e-7)})
    assert not same(x, x.flip(0))
    assert not same(x, x.flip(2))
    assert not same(x, x.view(16, 24))
    assert not same(ids, ids.flip(0))
    assert not same((x, "a"), (x, "b"))
