"""The keys of a hand-written fleet file, and how each value is read. `fleet_file` makes a `Fleet` of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainValidator

from oddfleet.spec import units
from oddfleet.spec.catalogue import WIRES, Wire, find_wire
from oddfleet.spec.edited import suggestion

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


def _wire(latency_seconds: float) -> Callable[[object], Wire]:
    """With the latency of a link that is given by its rate alone."""

    def read(value: object) -> Wire:
        if isinstance(value, dict):
            raise ValueError(_ONE_TEXT)
        speed, *latency = re.split(r",(?!\d)|(?<!\d),", value, maxsplit=1) if isinstance(value, str) else [value]
        if isinstance(speed, str) and speed.strip()[:1].isalpha():
            if not (wire := find_wire(speed)):
                raise ValueError(f'No link has that name. {suggestion(speed, WIRES)} Or write a rate: "1 Gbit/s".')
        else:
            wire = Wire(units.read_bandwidth(speed), latency_seconds)
        return wire._replace(latency_seconds=units.read_seconds(latency[0])) if latency else wire

    return read


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _device(value: object) -> object:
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
Flops = Annotated[float | None, PlainValidator(units.read_flops)]
Inside = Annotated[Wire | None, PlainValidator(_wire(WIRES["pcie4"].latency_seconds))]
Outside = Annotated[Wire | None, PlainValidator(_wire(WIRES["ethernet"].latency_seconds))]


@dataclass(frozen=True)
class DeviceForm:
    """A figure replaces the catalogue's."""

    name: str
    count: Count = 1
    memory: Annotated[float | None, PlainValidator(_memory)] = None
    flops: Flops = None
    half_flops: Flops = None
    memory_bandwidth: Annotated[float | None, PlainValidator(units.read_bandwidth)] = None


Devices = Annotated[tuple[Annotated[DeviceForm, BeforeValidator(_device)], ...], BeforeValidator(_listed)]


@dataclass(frozen=True)
class HostForm:
    devices: Devices
    name: str = ""
    count: Count = 1
    link: Inside = None
    network: Outside = None


@dataclass(frozen=True)
class PairForm:
    between: Annotated[tuple[Any, ...], PlainValidator(_ends)]
    link: Annotated[Wire, PlainValidator(_wire(WIRES["ethernet"].latency_seconds))]


@dataclass(frozen=True)
class FleetForm:
    hosts: tuple[HostForm, ...] = ()
    devices: Devices = ()
    """Of a fleet that is one host."""
    link: Inside = None
    network: Outside = None
    links: tuple[PairForm, ...] = ()
