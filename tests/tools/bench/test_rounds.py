"""On one rank, with real workers."""

import os
import socket
import sys
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from oddfleet.comm.connect import connect
from oddfleet.tools.bench.compare import BenchRounds, BenchSurvey, HostRoom
from oddfleet.tools.bench.options import Setup, find_contender, start_fork_server
from oddfleet.tools.bench.worker_pool import Lost, WorkerPool
from oddfleet.tools.bench.workload import make_workload
from tests.cli.conftest import oddfleet  # noqa: F401

SETUP = Setup(model="gpt", rows=2, length=4, warmup=1, rounds=2, steps=1)
FAULT = "oddfleet=data+tests.tools.bench.faults.Fault:kind="


@pytest.fixture(scope="module")
def fork_server():
    before = set(psutil.Process().children(recursive=True))
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        server = start_fork_server(SETUP.model)
    ours, theirs = socket.socketpair()
    with ours, theirs, server as fork_server:
        yield fork_server
        fork_server.fork(SETUP.model, [theirs.fileno()])
        started = set(psutil.Process().children(recursive=True)) - before
    assert started
    assert not any(process.is_running() for process in started)


def run(fork_server, names, room_bytes):
    news, rooms = [], (HostRoom(room_bytes, room_bytes),)
    survey = BenchSurvey(1, 1, None, "gloo", ("cpu",), rooms, None, False)
    contenders = {name: find_contender(name) for name in names}
    with connect() as group, group.call("bench"):
        bench_rounds = BenchRounds(
            group, fork_server, make_workload(SETUP), survey, contenders, None, news.append, lambda *_: None
        )
        bench_rounds.run()
    return bench_rounds, news


@pytest.mark.thorough
def test_contenders_that_dont_fit_together_run_one_after_the_other(fork_server):
    bench_rounds, news = run(fork_server, ["alone", "fsdp2"], room_bytes=1000)
    assert [figures.heat for figures in bench_rounds.figures.values()] == [1, 2]
    rounds = ["Round 1 of 2", "Round 2 of 2"]
    assert news == ["Warming up alone", *rounds, "Warming up fsdp2", *rounds]
    assert bench_rounds.limit == pytest.approx(bench_rounds.figures["alone"].seconds)


@pytest.mark.thorough
def test_one_that_is_killed_beside_others_tries_again_by_itself(fork_server):
    bench_rounds, news = run(fork_server, ["alone", FAULT + "kill"], room_bytes=10**12)
    assert news.count(f"Warming up {FAULT}kill") == 2
    assert [figures.status for figures in bench_rounds.figures.values()] == ["ok", "does not fit"]


@pytest.mark.thorough
def test_a_worker_that_hangs_is_ended(fork_server):
    with connect() as group, group.call("bench"):
        pool = WorkerPool(group, fork_server, replace(SETUP, timeout_seconds=100))
        pool.begin()
        pool.order("enter", contender=FAULT + "hang", backend="gloo", meta=False, budgets=None)
        working = set(psutil.Process().children(recursive=True))
        with pytest.raises(Lost) as lost:
            pool.order("warm_up", steps=0, index=0, watched=False)
    assert "It hung" in lost.value.failure.message
    assert len(working - set(psutil.Process().children(recursive=True))) == 1


@pytest.mark.thorough
def test_a_model_that_fits_no_contender_is_refused_with_its_rows(oddfleet, fork_server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys.modules["oddfleet.cli.bench"], "start_fork_server", lambda _: nullcontext(fork_server))
    status, out, err = oddfleet("bench", "ddp", "fsdp2", "--devices", "cpu", "--model", "gpt-1t", "--csv")
    assert (status, err.count("\n")) == (2, 1)
    assert "fsdp2: It needs 16.1 TB" in err
    assert "Choose a smaller model" in err
    assert [line.split(",")[:2] for line in out.splitlines()[1:]] == [
        [name, "does not fit"] for name in ("ddp", "fsdp2", "alone")
    ]
