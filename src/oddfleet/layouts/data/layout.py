"""The `data` layout: every rank holds the whole model, and takes its share of the samples.

Where a microbatch holds collectives (BatchNorm, `all_rows`, experts), the ranks go in lockstep: they agree on the
number of microbatches, and a rank that has no samples for one runs it on a dummy sample, with no weight.
"""

import contextlib
import functools
from contextlib import AbstractContextManager

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.config.errors import Cause, CouplesSamples, Phase, Replan, SharesStatistics
from oddfleet.config.options import Data, LayoutOptions
from oddfleet.config.profile import DryRun
from oddfleet.config.shares import normalise
from oddfleet.data.coupling import Sharing, gather_samples, gathering, shared_by
from oddfleet.data.join import Part
from oddfleet.data.stats import StepStats
from oddfleet.layouts.activations import for_blocks
from oddfleet.layouts.base import Layout
from oddfleet.layouts.cost_model import Dealt, Estimate, Estimator, Situation, Subject
from oddfleet.layouts.data.batch_norm import global_statistics, uses_batch
from oddfleet.layouts.driver import Context, Driver, Microbatch, StatisticsWarning, require_one_pass
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.state.buffers import move_model
from oddfleet.torch_compat import BatchNorm


class DataLayout(Layout):
    """Other layouts that call the model itself, each rank on its own samples, derive from this one."""

    lockstep = False
    """Whether every microbatch holds collectives."""

    def __init__(self, options: LayoutOptions, context: Context) -> None:
        self._context = context
        self._group = context.group
        self._sharded_state = context.sharded_state
        self._model = context.objective.model
        self._norms = {name: module for name, module in self._model.named_modules() if isinstance(module, BatchNorm)}
        self._seen: set[Cause] = set()
        """What the loss has turned out to do, and in which phase."""
        self._example_carry: list[Part] = []
        self._warn = StatisticsWarning(self._group)
        context.objective.contexts.append(for_blocks(options.activations, self._model))
        context.objective.contexts.append(GlobalBalanceLoss(self._model))
        self._place()

    def prepare(self, driver: Driver) -> DryRun:
        return self._context.probe.dry_run(driver.batch)

    def run(self, driver: Driver) -> StepStats:
        self._run_microbatches(driver, driver.peers)
        return driver.stats()

    def recover(self, causes: set[Cause]) -> None:
        self._seen |= causes

    def _place(self) -> None:
        """Put the parameters and buffers where they start."""
        self._context.require_room_for_the_model()
        self._sharded_state.place(self._sharded_state.everywhere())
        move_model(self._model, self._group.device)

    def _during(self, phase: Phase, microbatch: Microbatch) -> AbstractContextManager[object]:
        """Around each microbatch, its backward included."""
        return contextlib.nullcontext()

    def _run_microbatches(self, driver: Driver, peers: Group) -> None:
        phase = driver.phase
        is_training = phase == "training"
        couples = CouplesSamples(phase) in self._seen or (is_training and driver.profile.couples_samples)
        shares = SharesStatistics(phase) in self._seen or (is_training and driver.profile.shares_statistics)
        norms = {name: layer for name, layer in self._norms.items() if uses_batch(layer)}
        in_lockstep = self.lockstep or bool(norms) or couples or shares

        # A rank with no samples must have seen one result, to know how the others' fit together.
        needs_example = phase == "prediction" or (is_training and driver.profile.carries and not self._example_carry)
        count = max(driver.count(cautious=not couples), int(needs_example))
        if in_lockstep:
            count = max(peers.exchange("the start of the passes", count))
        if norms:
            self._warn("BatchNorm", count)

        def gather(is_dummy: bool, x: Tensor) -> Tensor:
            if not couples:
                raise Replan(CouplesSamples(phase))
            require_one_pass(count)
            return x if peers.size == 1 else gather_samples(peers, x[:0] if is_dummy else x)

        def share(is_dummy: bool, topic: str) -> Sharing:
            if not in_lockstep and peers.size > 1:
                raise Replan(SharesStatistics(phase))
            self._warn(topic, count)
            return Sharing(peers, is_dummy)

        with driver.reporting_gradients():
            for microbatch in driver.cut(count):
                with (
                    driver.guard(microbatch),
                    global_statistics(peers, norms, microbatch.is_dummy),
                    gathering(functools.partial(gather, microbatch.is_dummy)),
                    shared_by(functools.partial(share, microbatch.is_dummy)),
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
        is_the_whole_batch = microbatch.own_samples == all_rows and driver.peers.size == 1
        if driver.backprop and not is_the_whole_batch:
            driver.backprop.buffers.collect(microbatch.own_samples / all_rows)


# What a step of the `data` layout takes: samples by speed, and gradients that travel while the last backward runs.


class DataEstimator(Estimator):
    doubt = 0.0

    def __init__(self, subject: Subject) -> None:
        """It takes any model."""

    def variants(self, plain: Data, situation: Situation) -> list[LayoutOptions]:
        return [plain]

    def estimate(self, options: Data, situation: Situation) -> Estimate:
        demands = situation.demands
        syncing = situation.syncing(situation.size)
        leads = [pace.update_seconds + own for pace, own in zip(situation.paces, syncing.own_seconds, strict=True)]
        # A gradient on its way to its bucket is there twice, and so are an optimizer's temporaries.
        held_bytes = demands.stored_bytes + demands.largest_bytes
        dealt = situation.deal_samples(leads, [held_bytes] * situation.size)
        busiest = max(dealt.seconds)
        return Estimate(
            options,
            normalise(dealt.samples),
            busiest + syncing.exposed_seconds(busiest, last_backward_seconds(situation, dealt), demands.arrivals),
            dealt.seconds,
            [held_bytes + max(each, demands.largest_bytes) for each in dealt.activation_bytes],
            "the gradients' transfer",
            in_parts=max(dealt.passes) > 1,
        )


def last_backward_seconds(situation: Situation, dealt: Dealt) -> float:
    """The shortest on any rank with samples: no gradient is ready on all before that begins."""
    seconds = [
        samples / passes * pace.sample_seconds + pace.pass_seconds
        for samples, passes, pace in zip(dealt.samples, dealt.passes, situation.paces, strict=True)
        if samples
    ]
    return min(seconds) * (1 - situation.demands.forward_part)
