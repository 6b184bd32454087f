import os
import signal
import tempfile
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.config.errors import Error
from oddfleet.launch.cluster.driver import Capacity, place
from oddfleet.launch.cluster.node import pack, unpack
from oddfleet.launch.endpoint import JoinAddress, LoopbackStore, reach, read_endpoint, shared_address
from oddfleet.launch.failure import Failure, from_exit, hand_over
from oddfleet.launch.rounds import Limits, Machine, Referee, Report, Round, RoundVerdict, read_limits

RUNNING, DONE = Report(), Report(running=False, finished=True)
MISTAKE = Failure(1, 1, "KeyError: 'x'", 5.0, "Traceback", explained=False)
LOST_PEER = Failure(0, 1, "Rank 1 is gone.", 4.0, secondary=True)


def failed(failure, stopping=""):
    return Report(running=False, failure=failure, stopping=stopping)


def referee(restarts=0):
    round_ = Round("run", 0, ["a", "b"], [["cpu"], ["cpu"]], "127.0.0.1", 1)
    return Referee(round_, Limits(1, 2, restarts=2, silence_seconds=10), restarts)


@pytest.mark.parametrize(
    ("reports", "silent", "verdict"),
    [
        ([RUNNING, DONE], [], None),
        ([DONE, DONE], [], RoundVerdict()),
        ([RUNNING, DONE], [1], None),
        ([RUNNING, RUNNING], [1], RoundVerdict("b stopped answering.", 1)),
        ([DONE, RUNNING], [1], RoundVerdict("b stopped answering.", 1)),
        ([failed(MISTAKE), RUNNING], [1], RoundVerdict("b stopped answering.", 1)),
        ([failed(LOST_PEER), failed(MISTAKE)], [], RoundVerdict(failure=MISTAKE)),
        ([failed(LOST_PEER), failed(LOST_PEER)], [], RoundVerdict("Rank 0: Rank 1 is gone.", 1)),
        ([failed(from_exit(0, 143), "Come."), failed(from_exit(1, -15), "Come.")], [], RoundVerdict("Come.", 0)),
        ([Report(False, True, None, "Come."), DONE], [], RoundVerdict("Come.", 0)),
        ([failed(from_exit(0, 143), "Come."), failed(LOST_PEER)], [], RoundVerdict("Come.", 0)),
    ],
)
def test_losses_and_arrivals_restart_and_mistakes_do_not(reports, silent, verdict):
    assert referee().judge(reports, silent, 0) == verdict


@pytest.mark.parametrize(("returncode", "retried"), [(-signal.SIGKILL, True), (-signal.SIGSEGV, False), (3, False)])
def test_only_a_rank_that_was_killed_from_outside_is_retried(returncode, retried):
    verdict = referee().judge([failed(LOST_PEER), failed(from_exit(1, returncode))], [], 0)
    assert (bool(verdict.reason), verdict.failure is None) == (retried, retried)


def test_a_call_that_one_rank_left_out_is_a_mistake():
    assert "Make every call" in referee().judge([failed(LOST_PEER), DONE], [], 0).failure.message


def mismatch(*ranks):
    return failed(Failure(None, 2, "Other data.", 5.0, misfits=list(ranks)))


def judge_three(reports, number, newcomers, least=1):
    """The second machine has ranks 1 and 2."""
    round_ = Round("run", number, ["a", "b", "c"], [["cpu"], ["cpu", "cpu"], ["cpu"]], "127.0.0.1", 1, newcomers)
    return Referee(round_, Limits(least, 3, restarts=0, silence_seconds=10), 0).judge(reports, [], 0)


