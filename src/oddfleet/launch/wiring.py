"""How emulated hosts are joined: which share a site, what a site may send, and each link's delay and rate."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from oddfleet.spec.errors import Error
from oddfleet.spec.gossip_graph import Edge

_MIN_MBIT, _MAX_MBIT = 0.01, 1e6
_MAX_DELAY_MS = 2000
_MAX_LINKED_SITES = 16  # Each two have a link of their own, and each delay is a process.


class Wire(NamedTuple):
    """The link between two sites, alike in both directions."""

    mbit: float | None = None
    delay_ms: float = 0


@dataclass(frozen=True)
class Wiring:
    sites: tuple[int, ...]
    """How many consecutive ranks each has. Inside one, links are free."""
    mbit: float | None = None
    """What a site may send to all others together."""
    wires: Mapping[Edge, Wire] = field(default_factory=dict)
    """Between each two sites. With none, all sites are on one switch."""

    def site_of_each_rank(self) -> list[int]:
        return [site for site, size in enumerate(self.sites) for _ in range(size)]


def read_sites(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\s*[1-9]\d{0,2}\s*(,\s*[1-9]\d{0,2}\s*)+", text):
        raise Error(f"--sites takes the number of ranks in each of two or more sites, as in 2,2, not {text!r}.")
    return tuple(map(int, text.split(",")))


def read_wiring(
    ranks: int,
    sites: Sequence[int] | None = None,
    mbit: float | None = None,
    delay_ms: float | None = None,
    links: Sequence[str] = (),
) -> Wiring | None:
    """From the flags of the same names. None if they ask for no network."""
    if sites is None and mbit is None and delay_ms is None and not links:
        return None
    if sites is not None and sum(sites) != ranks:
        raise Error(f"--sites has {sum(sites)} ranks and --speeds has {ranks}. Give one speed for each rank.")
    sites = tuple(sites or [1] * ranks)
    _check_mbit("--mbit", mbit)
    _check_delay("--delay", delay_ms or 0)
    if not delay_ms and not links:
        return Wiring(sites, mbit)
    if len(sites) > _MAX_LINKED_SITES:
        raise Error(f"--delay and --link join {_MAX_LINKED_SITES} sites at most. Group the ranks with --sites.")
    usual, given = Wire(None, delay_ms or 0), dict[Edge, Wire]()
    for text in links:
        pair, wire = _read_link(text, len(sites), usual)
        if pair in given:
            raise Error(
                f"--link names {pair[0]}-{pair[1]} twice. Give all its settings in one, as in 0-1:mbit=10,delay=80."
            )
        if mbit and wire.mbit and wire.mbit > mbit:
            raise Error(
                f"--link {text} is faster than --mbit {mbit:g}, which limits all that a site sends. Put the two in "
                "one site with --sites, or omit --mbit and give each link its rate."
            )
        given[pair] = wire
    return Wiring(sites, mbit, dict.fromkeys(itertools.combinations(range(len(sites)), 2), usual) | given)


def _read_link(text: str, sites: int, wire: Wire) -> tuple[Edge, Wire]:
    found = re.fullmatch(r"\s*(\d{1,9})-(\d{1,9})\s*:(.+)", text)
    if not found:
        raise Error(f"--link takes two sites and their settings, as in 0-1:mbit=10,delay=80, not {text!r}.")
    low, high = sorted((int(found[1]), int(found[2])))
    if low == high or high >= sites:
        raise Error(
            f"--link {text} names no pair of the {sites} sites, which count from 0. Without --sites, each rank is one."
        )
    for item in found[3].split(","):
        key, _, value = (part.strip() for part in item.partition("="))
        try:
            wire = wire._replace(**{{"mbit": "mbit", "delay": "delay_ms"}[key]: float(value)})
        except (KeyError, ValueError):
            raise Error(
                f"--link {text} has {item!r}. Write mbit=N in Mbit/s, or delay=N in ms, with no unit."
            ) from None
    _check_mbit(f"mbit in --link {text}", wire.mbit)
    _check_delay(f"delay in --link {text}", wire.delay_ms)
    return (low, high), wire


def _check_mbit(name: str, mbit: float | None) -> None:
    if mbit is not None and not _MIN_MBIT <= mbit <= _MAX_MBIT:
        raise Error(f"{name} must be between {_MIN_MBIT} and {_MAX_MBIT:.0f}, not {mbit:g}. Omit it for free links.")


def _check_delay(name: str, delay_ms: float) -> None:
    if not (delay_ms == 0 or 1 <= delay_ms <= _MAX_DELAY_MS):
        raise Error(f"{name} is in milliseconds one way, 0 or from 1 to {_MAX_DELAY_MS}, not {delay_ms:g}.")
