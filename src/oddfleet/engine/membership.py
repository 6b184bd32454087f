"""Which ranks work, and keeping the others informed.

A spare holds no parameters, and yet every call gives it what it gives a worker. Layouts and syncs never hear of it.
A spare sends its status at the start of a step, so the workers never wait for it.
"""

from typing import Any

from torch import nn

from oddfleet.comm.group import Group
from oddfleet.config.options import LayoutOptions
from oddfleet.config.profile import DryRun
from oddfleet.config.topology import Topology
from oddfleet.data.join import join_parts
from oddfleet.data.stats import StepStats
from oddfleet.engine.state import CallResult, PendingStep
from oddfleet.layouts.base import Layout, LayoutView
from oddfleet.layouts.driver import Context, Driver
from oddfleet.state.buffers import buffer_shards
from oddfleet.state.start import send_what_differs
from oddfleet.state.update import Average, Clipped


class NoLayout(Layout):
    """What a spare has in place of a layout. So has any rank while `auto` has yet to place the model."""

    splits_calls = True

    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._state: dict[str, Any] = {}

    def prepare(self, driver: Driver) -> DryRun:
        return DryRun()

    def run(self, driver: Driver) -> StepStats:
        return StepStats()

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

    def share_tree(self, what: str, samples: int, tree: Any) -> Any:
        """A tree for all samples, which the workers have."""
        if not self.has_spares:
            return tree
        joined = join_parts(self._group, what, [(samples, tree)] if self._speaks else [])
        return joined if self.is_spare else tree

    def share_call(self, result: CallResult) -> tuple[list[StepStats], Any]:
        """The statistics and the carry of one batch."""
        if not self.has_spares:
            return result.rank_stats, result.carry
        rank_stats, _, carry = self._report(result.own, result, None)
        return rank_stats, carry

    def share_step(self, step: PendingStep, clipped: Clipped, view: LayoutView) -> tuple[list[StepStats], Clipped, Any]:
        """All ranks' statistics of a step, and the workers' verdict on its gradient, and their carry."""
        news = [clipped.is_finite, clipped.grad_norm, view]
        rank_stats, (is_finite, grad_norm, heard_view), carry = self._report(step.own, step.results[-1], news)
        if self.is_spare:
            self.heard_view = LayoutView(*heard_view)
        return rank_stats, Clipped(is_finite, grad_norm, clipped.grad_norms), carry

    def catch_up(self, model: nn.Module, average: Average | None, layout: Layout) -> None:
        """Before the model is read or saved: the buffers, their averages, and what the layout has decided."""
        if not self.has_spares:
            return
        shards = buffer_shards(model, self._group.size)
        averages = [average.tensors.get((shard.name, shard.box)) for shard in shards] if average else []
        tensors = [*(shard.tensor for shard in shards), *(tensor for tensor in averages if tensor is not None)]
        send_what_differs(self._group, tensors, self._speaker)
        state = self.broadcast("the layout's decisions", layout.state_dict())
        if self.is_spare:
            layout.load_state_dict(state)

    @property
    def _speaks(self) -> bool:
        return self._group.rank == self._speaker

    def _report(self, own: StepStats, result: CallResult, news: Any) -> tuple[list[StepStats], Any, Any]:
        """Every rank's statistics, and the first worker's news and carry."""
        mine = [vars(own), [news, result.carry is not None] if self._speaks else None]
        # A spare waits here while the workers compute. If they have to try again, it must send its message again.
        reports = self._group.retrying(lambda: self._group.exchange("the end of the step", mine))
        news, has_carry = reports[self._speaker][1]
        carry = self.share_tree("carry", sum(result.split), result.carry) if has_carry else None
        return [StepStats(**fields) for fields, _ in reports], news, carry
