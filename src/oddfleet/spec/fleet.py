"""A fleet as measured or described: its devices, the links between them, and its collectives."""

from dataclasses import dataclass
from functools import cached_property

from oddfleet.spec import stored
from oddfleet.spec.catalogue import WIRES, Wire
from oddfleet.spec.text import format_bandwidth, format_bytes, format_flops, format_seconds, format_table

VERSION = 1
DESCRIBED = " (as described)"
"""Ends the name of a device that a user has made up, and that so says nothing of the real one's."""
UNEVEN_COLLECTIVES = tuple(f"{how}_{name}" for name in ("all_gather", "reduce_scatter") for how in ("padded", "exact"))
"""The two ways each to move shards of unequal size."""


@dataclass(frozen=True)
class Device:
    rank: int
    host: str
    device: str
    name: str
    memory_bytes: int
    """All of a GPU's memory, or this rank's part of its host's."""
    flops_per_second: float
    """Of a float32 matrix product."""
    half_flops_per_second: float | None = None
    """Of one in 16 bits, if known."""
    memory_bytes_per_second: float | None = None


@dataclass(frozen=True)
class Link:
    source: int
    target: int
    latency_seconds: float
    """Half a round trip."""
    bytes_per_second: float
    staged_latency_seconds: float | None = None
    staged_bytes_per_second: float | None = None
    """From or to a GPU through the hosts' memory, which is how a pipeline sends. None if that wasn't timed."""

    def as_staged(self) -> Wire:
        return Wire(
            self.staged_bytes_per_second or self.bytes_per_second, self.staged_latency_seconds or self.latency_seconds
        )


@dataclass(frozen=True)
class Collective:
    name: str
    latency_seconds: float
    bytes_per_second: float
    """Of the whole tensor: the one that is summed, broadcast, gathered or dealt out."""

    def seconds(self, size_bytes: float) -> float:
        return self.latency_seconds + size_bytes / self.bytes_per_second


@dataclass(frozen=True)
class Fleet:
    backend: str
    devices: tuple[Device, ...]
    links: tuple[Link, ...]
    collectives: tuple[Collective, ...]
    measured: bool = True
    """Whether its figures come from a probe."""

    def link(self, source: int, target: int) -> Link:
        return self._by_ends[source, target]

    def staged(self, link: Link) -> Wire:
        """What that link gives a pipeline. Between GPUs, the way through the hosts is no faster than TCP is."""
        if link.staged_bytes_per_second or "cpu" in (
            self.devices[link.source].device,
            self.devices[link.target].device,
        ):
            return link.as_staged()
        tcp = WIRES["loopback"]
        return Wire(min(link.bytes_per_second, tcp.bytes_per_second), max(link.latency_seconds, tcp.latency_seconds))

    @cached_property
    def _by_ends(self) -> dict[tuple[int, int], Link]:
        return {(link.source, link.target): link for link in self.links}

    def to_json(self) -> str:
        return stored.to_json(self, "fleet", VERSION)

    def __str__(self) -> str:
        def speed(path: Link | Collective) -> tuple[str, str]:
            return format_seconds(path.latency_seconds), format_bandwidth(path.bytes_per_second)

        devices = [
            (d.rank, d.host, d.device, d.name, format_bytes(d.memory_bytes), format_flops(d.flops_per_second))
            for d in self.devices
        ]
        tables = [format_table(("rank", "host", "device", "name", "memory", "speed"), devices)]
        if self.links:
            links = [(f"{link.source} -> {link.target}", *speed(link)) for link in self.links]
            collectives = [(collective.name, *speed(collective)) for collective in self.collectives]
            tables.append(format_table(("link", "latency", "bandwidth"), links))
            tables.append(format_table((f"collective ({self.backend})", "latency", "bandwidth"), collectives))
        return "\n\n".join(tables)