@pytest.mark.parametrize(
    ("reports", "newcomers", "turned_away"),
    [
        ([mismatch(2)] * 3, [], [1]),
        ([mismatch(2)] * 3, [2], [1]),
        ([failed(LOST_PEER), mismatch(1), mismatch(3)], [], [1, 2]),
        ([mismatch()] * 3, [2], [2]),
        ([mismatch(0, 3)] * 3, [2], [2]),
        ([failed(LOST_PEER), failed(LOST_PEER), failed(MISTAKE)], [1, 2], [2]),
        ([failed(LOST_PEER), failed(LOST_PEER), failed(from_exit(3, -signal.SIGILL))], [2], [2]),
        ([mismatch()] * 3, [], []),
        ([mismatch(0, 3)] * 3, [], []),
        ([failed(MISTAKE)] * 3, [2], []),
        ([failed(LOST_PEER), failed(MISTAKE), failed(LOST_PEER)], [2], []),
        ([DONE, DONE, failed(MISTAKE)], [2], []),
    ],
)
def test_a_machine_that_does_not_match_is_turned_away_at_no_cost_in_restarts(reports, newcomers, turned_away):
    verdict = judge_three(reports, 1, newcomers)
    assert (verdict.turned_away, bool(verdict.reason), verdict.restarts) == (turned_away, bool(turned_away), 0)
    assert not verdict.failure.secondary


def test_a_run_that_a_mismatch_keeps_from_beginning_ends_and_one_that_has_begun_waits():
    reports = [mismatch(3)] * 3
    assert judge_three(reports, 0, [], least=3) == RoundVerdict(failure=reports[0].failure)
    assert judge_three(reports, 0, [], least=2).reason == "Turned away c: Other data."
    assert judge_three(reports, 1, [2], least=3).turned_away == [2]


@pytest.mark.parametrize(("newcomers", "turned_away", "restarts"), [([], [], 1), ([1], [1], 0)])
def test_a_machine_that_cannot_connect_is_tried_again_only_if_it_once_could(newcomers, turned_away, restarts):
    round_ = Round("run", 1, ["a", "b"], [["cpu"], ["cpu"]], "127.0.0.1", 1, newcomers)
    reports = [Report(running=False), failed(round_.failure_to_connect(1, "No answer."))]
    verdict = Referee(round_, Limits(1, 2, restarts=2, silence_seconds=10), 0).judge(reports, [], 0)
    assert (verdict.turned_away, verdict.restarts, "No answer." in verdict.reason) == (turned_away, restarts, True)


def test_restarts_are_bounded():
    assert referee(restarts=1).judge([RUNNING, RUNNING], [0], 0).restarts == 2
    assert "--max-restarts of 2" in referee(restarts=2).judge([RUNNING, RUNNING], [0], 0).failure.describe()


def test_an_error_is_judged_only_once_a_lost_machine_would_have_been_missed():
    judge = referee().judge
    verdicts = [judge([failed(MISTAKE), RUNNING], [], now) for now in (100, 110, 113)]
    assert verdicts == [None, None, RoundVerdict(failure=MISTAKE)]


def test_ranks_get_a_quarter_of_an_hour_to_save():
    judge, reports = referee().judge, [failed(from_exit(0, 143), "Come."), Report(stopping="Come.")]
    assert [judge(reports, [], now) for now in (0, 800, 901)] == [None, None, RoundVerdict("Come.")]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_rank_tells_its_launcher_of_a_lost_peer_though_no_temporary_file_can_be_written(tmp_path, monkeypatch):
    def fail(request, process_group):
        monkeypatch.setenv("ODDFLEET_MAILBOX", request["env"]["ODDFLEET_MAILBOX"])
        assert hand_over(LOST_PEER)
        return os.getpid()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    machine = Machine(mock.Mock(pid=os.getppid(), fork=fail, reap=lambda: {os.getpid(): 1}), [], 1, None)
    machine.start(Round("run", 0, ["a"], [["cpu"]], "127.0.0.1", 1), 0, {})
    report = machine.report()
    machine.end()
    assert report == failed(LOST_PEER)


@pytest.mark.parametrize("nodes", ["0", "3:2", "2:", "two", "1:2:3", ""])
def test_a_bad_range_of_machines_is_refused(nodes):
    with pytest.raises(Error, match="as in 2:4"):
        read_limits(nodes, None)


def test_join_takes_a_host_or_a_file(tmp_path):
    assert read_endpoint("gpu-box") == JoinAddress("gpu-box", 29400)
    assert read_endpoint("[fd00::1]:7") == JoinAddress("fd00::1", 7)
    assert read_endpoint(f"file://{tmp_path}/meet") == tmp_path / "meet"
    for text in ("box:0", "box:port", "box:70000", "", str(tmp_path), f"{tmp_path}/absent/meet"):
        with pytest.raises(Error, match="--join"):
            read_endpoint(text)


