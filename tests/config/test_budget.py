import pytest

from oddfleet import Error
from oddfleet.config.settings import read_memory


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, None),
        (5000, (5000, 5000)),
        (1.5e9, (1_500_000_000,) * 2),
        ("24GB", (24 * 10**9,) * 2),
        ("8 GiB", (8 * 2**30,) * 2),
        ("1.5g, 300mb", (1_500_000_000, 300_000_000)),
        ("3e9:1e9", (3 * 10**9, 10**9)),
        ((1000, "2 kB"), (1000, 2000)),
    ],
)
def test_budgets_are_bytes_or_text_for_all_ranks_or_for_each(value, expected):
    assert read_memory(value, 2) == expected


@pytest.mark.parametrize("value", [0, -1, 0.8, True, float("inf"), float("nan"), "", "lots", "8 Gbit", [1e9, None]])
def test_other_budgets_are_refused(value):
    with pytest.raises(Error, match="memory must be a number of bytes"):
        read_memory(value, 2)


@pytest.mark.parametrize("value", [[], "1GB,2GB", [1, 2, 3, 4]])
def test_budgets_must_match_the_ranks(value):
    with pytest.raises(Error, match="entries for 3 ranks"):
        read_memory(value, 3)
