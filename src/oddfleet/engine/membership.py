"""Which ranks work, and keeping the others informed.

A spare holds no parameters, and yet every call gives it what it gives a worker. Layouts and syncs never hear of it.
A spare sends its status at the start of a step, so the workers never wait for it.
"""

from typing import Any

from torch import nn

from oddfleet.comm.group import Group
from oddfleet.engine.pending import CallResult, PendingStep
from oddfleet.layouts.context import Context
from oddfleet.layouts.driver import Driver
from oddfleet.layouts.protocol import Layout, LayoutView
from oddfleet.pieces.average import Average
from oddfleet.pieces.buffers import buffer_pieces
from oddfleet.pieces.start import send_what_differs
from oddfleet.pieces.update import Clipped
from oddfleet.rows.join import join_parts
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.tally import Tally
from oddfleet.spec.topology import Topology


class NoLayout(Layout):
    """What a spare has in place of a layout. So has any rank while `auto` has yet to place the model."""

    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._state: dict[str, Any] = {}

    def prepare(self, driver: Driver) -> Rehearsal:
        return Rehearsal()

    def run(self, driver: Driver) -> Tally:
        return Tally()

    def state_dict(self) -> dict[str, Any]:
        """That of the workers, since the main rank saves it, and may be this one."""
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state


class Membership:
    """All ranks of the fleet call each method. With no spare, none of them sends anything."""

    def __init__(self, group: Group, topology: Topology) -> None:
        self.has_spares = topology.has_spares
        self.is_spare = group.rank not in topology.workers
        self.heard_view: LayoutView | None = None
        """On a spare, the workers' layout as of the latest step."""
        self._group = group
        self._speaker = topology.workers[0]

    def broadcast(self, topic: str, value: Any) -> Any:
        """The first worker's value."""
        if not self.has_spares:
            return value
        return self._group.exchange(topic, value if self._speaks else None)[self._speaker]

    def share_tree(self, what: str, rows: int, tree: Any) -> Any:
        """A tree for all rows, which the workers have."""
        if not self.has_spares:
            return tree
        joined = join_parts(self._group, what, [(rows, tree)] if self._speaks else [])
        return joined if self.is_spare else tree

    def share_call(self, result: CallResult) -> tuple[list[Tally], Any]:
        """The tallies and the carry of one batch."""
        if not self.has_spares:
            return result.tallies, result.carry
        tallies, _, carry = self._report(result.own, result, None)
        return tallies, carry

    def share_step(self, step: PendingStep, clipped: Clipped, view: LayoutView) -> tuple[list[Tally], Clipped, Any]:
        """All ranks' tallies of a step, and the workers' verdict on its gradient, and their carry."""
        news = [clipped.is_finite, clipped.grad_norm, view]
        tallies, (is_finite, grad_norm, heard_view), carry = self._report(step.own, step.results[-1], news)
        if self.is_spare:
            self.heard_view = LayoutView(*heard_view)
        return tallies, Clipped(is_finite, grad_norm, clipped.grad_norms), carry

    def catch_up(self, model: nn.Module, average: Average | None, layout: Layout) -> None:
        """Before the model is read or saved: the buffers, their averages, and what the layout has decided."""
        if not self.has_spares:
            return
        pieces = buffer_pieces(model, self._group.size)
        averages = [average.tensors.get((piece.name, piece.box)) for piece in pieces] if average else []
        tensors = [*(piece.tensor for piece in pieces), *(tensor for tensor in averages if tensor is not None)]
        send_what_differs(self._group, tensors, self._speaker)
        state = self.broadcast("the layout's decisions", layout.state_dict())
        if self.is_spare:
            layout.load_state_dict(state)

    @property
    def _speaks(self) -> bool:
        return self._group.rank == self._speaker

    def _report(self, own: Tally, result: CallResult, news: Any) -> tuple[list[Tally], Any, Any]:
        """Every rank's tally, and the first worker's news and carry."""
        mine = [vars(own), [news, result.carry is not None] if self._speaks else None]
        # A spare waits here while the workers compute. If they have to try again, it must send its message again.
        reports = self._group.retrying(lambda: self._group.exchange("the end of the step", mine))
        news, has_carry = reports[self._speaker][1]
        carry = self.share_tree("carry", sum(result.split), result.carry) if has_carry else None
        return [Tally(**fields) for fields, _ in reports], news, carry
