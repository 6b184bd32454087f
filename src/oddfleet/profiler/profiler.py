"""The measurements that a layout may ask for. Each of the fleet is made once."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import math
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oddfleet.accelerator import device_name, synchronize
from oddfleet.comm.collectives import all_gather, send, start_sum
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Channel, Channels, Cut, Transfer, Uneven
from oddfleet.config import stored
from oddfleet.config.fleet import UNEVEN_COLLECTIVES, Collective, Device, Fleet, Link, Uplink, sites_of
from oddfleet.config.profile import DryRun
from oddfleet.config.settings import MemoryBudget
from oddfleet.config.version import __version__
from oddfleet.data.batch import Batch
from oddfleet.data.limit import MicrobatchLimit
from oddfleet.data.loss import Objective
from oddfleet.profiler.dry_run import dry_run
from oddfleet.state.memory import free_host_bytes, rank_memory, resident_bytes
from oddfleet.state.sharded_state import ShardedState
from oddfleet.system.cache import cache_section, is_entry
from oddfleet.system.limits import trim_heap
from oddfleet.timer import both_clocks

# Measuring a fleet, with no model.

# Timing links and collectives. Every rank takes part, and all get the same figures.

_FIRST_BYTES = 1 << 17
_MOST_BYTES = {"gloo": 1 << 23, "nccl": 1 << 27}
_LONG_ENOUGH_SECONDS = 0.05  # Shorter transfers fit in a link's burst, or drown in the scheduler's noise.

_Probe = Callable[[Tensor], object]


def probe_all_reduce(group: Group, most_bytes: float = math.inf) -> Collective:
    curve = _curve(group, lambda tensor: group.wait(start_sum(group, tensor)), most_bytes)
    return Collective("all_reduce", *curve)


def probe_collectives(group: Group) -> tuple[Collective, ...]:
    transfers: dict[str, _Probe] = {
        "broadcast": lambda tensor: send(group, tensor, 0, range(group.size)),
        "all_gather": lambda tensor: all_gather(group, "a probe", tensor[: len(tensor) // group.size]),
    }
    all_reduce, *uneven = probe_uneven(group)
    return all_reduce, *(Collective(name, *_curve(group, run)) for name, run in transfers.items()), *uneven


def probe_uneven(group: Group, most_bytes: float = math.inf) -> tuple[Collective, ...]:
    """The collectives that move shards, on equal ones. The first is the all-reduce."""
    uneven = Uneven(group)

    def run(name: str, tensor: Tensor) -> None:
        size = len(tensor) // group.size
        cut = Cut(0, 1, (size,) * group.size)
        whole = tensor[: size * group.size]
        padded = name.startswith("padded")
        if name == "all_to_all":
            sizes = [size * whole.element_size()] * group.size
            Transfer(group, BLOCKING, as_bytes(whole), sizes, sizes).wait()
        elif name.endswith("all_gather"):
            uneven.all_gather(whole[:size], cut, padded)
        else:
            uneven.reduce_scatter(whole, cut, padded)

    names = ("all_to_all", *UNEVEN_COLLECTIVES)
    return probe_all_reduce(group, most_bytes), *(
        Collective(name, *_curve(group, functools.partial(run, name), most_bytes)) for name in names
    )


def probe_link(group: Group, source: int, target: int, *, both_ways: bool = False) -> Link:
    """The two have a group of their own, since a transfer in a larger one waits for its farthest rank.

    Training sends `both_ways` at once, and so goes at the pace of the slower one.
    """
    curves = None
    if group.rank in (source, target):
        senders = [0, 1] if both_ways else [int(source > target)]
        with group.briefly_among(sorted((source, target))) as pair:
            curves = [_direct_curve(pair, senders)]
            if any(member.device != "cpu" for member in pair.members):
                curves.append(_staged_curve(pair, senders))
    curves = group.exchange("the timing of a link", curves)[source]
    # A transfer takes a round trip, since the sender waits to hear that the receiver is ready.
    return Link(source, target, *(figure for round_trip, rate in curves for figure in (round_trip / 2, rate)))


def _direct_curve(pair: Group, senders: Sequence[int]) -> tuple[float, float]:
    def transfer(tensor: Tensor) -> None:
        data = as_bytes(tensor)
        into = data.new_empty(len(data) * (1 - pair.rank in senders))
        Transfer.in_pair(pair, BLOCKING, data if pair.rank in senders else data[:0], into).wait()

    return _curve(pair, transfer)


def _staged_curve(pair: Group, senders: Sequence[int]) -> tuple[float, float]:
    """From device to device over a pipeline's own channels."""
    ways = [Channel("a probe", sender, 1 - sender) for sender in senders]
    channels = Channels(pair)
    channels.begin(ways)

    def transfer(tensor: Tensor) -> None:
        kinds = [(tensor.shape, tensor.dtype)]
        arrivals = [channels.receive(way, kinds) for way in ways if way.target == pair.rank]
        for way in (way for way in ways if way.source == pair.rank):
            channels.send(way, kinds, [tensor])
        for arrival in arrivals:
            arrival.wait()
        channels.finish()

    return _curve(pair, transfer, _MOST_BYTES["gloo"], pair.device)