def test_a_closed_port_is_named_with_what_to_try():
    with LoopbackStore() as store:
        endpoint = JoinAddress("127.0.0.1", store.port)
        assert reach(endpoint, "") == ("127.0.0.1", "127.0.0.1")
        store._listener.shutdown(2)  # The port stays ours.
        with pytest.raises(Error, match=f"can't reach {endpoint}: Connection refused. Open it."):
            reach(endpoint, "Open it.", seconds=0)


def test_machines_that_share_a_file_meet_in_a_network_that_all_are_in():
    docker = "172.17.0.1/255.255.0.0"
    first = [docker, "192.168.1.5/255.255.255.0", "10.8.0.1/255.255.255.0"]
    assert shared_address([first, [docker, "10.8.0.2/255.255.255.0"]]) == "10.8.0.1"
    assert shared_address([first, [docker, "10.9.0.2/32"]]) == "192.168.1.5"
    assert shared_address([first, first]) == shared_address([first]) == "127.0.0.1"


GPUS = st.sampled_from([(), ("mps",), ("cuda:1",), ("cuda:0", "cuda:2"), ("cuda:0", "cuda:1", "cuda:2")])


@given(st.lists(st.builds(Capacity, st.integers(1, 8), GPUS), min_size=1, max_size=5), st.integers(1, 20))
def test_ranks_take_the_gpus_first_and_each_only_once(nodes, ranks):
    assert [len(devices) for devices in place(nodes, None)] == [len(node.gpus) or 1 for node in nodes]
    placed = place(nodes, ranks)
    gpus = {(index, device) for index, devices in enumerate(placed) for device in devices if device != "cpu"}
    assert (sum(map(len, placed)), len(gpus)) == (ranks, min(ranks, sum(len(node.gpus) for node in nodes)))
    assert all(device in nodes[index].gpus for index, device in gpus)
    assert all(devices.count("cpu") <= 1 for devices in placed) or all(placed)


def test_code_runs_in_place_where_a_node_has_it_and_from_a_lasting_copy_elsewhere(tmp_path, monkeypatch):
    project = tmp_path / "project"
    for name in ("main.py", "src/pkg/net.py", "conf.toml", "data/rows.csv", ".git/x.py", "env/pyvenv.cfg", "env/x.py"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(name)
    monkeypatch.chdir(project)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    parcel = pack(["main.py", "note", "conf.toml"], {"note": b"attached"})
    assert sorted(parcel.code) == ["conf.toml", "main.py", "src/pkg/net.py"]
    assert unpack(parcel, tmp_path) == (
        [str(project / "main.py"), str(tmp_path / "note"), "conf.toml"],
        project,
        project,
    )

    project.rename(tmp_path / "elsewhere")
    (script, note, _), folder, code = unpack(parcel, tmp_path)
    assert (folder.parent, code, script) == (tmp_path / "home/.oddfleet", folder, str(code / "main.py"))
    assert ((code / "src/pkg/net.py").read_text(), (tmp_path / note).read_text()) == ("src/pkg/net.py", "attached")


@pytest.mark.parametrize(
    ("arguments", "configs"),
    [
        ([], []),
        (["--config", "project/conf/a.yaml"], ["conf/a.yaml"]),
        (["--config=./project/B.TOML", "model=conf/a.yaml"], ["B.TOML", "conf/a.yaml"]),
        (["outside.yaml", "project/../outside.yaml", "absent.yaml", "project/rows.csv", "x" * 5000 + ".yml"], []),
    ],
)
def test_ray_is_sent_only_the_configs_that_the_command_names(tmp_path, monkeypatch, arguments, configs):
    (tmp_path / "project/conf").mkdir(parents=True)
    for name in ("main.py", "secrets.yaml", "pyproject.toml", "conf/a.yaml", "B.TOML", "rows.csv", "../outside.yaml"):
        (tmp_path / "project" / name).touch()
    monkeypatch.chdir(tmp_path)
    assert sorted(pack(["project/main.py", *arguments]).code) == [*configs, "main.py"]
