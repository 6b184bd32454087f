"""The sets of ranks that are worth weighing: all, the fastest few, and those that are close together."""

import itertools
from collections.abc import Sequence

from oddfleet.spec.network import Network

_ALIKE = 1.15  # Speeds that differ by less may be noise.
_MOST_OF_A_KIND = 4


def crews(allowed: Sequence[int], speeds: Sequence[float], rooms: Sequence[float], network: Network) -> list[list[int]]:
    """The largest first. Among ranks that are alike, the lower ones are preferred, and so the main rank."""
    classes = _speed_classes(allowed, speeds)
    found = [list(itertools.chain(*classes[:count])) for count in range(len(classes), 0, -1)][-_MOST_OF_A_KIND:]
    for labels in (network.sites, network.hosts):
        places = [[rank for rank in allowed if labels[rank] == label] for label in {labels[rank] for rank in allowed}]
        places.sort(key=lambda ranks: (-sum(speeds[rank] for rank in ranks), ranks))
        counts = {1, 2, len(places) // 2, len(places) - 1} & set(range(1, len(places)))
        found += [list(itertools.chain(*places[:count])) for count in counts]
    found += [classes[0][:1], classes[0][:2], [max(allowed, key=lambda rank: (rooms[rank], -rank))]]
    distinct = dict.fromkeys(tuple(sorted(crew)) for crew in [allowed, *found])
    return [list(crew) for crew in sorted(distinct, key=len, reverse=True)]


def _speed_classes(ranks: Sequence[int], speeds: Sequence[float]) -> list[list[int]]:
    """The fastest first."""
    leaders: dict[int, float] = {}
    leader = float("inf")
    for rank in sorted(ranks, key=lambda rank: -speeds[rank]):
        leaders[rank] = leader = speeds[rank] if speeds[rank] * _ALIKE < leader else leader
    return [sorted(alike) for _, alike in itertools.groupby(leaders, key=leaders.__getitem__)]
