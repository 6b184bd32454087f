"""A fleet from a file: the JSON that a probe wrote, or a short description in TOML."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, PlainValidator

from oddfleet.config import stored, units
from oddfleet.config.errors import Error
from oddfleet.config.fleet import (
    CARDS,
    CPU,
    DESCRIBED,
    UNEVEN_COLLECTIVES,
    VERSION,
    WIRES,
    Collective,
    Device,
    Fleet,
    Link,
    LinkKind,
    family,
    find_card,
    find_wire,
)
from oddfleet.config.stored import KeyPath, mistake, suggestion

# The keys of a hand-written fleet file, and how each value is read. `fleet_file` makes a `Fleet` of them.

_ONE_TEXT = 'A link is one text, as in: link = "100 Mbit/s, 30 ms"'
HINTS = {
    **dict.fromkeys(("gpu", "gpus", "cards"), 'List them as in: devices = ["2 x RTX 4090", "RTX 3060"]'),
    **dict.fromkeys(("machine", "machines", "node", "nodes"), "Begin each machine with the line [[hosts]]."),
    **dict.fromkeys(("bandwidth", "latency"), _ONE_TEXT),
    **dict.fromkeys(("memory", "flops"), 'It is a device\'s, as in: devices = [{ name = "T4", memory = "15GB" }]'),
    "vram": "Did you mean `memory`?",
}


def _count(value: object) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"0*[1-9]\d*(\.0)?", str(value).strip(), re.ASCII):
        raise ValueError("Write a whole number above 0.")
    return int(str(value).partition(".")[0])


def _memory(value: object) -> float:
    if isinstance(value, str) and value.strip().replace(".", "").isdigit():  # Hardly bytes, but GB or MB?
        raise ValueError('Add a unit, as in "24GB" or "24 GiB".')
    return units.read_bytes(value)


def _wire(latency_seconds: float) -> Callable[[object], LinkKind]:
    """With the latency of a link that is given by its rate alone."""

    def read(value: object) -> LinkKind:
        if isinstance(value, dict):
            raise ValueError(_ONE_TEXT)
        speed, *latency = re.split(r",(?!\d)|(?<!\d),", value, maxsplit=1) if isinstance(value, str) else [value]
        if isinstance(speed, str) and speed.strip()[:1].isalpha():
            wire = find_wire(speed)
            if not wire:
                raise ValueError(f'No link has that name. {suggestion(speed, WIRES)} Or write a rate: "1 Gbit/s".')
        else:
            wire = LinkKind(units.read_bandwidth(speed), latency_seconds)
        return wire._replace(latency_seconds=units.read_seconds(latency[0])) if latency else wire

    return read


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _device_name(value: object) -> object:
    if not isinstance(value, str):
        return value
    before = re.fullmatch(r"\s*(?P<count>\d+)\s*[x×*]\s*(?P<name>.+)", value, re.IGNORECASE)
    counted = before or re.fullmatch(r"(?P<name>.+?)\s+[x×*]\s*(?P<count>\d+)\s*", value, re.IGNORECASE)
    return counted.groupdict() if counted else {"name": value}


def _ends(value: object) -> tuple[Any, ...]:
    if not isinstance(value, list) or len(value) != 2 or not all(type(end) in (str, int) for end in value):
        raise ValueError('Write two hosts or two ranks, as in ["home", "cloud"] or [0, 1].')
    return tuple(value)


Count = Annotated[int, PlainValidator(_count)]
FlopsField = Annotated[float | None, PlainValidator(units.read_flops)]
Inside = Annotated[LinkKind | None, PlainValidator(_wire(WIRES["pcie4"].latency_seconds))]
Outside = Annotated[LinkKind | None, PlainValidator(_wire(WIRES["ethernet"].latency_seconds))]


@dataclass(frozen=True)
class DeviceForm:
    """A figure replaces the catalogue's."""

    name: str
    count: Count = 1
    memory: Annotated[float | None, PlainValidator(_memory)] = None
    flops: FlopsField = None
    half_flops: FlopsField = None
    memory_bandwidth: Annotated[float | None, PlainValidator(units.read_bandwidth)] = None


DevicesField = Annotated[tuple[Annotated[DeviceForm, BeforeValidator(_device_name)], ...], BeforeValidator(_listed)]


@dataclass(frozen=True)
class HostForm:
    devices: DevicesField
    name: str = ""
    count: Count = 1
    link: Inside = None
    network: Outside = None


@dataclass(frozen=True)
class PairForm:
    between: Annotated[tuple[Any, ...], PlainValidator(_ends)]
    link: Annotated[LinkKind, PlainValidator(_wire(WIRES["ethernet"].latency_seconds))]


