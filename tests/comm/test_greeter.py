"""Strangers don't hold up the ranks as they connect, and a failure to connect is given its own cause."""

import contextlib
import errno
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddfleet.comm import connections
from oddfleet.comm.address import explain_no_connection
from oddfleet.comm.connections import Endpoint, NoConnection, open_connections


def test_idle_and_babbling_strangers_at_a_ranks_endpoint_do_not_delay_its_peer(monkeypatch):
    monkeypatch.setattr(connections, "_GREETING_SECONDS", 600)
    endpoints, barrier = {}, threading.Barrier(2)

    def connect(rank):
        def meet(endpoint):
            endpoints[rank] = endpoint
            for sent in (b"", b"half", os.urandom(1000)) * 3:
                strangers.enter_context(socket.create_connection(endpoint[:2])).sendall(sent)
            barrier.wait()
            return [endpoints[0], endpoints[1]]

        return open_connections(rank, "127.0.0.1", meet)

    with contextlib.ExitStack() as strangers, ThreadPoolExecutor() as pool:
        first, second = pool.map(connect, range(2))
    assert first.peers[1].socket.getpeername() == second.peers[0].socket.getsockname()
    first.close()
    second.close()


def test_a_flood_from_one_address_pushes_out_only_its_own_callers():
    with contextlib.closing(connections.Greeter([], 1)) as waiting:
        for address in ["member"] + ["flood"] * 2 * connections._MOST_WAITING:
            caller = connections.Caller(socket.socket(type=socket.SOCK_DGRAM), address, float("inf"), b"")
            waiting._waiting.append(caller)
            waiting._selector.register(caller.socket, 1, caller)
            assert waiting.wait(0) is None
        assert (waiting._waiting[0].address, len(waiting._waiting)) == ("member", connections._MOST_WAITING)


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (errno.ETIMEDOUT, "firewall"),
        (errno.EHOSTUNREACH, "firewall"),
        (errno.EPERM, "firewall"),
        (errno.ECONNREFUSED, "Start it."),
        (errno.ENETUNREACH, "network or VPN is up"),
        (errno.EMFILE, "on this machine"),
        (errno.ENOSPC, "on this machine"),
        (errno.EADDRNOTAVAIL, "on this machine"),
    ],
)
def test_a_firewall_is_blamed_only_for_what_one_does(monkeypatch, number, words):
    def fail(*_):
        raise error

    error = OSError(number, os.strerror(number))
    advice = explain_no_connection(error, 29400, "Start it.")
    assert (error.strerror in advice, words in advice, "firewall" in advice) == (True, True, words == "firewall")
    monkeypatch.setattr(socket, "create_connection", fail)
    with pytest.raises(OSError if words == "on this machine" else NoConnection):
        open_connections(1, "127.0.0.1", lambda endpoint: [Endpoint("127.0.0.1", 1, ""), endpoint])
