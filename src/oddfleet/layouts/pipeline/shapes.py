"""The shapes that are worth an estimate on an odd fleet: unequal replicas, and stages of several ranks.

One method gives both. The ranks are put in a row, with those of a site together, within it those of a host, and the
larger first. The row is cut into runs, between sites, hosts, kinds of devices or any two ranks. Read as replicas, each
run must hold the model, so those that can't are joined. Read as stages, the runs must hold it between them, so they
are halved until they do. That makes a dozen shapes at most, however many the ranks.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from oddfleet.config.options import Groups, order_text
from oddfleet.layouts.cost_model import Situation

_ROOM_FOR_ACTIVATIONS = (1.05, 1.5)  # A replica's memory over the model's: barely enough, and ample.
_ALIKE = 1.25  # Speeds or memories within this factor may be of one kind.

Runs = list[tuple[int, ...]]


def odd_orders(situation: Situation) -> list[str]:
    """As the option `order` takes them."""
    network = situation.network
    kinds = _kinds(situation)
    row = _row(situation, kinds)
    by_site = network.sites
    by_host = list(zip(network.sites, network.hosts, strict=True))
    levels: list[Sequence[Hashable]] = [
        by_site,
        by_host,
        *(list(zip(x, kinds, strict=True)) for x in (by_site, by_host)),
    ]
    shapes = [shape for labels in levels for shape in _as_stages(_runs(row, labels), situation)]
    for labels, factor in itertools.product([by_site, by_host, range(situation.size)], _ROOM_FOR_ACTIVATIONS):
        shapes += _as_replicas(_runs(row, labels), situation, kinds, factor * situation.demands.stored_bytes)
    return list(dict.fromkeys(map(order_text, shapes)))


def _kinds(situation: Situation) -> list[tuple[int, int]]:
    def classes(values: Sequence[float]) -> list[int]:
        leaders: list[float] = []
        for value in sorted(values):
            leaders += [value] * (not leaders or value > _ALIKE * leaders[-1])
        return [sum(leader <= value for leader in leaders) for value in values]

    speeds = classes([1 / pace.sample_seconds for pace in situation.paces])
    return list(zip(classes(situation.room_bytes), speeds, strict=True))


def _row(situation: Situation, kinds: Sequence[tuple[int, int]]) -> list[int]:
    network = situation.network
    rooms = Counter[Hashable]()
    for site, host, (room, speed) in zip(network.sites, network.hosts, kinds, strict=True):
        rooms.update({site: room + speed, (site, host): room + speed})

    def place(rank: int) -> tuple[object, ...]:
        site, host = network.sites[rank], network.hosts[rank]
        return -rooms[site], site, -rooms[site, host], host, [-each for each in kinds[rank]], rank

    return sorted(range(situation.size), key=place)


def _runs(row: Sequence[int], labels: Sequence[Hashable]) -> Runs:
    return [tuple(run) for _, run in itertools.groupby(row, labels.__getitem__)]


def _as_stages(runs: Runs, situation: Situation) -> Iterator[list[Groups]]:
    """In both directions, since either end may do better with the faster ranks."""
    needed_bytes = _ROOM_FOR_ACTIVATIONS[-1] * situation.demands.stored_bytes
    while (
        sum(min(situation.room_bytes[rank] for rank in run) for run in runs) < needed_bytes
        and len(runs) < situation.size
    ):
        runs = [
            half for run in runs for half in (run[: math.ceil(len(run) / 2)], run[math.ceil(len(run) / 2) :]) if half
        ]
    if 1 < len(runs) < situation.size:
        groups = tuple(tuple(sorted(run)) for run in runs)
        yield from ([groups], [groups[::-1]])


def _as_replicas(
    runs: Runs, situation: Situation, kinds: Sequence[Hashable], needed_bytes: float
) -> Iterator[list[Groups]]:
    replicas: Runs = []
    open_run: tuple[int, ...] = ()
    for run in runs:
        open_run += run
        if sum(situation.room_bytes[rank] for rank in open_run) >= needed_bytes:
            replicas.append(open_run)
            open_run = ()
    if replicas and open_run:
        replicas[-1] += open_run
    in_order = sorted(sorted(ranks) for ranks in replicas)
    are_consecutive = list(itertools.chain(*in_order)) == list(range(situation.size))
    are_alike = are_consecutive and len({tuple(kinds[rank] for rank in ranks) for ranks in in_order}) == 1
    if 1 < len(replicas) < situation.size and not are_alike:  # Those are `data`, or the option `replicas`.
        yield [tuple((rank,) for rank in ranks) for ranks in sorted(replicas, key=min)]
