import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.config.fleet import Device, Fleet, Link, sites_by_label, sites_of

BUS, LAN, SLOW, WAN = (2e-5, 5e9), (2e-4, 1.2e8), (2e-4, 1.2e7), (0.03, 1.2e8)


def fleet(hosts, link=None):
    devices = tuple(Device(rank, host, "cpu", "", 1, 1) for rank, host in enumerate(hosts))
    pairs = itertools.permutations(range(len(hosts)), 2) if link else ()
    return Fleet("gloo", devices, tuple(Link(a, b, *link(a, b)) for a, b in pairs), ())


@pytest.mark.parametrize(
    ("hosts", "link", "sites"),
    [
        ("a", None, ((0,),)),
        ("abab", None, ((0, 2), (1, 3))),
        ("abc", lambda a, b: BUS, ((0, 1, 2),)),
        ("aaa", lambda a, b: SLOW, ((0,), (1,), (2,))),
        ("aabb", lambda a, b: BUS if a // 2 == b // 2 else LAN, ((0, 1), (2, 3))),
        ("abc", lambda a, b: SLOW if 1 in (a, b) else LAN, ((0, 2), (1,))),
        ("aabcc", lambda a, b: BUS if a + b in (1, 7) else LAN if max(a, b) < 3 else WAN, ((0, 1, 2), (3, 4))),
        ("ab", lambda a, b: SLOW if a else BUS, ((0,), (1,))),
    ],
    ids=["alone", "hosts", "fast", "links over names", "two boxes", "one remote", "cities", "slow one way"],
)
def test_sites_are_parted_by_the_slowest_kind_of_link(hosts, link, sites):
    assert sites_of(fleet(hosts, link)) == sites


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=8).filter(lambda x: len(set(x)) > 1), st.randoms())
def test_noise_in_the_links_does_not_hide_the_sites(labels, random):
    def link(a, b):
        return [figure * random.uniform(0.6, 1.6) for figure in (LAN if labels[a] == labels[b] else WAN)]

    assert sites_of(fleet([str(rank) for rank in range(len(labels))], link)) == sites_by_label(labels)
