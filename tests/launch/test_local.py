import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.launch import reaper
from oddfleet.launch.local import run_local, share_cores
from oddfleet.system.limits import core_count
from tests.launch.scripts import is_alive, write_script

TWO = ["cpu", "cpu"]


def notes(folder, pattern):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


def test_ranks_get_torchruns_variables_and_their_devices(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("ODDFLEET_BACKEND", raising=False)
    script = write_script(
        tmp_path,
        """
        names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR ODDFLEET_DEVICE ODDFLEET_BACKEND"
        note(f"env{rank}", [os.environ.get(name) for name in [*names.split(), "OMP_NUM_THREADS"]])
        """,
    )
    assert run_local([script], ["cuda:0", "cpu"]).status == 0
    assert notes(tmp_path, "env*") == [
        ["0", "0", "2", "2", "127.0.0.1", "cuda:0", None, "1"],
        ["1", "1", "2", "2", "127.0.0.1", "cpu", None, str(max(1, core_count() - 1))],
    ]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert run_local([script], TWO, backend="gloo").status == 0
    assert [env[-2:] for env in notes(tmp_path, "env*")] == [["gloo", "7"]] * 2


@settings(derandomize=True)
@given(st.lists(st.sampled_from(["cpu", "cuda:0"]), min_size=1, max_size=9), st.integers(1, 64))
def test_ranks_take_no_more_threads_than_there_are_cores(devices, cores):
    threads = share_cores(devices, cores)
    assert min(threads) >= 1
    assert cores - len(devices) < sum(threads) <= max(cores, len(devices))


def test_a_script_runs_as_it_does_under_python(tmp_path, capfd, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "sibling.py").write_text("ANSWER = 42")
    (tmp_path / "psutil.py").write_text("raise ImportError('the working folder is not on the path')")
    write_script(
        tmp_path / "code",
        """
        import atexit, multiprocessing, sibling

        def square(x):
            return x * x

        if __name__ == "__main__":
            atexit.register(lambda: print(sys.modules["__main__"].square(3)))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [sibling.ANSWER]), sys.argv, sys.path, __file__, __spec__, __package__)
        """,
    )
    monkeypatch.chdir(tmp_path)
    program = ["code/script.py", "-m", "--help"]
    plain = subprocess.run([sys.executable, *program], env=os.environ | {"RANK": "0"}, capture_output=True, text=True)
    assert run_local(program, ["cpu"]).status == 0
    assert "[1764]" in plain.stdout
    assert capfd.readouterr() == (plain.stdout, "")


def test_a_module_runs_as_main(tmp_path, monkeypatch, capfd):
    write_script(tmp_path, "print(__name__, sys.argv[1:], os.environ['EXTRA'])")
    monkeypatch.chdir(tmp_path)
    assert run_local(["-m", "script", "a"], TWO, env={"EXTRA": "x"}).status == 0
    assert capfd.readouterr().out == "__main__ ['a'] x\n" * 2


def test_ranks_meet_on_loopback_and_an_exception_outranks_the_lost_connections(tmp_path, capfd):
    script = write_script(
        tmp_path,
        """
        import psutil, torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(()))
        sockets = [psutil.Process(pid).net_connections() for pid in (os.getppid(), os.getpid())]
        listening = [sorted({one.laddr.ip for one in some if one.status == "LISTEN"}) for some in sockets]
        note(f"met{rank}", [total.item(), listening])
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group()
            wait_for("lost")
            time.sleep(0.3)
            raise ValueError("the real cause")
        try:
            dist.all_reduce(total)
        finally:
            note("lost")
        """,
    )
    outcome = run_local([script], TWO)
    assert notes(tmp_path, "met*") == [[2, [["127.0.0.1"], ["127.0.0.1"]]]] * 2
    assert (outcome.status, outcome.failure.rank) == (1, 1)
    lines = outcome.failure.describe().splitlines()
    assert lines[0] == "Error on rank 1:"
    assert script in lines[2]
    assert lines[-1] == "ValueError: the real cause"
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("raise Error('Mend this.')", 2, "Mend this."),
        ("sys.exit('No data.')", 1, "No data."),
        ("sys.exit(7)", 7, "It exited with status 7."),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "It was killed by SIGKILL. If nobody sent that"),
    ],
)
def test_the_first_cause_is_not_the_peer_error_that_came_earlier(tmp_path, ending, status, message):
    script = write_script(
        tmp_path,
        f"""
        from oddfleet.config.errors import Error, PeerError

        if rank == 0:
            note("noticed")
            raise PeerError("Rank 1 is gone.")
        wait_for("noticed")
        time.sleep(0.2)
        {ending}
        """,
    )
    outcome = run_local([script], TWO)
    assert outcome.status == status
    assert outcome.failure.describe().startswith(f"Error on rank 1: {message}")


def test_a_peer_error_is_shown_if_there_is_nothing_else(tmp_path):
    body = "from oddfleet.config.errors import PeerError\nif rank == 0: raise PeerError('Rank 1 is gone.')"
    outcome = run_local([write_script(tmp_path, body)], TWO)
    assert outcome.status == 1
    assert outcome.failure.describe().startswith("Error on rank 0: Rank 1 is gone.\nRank 1 had finished by then.")


def test_a_syntax_error_is_shown_with_its_line(tmp_path):
    outcome = run_local([write_script(tmp_path, "def broken(:")], TWO)
    assert outcome.status == 1
    assert "def broken(:" in outcome.failure.describe()
    assert reaper.__package__ not in outcome.failure.describe().replace("/", ".")


def test_a_rank_may_finish_early(tmp_path):
    script = write_script(tmp_path, "if rank == 0: sys.exit()\ntime.sleep(0.3)\nnote('late')")
    assert run_local([script], TWO).status == 0
    assert (tmp_path / "late").exists()


def test_a_failure_ends_every_rank_and_child_however_stubborn(tmp_path, capfd):
    script = write_script(
        tmp_path,
        """
        if rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        children = [subprocess.Popen(["sleep", "600"], start_new_session=detach) for detach in (False, True)]
        print(f"output of rank {rank}")
        note(f"pids{rank}", [os.getpid(), *(child.pid for child in children)])
        if rank == 1:
            wait_for("pids0")
            raise KeyError
        time.sleep(600)
        """,
    )
    handler = signal.getsignal(signal.SIGINT)
    assert run_local([script], TWO).failure.message == "KeyError"
    assert [pid for pids in notes(tmp_path, "pids*") for pid in pids if is_alive(pid)] == []
    assert sorted(capfd.readouterr().out.splitlines()) == ["output of rank 0", "output of rank 1"]
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_ranks_own_child_shows_its_own_error(tmp_path, capfd):
    script = write_script(tmp_path, "subprocess.run([sys.executable, '-m', 'oddfleet', 'frobnicate'])")
    assert run_local([script], ["cpu"]).status == 0
    assert "No such command" in capfd.readouterr().err
