"""A fleet as it would be after a purchase: one more device, or faster links."""

import dataclasses
from collections.abc import Sequence

from oddfleet.spec.catalogue import WIRES
from oddfleet.spec.fleet import Collective, Device, Fleet, Link
from oddfleet.spec.rings import estimate_collectives, with_collectives


def with_twin(fleet: Fleet, rank: int) -> Fleet:
    """With another device like this one, as the next rank. A GPU joins its host, and a lone CPU brings a new one."""
    twin, others = fleet.devices[rank], [other for other in fleet.devices if other.rank != rank]
    neighbours = [other for other in others if other.host == twin.host]
    is_gpu = twin.device != "cpu"
    if like := neighbours or ([] if is_gpu else others):
        between = max((fleet.link(rank, other.rank) for other in like), key=lambda link: link.bytes_per_second)
    else:
        wire = WIRES["pcie4" if is_gpu else "ethernet"]
        between = Link(0, 0, wire.latency_seconds, wire.bytes_per_second)
    new = dataclasses.replace(
        twin,
        host=twin.host if is_gpu or neighbours else f"another {twin.host}",
        device=f"cuda:{1 + sum(other.device != 'cpu' for other in neighbours)}" if is_gpu else "cpu",
    )
    origins = [*range(rank + 1), *range(rank, len(fleet.devices))]
    devices = [dataclasses.replace(new if i == rank + 1 else fleet.devices[o], rank=i) for i, o in enumerate(origins)]
    links = [
        dataclasses.replace(between if a == b else fleet.link(a, b), source=source, target=target)
        for source, a in enumerate(origins)
        for target, b in enumerate(origins)
        if source != target
    ]
    return _changed(fleet, devices, links)


def with_links_of(fleet: Fleet, bytes_per_second: float) -> Fleet:
    """With no link slower than this. Latencies stay."""
    links = [
        dataclasses.replace(link, bytes_per_second=max(link.bytes_per_second, bytes_per_second)) for link in fleet.links
    ]
    return _changed(fleet, fleet.devices, links)


def _changed(fleet: Fleet, devices: Sequence[Device], links: Sequence[Link]) -> Fleet:
    """Measured collectives keep their ratio to the estimated ones, so that only the change shows in a comparison."""
    new = dataclasses.replace(fleet, devices=tuple(devices), links=tuple(links), collectives=())
    before, after = ({each.name: each for each in estimate_collectives(which)} for which in (fleet, new))

    def follow(old: Collective) -> Collective:
        then, now = before[old.name], after[old.name]
        latency_seconds = max(0, old.latency_seconds + now.latency_seconds - then.latency_seconds)
        return Collective(
            old.name, latency_seconds, old.bytes_per_second * now.bytes_per_second / then.bytes_per_second
        )

    followed = tuple(follow(old) for old in fleet.collectives if old.name in before)
    return with_collectives(dataclasses.replace(new, collectives=followed))
