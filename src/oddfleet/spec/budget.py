"""Memory budgets as users write them: bytes, or text such as `24GB`, one for all ranks or one a rank."""

import contextlib
import math
import re
from collections.abc import Iterable
from numbers import Real
from typing import NamedTuple

from oddfleet.spec.errors import Error
from oddfleet.spec.units import read_bytes


class Room(NamedTuple):
    """What one rank has."""

    budget_bytes: int
    overhead_bytes: int = 0
    """The part of the budget that the process needs for itself."""
    host_bytes: int | None = None
    """For its pieces, if they are offloaded to another memory."""
    is_given: bool = False
    """Whether the budget is the user's, and not measured."""


def read_memory(value: object, ranks: int) -> tuple[int, ...] | None:
    """Each rank's budget in bytes, or None if they are to be measured. Text may list several: `24GB,8GB`."""
    if value is None:
        return None
    if isinstance(value, str):
        value = re.split("[,:]", value)
    budgets = tuple(map(_read_bytes, value if isinstance(value, Iterable) else [value]))
    if len(budgets) not in (1, ranks):
        raise Error(
            f"memory has {len(budgets)} entries for {ranks} rank{'s' * (ranks > 1)}. Give one for all, or one a rank."
        )
    return budgets * (ranks // len(budgets))


def _read_bytes(value: object) -> int:
    count = math.nan
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            count = read_bytes(value)
    elif isinstance(value, Real) and not isinstance(value, bool):
        count = float(value)
    if not 1 <= count < math.inf:
        raise Error(f"memory must be a number of bytes above 0, or text such as '24GB' or '8 GiB', not {value!r}.")
    return round(count)
