"""Sites: sets of ranks whose links to each other are several times faster than those that lead out."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

from oddfleet.spec.fleet import Fleet

Sites = tuple[tuple[int, ...], ...]
"""Every rank once, in order within a site. Sites are in the order of their first ranks."""

SITE_VARIABLE = "ODDFLEET_SITE"
YARDSTICK_BYTES = 1_000_000
_SHORTEST_SECONDS = 0.0015  # Below this, lengths tell more about the scheduler than about the links.
_GAP = 4


def length_of(latency_seconds: float, bytes_per_second: float) -> float:
    """The time of summing a megabyte over a link: two hops, each after a handshake."""
    return 4 * latency_seconds + YARDSTICK_BYTES / bytes_per_second


def sites_of(fleet: Fleet) -> Sites:
    """By the links that the fleet lists. Ranks with none between them are together if they share a host."""
    pairs = itertools.combinations(fleet.devices, 2)
    listed: dict[tuple[int, int], float] = {}
    for link in fleet.links:
        pair = min(link.source, link.target), max(link.source, link.target)
        listed[pair] = max(listed.get(pair, 0), length_of(link.latency_seconds, link.bytes_per_second))
    return sites_by_length(len(fleet.devices), {(a.rank, b.rank): 0.0 for a, b in pairs if a.host == b.host} | listed)


def sites_by_length(ranks: int, seconds: Mapping[tuple[int, int], float]) -> Sites:
    """Join ranks along the shortest links first, and stop before the last that is far longer than all before it.

    So of hosts in rooms in cities, the cities are the sites. Where all links are alike, each rank is a site if they
    are slow, and all are one if they are fast. Ranks that no chain of links joins are in different sites.
    """
    labels, longest = list(range(ranks)), _SHORTEST_SECONDS
    before_gap = None
    for (a, b), length in sorted(seconds.items(), key=lambda link: link[1]):
        if (joined := labels[a]) != (joining := labels[b]):
            if length >= _GAP * longest:
                before_gap = labels
            labels, longest = [joined if label == joining else label for label in labels], max(longest, length)
    return sites_by_label(labels if before_gap is None or len(set(labels)) > 1 else before_gap)


def sites_by_label(labels: Sequence[Hashable]) -> Sites:
    """Ranks with the same label are together."""
    sites: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        sites.setdefault(label, []).append(rank)
    return tuple(map(tuple, sites.values()))
