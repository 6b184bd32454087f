"""A fleet as measured or described: its devices, the links between them, and its collectives."""

import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from oddfleet.config import stored
from oddfleet.config.errors import Error
from oddfleet.config.units import format_bandwidth, format_bytes, format_flops, format_seconds, format_table

# Common devices and links by name, for fleets that are described and not measured.

_PRODUCTS = 0.7  # Of a data sheet's FLOP/s: about what a large matrix product reaches.
_COPIES = 0.8  # Of its memory bandwidth.
_NOISE = re.compile(r"nvidia|geforce|tesla|[rg]tx|amd|gpu|sxm\d?|hbm\de?")
_VARIANT = re.compile(r"\d+gb|pcie|nvl")


class Card(NamedTuple):
    """The maker's peaks. The 16-bit one is without sparsity, and with sums in float32."""

    name: str
    gigabytes: float
    teraflops: float
    half_teraflops: float
    gigabytes_per_second: float
    has_bf16: bool = True

    def reached(self) -> tuple[float, float, float]:
        """FLOP/s in float32 and in 16 bits, and bytes a second, as a probe would find them."""
        flops = _PRODUCTS * 1e12
        return flops * self.teraflops, flops * self.half_teraflops, _COPIES * 1e9 * self.gigabytes_per_second


class LinkKind(NamedTuple):
    """What a link delivers in one direction."""

    bytes_per_second: float
    latency_seconds: float


CPU = Card("CPU", 16, 0.3, 0.3, 40)
"""A laptop's, with all its cores."""

CARDS = (  # Of a family's variants, the first is the default.
    Card("GTX 1080 Ti", 11, 11.3, 11.3, 484, False),
    Card("RTX 2080 Ti", 11, 13.4, 53.8, 616, False),
    Card("RTX 3060", 12, 12.7, 25.5, 360),
    Card("RTX 3060 Ti", 8, 16.2, 32.4, 448),
    Card("RTX 3070", 8, 20.3, 40.6, 448),
    Card("RTX 3080", 10, 29.8, 59.5, 760),
    Card("RTX 3080 Ti", 12, 34.1, 68.2, 912),
    Card("RTX 3090", 24, 35.6, 71, 936),
    Card("RTX 3090 Ti", 24, 40, 80, 1008),
    Card("RTX 4060", 8, 15.1, 30.2, 272),
    Card("RTX 4060 Ti", 8, 22.1, 44.1, 288),
    Card("RTX 4070", 12, 29.1, 58.3, 504),
    Card("RTX 4070 Super", 12, 35.5, 71, 504),
    Card("RTX 4070 Ti", 12, 40.1, 80.2, 504),
    Card("RTX 4070 Ti Super", 16, 44.1, 88.2, 672),
    Card("RTX 4080", 16, 48.7, 97.5, 717),
    Card("RTX 4080 Super", 16, 52.2, 104.4, 736),
    Card("RTX 4090", 24, 82.6, 165.2, 1008),
    Card("RTX 5060 Ti", 16, 23.7, 47.4, 448),
    Card("RTX 5070", 12, 30.9, 61.7, 672),
    Card("RTX 5070 Ti", 16, 43.9, 87.9, 896),
    Card("RTX 5080", 16, 56.3, 112.6, 960),
    Card("RTX 5090", 32, 104.8, 209.5, 1792),
    Card("RTX A4000", 16, 19.2, 76.7, 448),
    Card("RTX A5000", 24, 27.8, 111.1, 768),
    Card("RTX A6000", 48, 38.7, 154.8, 768),
    Card("RTX 6000 Ada", 48, 91.1, 364, 960),
    Card("P100", 16, 9.3, 18.7, 732, False),
    Card("T4", 16, 8.1, 65, 320, False),
    Card("V100 16GB", 16, 15.7, 125, 900, False),
    Card("V100 32GB", 32, 15.7, 125, 900, False),
    Card("A10", 24, 31.2, 125, 600),
    Card("A10G", 24, 31.2, 70, 600),
    Card("A30", 24, 10.3, 165, 933),
    Card("A40", 48, 37.4, 149.7, 696),
    Card("A100 80GB", 80, 19.5, 312, 2039),
    Card("A100 40GB", 40, 19.5, 312, 1555),
    Card("L4", 24, 30.3, 121, 300),
    Card("L40", 48, 90.5, 181, 864),
    Card("L40S", 48, 91.6, 362, 864),
    Card("H100", 80, 67, 989, 3350),
    Card("H100 PCIe", 80, 51, 756, 2000),
    Card("H100 NVL", 94, 60, 835, 3900),
    Card("H200", 141, 67, 989, 4800),
    Card("B200", 180, 75, 2250, 7700),
    Card("MI300X", 192, 163.4, 1307, 5300),
    CPU,
)

WIRES = {
    "nvlink": LinkKind(200e9, 10e-6),
    "nvlink4": LinkKind(360e9, 10e-6),
    "nvlink-bridge": LinkKind(45e9, 10e-6),
    "pcie3": LinkKind(12e9, 20e-6),
    "pcie4": LinkKind(24e9, 20e-6),
    "pcie5": LinkKind(48e9, 20e-6),
    "loopback": LinkKind(1.5e9, 100e-6),
    "infiniband": LinkKind(23e9, 20e-6),
    "thunderbolt": LinkKind(2e9, 100e-6),
    "ethernet": LinkKind(1e9 / 8, 200e-6),
    "wifi": LinkKind(200e6 / 8, 3e-3),
    "internet": LinkKind(100e6 / 8, 20e-3),
}


