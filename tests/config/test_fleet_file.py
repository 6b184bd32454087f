import json
from pathlib import Path

import pytest

from oddfleet import Error
from oddfleet.config.fleet import CARDS, find_card
from oddfleet.config.fleet_file import fleet_from_json, fleet_from_toml, read_fleet
from oddfleet.planner.advice import with_links_of, with_twin

EXAMPLES = Path(__file__).parents[2] / "examples" / "fleets"
RELEASED = Path(__file__).parents[1] / "released" / "1" / "run" / "fleet.json"
TWO_HOSTS = """
network = "1 Gbit/s"
[[hosts]]
name = "desk"
devices = ["2 x RTX 4090", { name = "T4", memory = "14 GiB" }]
[[hosts]]
name = "attic"
devices = "3060"
"""


def rate(fleet, source, target):
    return fleet.link(source, target).bytes_per_second


def test_a_description_becomes_ranks_in_its_order_with_a_link_for_every_pair():
    fleet = fleet_from_toml(TWO_HOSTS, "f.toml")
    assert [(d.rank, d.host, d.device, d.name, d.memory_bytes) for d in fleet.devices] == [
        (0, "desk", "cuda:0", "RTX 4090", 24e9),
        (1, "desk", "cuda:1", "RTX 4090", 24e9),
        (2, "desk", "cuda:2", "T4", 14 * 2**30),
        (3, "attic", "cuda:0", "RTX 3060", 12e9),
    ]
    assert (fleet.backend, fleet.measured, len(fleet.links)) == ("nccl", False, 12)
    assert (rate(fleet, 0, 2), rate(fleet, 0, 3), rate(fleet, 3, 1)) == (24e9, 125e6, 125e6)
    assert fleet.collectives[0].name == "all_reduce"
    assert fleet.collectives[0].bytes_per_second == pytest.approx(125e6 / 1.5)


def test_a_host_has_the_slower_of_two_connections_and_a_particular_link_overrides_both():
    office, regions = read_fleet(EXAMPLES / "office.toml"), read_fleet(EXAMPLES / "two-regions.toml")
    assert [rate(office, 0, rank) for rank in (1, 2, 3)] == [45e9, 125e6, 25e6]
    assert office.devices[3].flops_per_second == 8e12
    assert [rate(regions, 0, rank) for rank in (1, 4, 8, 15)] == [200e9, 25e9 / 8, 125e6, 125e6]
    assert regions.link(15, 0).latency_seconds == pytest.approx(0.035)
    bridged = fleet_from_toml(TWO_HOSTS + '[[links]]\nbetween = [0, 1]\nlink = "NVLink"', "f.toml")
    assert (rate(bridged, 1, 0), rate(bridged, 1, 2)) == (200e9, 24e9)


