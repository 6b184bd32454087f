"""A failure on one rank ends every rank with its cause. The trainer's `timeout` is far longer than a test may take."""

import os
import signal
import socket
import time

import pytest
import torch
from torch import nn

import oddfleet
from oddfleet.comm.connect import connect
from oddfleet.comm.group import BLOCKING
from oddfleet.comm.process_group import ProcessGroup
from tests import inside, toy
from tests.ranks import assert_refused, distributed, on_ranks, outcomes, rank

HOST = socket.gethostname()
FAULTS = {
    "raise": lambda: 1 / 0,
    "die": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(1000),
}


def train(fault, culprit, where, timeout=1000):
    def strike(*_):
        if rank() == culprit and trainer.steps == 2:
            FAULTS[fault]()

    def loss(model, batch):
        if where == "backward":
            batch[0].requires_grad_().register_hook(strike)
        if where == "forward":
            strike()
        return toy.loss(model, batch)

    net = toy.model(nn.BatchNorm1d(8)) if where == "forward" else toy.model()
    with toy.trainer(net, loss, shares=[1] * 4, sync="exact:bucket_mb=0.00001") as trainer:
        if where == "transfer":
            wait = inside.group(trainer).wait
            inside.group(trainer).wait = lambda work: (strike(), wait(work))
        for step in range(5):
            trainer.step(toy.batch(step))
            inside.group(
                trainer
            )._communicator.timeout_seconds = timeout  # Only now, as starting may be slow on a busy machine.
            if where == "loop":
                strike()


@pytest.mark.parametrize("where", ["forward", "backward", "loop"])
def test_an_exception_reaches_the_others_with_its_rank(where):
    results = outcomes(4, train, "raise", 2, where)
    assert "ZeroDivisionError" in results.pop(2).traceback
    assert_refused(results, f"Rank 2 ({HOST}) failed", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(("culprit", "where"), [(0, "forward"), (2, "backward"), (1, "transfer"), (3, "loop")])
def test_a_rank_that_dies_is_named(culprit, where):
    results = outcomes(4, train, "die", culprit, where)
    assert results.pop(culprit).message == "died"
    assert_refused(results, f"Rank {culprit} ({HOST}) is gone")


@pytest.mark.thorough
@pytest.mark.parametrize(("fault", "where"), [("stop", "backward"), ("stop", "transfer"), ("sleep", "forward")])
def test_a_rank_that_freezes_is_named_after_the_timeout(fault, where):
    results = outcomes(4, train, fault, 1, where, 3, silent=[1])
    assert_refused(results[:1] + results[2:], f"Rank 1 ({HOST}) did not answer", "timeout=3")


def save_on_main_alone(folder, then_step):
    trainer = toy.trainer(timeout=1000)
    if trainer.is_main:
        trainer.save(folder)
    if then_step:
        trainer.step(toy.batch())


def test_a_call_on_the_main_rank_alone_is_an_error(tmp_path):
    assert_refused(outcomes(2, save_on_main_alone, tmp_path, True), "called step 1 while rank 0", "called save")
    assert_refused(outcomes(2, save_on_main_alone, tmp_path, False)[:1], "needs it for save", "as every rank must")
    assert not list(tmp_path.iterdir())


def join_on_main_alone():
    toy.trainer().close()  # So that the short timeout isn't also that of reaching the store.
    if rank() == 0:
        toy.trainer(timeout=0.2)


def test_a_rank_that_never_joins_is_named():
    assert_refused(outcomes(2, join_on_main_alone)[:1], "Rank 1 did not join within 0.2 s")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"WORLD_SIZE": "2"}, "but not RANK, MASTER_ADDR, MASTER_PORT"),
        ({"ODDFLEET_DEVICE": "cuda:99"}, "cuda:99 can't be used"),
        ({"ODDFLEET_DEVICE": "cpu", "ODDFLEET_BACKEND": "nccl"}, "needs a CUDA device of its own"),
        ({"ODDFLEET_BACKEND": "mpi"}, "Give all gloo, or all nccl"),
    ],
)
def test_a_wrong_environment_is_explained(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(oddfleet.Error, match=message):
        toy.trainer()


def fail_while_the_other_still_connects():
    opened = ProcessGroup.__init__

    def slowly(self, *args):
        opened(self, *args)
        time.sleep(0.3 * rank())
        assert not any(connection.messages and "topic" not in connection.messages[-1].head for connection in heard())

    def heard():
        group._communicator.connections.pump(0)
        return group._communicator.connections.peers.values()

    ProcessGroup.__init__ = slowly
    with connect() as group, group.call("a test"):
        raise oddfleet.Error("the same mistake on all")


def test_no_rank_fails_a_call_until_all_have_opened_their_process_groups():
    assert_refused(outcomes(2, fail_while_the_other_still_connects), "the same mistake on all")


def close_beside_a_rank_that_has_gone(folder):
    """Rank 0 still waits for a tensor from rank 2, which will never send it, and its neighbour has left."""

    def wait_for(name):
        deadline = time.monotonic() + 20
        while not (folder / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return (folder / name).exists()

    with connect() as group:
        with group.call("a test"):
            group.exchange("the start")
        if rank() == 0:
            group.process_group(BLOCKING).broadcast(torch.empty(1), 2)
        others_left = all(wait_for(str(other)) for other in [[1], [], [0]][rank()])
        time.sleep(0.2)
    (folder / str(rank())).touch()
    return others_left


def test_closing_does_not_wait_for_a_transfer_that_will_never_come(tmp_path):
    assert on_ranks(3, close_beside_a_rank_that_has_gone, tmp_path) == [True] * 3


@pytest.mark.thorough
@distributed(3)
def test_trainers_that_close_in_the_middle_of_a_transfer_never_hang():
    for _ in range(100):
        with toy.trainer(sync="diloco:every=4,fragments=2,delay=2,reducer=powersgd", shares=(3, 1, 2)) as trainer:
            for step in range(8):
                trainer.step(toy.batch(step))
        assert trainer.steps == 8
