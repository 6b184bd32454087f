import json
import os
import pty
import signal
import time

import psutil
import pytest

from tests.launch.scripts import family, is_alive, wait_until, write_script

SAVES_FIRST = """
caught = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: caught.append(number))
note(f"ready{rank}")
while not caught:
    time.sleep(0.01)
note(f"caught{rank}")
wait_for("go")
note(f"saved{rank}", caught)
sys.exit(128 + caught[0])
"""
SLEEPS = """
subprocess.Popen(["sleep", "600"])
note(f"ready{rank}", [os.isatty(2), os.environ["ODDFLEET_MAILBOX"].partition(":")[2]])
time.sleep(600)
"""


def wait_for_both(folder, name):
    wait_until(lambda: len(list(folder.glob(f"{name}[01]"))) == 2)


@pytest.fixture
def launch(start, tmp_path):
    def launch(body, store=False, **options):
        launcher = start("run", "--devices", "cpu,cpu", write_script(tmp_path, body), store=store, **options)
        wait_for_both(tmp_path, "ready")
        return launcher, family(launcher.pid)

    return launch


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_each_rank_gets_the_signal_once_and_time_to_save(launch, tmp_path, number):
    launcher, pids = launch(SAVES_FIRST)
    os.killpg(launcher.pid, number)
    wait_for_both(tmp_path, "caught")
    launcher.terminate()
    assert "Waiting for the ranks" in launcher.stderr.readline()
    (tmp_path / "go").touch()
    assert launcher.communicate() == ("", "")
    assert launcher.returncode == 128 + number
    assert [json.loads((tmp_path / f"saved{rank}").read_text()) for rank in range(2)] == [[number]] * 2
    assert not any(map(is_alive, pids))


@pytest.mark.thorough
@pytest.mark.parametrize(("statuses", "is_quiet"), [((130, 130), True), ((143, 143), True), ((143, 0), False)])
def test_ranks_that_all_leave_for_a_signal_to_one_have_not_failed(launch, statuses, is_quiet):
    launcher, _ = launch(f'note(f"ready{{rank}}"); time.sleep(0.3 * rank); sys.exit({statuses}[rank])')
    assert (launcher.communicate()[1] == "") == is_quiet
    assert launcher.returncode == statuses[0]


@pytest.mark.thorough
def test_a_second_ctrl_c_kills(launch, tmp_path):
    launcher, pids = launch(SAVES_FIRST)
    os.killpg(launcher.pid, signal.SIGINT)
    wait_for_both(tmp_path, "caught")
    time.sleep(0.3)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait() == 130
    assert not any(map(is_alive, pids))


@pytest.mark.thorough
def test_ctrl_c_reaches_a_rank_that_waits_for_the_others_to_join(launch):
    launcher, _ = launch(
        """
        from torch.distributed import rendezvous

        store, _, _ = next(rendezvous("env://"))
        note(f"ready{rank}")
        time.sleep(600) if rank else store.wait(["rank 1"])
        """,
        store=True,
    )
    time.sleep(0.2)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.communicate()[1] in {"", "Waiting for the ranks to stop. Ctrl-C kills them.\n"}
    assert launcher.returncode == 130


@pytest.mark.thorough
def test_a_failure_while_saving_is_shown(launch):
    launcher, _ = launch(SAVES_FIRST.replace('wait_for("go")', "if rank: raise OSError('disk full')"))
    launcher.terminate()
    assert launcher.communicate()[1].count("OSError: disk full") == 1
    assert launcher.returncode == 1


@pytest.mark.thorough
def test_ctrl_z_suspends_the_ranks_and_ctrl_c_shows_no_traceback(launch):
    launcher, pids = launch(SLEEPS)
    ranks = [process for process in map(psutil.Process, pids) if "oddfleet.launch.bootstrap" in process.cmdline()]
    os.killpg(launcher.pid, signal.SIGTSTP)
    watched = [*ranks, psutil.Process(launcher.pid)]
    wait_until(lambda: [process.status() for process in watched] == [psutil.STATUS_STOPPED] * 3)
    os.killpg(launcher.pid, signal.SIGCONT)
    os.killpg(launcher.pid, signal.SIGINT)
    assert "Traceback" not in launcher.communicate()[1]
    assert launcher.returncode == 130
    assert not any(map(is_alive, pids))


@pytest.mark.thorough
def test_ranks_keep_the_terminal_and_nothing_outlives_a_killed_launcher(launch, tmp_path):
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb"), os.fdopen(terminal, "wb"):
        launcher, pids = launch(SLEEPS, stderr=terminal)
        os.killpg(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))
    on_terminal, folder = json.loads((tmp_path / "ready0").read_text())
    assert on_terminal
    assert len(pids) == 5
    assert not (tmp_path / folder).exists()
