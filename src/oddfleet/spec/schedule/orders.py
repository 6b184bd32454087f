"""A schedule: the passes that each device of a pipeline runs, in order.

The model is cut into chunks. A microbatch takes three passes through each: F, the forward; B, the gradient of the
chunk's input, for which the chunk before is waiting; and W, the gradient of its weights, which can fill any gap.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Kind = Literal["auto", "gpipe", "1f1b", "zb-h1", "zb-h2", "zb-v"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Action(NamedTuple):
    kind: Literal["F", "B", "W"]
    chunk: int
    """The place in the model, from 0."""
    microbatch: int


Orders = tuple[tuple[Action, ...], ...]


@dataclass(frozen=True)
class Schedule:
    kind: str
    orders: Orders
    """One a device. Each chunk runs each kind of pass in the order of the microbatches."""
    devices: tuple[int, ...]
    """The device of each chunk."""
    microbatches: int
    joined: bool
    """B and W are one pass: W stands right after its B, and the gradient leaves only after it."""

    @property
    def letters(self) -> list[str]:
        """Each device's order as a string of F, B and W."""
        return ["".join(action.kind for action in order) for order in self.orders]


def chunk_devices(kind: str, stages: int) -> tuple[int, ...]:
    down = tuple(range(stages))
    return down + down[::-1] if kind == "zb-v" else down
