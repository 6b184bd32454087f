"""Timing links and collectives. Every rank takes part, and all get the same figures."""

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from oddfleet.accelerator import synchronize
from oddfleet.comm.channel import Channel, Channels
from oddfleet.comm.collectives import all_gather, send, start_sum
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.comm.uneven import Cut, Uneven
from oddfleet.spec.fleet import UNEVEN_COLLECTIVES, Collective, Link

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
        cut, whole, padded = Cut(0, 1, (size,) * group.size), tensor[: size * group.size], name.startswith("padded")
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


def probe_link(group: Group, source: int, target: int) -> Link:
    """The two have a group of their own, since a transfer in a larger one waits for its farthest rank."""
    curves = None
    if group.rank in (source, target):
        with group.briefly_among((source, target)) as pair:
            curves = [_direct_curve(pair, int(source > target))]
            if any(member.device != "cpu" for member in pair.members):
                curves.append(_staged_curve(pair, int(source > target)))
    curves = group.exchange("the timing of a link", curves)[source]
    return Link(source, target, *(figure for round_trip, rate in curves for figure in (round_trip / 2, rate)))


def _direct_curve(pair: Group, sender: int) -> tuple[float, float]:
    def round_trip(tensor: Tensor) -> None:
        send(pair, tensor, sender, [1 - sender])
        send(pair, tensor[:1], 1 - sender, [sender])

    return _curve(pair, round_trip)


def _staged_curve(pair: Group, sender: int) -> tuple[float, float]:
    """From device to device over a pipeline's own channels."""
    there = Channel("a probe", sender, 1 - sender)
    back = Channel("a probe", 1 - sender, sender)
    channels = Channels(pair)
    channels.begin([there, back])

    def round_trip(tensor: Tensor) -> None:
        for channel, part in ((there, tensor), (back, tensor[:1])):
            if pair.rank == channel.source:
                channels.send(channel, [(part.shape, part.dtype)], [part])
            else:
                channels.receive(channel, [(part.shape, part.dtype)]).wait()
        channels.finish()

    return _curve(pair, round_trip, _MOST_BYTES["gloo"], pair.device)


def _curve(
    group: Group, transfer: _Probe, most_bytes: float = math.inf, device: torch.device | None = None
) -> tuple[float, float]:
    """The time of a tiny transfer, and the rate of one that is long enough to show it."""
    seconds_of = functools.partial(_seconds, group, transfer, device or group.lane(BLOCKING).device)
    latency_seconds = seconds_of(4 * group.size, repeats=5)
    size_bytes, most_bytes = _FIRST_BYTES, min(most_bytes, _MOST_BYTES[group.backend])
    while size_bytes < most_bytes and seconds_of(size_bytes, 1) < _LONG_ENOUGH_SECONDS + latency_seconds:
        size_bytes *= 4
    seconds = seconds_of(size_bytes, repeats=3)
    return latency_seconds, size_bytes / max(seconds - latency_seconds, seconds / 2)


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
