"""Which networks `--join` may use, on a made-up table of interfaces and routes."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from oddfleet.comm.address import NetworkPath
from oddfleet.config.errors import Error
from oddfleet.launch import endpoint
from oddfleet.launch.endpoint import interface_variables, is_private, own_interfaces

ADDRESSES = {
    "lo": ["127.0.0.1"],
    "eth0": ["192.168.1.5"],
    "wwan0": ["100.64.0.7"],
    "tun0": ["10.9.0.2"],
    "utun2": ["10.7.0.2", "fe80::1%utun2"],
    "wg0": ["10.8.0.2"],
    "office": ["10.6.0.2"],
    "utun3": ["10.5.0.2"],
    "tailscale0": ["100.101.0.2"],
    "utun4": ["100.102.0.2", "fd7a:115c:a1e0::2"],
}
PRIVATE = ["lo", "wg0", "office", "utun3", "tailscale0", "utun4"]


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """In each network the main rank has the address that ends in 1."""

    def entry(address):
        return SimpleNamespace(
            family=socket.AF_INET6 if ":" in address else socket.AF_INET, address=address, netmask="24"
        )

    routes = {own[:-1] + "1": NetworkPath(own, True) for own, *_ in ADDRESSES.values()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {name: [*map(entry, own)] for name, own in ADDRESSES.items()})
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "192.168.1.5")
    monkeypatch.setattr(endpoint, "way_to", routes.get)
    monkeypatch.setattr(endpoint, "_DEVICES", tmp_path)
    monkeypatch.setattr(endpoint, "_WIREGUARD_SOCKETS", tmp_path)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(variable, raising=False)
    for name, kind in (("office", "wireguard"), ("wwan0", "wwan")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "uevent").write_text(f"DEVTYPE={kind}\nINTERFACE={name}\n")
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX) as control:
        control.bind("utun3.sock")


def test_only_loopback_wireguard_and_tailscale_are_private():
    assert [name for name in ADDRESSES if is_private(name)] == PRIVATE


def test_any_other_network_needs_the_flag_and_the_refusal_names_both_ways():
    with pytest.raises(
        Error, match=r"unencrypted over eth0 \(192.168.1.5\).*WireGuard or Tailscale.*--trusted-network"
    ):
        interface_variables("192.168.1.1", trusted=False)
    expected = {"ODDFLEET_ADDRESS": "192.168.1.5", "GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "=eth0"}
    assert interface_variables("192.168.1.1", trusted=True) == expected


def test_on_a_vpn_both_backends_are_held_to_it():
    variables = interface_variables("10.8.0.1", trusted=False)
    assert [variables[name] for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")] == ["wg0", "=wg0"]
    assert variables["NCCL_NET"] == "Socket"


@pytest.mark.parametrize(
    ("variable", "names"),
    [("GLOO_SOCKET_IFNAME", "eth0"), ("GLOO_SOCKET_IFNAME", "wg0,eth0"), ("NCCL_SOCKET_IFNAME", "^wg0")],
)
def test_a_variable_does_not_lead_around_the_vpn(monkeypatch, variable, names):
    monkeypatch.setenv(variable, names)
    with pytest.raises(Error, match=f"which {variable} names"):
        interface_variables("10.8.0.1", trusted=False)
    assert interface_variables("10.8.0.1", trusted=True)[variable] == names


def test_a_machine_offers_its_vpns_alone_unless_the_network_is_trusted():
    assert own_interfaces(trusted=False) == [f"{ADDRESSES[name][0]}/24" for name in PRIVATE[1:]]
    assert own_interfaces(trusted=True)[0] == "192.168.1.5/24"


def test_a_missing_route_is_named():
    with pytest.raises(Error, match=r"No route leads from .* to 10.1.0.1"):
        interface_variables("10.1.0.1", trusted=True)
