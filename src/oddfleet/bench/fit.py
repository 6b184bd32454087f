"""What plainly cannot fit, and which contenders may be in memory at the same time."""

from collections.abc import Sequence
from typing import NamedTuple

from oddfleet.bench.contenders import Alone, Contender, Ours, option, splits_model
from oddfleet.spec.text import format_bytes

_ROOM = 2  # A newcomer must find this many times the most that any other has taken, or it might plan for less.
_WHAT = "weights, gradients and optimizer state"


class Room(NamedTuple):
    """The bytes that a rank has for one contender. On a CPU the two are the same."""

    device: int
    host: int


def shortfall(contender: Contender, state_bytes: int, rooms: Sequence[Room]) -> str | None:
    """Why the model's state alone, without any activations, doesn't fit."""
    budgets = [room.host if option(contender, "offload", False) else room.device for room in rooms]
    copies = _copies(contender, len(rooms))
    if isinstance(contender, Ours) and splits_model(contender):  # It can give each rank what it has room for.
        if (needed := state_bytes * copies) > sum(budgets):
            return f"It needs {format_bytes(needed)} for {_WHAT}, and all ranks have {format_bytes(sum(budgets))}."
        return None
    needed = state_bytes * copies // len(rooms)
    budget = max(budgets) if isinstance(contender, Alone) else min(budgets)
    if needed > budget:
        has = f"rank {budgets.index(budget)} has {format_bytes(budget)}"
        return f"It needs {format_bytes(needed)} a rank for {_WHAT}, and {has}."
    return None


def has_room(held: Sequence[Sequence[int]], largest: Sequence[int], rooms: Sequence[Room]) -> bool:
    """Whether a contender may join those that each hold these bytes, by rank. None has taken more than `largest`."""
    return all(
        sum(each[rank] for each in held) + _ROOM * largest[rank] <= room.device for rank, room in enumerate(rooms)
    )


def _copies(contender: Contender, ranks: int) -> int:
    if not splits_model(contender):
        return ranks
    replicas = option(contender, "replicas", 1)
    return replicas if isinstance(replicas, int) else 1