def _curve(
    group: Group, transfer: _Probe, most_bytes: float = math.inf, device: torch.device | None = None
) -> tuple[float, float]:
    """The time of a tiny transfer, and the rate of one that is long enough to show it."""
    seconds_of = functools.partial(_seconds, group, transfer, device or group.process_group(BLOCKING).device)
    latency_seconds = seconds_of(4 * group.size, repeats=3)
    size_bytes = _FIRST_BYTES
    most_bytes = min(most_bytes, _MOST_BYTES[group.backend])
    enough_seconds = _LONG_ENOUGH_SECONDS + 2 * latency_seconds
    while True:
        seconds = seconds_of(size_bytes, 1)
        # A transfer must be long twice. On a long link, TCP spends the first on getting up to speed.
        if seconds >= enough_seconds or size_bytes >= most_bytes:
            is_short = seconds < 2 * _LONG_ENOUGH_SECONDS
            seconds = seconds_of(size_bytes, 3) if is_short else min(seconds, seconds_of(size_bytes, 1))
        if seconds >= enough_seconds or size_bytes >= most_bytes:
            return latency_seconds, size_bytes / max(seconds - latency_seconds, seconds / 2)
        size_bytes *= 4


def _seconds(group: Group, transfer: _Probe, device: torch.device, size_bytes: int, repeats: int) -> float:
    tensor = torch.zeros(size_bytes // 4, dtype=torch.float32, device=device)
    samples = []
    for _ in range(repeats):
        group.exchange("a timed transfer")
        start = time.perf_counter()
        transfer(tensor)
        synchronize(tensor.device)
        samples.append(time.perf_counter() - start)
    return float(max(group.exchange("the time of a transfer", statistics.median(samples))))


_TIMED_SECONDS = 0.25  # Many slices of a scheduler, so that a shared core shows as a slow one.
_LONG_PRODUCT_SECONDS = 0.02
_ALL_PAIRS = 4


def probe_fleet(group: Group, *, is_quick: bool = False) -> Fleet:
    """Every rank calls this, inside a call of the group. A quick probe times fewer links, and no collectives."""
    group.exchange("the start of the probe")  # Ranks that share cores must be timed at the same moment.
    me = group.members[group.rank]
    memory_bytes = rank_memory(group).total_bytes
    mine = Device(
        group.rank, me.host, me.device, described_device(group.device), memory_bytes, measure_flops(group.device)
    )
    devices = tuple(Device(**fields) for fields in group.exchange("the devices", asdict(mine)))
    fleet = Fleet(group.backend, devices, _links(group, is_quick), ())
    if group.size == 1:
        return fleet
    fleet = replace(fleet, uplinks=tuple(_uplinks(group, fleet)))
    return fleet if is_quick else replace(fleet, collectives=probe_collectives(group))


def _uplinks(group: Group, fleet: Fleet) -> Iterator[Uplink]:
    """Pairs that are timed one at a time can't show that they share a link. So all ranks of a site send at once."""
    for site in sites_of(fleet):
        outside = [rank for rank in range(group.size) if rank not in site]
        if len(site) == 1 or not outside:
            continue
        nearest = sorted(outside, key=lambda rank: -fleet.link(site[0], rank).bytes_per_second)
        pairs = list(zip(site, itertools.cycle(nearest)))
        rate = fleet.link(*pairs[0]).bytes_per_second
        size_bytes = int(min(max(rate * 2 * _LONG_ENOUGH_SECONDS, 2 * _FIRST_BYTES), _MOST_BYTES["gloo"])) // 4 * 4

        def all_send(tensor: Tensor, pairs: Sequence[tuple[int, int]] = pairs) -> None:
            sent = [tensor.nbytes * ((group.rank, rank) in pairs) for rank in range(group.size)]
            coming = [tensor.nbytes * ((rank, group.rank) in pairs) for rank in range(group.size)]
            Transfer(group, BLOCKING, as_bytes(tensor)[: sum(sent)], sent, coming).wait()

        device = group.process_group(BLOCKING).device
        seconds = min(_seconds(group, all_send, device, size_bytes, 1) for _ in range(2))
        latency_seconds = 2 * max(fleet.link(*pair).latency_seconds for pair in pairs)
        together = len(site) * size_bytes / max(seconds - latency_seconds, seconds / 2)
        yield Uplink(site, min(max(together, rate), len(site) * rate))


def _links(group: Group, is_quick: bool) -> tuple[Link, ...]:
    """In a large fleet, one pair of ranks stands for all that join the same two hosts.

    If quick, it stands for all that join the same two sites, and is timed both ways at once.
    """
    hosts = [(member.host, member.address) for member in group.members]
    site_of = {rank: site for site in group.sites for rank in site}
    by_host = group.size > _ALL_PAIRS or (is_quick and len(group.sites) > 1)
    timed: dict[object, Link] = {}
    links = []
    for source, target in itertools.permutations(range(group.size), 2):
        ends: tuple[object, object] = (hosts[source], hosts[target]) if by_host else (source, target)
        if is_quick and site_of[source] != site_of[target]:
            ends = site_of[source], site_of[target]
        kind = frozenset(ends) if is_quick else ends
        if kind not in timed:
            timed[kind] = probe_link(group, source, target, both_ways=is_quick)
        links.append(replace(timed[kind], source=source, target=target))
    return tuple(links)


def measure_flops(device: torch.device, timed_seconds: float = _TIMED_SECONDS) -> float:
    size, largest = (512, 512) if device.type == "cpu" else (128, 4096)
    while True:  # A GPU shows its speed only on a large product, which would hold up a weak one for seconds.
        matrix = torch.full((size, size), 0.5, dtype=torch.float32, device=device)
        product = matrix @ matrix
        if (
            size == largest
            or both_clocks(functools.partial(torch.mm, matrix, matrix), device)[0] > _LONG_PRODUCT_SECONDS
        ):
            break
        size *= 2
    synchronize(device)
    start = time.perf_counter()
    products = 0
    while (seconds := time.perf_counter() - start) < timed_seconds:
        torch.mm(matrix, matrix, out=product)
        synchronize(device)
        products += 1
    return 2 * size**3 * products / seconds


def described_device(device: torch.device) -> str:
    threads = torch.get_num_threads()
    return device_name(device) + (f", {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else "")


_GROWTH_BYTES = 96 << 20  # Code and buffers that a process touches only once it checks a split and trains.
_USABLE = 0.85  # Of the free memory. The rest is for fragmentation and for other programs.
_LEAST_ROOM = 0.2  # Of the free memory, however much gradients and the optimizer are expected to take.


class Profiler:
    _speeds: tuple[float, ...] | None
    _links: dict[tuple[int, int], Link]

    def __init__(
        self,
        group: Group,
        objective: Objective,
        sharded_state: ShardedState,
        limit: MicrobatchLimit,
        budget_bytes: int,
        is_given: bool = False,
    ) -> None:
        """`is_given`: the budget is the user's, and so covers all that the process holds on its device."""
        self._group = group
        self._objective = objective
        self._sharded_state = sharded_state
        self._limit = limit
        on_host = is_given and group.device.type == "cpu"
        overhead_bytes = self._own_bytes() + _GROWTH_BYTES if on_host else 0
        self._room = MemoryBudget(budget_bytes, overhead_bytes, None, is_given)
        self._use(group)

    def among(self, group: Group, objective: Objective, limit: MicrobatchLimit) -> "Profiler":
        """For another topology. On the same ranks, it keeps what is known of the fleet."""
        other = copy.copy(self)
        other._objective = objective
        other._limit = limit
        if group is not self._group:
            other._use(group)
        return other

    def link(self, source: int, target: int) -> Link:
        if (source, target) not in self._links:
            self._links[source, target] = probe_link(self._group, source, target, both_ways=True)
        return self._links[source, target]

    def speeds(self, seconds: float = 0.25) -> tuple[float, ...]:
        if self._speeds is None:
            self._group.exchange("the start of the timing")  # Ranks that share cores must be timed at the same moment.
            self._speeds = tuple(self._group.exchange("the speeds", measure_flops(self._group.device, seconds)))
        return self._speeds

    def collectives(self, among: Group, most_bytes: float) -> tuple[Collective, ...]:
        return probe_uneven(among, most_bytes)

    def rooms(self, *, offloaded: bool = False) -> list[MemoryBudget]:
        group = self._group
        host_bytes = free_host_bytes(group) if offloaded and group.device.type != "cpu" else None
        return [
            MemoryBudget(*fields) for fields in group.exchange("the memory", self._room._replace(host_bytes=host_bytes))
        ]

    def process_bytes(self) -> list[int]:
        """What each rank's process takes of its device's memory beside the model: a GPU's has its own."""
        trim_heap()
        return self._group.exchange("the processes", self._own_bytes() if self._group.device.type == "cpu" else 0)

    def dry_run(self, batch: Batch, group: Group | None = None, room_bytes: float | None = None) -> DryRun:
        if room_bytes is None:
            budget_bytes = self._room.budget_bytes - self._held_bytes()
            if budget_bytes > self._room.overhead_bytes:
                budget_bytes -= self._room.overhead_bytes
            free_bytes = max(0, min(rank_memory(self._group).free_bytes, budget_bytes))
            room_bytes = max(_USABLE * free_bytes - self._sharded_state.bytes_to_come(), _LEAST_ROOM * free_bytes)
        return dry_run(group or self._group, self._objective, batch, self._sharded_state, self._limit, room_bytes)

    def _use(self, group: Group) -> None:
        self._group = group
        self._speeds = None
        self._links = {}
        self.fleet = functools.cache(functools.partial(_fleet, group, self._links))

    def _own_bytes(self) -> int:
        return max(0, resident_bytes() - self._held_bytes())

    def _held_bytes(self) -> int:
        return sum(p.tensor.nbytes for p in self._sharded_state.shards if p.tensor.device == self._group.device)


def _fleet(group: Group, links: dict[tuple[int, int], Link]) -> Fleet:
    fleet = probe_fleet(group, is_quick=True)
    links |= {(link.source, link.target): link for link in fleet.links}
    return fleet


_LIFE_SECONDS = 7 * 24 * 3600
_SWITCH = "ODDFLEET_PLAN_CACHE"
_FAILURES = (OSError, RuntimeError, TypeError, ValueError)  # A user with no home folder gets a RuntimeError.


class Cache:
    """What earlier runs measured or planned on this fleet: small JSON files on the main rank's disk.

    The cache only saves time, so nothing that goes wrong with it fails a run: the entry is then missing.
    Every rank makes each call, inside a call of the group. Keys and values are JSON values.
    """

    def __init__(self, group: Group) -> None:
        self._group = group

    @functools.cached_property
    def fleet_key(self) -> str:
        """Part of every key. Speeds can change while it stays, so check an entry against a quick measurement."""
        group = self._group
        ranks = group.exchange("the key of the cache", _circumstances())
        return _digest([__version__, group.backend, group.members, ranks])

    def get(self, kind: str, key: object = None) -> Any:
        """The main rank's entry, on all ranks, or None."""
        name = self._name(kind, key)
        value = None
        with contextlib.suppress(*_FAILURES):
            folder = self._folder()
            if folder and not _has_expired(folder / name):
                value = json.loads((folder / name).read_bytes())
        return self._group.exchange(f"the cached {kind}", value)[0]

    def put(self, kind: str, key: object, value: object) -> None:
        name = self._name(kind, key)
        with contextlib.suppress(*_FAILURES):
            if folder := self._folder():
                stored.write_whole(folder / name, json.dumps(value))
                (folder / name).chmod(0o600)
                for path in folder.iterdir():
                    if is_entry(path) and _has_expired(path):
                        path.unlink()

    def _name(self, kind: str, key: object) -> str:
        return f"{kind}-{_digest([self.fleet_key, key])}.json"

    def _folder(self) -> Path | None:
        is_off = os.environ.get(_SWITCH, "").lower() in ("0", "off", "no", "false")
        return None if is_off or self._group.rank != 0 else cache_section("planning-v1")


def _has_expired(path: Path) -> bool:
    return abs(time.time() - path.stat().st_mtime) > _LIFE_SECONDS


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _circumstances() -> list[object]:
    """What shapes this rank's speed and its links, as far as that can be seen without timing anything."""
    routes = sorted(item for item in os.environ.items() if re.fullmatch(r"MASTER_ADDR|(GLOO|NCCL)_\w+", item[0]))
    return [str(torch.__version__), torch.get_num_threads(), _digest(routes)]