@dataclass(frozen=True)
class CollectivesForm:
    """Each is a rate for the whole tensor, among all ranks."""

    all_reduce: Outside = None
    all_gather: Outside = None
    reduce_scatter: Outside = None
    all_to_all: Outside = None
    broadcast: Outside = None
    padded_all_gather: Outside = None
    exact_all_gather: Outside = None
    padded_reduce_scatter: Outside = None
    exact_reduce_scatter: Outside = None

    def given(self) -> Iterator[Collective]:
        """One that names no way of moving unequal shards stands for both."""
        for name in ("all_reduce", "broadcast", "all_gather", "all_to_all", *UNEVEN_COLLECTIVES):
            general = name.removeprefix("padded_").removeprefix("exact_")
            if wire := getattr(self, name) or getattr(self, general):
                yield Collective(name, wire.latency_seconds, wire.bytes_per_second)


@dataclass(frozen=True)
class FleetForm:
    hosts: tuple[HostForm, ...] = ()
    devices: DevicesField = ()
    """Of a fleet that is one host."""
    link: Inside = None
    network: Outside = None
    links: tuple[PairForm, ...] = ()
    collectives: CollectivesForm = CollectivesForm()


def estimate_collectives(fleet: Fleet) -> tuple[Collective, ...]:
    size = len(fleet.devices)
    if size < 2:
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


def known_collectives(fleet: Fleet) -> dict[str, Collective]:
    """Those that were measured or written, and don't merely follow from the links."""
    estimates = {each.name: each.bytes_per_second for each in estimate_collectives(fleet)}
    return {
        each.name: each
        for each in fleet.collectives
        if not math.isclose(each.bytes_per_second, estimates.get(each.name, 0), rel_tol=1e-6)
    }


def _all_to_all(fleet: Fleet) -> Collective:
    """All that leaves a host shares its one connection."""
    hosts = [device.host for device in fleet.devices]
    seconds_per_byte: dict[str | int, float] = collections.defaultdict(float)
    for link in fleet.links:
        sender = link.source if hosts[link.source] == hosts[link.target] else hosts[link.source]
        seconds_per_byte[sender] += 1 / (len(hosts) * link.bytes_per_second)
    latency_seconds = max(link.latency_seconds for link in fleet.links)
    return Collective("all_to_all", latency_seconds, 1 / max(seconds_per_byte.values()))


_MOST_DEVICES = 512  # There is a link for every pair.
_EXAMPLE = 'devices = ["RTX 4090", "RTX 3060"]'


class _Seat(NamedTuple):
    device: Device
    host: HostForm


def read_fleet(path: Path) -> Fleet:
    text = stored.read_text(path, "fleet")
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    return fleet_from_json(text, str(path)) if is_json else fleet_from_toml(text, str(path))


def fleet_from_json(text: str, source: str) -> Fleet:
    fleet = stored.build(Fleet, stored.read_json(text, "fleet", VERSION, source), source)
    size = len(fleet.devices)
    if not size:
        raise mistake(source, ["devices"], [], "List at least one, or make the file again with oddfleet probe.")
    for key in ("devices", "links", "collectives", "uplinks"):
        for index, entry in enumerate(getattr(fleet, key)):
            for name, value in vars(entry).items():
                if name.endswith(("_bytes", "_per_second")) and value is not None and value <= 0:
                    raise mistake(source, [key, index, name], value, "Write a number above 0.")
                if name.endswith("latency_seconds") and value is not None and value < 0:
                    raise mistake(source, [key, index, name], value, "Write a number of 0 or more.")
                if name == "rank" and value != index:
                    raise mistake(source, [key, index, name], value, "Number the devices in order, from 0.")
                if name in ("source", "target") and not 0 <= value < size:
                    raise mistake(source, [key, index, name], value, f"The last rank is {size - 1}. Remove the link.")
    linked = {(link.source, link.target) for link in fleet.links}
    if gap := next((pair for pair in itertools.permutations(range(size), 2) if pair not in linked), None):
        raise Error(f"{source}: `links` has none with source {gap[0]} and target {gap[1]}. Add one for every pair.")
    return with_collectives(fleet)


def fleet_from_toml(text: str, source: str) -> Fleet:
    advice = (
        'Write a key a line, with text in straight quotes, as in: network = "1 Gbit/s". Begin each machine with the '
        "line [[hosts]]."
    )
    table = stored.parse_toml(text, source, advice)
    stored.check_version(table.pop("version", VERSION), VERSION, source)
    for key in ("hosts", "links"):
        if isinstance(table.get(key), dict):
            raise Error(f"{source}: `{key}` is a single table. Begin each entry with [[{key}]], in two brackets.")
    form = stored.build(FleetForm, table, source, HINTS)
    seats = list(itertools.islice(_seats(form, source), _MOST_DEVICES + 1))
    if len(seats) > _MOST_DEVICES:
        raise Error(f"{source} has more than {_MOST_DEVICES} devices, which is the most. Check each `count`.")
    backend = "gloo" if any(seat.device.device == "cpu" for seat in seats) else "nccl"
    wires = _usual_wires(form, seats)
    wires |= _particular_wires(form, seats, source)
    links = []
    for (a, b), wire in wires.items():
        if wire is None:
            raise Error(
                f"{source}: `network` is missing, so nothing joins {seats[a].device.host} and {seats[b].device.host}. "
                'Add it above the first [[hosts]], as in: network = "1 Gbit/s"'
            )
        links.append(Link(a, b, wire.latency_seconds, wire.bytes_per_second))
    devices = tuple(seat.device for seat in seats)
    return with_collectives(Fleet(backend, devices, tuple(links), tuple(form.collectives.given()), measured=False))


