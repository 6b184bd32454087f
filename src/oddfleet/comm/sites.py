"""Finding a group's sites: by the names that the user gave, else by timing the links between its hosts."""

import math
import os
import time

from oddfleet.comm.group import Group
from oddfleet.spec.errors import Error
from oddfleet.spec.sites import SITE_VARIABLE, YARDSTICK_BYTES, Sites, length_of, sites_by_label, sites_by_length

_FAR_SECONDS = 0.01  # One way. A busy core alone can hold a message up for a few milliseconds.
_LEAST_PROBE_BYTES = 250_000  # Less fits in a link's burst.


def find_sites(group: Group, model_bytes: int, *, repeatable: bool) -> None:
    """Set `group.sites` and `group.far`, before any sync or subgroup is made.

    Sites set the order of a sum, and so its rounding. In a `repeatable` run nothing measured may shape them.
    """
    names = group.exchange("the names of the sites", os.environ.get(SITE_VARIABLE, ""))
    if any(names):
        if not all(names):
            raise Error(
                f"{SITE_VARIABLE} is set on rank {group.name(names.index(max(names)))} and not on rank "
                f"{group.name(names.index(''))}. Name the site of every rank, or of none."
            )
        group.sites = sites_by_label(names)
        group.far = len(group.sites) > 1
        return
    hosts = sites_by_label([(member.host, member.address) for member in group.members])
    sites, far = (hosts, False) if repeatable or len(hosts) == 1 else _measure(group, hosts, model_bytes)
    if far or sites != hosts or group.backend != "nccl":  # NCCL sums inside a host by itself.
        group.sites, group.far = sites, far


def _measure(group: Group, hosts: Sites, model_bytes: int) -> tuple[Sites, bool]:
    """The first ranks of all hosts meet in pairs, many at once. None sends more than the model's size in all."""
    firsts = [host[0] for host in hosts]
    probe_bytes = min(YARDSTICK_BYTES, model_bytes // (len(hosts) - 1)) if len(hosts) > 2 else 0
    mine = []
    if group.rank in firsts:
        for turn in range(len(firsts)):
            if (peer := firsts[(turn - firsts.index(group.rank)) % len(firsts)]) != group.rank:
                mine.append((peer, *_time_link(group, peer, probe_bytes)))
    links = [(rank, *link) for rank, found in enumerate(group.exchange("the links", mine)) for link in found]
    lengths = {(host[0], rank): 0.0 for host in hosts for rank in host[1:]}
    lengths |= {(rank, peer): length for rank, peer, _, length in links}
    sites = sites_by_length(group.size, lengths) if len(hosts) > 2 else hosts
    return sites, len(sites) > 1 and max(latency for _, _, latency, _ in links) >= _FAR_SECONDS


def _time_link(group: Group, peer: int, probe_bytes: int) -> tuple[float, float]:
    """Its latency and its length."""

    def there_and_back(size_bytes: int) -> float:
        start = time.perf_counter()
        group.exchange_with(peer, "a timed message", bytes(size_bytes))
        group.exchange_with(peer, "its answer")
        return time.perf_counter() - start

    group.exchange_with(peer, "the timing of a link")
    latency, rate = min(there_and_back(0) for _ in range(3)) / 2, math.inf
    if probe_bytes >= _LEAST_PROBE_BYTES and latency < _FAR_SECONDS:  # Further away, it would time TCP's slow start.
        rate = probe_bytes / max(there_and_back(probe_bytes) - 2 * latency, latency)
    return latency, length_of(latency, rate)
