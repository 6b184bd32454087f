import json
import sys

import pytest

from oddfleet.launch import emulate
from oddfleet.system.limits import usable_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="emulate needs Linux")


def test_json_is_alone_on_standard_output(oddfleet):
    status, out, err = oddfleet("emulate", "--json", "--speeds", "2,1", "--", "echo", "--help", "me")
    speeds = [1, 0.5] if len(usable_cores()) > 1 else None
    assert json.loads(out) == {"version": 1, "speeds": speeds, "mbit": None, "wire_bytes": None}
    assert (status, err.count("--help me\n")) == (0, 2)


def test_more_ranks_than_cores_get_a_warning(oddfleet, monkeypatch):
    monkeypatch.setattr(emulate, "usable_cores", lambda: usable_cores()[:1])
    status, _, err = oddfleet("emulate", "--", "true")
    assert status == 0
    assert err.startswith("Warning: 2 ranks share 1 core,")


def test_speeds_must_be_numbers(oddfleet):
    assert oddfleet("emulate", "--speeds", "1;0.5", "--", "true") == (
        2,
        "",
        "Error: --speeds takes a number for each rank, as in 1,0.33, not '1;0.5'.\n",
    )


def test_a_mistake_in_the_command_is_shown_once(oddfleet):
    status, _, err = oddfleet("emulate", "--", "oddfleet", "probe", "--ranks", "3")
    assert (status, err.count("--ranks is 3, but the launcher started 2")) == (2, 1)
