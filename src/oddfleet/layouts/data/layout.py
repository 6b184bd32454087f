"""The `data` layout: every rank holds the whole model, and takes its share of the samples.

Where a microbatch holds collectives (BatchNorm, `all_rows`, experts), the ranks go in lockstep: they agree on the
number of microbatches, and a rank that has no samples for one runs it on a dummy sample, with no weight.
"""

import contextlib
import functools
from contextlib import AbstractContextManager

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.layouts.activations import for_blocks
from oddfleet.layouts.context import Context
from oddfleet.layouts.data.batch_norm import global_statistics, uses_batch
from oddfleet.layouts.driver import Driver, Microbatch, StatisticsWarning, require_one_pass
from oddfleet.layouts.protocol import Layout
from oddfleet.nn.pretrained import GlobalBalanceLoss
from oddfleet.pieces.buffers import move_model
from oddfleet.rows.coupling import gather_rows, gathering
from oddfleet.rows.join import Part
from oddfleet.rows.sharing import Sharing, shared_by
from oddfleet.spec.causes import Cause, CouplesSamples, Phase, Replan, SharesStatistics
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.tally import Tally
from oddfleet.torch_compat import BatchNorm


class DataLayout(Layout):
    """Other layouts that call the model itself, each rank on its own rows, derive from this one."""

    lockstep = False
    """Whether every microbatch holds collectives."""

    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._context = context
        self._group = context.group
        self._holdings = context.holdings
        self._model = context.objective.model
        self._norms = {name: module for name, module in self._model.named_modules() if isinstance(module, BatchNorm)}
        self._seen: set[Cause] = set()
        """What the loss has turned out to do, and in which phase."""
        self._example_carry: list[Part] = []
        self._warn = StatisticsWarning(self._group)
        context.objective.contexts.append(for_blocks(options.activations, self._model))
        context.objective.contexts.append(GlobalBalanceLoss(self._model))
        self._place()

    def prepare(self, driver: Driver) -> Rehearsal:
        return self._context.probe.rehearse(driver.batch)

    def run(self, driver: Driver) -> Tally:
        self._run_microbatches(driver, driver.peers)
        return driver.tally()

    def recover(self, causes: set[Cause]) -> None:
        self._seen |= causes

    def _place(self) -> None:
        """Put the parameters and buffers where they start."""
        self._context.require_room_for_the_model()
        self._holdings.place(self._holdings.everywhere())
        move_model(self._model, self._group.device)

    def _during(self, phase: Phase, microbatch: Microbatch) -> AbstractContextManager[object]:
        """Around each microbatch, its backward included."""
        return contextlib.nullcontext()

    def _run_microbatches(self, driver: Driver, peers: Group) -> None:
        phase = driver.phase
        is_training = phase == "training"
        couples = CouplesSamples(phase) in self._seen or (is_training and driver.profile.couples_rows)
        shares = SharesStatistics(phase) in self._seen or (is_training and driver.profile.shares_statistics)
        norms = {name: layer for name, layer in self._norms.items() if uses_batch(layer)}
        in_lockstep = self.lockstep or bool(norms) or couples or shares

        # A rank with no rows must have seen one result, to know how the others' fit together.
        needs_example = phase == "prediction" or (is_training and driver.profile.carries and not self._example_carry)
        count = max(driver.count(cautious=not couples), int(needs_example))
        if in_lockstep:
            count = max(peers.exchange("the start of the passes", count))
        if norms:
            self._warn("BatchNorm", count)

        def gather(stand_in: bool, x: Tensor) -> Tensor:
            if not couples:
                raise Replan(CouplesSamples(phase))
            require_one_pass(count)
            return x if peers.size == 1 else gather_rows(peers, x[:0] if stand_in else x)

        def share(stand_in: bool, topic: str) -> Sharing:
            if not in_lockstep and peers.size > 1:
                raise Replan(SharesStatistics(phase))
            self._warn(topic, count)
            return Sharing(peers, stand_in)

        with driver.reporting_gradients():
            for microbatch in driver.cut(count):
                with (
                    driver.guard(microbatch),
                    global_statistics(peers, norms, microbatch.stand_in),
                    gathering(functools.partial(gather, microbatch.stand_in)),
                    shared_by(functools.partial(share, microbatch.stand_in)),
                    self._during(phase, microbatch),
                ):
                    driver.run(microbatch)
                    self._collect_buffers(driver, microbatch)
        if is_training:
            driver.outputs = driver.outputs or self._example_carry
            self._example_carry = [(0, carry) for _, carry in driver.outputs[:1]]

    def _collect_buffers(self, driver: Driver, microbatch: Microbatch) -> None:
        first = self._group.rank - driver.peers.rank
        all_rows = max(sum(driver.split[first : first + driver.peers.size]), 1)
        is_the_whole_batch = microbatch.own_rows == all_rows and driver.peers.size == 1
        if driver.backprop and not is_the_whole_batch:
            driver.backprop.buffers.collect(microbatch.own_rows / all_rows)
