"""Keeping idle ranks informed. They hold no parameters, and yet every call gives them what it gives the others.

An idle rank's message is on its way as soon as its step begins, so the ranks at work don't wait for its answer.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from oddfleet.comm.group import Group
from oddfleet.layouts.protocol import Layout
from oddfleet.pieces.average import Average
from oddfleet.pieces.buffers import buffer_pieces
from oddfleet.pieces.start import send_what_differs
from oddfleet.rows.containers import join_parts
from oddfleet.spec.tally import Tally


class Sidelines:
    """All ranks of the fleet call each method. With no idle rank, none of them sends anything."""

    def __init__(self, group: Group, working: Sequence[int]) -> None:
        self._group, self._working = group, working
        self.exist = len(working) < group.size
        self.is_idle = group.rank not in working
        self._speaks = group.rank == working[0]

    def tell(self, topic: str, value: Any) -> Any:
        """The first working rank's value."""
        return self._group.exchange(topic, value if self._speaks else None)[self._working[0]] if self.exist else value

    def report(self, own: Tally, news: Any) -> tuple[list[Tally], Any]:
        """Every rank's tally, and the first working rank's news."""
        reports = self._group.exchange("the end of the step", [vars(own), news if self._speaks else None])
        return [Tally(**fields) for fields, _ in reports], reports[self._working[0]][1]

    def show(self, what: str, rows: int, tree: Any) -> Any:
        """A tree for all rows, which the ranks at work have."""
        if not self.exist:
            return tree
        joined = join_parts(self._group, what, [(rows, tree)] if self._speaks else [])
        return joined if self.is_idle else tree

    def catch_up(self, model: nn.Module, average: Average | None, layout: Layout) -> None:
        """Before the model is read or saved: the buffers, their averages, and what the layout has decided."""
        if not self.exist:
            return
        pieces = buffer_pieces(model, self._group.size)
        averages = [average.tensors.get((piece.name, piece.box)) for piece in pieces] if average else []
        tensors = [*(piece.tensor for piece in pieces), *(tensor for tensor in averages if tensor is not None)]
        send_what_differs(self._group, tensors, self._working[0])
        state = self.tell("the layout's decisions", layout.state_dict())
        if self.is_idle:
            layout.load_state_dict(state)