def find_card(name: str) -> Card | None:
    """By any usual spelling, the driver's among them: `4090`, `a100-40gb`, `NVIDIA A100-SXM4-40GB`."""
    variant = {word for word in _words(name) if _VARIANT.fullmatch(word)}
    relatives = [card for card in CARDS if family(card.name) == family(name)]
    if not relatives:
        return None
    card = max(relatives, key=lambda card: len(variant.intersection(_words(card.name))))
    size = min((int(word[:-2]) for word in variant if word.endswith("gb")), default=0)
    if size and size != card.gigabytes:
        return card._replace(name=f"{re.sub(r' [0-9]+GB', '', card.name)} {size}GB", gigabytes=size)
    return card


def find_wire(name: str) -> LinkKind | None:
    def plain(text: str) -> str:
        return re.sub(r"\.0|gen|x16|[\s_-]", "", text.lower())

    return next((wire for known, wire in WIRES.items() if plain(known) == plain(name)), None)


def family(name: str) -> tuple[str, ...]:
    """What is left of a name without the maker, the memory and the socket."""
    return tuple(word for word in _words(name) if not _VARIANT.fullmatch(word))


def _words(name: str) -> list[str]:
    text = re.sub(r"(?<![a-z\d])(\d+)\s*gi?b?\b", r"\1gb", name.lower().replace("_", " "))
    text = re.sub(r"([rg]tx|ti|super|ada|pcie)", r" \1 ", text.replace("instinct", "").replace("generation", ""))
    return [word for word in re.findall(r"[a-z\d]+", text) if not _NOISE.fullmatch(word)]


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

    def as_staged(self) -> LinkKind:
        return LinkKind(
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
class Uplink:
    """What the ranks of a site can send to other sites, all at once."""

    ranks: tuple[int, ...]
    bytes_per_second: float


@dataclass(frozen=True)
class Fleet:
    backend: str
    devices: tuple[Device, ...]
    links: tuple[Link, ...]
    collectives: tuple[Collective, ...]
    measured: bool = True
    """Whether its figures come from a probe."""
    uplinks: tuple[Uplink, ...] = ()
    """A site that has none here is taken to share its fastest link to the outside."""

    def link(self, source: int, target: int) -> Link:
        return self._by_ends[source, target]

    def staged(self, link: Link) -> LinkKind:
        """What that link gives a pipeline. Between GPUs, the way through the hosts is no faster than TCP is."""
        if link.staged_bytes_per_second or "cpu" in (
            self.devices[link.source].device,
            self.devices[link.target].device,
        ):
            return link.as_staged()
        tcp = WIRES["loopback"]
        return LinkKind(
            min(link.bytes_per_second, tcp.bytes_per_second), max(link.latency_seconds, tcp.latency_seconds)
        )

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
        if self.uplinks:
            shared = [(", ".join(map(str, up.ranks)), format_bandwidth(up.bytes_per_second)) for up in self.uplinks]
            tables.append(format_table(("ranks of a site", "send to other sites, together"), shared))
        return "\n\n".join(tables)


# Sites: sets of ranks whose links to each other are several times faster than those that lead out.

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
    labels = list(range(ranks))
    longest = _SHORTEST_SECONDS
    before_gap = None
    for (a, b), length in sorted(seconds.items(), key=lambda link: link[1]):
        joined = labels[a]
        if joined != (joining := labels[b]):
            if length >= _GAP * longest:
                before_gap = labels
            labels = [joined if label == joining else label for label in labels]
            longest = max(longest, length)
    return sites_by_label(labels if before_gap is None or len(set(labels)) > 1 else before_gap)


def sites_by_label(labels: Sequence[Hashable]) -> Sites:
    """Ranks with the same label are together."""
    sites: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        sites.setdefault(label, []).append(rank)
    return tuple(map(tuple, sites.values()))


def neighbouring(sites: Sites) -> Sites:
    """The runs of consecutive ranks that share a site."""
    site_of = {rank: site for site in sites for rank in site}
    return tuple(tuple(run) for _, run in itertools.groupby(sorted(site_of), site_of.__getitem__))


# Devices by name, and which of a fleet's can talk over NCCL.

BACKENDS = ("gloo", "nccl")


class Member(NamedTuple):
    """What all ranks know of each."""

    host: str
    device: str
    name: str = ""
    """Of the processor or the GPU."""
    gpu_id: str = ""
    """Alike for ranks that share a GPU, and empty for a device in the host's memory."""
    capability: int = 0
    nccl: str = ""
    """The library and its version, if this rank may use one."""
    address: str = ""


def device_named(text: str, where: str) -> str:
    """`cpu`, `mps` or `cuda:N`, from what a user wrote there."""
    name = text.strip().lower()
    if name in ("cpu", "mps", "mps:0"):
        return name.removesuffix(":0")
    if match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", name):
        return f"cuda:{int(match[1] or 0)}"
    raise Error(f"{text!r} in {where} is not a device. Name cpu, mps or cuda:N for each rank, as in cuda:0,cuda:1,cpu.")


def nccl_islands(members: Sequence[Member]) -> tuple[tuple[int, ...], ...]:
    """The ranks, in sets that can share a communicator: with one version of NCCL, and no GPU twice."""
    islands: dict[object, list[int]] = {}
    taken: set[str] = set()
    for rank, member in enumerate(members):
        joins = member.nccl and member.gpu_id not in taken
        islands.setdefault(member.nccl if joins else rank, []).append(rank)
        taken.add(member.gpu_id)
    return tuple(map(tuple, islands.values()))


def backend_of(members: Sequence[Member]) -> str:
    return "nccl" if members[0].nccl and len(nccl_islands(members)) == 1 else "gloo"


def round_alike(members: Sequence[Member]) -> bool:
    """Whether all run the same kernels, and so get the same bits from the same numbers."""
    return len({(member.name, member.nccl) for member in members}) == 1
