"""A fleet's collectives as its links suggest them, where they were not timed: each goes round a ring of all ranks."""

import collections
import dataclasses

from oddfleet.spec.fleet import UNEVEN_COLLECTIVES, Collective, Fleet


def estimate_collectives(fleet: Fleet) -> tuple[Collective, ...]:
    if (size := len(fleet.devices)) < 2:
        return ()
    ring = [fleet.link(rank, (rank + 1) % size) for rank in range(size)]
    others = (size - 1) / size
    lap_seconds = others * sum(link.latency_seconds for link in ring)
    slowest = min(link.bytes_per_second for link in ring)
    return (
        Collective("all_reduce", 2 * lap_seconds, slowest / (2 * others)),
        Collective("broadcast", lap_seconds, slowest),
        Collective("all_gather", lap_seconds, slowest / others),
        _all_to_all(fleet),
        *(Collective(name, lap_seconds, slowest / others) for name in UNEVEN_COLLECTIVES),
    )


def with_collectives(fleet: Fleet) -> Fleet:
    """The same, with an estimate for each collective that it lacks."""
    known = {collective.name for collective in fleet.collectives}
    missing = [collective for collective in estimate_collectives(fleet) if collective.name not in known]
    return dataclasses.replace(fleet, collectives=(*fleet.collectives, *missing))


def _all_to_all(fleet: Fleet) -> Collective:
    """All that leaves a host shares its one connection."""
    hosts = [device.host for device in fleet.devices]
    seconds_per_byte: dict[str | int, float] = collections.defaultdict(float)
    for link in fleet.links:
        sender = link.source if hosts[link.source] == hosts[link.target] else hosts[link.source]
        seconds_per_byte[sender] += 1 / (len(hosts) * link.bytes_per_second)
    latency_seconds = max(link.latency_seconds for link in fleet.links)
    return Collective("all_to_all", latency_seconds, 1 / max(seconds_per_byte.values()))
