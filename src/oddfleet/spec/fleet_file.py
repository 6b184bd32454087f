"""A fleet from a file: the JSON that a probe wrote, or a short description in TOML."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from oddfleet.spec import edited
from oddfleet.spec.catalogue import CARDS, CPU, WIRES, Wire, family, find_card
from oddfleet.spec.edited import Place, mistake
from oddfleet.spec.errors import Error
from oddfleet.spec.fleet import DESCRIBED, VERSION, Device, Fleet, Link
from oddfleet.spec.fleet_form import HINTS, DeviceForm, FleetForm, HostForm
from oddfleet.spec.rings import with_collectives

_MOST_DEVICES = 512  # There is a link for every pair.
_EXAMPLE = 'devices = ["RTX 4090", "RTX 3060"]'


class _Seat(NamedTuple):
    device: Device
    host: HostForm


def read_fleet(path: Path) -> Fleet:
    text = edited.read_text(path, "fleet")
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    return fleet_from_json(text, str(path)) if is_json else fleet_from_toml(text, str(path))


def fleet_from_json(text: str, source: str) -> Fleet:
    fleet = edited.build(Fleet, edited.read_json(text, "fleet", VERSION, source), source)
    if not (size := len(fleet.devices)):
        raise mistake(source, ["devices"], [], "List at least one, or make the file again with oddfleet probe.")
    for key in ("devices", "links", "collectives"):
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
    table = edited.parse_toml(text, source, advice)
    edited.check_version(table.pop("version", VERSION), VERSION, source)
    for key in ("hosts", "links"):
        if isinstance(table.get(key), dict):
            raise Error(f"{source}: `{key}` is a single table. Begin each entry with [[{key}]], in two brackets.")
    form = edited.build(FleetForm, table, source, HINTS)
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
    return with_collectives(Fleet(backend, tuple(seat.device for seat in seats), tuple(links), (), measured=False))


def _seats(form: FleetForm, source: str) -> Iterator[_Seat]:
    """Ranks follow the file's order."""
    if form.hosts and form.devices:
        raise Error(f"{source} has both `devices` and `hosts`. Move the devices under a [[hosts]] of their own.")
    if not form.hosts and not form.devices:
        raise Error(f"{source}: `devices` is missing. List them, as in: {_EXAMPLE}")
    ranks, names = itertools.count(), set()
    for index, host in enumerate(form.hosts or [HostForm(form.devices, "host")]):
        place: Place = ["hosts", index] if form.hosts else []
        if not host.devices:
            raise mistake(source, [*place, "devices"], [], f"List at least one, as in: {_EXAMPLE}")
        kinds = [_device(each, [*place, "devices", number], source) for number, each in enumerate(host.devices)]
        host = dataclasses.replace(host, name=host.name.strip() or f"host{index + 1}")
        for copy in range(host.count):
            name, gpus = f"{host.name}-{copy + 1}" if host.count > 1 else host.name, itertools.count()
            if name in names:
                raise mistake(source, [*place, "name"], host.name, f"Another host is called {name}. Rename one.")
            names.add(name)
            for kind, each in zip(kinds, host.devices, strict=True):
                for _ in range(each.count):
                    device = "cpu" if kind.device == "cpu" else f"cuda:{next(gpus)}"
                    yield _Seat(dataclasses.replace(kind, rank=next(ranks), host=name, device=device), host)


def _device(form: DeviceForm, place: Place, source: str) -> Device:
    if not (card := find_card(form.name)):
        if not (form.memory and form.flops):
            by_family = {" ".join(family(card.name)): card.name for card in reversed(CARDS)}
            close = edited.closest(" ".join(family(form.name)), by_family)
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


def _usual_wires(form: FleetForm, seats: Sequence[_Seat]) -> dict[tuple[int, int], Wire | None]:
    def wire(one: _Seat, other: _Seat) -> Wire | None:
        if one.device.host == other.device.host:
            inside = WIRES["loopback" if "cpu" in (one.device.device, other.device.device) else "pcie4"]
            return one.host.link or form.link or inside
        a, b = one.host.network or form.network, other.host.network or form.network
        if not (a and b):
            return None
        return Wire(min(a.bytes_per_second, b.bytes_per_second), max(a.latency_seconds, b.latency_seconds))

    return {(a.device.rank, b.device.rank): wire(a, b) for a, b in itertools.permutations(seats, 2)}


def _particular_wires(form: FleetForm, seats: Sequence[_Seat], source: str) -> dict[tuple[int, int], Wire]:
    def ranks(end: str | int, place: Place) -> list[int]:
        if found := [s.device.rank for s in seats if end in (s.device.rank, s.device.host, s.host.name)]:
            return found
        if isinstance(end, int):
            raise mistake(source, place, end, f"Ranks run from 0 to {len(seats) - 1}, in the file's order.")
        names = dict.fromkeys(name for seat in seats for name in (seat.host.name, seat.device.host))
        raise mistake(source, place, end, f"No host has that name. {edited.suggestion(end, names)}")

    wires: dict[tuple[int, int], Wire] = {}
    for index, pair in enumerate(form.links):
        place: Place = ["links", index, "between"]
        ends = [ranks(end, [*place, side]) for side, end in enumerate(pair.between)]
        # Between hosts by name, a link leaves alone what is inside each.
        apart = all(isinstance(end, str) for end in pair.between)
        unit = [seat.device.host if apart else seat.device.rank for seat in seats]
        if not (pairs := [(a, b) for a, b in itertools.product(*ends) if unit[a] != unit[b]]):
            raise mistake(source, place, pair.between, "Name two different ends. Inside a host, use its own `link`.")
        wires |= {ordered: pair.link for a, b in pairs for ordered in ((a, b), (b, a))}
    return wires
