"""Ranks find the interface that joins them, and say which host is at fault when they can't work together."""

import ctypes
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from oddfleet.comm import connections, rendezvous
from oddfleet.comm.connect import Versions, _time_link, connect, mismatch
from oddfleet.config import version
from tests import inside, toy
from tests.ranks import assert_refused, attempt, distributed, on_ranks, rank


def name_hosts():
    socket.gethostname = lambda: f"host{rank()}"


@distributed(2)
def test_versions_are_compared_and_builds_may_mix():
    def differ(owner, name, value):
        with pytest.MonkeyPatch.context() as patch:
            if rank() == 1:
                patch.setattr(owner, name, value)
            return attempt(lambda: connect().size)

    name_hosts()
    assert_refused([differ(version, "__version__", "9.0")], "Rank 1 (host1) has oddfleet 9.0", "rank 0 (host0)")
    assert_refused([differ(torch, "__version__", "1.9.0")], "Rank 1 (host1) has torch 1.9.0", "ODDFLEET_MIXED_TORCH=1")
    assert differ(torch, "__version__", ".".join(torch.__version__.split(".")[:2]) + ".7+cu130") == 2
    os.environ["ODDFLEET_MIXED_TORCH"] = str(rank())
    assert differ(torch, "__version__", "1.9.0") == 2
    os.environ["GLOO_SOCKET_IFNAME"] += "?" * rank()
    assert_refused([attempt(connect)], "On rank 1 (host1): GLOO_SOCKET_IFNAME names", "This machine has")


@given(st.lists(st.tuples(st.integers(11, 12), st.sampled_from(["0", "1+cpu", "0a0+git1.2"])), min_size=1, max_size=4))
def test_only_torchs_minor_version_counts(releases):
    versions = [Versions("1", f"2.{minor}.{rest}") for minor, rest in releases]
    assert bool(mismatch(versions, "abcd"[: len(versions)])) == (len({minor for minor, _ in releases}) > 1)


@distributed(1)
def test_a_closed_port_or_a_taken_one_is_named():
    def start(rank, port):
        os.environ.update(WORLD_SIZE="2", RANK=str(rank), MASTER_ADDR="localhost", MASTER_PORT=str(port))
        return [attempt(connect)]

    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    rendezvous._PATIENCE_SECONDS, rendezvous._PATIENCE_OF_TIMEOUT = 0.1, 0
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        assert_refused(start(1, port), f"main rank at localhost:{port}", "port is closed", "means the machine itself")
        bound.listen()
        assert_refused(start(0, port), f"can't listen on port {port}", "Choose another MASTER_PORT")
        assert_refused(start(1, port), f"What listens at localhost:{port} doesn't answer")
    assert_refused(start(2, port), "RANK is '2'")
    assert_refused(start(1, "http"), "MASTER_PORT is 'http'")


def ip(namespace, *commands):
    subprocess.run(["ip", "-n", namespace, "-batch", "-"], input="\n".join(commands), text=True, check=True)


@pytest.fixture
def hosts():
    """Three, each with a LAN of its own that comes first and leads nowhere, and with a VPN that joins them."""
    probe = ["unshare", "--net", "--mount", "true"]
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip") or subprocess.run(probe).returncode:
        pytest.skip("network namespaces need root and iproute2")
    hub, *names = everything = [f"connect-{secrets.token_hex(4)}" for _ in range(4)]
    try:
        for name in everything:
            subprocess.run(["ip", "netns", "add", name], check=True)
        ip(hub, "link add br0 up type bridge")
        for index, name in enumerate(names):
            links = [f"link add {kind}{index} up type veth peer name {kind} netns {name}" for kind in ("lan", "vpn")]
            ip(hub, *links, f"link set vpn{index} master br0")
            addresses = [f"addr add 192.168.1.{index + 1}/24 dev lan", f"addr add 10.8.0.{index + 1}/24 dev vpn"]
            ip(name, "link set lan addrgenmode none", *addresses, *(f"link set {x} up" for x in ("lo", "lan", "vpn")))
        yield names
    finally:
        for name in everything:
            subprocess.run(["ip", "netns", "del", name], capture_output=True)


def enter(host, main):
    with Path("/run/netns", host).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    name_hosts()
    del os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"], os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ.update(MASTER_ADDR=main, MASTER_PORT="29500")


def train_across(hosts, folder):
    # Ranks 0 and 1 are on the main host, where its name means loopback.
    enter(hosts[max(rank() - 1, 0)], "localhost" if rank() < 2 else "10.8.0.1")
    with toy.trainer(shares=(1, 1, 2)) as trainer:
        loss = trainer.step(toy.batch()).loss
        trainer.save(folder / str(rank()), background=True)
        return loss, [member.address for member in inside.group(trainer).members]


def test_ranks_use_the_interface_that_routes_to_the_main_rank_and_no_other(hosts, tmp_path):
    for loss, addresses in on_ranks(3, train_across, hosts, tmp_path):
        assert addresses == ["10.8.0.1", "10.8.0.1", "10.8.0.2"]
        toy.assert_close(loss, toy.plain(toy.model(), [toy.batch()])[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "2"]
    for host in hosts:
        (link,) = json.loads(subprocess.check_output(["ip", "-n", host, "-s", "-j", "link", "show", "lan"]))
        assert link["stats64"]["tx"]["packets"] == 0


def connect_across(hosts):
    enter(hosts[[0, 2, 1][rank()]], "10.8.0.1")
    if rank() == 2:
        connections._OPENING_SECONDS = 0.1  # It waits for a call that can't come.
    results = [attempt(connect)]
    if rank() == 1:
        rendezvous._PATIENCE_SECONDS, rendezvous._PATIENCE_OF_TIMEOUT = 0.1, 0
        os.environ["MASTER_ADDR"] = "10.8.0.9"
        results.append(attempt(connect))
    return results


def test_a_peer_that_cannot_be_reached_is_named_on_every_rank(hosts):
    ip(hosts[2], "route add prohibit 10.8.0.2")
    (first,), (second, absent), (third,) = on_ranks(3, connect_across, hosts)
    words = "Rank 1 (host1) at 10.8.0.3 can't reach rank 2 (host2) at 10.8.0.2, port", "firewalls"
    assert_refused([first, second, third], *words)
    assert_refused([absent], "Rank 1 (host1) has not reached the main rank at 10.8.0.9:29500", "VPN")


def meet_by_the_users_own_group(hosts):
    enter(hosts[rank()], "")
    address = "localhost" if rank() == 0 else "10.8.0.1"
    os.environ["GLOO_SOCKET_IFNAME"] = "vpn"
    dist.init_process_group("gloo", init_method=f"tcp://{address}:29501", rank=rank(), world_size=2)
    del os.environ["GLOO_SOCKET_IFNAME"], os.environ["MASTER_ADDR"]
    with toy.trainer() as trainer:
        return [member.address for member in inside.group(trainer).members]


def test_without_a_master_address_the_users_own_store_shows_the_way(hosts):
    assert on_ranks(2, meet_by_the_users_own_group, hosts) == [["10.8.0.1", "10.8.0.2"]] * 2


@distributed(2)
def test_two_ends_that_time_a_link_differently_still_send_the_same_messages():
    clock = itertools.count(step=[1e-6, 1][rank()])
    with connect(20, None) as group, group.call("a test"):
        with mock.patch("time.perf_counter", clock.__next__):
            latency, _ = _time_link(group, 1 - rank(), 1_000_000)
        assert len(set(group.exchange("the latency", latency))) == 1
