import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.config.shares import cut, deal_by_size, split_samples

SHARES = st.lists(st.one_of(st.just(0.0), st.floats(0.01, 10)), min_size=1, max_size=4).filter(any)


@given(st.integers(0, 9), SHARES)
def test_no_other_split_finishes_sooner(rows, shares):
    def seconds(split):
        return max(count / (share or 1e-30) for count, share in zip(split, shares, strict=True))

    split = split_samples(rows, shares)
    others = [other for other in itertools.product(range(rows + 1), repeat=len(shares)) if sum(other) == rows]
    assert sum(split) == rows
    assert seconds(split) == pytest.approx(min(map(seconds, others)))


@given(st.integers(0, 50), st.integers(1, 60))
def test_cutting_keeps_every_row_in_order_in_near_equal_parts(rows, parts):
    runs = cut(range(5, 5 + rows), parts)
    assert [row for run in runs for row in run] == list(range(5, 5 + rows))
    assert len(runs) == parts
    assert len(runs[0]) - len(runs[-1]) in (0, 1)


@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=30),
    st.lists(st.sampled_from([0, 0.5, 1, 3]), min_size=1, max_size=4),
)
def test_samples_are_dealt_by_size(sizes, shares):
    shares = [*shares, 1]
    dealt = deal_by_size(sizes, shares)
    assert sorted(sample for own in dealt for sample in own) == list(range(len(sizes)))
    for own, share in zip(dealt, shares, strict=True):
        assert sum(sizes[sample] for sample in own) <= share * (sum(sizes) + len(shares) * max(sizes)) / sum(shares)
