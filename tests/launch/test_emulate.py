import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet import Error
from oddfleet.launch import emulate
from oddfleet.launch.emulate import run_emulated, seat_ranks
from tests.launch.scripts import family, is_alive, wait_until, write_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="emulate needs Linux")
READY = 'note(f"ready{rank}", Path(os.environ["ODDFLEET_MAILBOX"]).name)\n'


@pytest.fixture
def namespaces(tmp_path):
    """Lists the namespaces of the launch that ran `READY`. Other tests may be making theirs."""
    probe = ["unshare", "--net", "--mount", "true"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("shaped links need root and iproute2")
    return lambda: list(Path("/run/netns").glob(json.loads((tmp_path / "ready0").read_text()) + "*"))


@settings(derandomize=True)
@given(st.lists(st.floats(0.2, 1), min_size=1, max_size=4), st.floats(0.01, 100))
def test_seats_come_near_the_relative_speeds_without_lowering_a_nice_value(speeds, unit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "nice", lambda _: 0)
        seats = seat_ranks([speed * unit for speed in speeds])
    assert [seat.speed for seat in seats] == pytest.approx([speed / max(speeds) for speed in speeds], abs=0.03)
    assert all(seat.nice >= 0 and (seat.loop_nice or 0) >= 0 for seat in seats)


def test_a_slow_rank_shares_its_core_with_a_busy_loop(tmp_path):
    script = write_script(
        tmp_path,
        """
        import psutil

        def place(process):
            return [process.cpu_affinity(), process.nice() - psutil.Process(os.getppid()).nice()]

        loops = [other for other in psutil.Process(os.getppid()).children() if "-S" in other.cmdline()]
        note(f"seen{rank}", [place(psutil.Process()), [(loop.pid, place(loop)) for loop in loops]])
        wait_for("seen0"), wait_for("seen1")
        if rank:
            raise ValueError("shown once")
        """,
    )
    emulation = run_emulated(["python", script], seat_ranks([3, 1]))
    assert (emulation.outcome.failure.message, emulation.wire_bytes) == ("ValueError: shown once", None)
    cores = psutil.Process().cpu_affinity() * 2
    (fast, _), (slow, [(pid, loop)]) = (json.loads((tmp_path / f"seen{rank}").read_text()) for rank in range(2))
    assert (fast, slow, loop) == ([cores[:1], 0], [cores[1:2], 3], [cores[1:2], 0])
    assert not is_alive(pid)


def test_any_command_runs_and_its_status_comes_back():
    outcome = run_emulated(["sh", "-c", "exit $((RANK * 3))"], seat_ranks([1, 1])).outcome
    assert (outcome.status, outcome.failure.rank) == (3, 1)


def test_shaped_links_carry_a_collective_and_count_its_bytes(start, namespaces, tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import torch, torch.distributed as dist

        {READY}
        dist.init_process_group("gloo")
        dist.broadcast(torch.zeros(250_000), src=1)
        dist.barrier()
        subprocess.run("tc qdisc show dev eth0".split(), check=True)
        """,
    )
    output, errors = start("emulate", "--mbit", "80", "--json", "--", "python", script).communicate()
    sent = json.loads(output)["wire_bytes"]
    assert sent[0] < 100_000 < 1_000_000 < sent[1] < 1_500_000
    assert errors.count("rate 80Mbit") == 2
    assert not namespaces()


def test_a_killed_launcher_leaves_no_namespace_and_no_busy_loop(start, namespaces, tmp_path):
    script = write_script(tmp_path, READY + "time.sleep(600)")
    launcher = start("emulate", "--speeds", "1,0.9", "--mbit", "10", "--", "python", script)
    wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
    pids = family(launcher.pid)
    assert (len(pids), len(namespaces())) == (4, 3)
    launcher.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    assert not namespaces()


@pytest.mark.parametrize(
    "speeds", [[], [1, 0], [1, -1], [1, float("nan")], [float("inf")], [1, 0.001], [1e300, 1e-300]]
)
def test_impossible_speeds_are_refused(speeds):
    with pytest.raises(Error, match="speed"):
        seat_ranks(speeds)


@pytest.mark.parametrize(
    ("command", "mbit", "message"),
    [
        (["true"], 0, "--mbit must be between"),
        (["true"], float("nan"), "--mbit must be between"),
        (["no-such-script.py"], None, "oddfleet emulate -- python no-such-script.py"),
        (["python", "no-such-script.py"], None, "no file no-such-script.py"),
    ],
)
def test_bad_input_is_refused(command, mbit, message):
    with pytest.raises(Error, match=message):
        run_emulated(command, seat_ranks([1, 1]), mbit)


def test_shaped_links_need_root_and_iproute2(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Error, match="needs root"):
        run_emulated(["true"], seat_ranks([1, 1]), 100)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name, **options: None if name == "ip" else which(name, **options))
    with pytest.raises(Error, match="Install iproute2"):
        run_emulated(["true"], seat_ranks([1, 1]), 100)


def test_other_systems_are_refused(monkeypatch):
    monkeypatch.setattr(emulate.sys, "platform", "darwin")
    with pytest.raises(Error, match="needs Linux"):
        seat_ranks([1, 1])


@pytest.mark.skipif(not shutil.which("cc"), reason="--paced needs a C compiler")
def test_paced_ranks_share_cores_by_their_speeds_and_sleep_in_their_children_too(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(emulate, "usable_cores", lambda: [4, 5])
        seats = seat_ranks([0.2, 0.4, 0.2, 0.4], paced=True)
        assert [(seat.core, seat.speed) for seat in seats] == [(4, 0.2), (4, 0.4), (5, 0.2), (5, 0.4)]
        assert not emulate.are_crowded(seats)
        assert emulate.are_crowded(seat_ranks([0.5] * 3, paced=True))
    with pytest.raises(Error, match="a part of one core"):
        seat_ranks([2, 1], paced=True)
    # A busy loop never gives up its core by itself, so each time that it has was a sleep of the pacer's.
    program = (
        "import os, resource, time\n"
        "if child := os.fork(): raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))\n"
        "while time.thread_time() < 0.2: pass\n"
        "os._exit(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw < 5)"
    )
    assert run_emulated([sys.executable, "-c", program], seat_ranks([0.5], paced=True)).outcome.status == 0