def _seats(form: FleetForm, source: str) -> Iterator[_Seat]:
    """Ranks follow the file's order."""
    if form.hosts and form.devices:
        raise Error(f"{source} has both `devices` and `hosts`. Move the devices under a [[hosts]] of their own.")
    if not form.hosts and not form.devices:
        raise Error(f"{source}: `devices` is missing. List them, as in: {_EXAMPLE}")
    ranks = itertools.count()
    names = set()
    for index, host in enumerate(form.hosts or [HostForm(form.devices, "host")]):
        place: KeyPath = ["hosts", index] if form.hosts else []
        if not host.devices:
            raise mistake(source, [*place, "devices"], [], f"List at least one, as in: {_EXAMPLE}")
        kinds = [_device(each, [*place, "devices", number], source) for number, each in enumerate(host.devices)]
        host = dataclasses.replace(host, name=host.name.strip() or f"host{index + 1}")
        for copy in range(host.count):
            name = f"{host.name}-{copy + 1}" if host.count > 1 else host.name
            gpus = itertools.count()
            if name in names:
                raise mistake(source, [*place, "name"], host.name, f"Another host is called {name}. Rename one.")
            names.add(name)
            for kind, each in zip(kinds, host.devices, strict=True):
                for _ in range(each.count):
                    device = "cpu" if kind.device == "cpu" else f"cuda:{next(gpus)}"
                    yield _Seat(dataclasses.replace(kind, rank=next(ranks), host=name, device=device), host)


def _device(form: DeviceForm, place: KeyPath, source: str) -> Device:
    card = find_card(form.name)
    if not card:
        if not (form.memory and form.flops):
            by_family = {" ".join(family(card.name)): card.name for card in reversed(CARDS)}
            close = stored.closest(" ".join(family(form.name)), by_family)
            offer = f"Did you mean `{by_family[close]}`?" if close else f"It has {', '.join(c.name for c in CARDS)}."
            own = f'{{ name = "{form.name}", memory = "24GB", flops = "30 TFLOP/s" }}'
            raise mistake(source, place, form.name, f"It is not in the catalogue. {offer} Or give its figures: {own}")
        name = form.name + DESCRIBED
        return Device(0, "", "cuda", name, round(form.memory), form.flops, form.half_flops, form.memory_bandwidth)
    flops, half_flops, bandwidth = card.reached()
    return Device(
        rank=0,
        host="",
        device="cpu" if family(card.name) == family(CPU.name) else "cuda",
        name=card.name,
        memory_bytes=round(form.memory or card.gigabytes * 1e9),
        flops_per_second=form.flops or flops,
        half_flops_per_second=form.half_flops or half_flops * (form.flops or flops) / flops,
        memory_bytes_per_second=form.memory_bandwidth or bandwidth,
    )


def _usual_wires(form: FleetForm, seats: Sequence[_Seat]) -> dict[tuple[int, int], LinkKind | None]:
    def wire(one: _Seat, other: _Seat) -> LinkKind | None:
        if one.device.host == other.device.host:
            inside = WIRES["loopback" if "cpu" in (one.device.device, other.device.device) else "pcie4"]
            return one.host.link or form.link or inside
        a, b = one.host.network or form.network, other.host.network or form.network
        if not (a and b):
            return None
        return LinkKind(min(a.bytes_per_second, b.bytes_per_second), max(a.latency_seconds, b.latency_seconds))

    return {(a.device.rank, b.device.rank): wire(a, b) for a, b in itertools.permutations(seats, 2)}


def _particular_wires(form: FleetForm, seats: Sequence[_Seat], source: str) -> dict[tuple[int, int], LinkKind]:
    def ranks(end: str | int, place: KeyPath) -> list[int]:
        if found := [s.device.rank for s in seats if end in (s.device.rank, s.device.host, s.host.name)]:
            return found
        if isinstance(end, int):
            raise mistake(source, place, end, f"Ranks run from 0 to {len(seats) - 1}, in the file's order.")
        names = dict.fromkeys(name for seat in seats for name in (seat.host.name, seat.device.host))
        raise mistake(source, place, end, f"No host has that name. {stored.suggestion(end, names)}")

    wires: dict[tuple[int, int], LinkKind] = {}
    for index, pair in enumerate(form.links):
        place: KeyPath = ["links", index, "between"]
        ends = [ranks(end, [*place, side]) for side, end in enumerate(pair.between)]
        # Between hosts by name, a link leaves alone what is inside each.
        apart = all(isinstance(end, str) for end in pair.between)
        unit = [seat.device.host if apart else seat.device.rank for seat in seats]
        pairs = [(a, b) for a, b in itertools.product(*ends) if unit[a] != unit[b]]
        if not pairs:
            raise mistake(source, place, pair.between, "Name two different ends. Inside a host, use its own `link`.")
        wires |= {ordered: pair.link for a, b in pairs for ordered in ((a, b), (b, a))}
    return wires
