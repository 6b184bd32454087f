import json


def test_two_ranks_print_and_save_the_same_json(oddfleet, tmp_path):
    status, out, err = oddfleet("probe", "--devices", "cpu,cpu", "--json")
    assert (status, err) == (0, "Saved to fleet.json.\n")
    fleet = json.loads(out)
    assert fleet == json.loads((tmp_path / "fleet.json").read_text())
    assert [device["rank"] for device in fleet["devices"]] == [0, 1]
    assert fleet["links"]
    assert all(path["bytes_per_second"] > 0 for path in fleet["links"] + fleet["collectives"])


def test_the_table_is_shown_even_if_it_cannot_be_saved(oddfleet, tmp_path):
    (tmp_path / "link.json").symlink_to("missing/fleet.json")
    status, out, err = oddfleet("probe", "--devices", "cpu", "--out", "link.json")
    assert status == 2
    assert "FLOP/s" in out
    assert err.startswith("Error: Can't save to link.json")
