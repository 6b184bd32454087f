import pytest

from oddfleet.tools.bench.compare import HostRoom, has_room, shortfall
from oddfleet.tools.bench.options import find_contender

GB = 10**9
CARDS = [HostRoom(24 * GB, 64 * GB), HostRoom(8 * GB, 64 * GB)]


@pytest.mark.parametrize(
    ("name", "most_gb"),
    [
        ("ddp", 8),
        ("oddfleet=data", 8),
        ("1f1b:replicas=2", 8),
        ("fsdp2", 16),
        ("1f1b", 16),
        ("alone", 24),
        ("oddfleet", 32),
        ("fsdp2:offload=true", 128),
    ],
)
def test_the_most_state_that_fits_a_large_and_a_small_card(name, most_gb):
    assert shortfall(find_contender(name), most_gb * GB, CARDS) is None
    assert "It needs" in shortfall(find_contender(name), (most_gb + 1) * GB, CARDS)


def test_a_heat_leaves_a_newcomer_room_on_every_rank():
    assert has_room([[2 * GB, 2 * GB]] * 2, [2 * GB, 2 * GB], CARDS)
    assert not has_room([[2 * GB, 2 * GB]] * 3, [2 * GB, 2 * GB], CARDS)
