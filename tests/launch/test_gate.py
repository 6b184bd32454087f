"""The gate and the rendezvous behind it, in this process and on loopback, against callers that don't belong there."""

import base64
import contextlib
import os
import pickle
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from oddfleet.comm import connections
from oddfleet.config.errors import Error
from oddfleet.launch import gate as gate_module
from oddfleet.launch.endpoint import JoinAddress, LoopbackStore
from oddfleet.launch.gate import Gate, Secret, Tunnel, WrongSecret, call, forward
from oddfleet.launch.rendezvous import ElasticRendezvous
from oddfleet.launch.rounds import Limits

SECRET, WRONG = Secret(b"the secret of this run", "ours"), Secret(b"that of a stranger", "theirs")
LIMITS = Limits(2, 2, restarts=0, silence_seconds=60)
CHALLENGE_BYTES = 48
WEIGHTS = b"the weights"


@contextlib.contextmanager
def gate(handle=lambda connection: connection.sendall(WEIGHTS)):
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    with contextlib.closing(Gate([listener], SECRET, handle)):
        yield JoinAddress(*listener.getsockname())


@contextlib.contextmanager
def other_program(answer):
    """Serves one connection."""

    def serve():
        with listener.accept()[0] as connection:
            answer(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        served = pool.submit(serve)
        yield JoinAddress(*listener.getsockname())
        served.result()


def dial(endpoint):
    return socket.create_connection((endpoint.host, endpoint.port), timeout=60)


def until_closed(connection):
    heard = b""
    with connection, contextlib.suppress(ConnectionError):
        while more := connection.recv(4096):
            heard += more
    return heard


def enter(endpoint, secret=SECRET):
    return until_closed(call(endpoint, lambda: secret))


def test_only_the_secret_opens_the_gate():
    with gate() as endpoint:
        with pytest.raises(WrongSecret, match="The secret in theirs is wrong"):
            enter(endpoint, WRONG)
        assert enter(endpoint) == WEIGHTS


def test_garbage_of_any_size_gets_only_a_challenge():
    @settings(max_examples=30)
    @given(st.binary(max_size=200), st.sampled_from([1, 100_000]))
    def send(garbage, times):
        connection = dial(endpoint)
        with contextlib.suppress(OSError):
            connection.sendall(garbage * times)
            connection.shutdown(socket.SHUT_WR)
        assert not any(until_closed(connection)[CHALLENGE_BYTES:])

    with gate() as endpoint:
        send()
        assert enter(endpoint) == WEIGHTS


@pytest.mark.parametrize("sent", [b"", b"half a greeting"])
def test_a_caller_that_falls_silent_is_dropped(monkeypatch, sent):
    monkeypatch.setattr(connections, "_GREETING_SECONDS", 0.05)
    with gate() as endpoint:
        connection = dial(endpoint)
        connection.sendall(sent)
        assert len(until_closed(connection)) <= CHALLENGE_BYTES


def test_a_flood_of_idle_callers_is_bounded_and_keeps_nobody_out(monkeypatch):
    monkeypatch.setattr(connections, "_GREETING_SECONDS", 600)
    with gate() as endpoint, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(dial(endpoint)) for _ in range(connections._MOST_WAITING + 10)]
        assert enter(endpoint) == WEIGHTS
        assert [len(until_closed(connection)) for connection in idle[:10]] == [CHALLENGE_BYTES] * 10


def test_a_caller_that_a_crowd_has_pushed_out_calls_again():
    def find_secret_slowly():
        if not crowd:
            crowd.extend(dial(endpoint) for _ in range(connections._MOST_WAITING + 1))
            until_closed(crowd[0])  # It came after the caller.
        return SECRET

    crowd = []
    with gate() as endpoint:
        assert until_closed(call(endpoint, find_secret_slowly)) == WEIGHTS
    for connection in crowd:
        connection.close()