def test_a_cpu_among_the_devices_makes_it_a_gloo_fleet():
    fleet = fleet_from_toml('devices = ["CPU", "T4 x2"]', "f.toml")
    assert (fleet.backend, [d.device for d in fleet.devices]) == ("gloo", ["cpu", "cuda:0", "cuda:1"])


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti Super"),
        ("rtx4070ti", "RTX 4070 Ti"),
        ("rtx_4090", "RTX 4090"),
        ("RTX 4060 Ti 16 GB", "RTX 4060 Ti 16GB"),
        ("a100", "A100 80GB"),
        ("NVIDIA A100-SXM4-40GB", "A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 80GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("Tesla V100-PCIE-32GB", "V100 32GB"),
        ("NVIDIA A10G", "A10G"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("AMD Instinct MI300X", "MI300X"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_cards_are_found_by_usual_spellings(spelling, name):
    assert getattr(find_card(spelling), "name", None) == name


def test_every_card_is_found_by_its_own_name():
    assert [find_card(card.name) for card in CARDS] == list(CARDS)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("network", "netwrok", ["unknown key `netwrok`", "Did you mean `network`?"]),
        ("memory", "memroy", ["`hosts[0].devices[1].memroy`", "Did you mean `memory`?"]),
        ('devices = "3060"', 'gpus = ["3060"]', ["`hosts[1].gpus`", "devices = ["]),
        ('devices = "3060"', "", ["`hosts[1].devices` is missing"]),
        ('devices = "3060"', "devices = []", ["`hosts[1].devices`", "at least one"]),
        ('network = "1 Gbit/s"', "", ["`network` is missing", "desk and attic"]),
        ("1 Gbit/s", "1 GB", ['`network` is "1 GB"', "1 Gbit/s"]),
        ("1 Gbit/s", "2,5 Gbit/s", ["`network`", "a point for decimals"]),
        ("1 Gbit/s", "1 Gbit/s, 30", ["`network`", "30 ms"]),
        ("1 Gbit/s", "wify", ["`network`", "Did you mean `wifi`?"]),
        ('"1 Gbit/s"', "1000", ["`network` is 1000", "with its unit"]),
        ('"1 Gbit/s"', "1 Gbit/s", ["is not TOML", "network = 1 Gbit/s", "quotes"]),
        ('"14 GiB"', "14", ["`hosts[0].devices[1].memory` is 14", "24GB"]),
        ("14 GiB", "14", ["`hosts[0].devices[1].memory`", "Add a unit"]),
        ("14 GiB", "14 Gbit/s", ["`hosts[0].devices[1].memory`", "24 GiB"]),
        ("RTX 4090", "RTX 40900", ["`hosts[0].devices[0]`", "Did you mean `RTX 4090`?", "flops ="]),
        ("2 x", "0 x", ["`hosts[0].devices[0].count`", "above 0"]),
        ("2 x", "2000000000 x", ["more than 512 devices"]),
        ("attic", "desk", ["`hosts[1].name`", "Rename"]),
        ("network", "version = 2\nnetwork", ["`version` is 2", "Upgrade"]),
        ("network", 'devices = "T4"\nnetwork', ["both `devices` and `hosts`"]),
        ('"3060"', '"3060"\n[[links]]\nbetween = ["desk", "atic"]\nlink = "wifi"', ["between[1]`", "`attic`?"]),
        ('"3060"', '"3060"\n[[links]]\nbetween = [0, 4]\nlink = "wifi"', ["between[1]` is 4", "0 to 3"]),
        ('"3060"', '"3060"\n[[links]]\nbetween = [0, 0]\nlink = "wifi"', ["two different ends"]),
        ('"3060"', '"3060"\n[[links]]\nbetween = [0, 1]', ["`links[0].link` is missing", "text"]),
        ('"3060"', '"3060"\n[links]\nbetween = [0, 1]', ["[[links]]"]),
        (TWO_HOSTS, "", ["`devices` is missing"]),
    ],
)
def test_a_mistake_in_a_description_gets_the_file_the_key_and_the_fix(old, new, words):
    with pytest.raises(Error, match=r"^f\.toml") as raised:
        fleet_from_toml(TWO_HOSTS.replace(old, new), "f.toml")
    assert all(word in str(raised.value) for word in words), raised.value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_alike(tmp_path, encoding):
    for source in (RELEASED, EXAMPLES / "office.toml"):
        (copy := tmp_path / source.name).write_text(source.read_text(), encoding=encoding, newline="\r\n")
        assert read_fleet(copy) == read_fleet(source)


def test_a_released_probe_opens_with_its_own_figures_and_estimates_for_the_rest():
    fleet = read_fleet(RELEASED)
    assert fleet.measured
    assert [device.memory_bytes for device in fleet.devices] == [12636768256] * 2
    assert fleet.collectives[0].bytes_per_second == 545262581.6609062
    assert "exact_all_gather" in [collective.name for collective in fleet.collectives]


def test_a_fleet_survives_json():
    fleet = read_fleet(EXAMPLES / "office.toml")
    assert fleet_from_json(fleet.to_json(), "f.json") == fleet


def edited(change):
    fields = json.loads(RELEASED.read_text())
    change(fields)
    return fleet_from_json(json.dumps(fields), "f.json")


def test_a_probe_may_be_edited_with_units():
    assert edited(lambda f: f["devices"][1].update(memory_bytes="24 GiB")).devices[1].memory_bytes == 24 * 2**30
    assert rate(edited(lambda f: f["links"][0].update(bytes_per_second="1 Gbit/s")), 0, 1) == 125e6


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda f: f["devices"][1].pop("memory_bytes"), r"`devices\[1\].memory_bytes` is missing. Add it"),
        (lambda f: f["devices"][1].update(memory_bytes="1 Gbit/s"), r"`devices\[1\].memory_bytes`.*24GB"),
        (lambda f: f["devices"][0].update(flops_per_second=0), "above 0"),
        (lambda f: f["devices"][0].update(flops_per_second=float("nan")), "is NaN. Write a number"),
        (lambda f: f["devices"].reverse(), "in order"),
        (lambda f: f["devices"].pop(), r"`links\[0\].target` is 1"),
        (lambda f: f["links"].pop(), "source 1 and target 0"),
        (lambda f: f.update(format="oddfleet-plan"), "Check the path"),
    ],
)
def test_a_mistake_in_a_probe_gets_the_file_the_key_and_the_fix(change, words):
    with pytest.raises(Error, match=rf"^f\.json.*{words}"):
        edited(change)


def test_one_more_card_joins_its_host_and_has_its_links():
    fleet = with_twin(fleet_from_toml(TWO_HOSTS, "f.toml"), 0)
    assert fleet_from_json(fleet.to_json(), "f.json") == fleet
    assert [device.name for device in fleet.devices] == [*["RTX 4090"] * 3, "T4", "RTX 3060"]
    assert len({(device.host, device.device) for device in fleet.devices}) == 5
    assert [rate(fleet, 1, rank) for rank in (0, 2, 3, 4)] == [24e9, 24e9, 24e9, 125e6]
    assert len({d.host for d in with_twin(fleet_from_toml('devices = "cpu"', "f.toml"), 0).devices}) == 2


def test_measured_collectives_follow_faster_links():
    fleet = read_fleet(RELEASED)
    faster = with_links_of(fleet, 10 * rate(fleet, 1, 0))
    assert faster.collectives[0].bytes_per_second == pytest.approx(10 * fleet.collectives[0].bytes_per_second)
    assert faster.collectives[0].latency_seconds == pytest.approx(fleet.collectives[0].latency_seconds)
