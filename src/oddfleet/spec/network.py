"""A fleet's links, as the cost model asks about them. The ranks of a host share its one connection to other hosts."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy
from numpy.typing import NDArray

from oddfleet.spec.fleet import Fleet
from oddfleet.spec.sites import sites_of

Matrix = NDArray[numpy.float64]


@dataclass(frozen=True)
class Network:
    bytes_per_second: Matrix
    """From each rank to each, and infinite to itself."""
    latency_seconds: Matrix
    hosts: tuple[str, ...]
    sites: tuple[int, ...]
    staged_bytes_per_second: Matrix
    """Through the hosts' memory, as a pipeline sends."""
    staged_latency_seconds: Matrix

    @classmethod
    def of(cls, fleet: Fleet) -> Self:
        size = len(fleet.devices)
        rates, latencies = numpy.full((size, size), numpy.inf), numpy.zeros((size, size))
        staged_rates, staged_latencies = rates.copy(), latencies.copy()
        for link in fleet.links:
            staged_rates[link.source, link.target], staged_latencies[link.source, link.target] = fleet.staged(link)
            rates[link.source, link.target] = link.bytes_per_second
            latencies[link.source, link.target] = link.latency_seconds
        sites = {rank: number for number, site in enumerate(sites_of(fleet)) for rank in site}
        return cls(
            rates,
            latencies,
            tuple(d.host for d in fleet.devices),
            tuple(sites[r] for r in range(size)),
            staged_rates,
            staged_latencies,
        )

    def among(self, ranks: Sequence[int]) -> Self:
        """Numbered from 0."""
        pairs = numpy.ix_(ranks, ranks)
        return dataclasses.replace(
            self,
            bytes_per_second=self.bytes_per_second[pairs],
            latency_seconds=self.latency_seconds[pairs],
            staged_bytes_per_second=self.staged_bytes_per_second[pairs],
            staged_latency_seconds=self.staged_latency_seconds[pairs],
            hosts=tuple(self.hosts[rank] for rank in ranks),
            sites=tuple(self.sites[rank] for rank in ranks),
        )

    @property
    def ring_bytes_per_second(self) -> float:
        """Of the slowest link on the way round all ranks."""
        return float(numpy.roll(self.bytes_per_second, -1, axis=1).diagonal().min())

    @property
    def lap_seconds(self) -> float:
        """The latency of that way."""
        return float(numpy.roll(self.latency_seconds, -1, axis=1).diagonal().sum())

    @property
    def most_on_a_host(self) -> int:
        return max(collections.Counter(self.hosts).values())

    def dealing_seconds(self, size_bytes: Matrix) -> float:
        """For each rank to send each so many bytes, all at once."""
        seconds = size_bytes / self.bytes_per_second
        _, hosts = numpy.unique(self.hosts, return_inverse=True)
        between = seconds * (hosts[:, None] != hosts[None, :])
        loads = [(seconds - between).sum(axis) for axis in (0, 1)]
        loads += [numpy.bincount(hosts, between.sum(axis)) for axis in (0, 1)]
        return float(max(load.max() for load in loads))