def test_the_secret_is_not_on_the_wire_and_a_recording_opens_nothing():
    recorded = []

    def record(near):
        with dial(endpoint) as far:
            for source, target, size in ((far, near, CHALLENGE_BYTES), (near, far, 64), (far, near, 32)):
                recorded.append(source.makefile("rb").read(size))
                target.sendall(recorded[-1])

    def pose_as_the_gate(connection):
        connection.sendall(recorded[0] + recorded[2])
        until_closed(connection)

    with gate(until_closed) as endpoint, other_program(record) as tap:
        enter(tap)
    assert SECRET.key not in b"".join(recorded)
    with gate() as endpoint:
        connection = dial(endpoint)
        connection.sendall(recorded[1])
        assert until_closed(connection)[CHALLENGE_BYTES:] == bytes(32)
    with other_program(pose_as_the_gate) as impostor, pytest.raises(WrongSecret):
        enter(impostor)


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-OpenSSH_9.6\r\n", b"oddfleet gate 2\n" + bytes(32)])
def test_another_program_or_version_is_named_and_told_nothing(monkeypatch, greeting):
    def answer(connection):
        with contextlib.suppress(ConnectionError):
            connection.sendall(greeting)
        assert until_closed(connection) == b""

    monkeypatch.setattr(gate_module, "CALL_SECONDS", 0.1)
    with other_program(answer) as endpoint, pytest.raises(Error, match=r"same version.*other program") as refusal:
        enter(endpoint)
    assert "firewall" not in str(refusal.value)


def test_torchs_own_client_reaches_a_store_through_a_tunnel():
    with LoopbackStore() as store, gate(forward(lambda: dial(JoinAddress("127.0.0.1", store.port)))) as endpoint:
        store.serve()
        with pytest.raises(WrongSecret):
            Tunnel(endpoint, WRONG)
        with contextlib.closing(Tunnel(endpoint, SECRET)) as tunnel:
            dist.TCPStore("127.0.0.1", tunnel.port).set("key", "x" * 1_000_000)
            assert dist.TCPStore("127.0.0.1", tunnel.port).get("key") == b"x" * 1_000_000


@pytest.fixture(params=["host", "file"])
def where(request, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = JoinAddress(*free.getsockname())
    return endpoint if request.param == "host" else tmp_path / "meet"


@pytest.fixture
def arrive():
    """Opens a rendezvous, and ends its threads after the test."""
    with contextlib.ExitStack() as stack, mock.patch.dict(os.environ):

        def arrive(where, secret=SECRET, terms="version 1", limits=LIMITS):
            return stack.enter_context(contextlib.closing(ElasticRendezvous(where, limits, terms, secret)))

        yield arrive


def gather(*machines):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda machine: machine.gather(lambda: None), machines))


def test_a_stranger_or_another_version_is_refused_before_the_others_notice(where, arrive):
    first = arrive(where, limits=replace(LIMITS, silence_seconds=1))
    with pytest.raises(Error, match=r"(?s)The secret in theirs is wrong.*--secret-file"):
        arrive(where, WRONG)
    with pytest.raises(Error, match=r"has version 1, but .* has version 2"):
        arrive(where, terms="version 2", limits=replace(LIMITS, silence_seconds=4))
    assert not first.has_newcomers()


def test_machines_with_the_secret_form_a_round(where, arrive):
    boards = gather(arrive(where), arrive(where))
    for board in boards:
        board.post("topic", board.place)
    assert [board.read("topic") for board in boards] == [[0, 1]] * 2


def test_a_file_is_private_and_outlasts_a_killed_run_or_an_earlier_release(tmp_path, arrive):
    arrive(tmp_path / "new", limits=replace(LIMITS, silence_seconds=1)).close()
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o600
    arrive(tmp_path / "new", terms="version 2", limits=replace(LIMITS, silence_seconds=1))
    dist.FileStore(str(tmp_path / "old"), -1).set("generation", "0")
    arrive(tmp_path / "old")
    assert not (tmp_path / "old").stat().st_mode & stat.S_IRWXO


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("signature", ["", "00" * 32 + ":"])
def test_a_pickle_that_is_planted_in_the_file_is_never_loaded(tmp_path, arrive, signature):
    machine = arrive(tmp_path / "meet")
    planted = base64.b64encode(pickle.dumps(Payload(tmp_path / "ran")))
    store = dist.FileStore(str(tmp_path / "meet"), -1)
    for value in (planted, base64.b64encode(planted)):
        store.set("signed/torch.rendezvous.oddfleet-0", signature + value.decode())
        with pytest.raises(WrongSecret):
            machine.has_newcomers()
    assert not (tmp_path / "ran").exists()


def test_closing_a_gate_ends_its_connections():
    is_served = threading.Event()
    with gate(lambda connection: is_served.set() or connection.recv(1)) as endpoint:
        connection = call(endpoint, lambda: SECRET)
        is_served.wait()
    assert until_closed(connection) == b""
