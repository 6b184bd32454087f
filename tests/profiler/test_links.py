from unittest import mock

import pytest
import torch

from oddfleet.comm.connect import connect
from oddfleet.config.fleet import Link
from oddfleet.config.fleet_file import fleet_from_json
from oddfleet.profiler import profiler
from tests.ranks import distributed


@distributed(4)
def test_a_site_sends_from_all_its_ranks_at_once_and_a_quick_probe_times_one_pair_between_two():
    def link(group, source, target, both_ways):
        return Link(source, target, 0, 1e9 if source // 2 == target // 2 else 1e7)

    def seconds(group, transfer, device, size_bytes, repeats, real=profiler._seconds):
        real(group, transfer, device, size_bytes, repeats)
        return size_bytes / 0.75e7  # What each of two ranks gets.

    with connect() as group, group.call("probe"), mock.patch.object(profiler, "_seconds", seconds):
        group.sites = ((0, 1), (2, 3))
        with mock.patch.object(profiler, "probe_link", side_effect=link) as timed:
            fleet = profiler.probe_fleet(group, is_quick=True)
    assert [(uplink.ranks, uplink.bytes_per_second) for uplink in fleet.uplinks] == [
        (site, pytest.approx(1.5e7)) for site in ((0, 1), (2, 3))
    ]
    assert sum(call.args[1] // 2 != call.args[2] // 2 for call in timed.call_args_list) == 1
    assert all(call.kwargs["both_ways"] for call in timed.call_args_list)
    assert fleet_from_json(fleet.to_json(), "fleet.json").uplinks == fleet.uplinks


@distributed(2)
def test_the_rate_of_a_long_link_is_not_that_of_tcps_slow_start():
    warm_bytes = [0]

    def seconds(group, transfer, device, size_bytes, repeats):
        is_cold = size_bytes > max(warm_bytes[0], 14_000)
        warm_bytes[0] = size_bytes
        return 0.1 + 0.3 * is_cold + 0.02 * (size_bytes > 14_000) + size_bytes / 1e7

    with connect() as group, group.call("probe"), mock.patch.object(profiler, "_seconds", seconds):
        assert profiler.probe_all_reduce(group).bytes_per_second == pytest.approx(1e7, rel=0.1)


@distributed(2)
def test_a_links_latency_is_half_of_one_transfer_which_goes_the_ways_that_were_asked_for():
    def seconds(group, transfer, device, size_bytes, repeats):
        before = group.bytes_sent
        transfer(torch.zeros(1000))
        sent.add(group.bytes_sent - before)
        return 0.1 + size_bytes / 1e7

    with connect() as group, group.call("probe"), mock.patch.object(profiler, "_seconds", seconds):
        for both_ways in (False, True):
            sent = set()
            link = profiler.probe_link(group, 1, 0, both_ways=both_ways)
            assert (link.latency_seconds, link.bytes_per_second) == pytest.approx((0.05, 1e7), rel=1e-3)
            assert sent == {4000 * (both_ways or group.rank == 1)}
