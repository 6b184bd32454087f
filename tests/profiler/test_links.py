from unittest import mock

import pytest

from oddfleet.comm.connect import connect
from oddfleet.config.fleet import Link
from oddfleet.config.fleet_file import fleet_from_json
from oddfleet.profiler import profiler
from tests.ranks import distributed


@distributed(4)
def test_a_site_sends_from_all_its_ranks_at_once_and_a_quick_probe_times_one_pair_between_two():
    def link(group, source, target):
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
    assert sum(call.args[1] // 2 != call.args[2] // 2 for call in timed.call_args_list) == 2
    assert fleet_from_json(fleet.to_json(), "fleet.json").uplinks == fleet.uplinks
