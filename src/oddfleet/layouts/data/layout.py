"""The `data` layout: every rank holds the whole model, and takes its share of the samples.

Where a microbatch holds collectives (BatchNorm, `all_rows`, experts), the ranks go in lockstep: they agree on the
number of microbatches, and a rank that has no samples for one runs it on a dummy sample, with no weight.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.config.errors import Cause, CouplesSamples, NeedsTotals, Phase, Replan, SharesStatistics
from oddfleet.config.fleet import round_alike
from oddfleet.config.options import Data, LayoutOptions
from oddfleet.config.profile import DryRun
from oddfleet.config.shares import Split, normalise, within
from oddfleet.config.syncs import BUCKET_ENDS, ReducerOptions
from oddfleet.data.coupling import Sharing, gather_samples, gathering, shared_by
from oddfleet.data.join import Part
from oddfleet.data.modes import private_generators
from oddfleet.data.splitting import Level
from oddfleet.data.stats import StepStats
from oddfleet.layouts.activations import for_blocks, repeated_blocks
from oddfleet.layouts.base import Layout
from oddfleet.layouts.cost_model import Dealt, Estimate, Estimator, Situation, Subject
from oddfleet.layouts.data.batch_norm import global_statistics, uses_batch
from oddfleet.layouts.data.calls import DrawOnHost, SplitCalls
from oddfleet.layouts.driver import ALL_ROWS, Context, Driver, Microbatch, too_large_for_one_pass
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.state.buffers import move_model
from oddfleet.torch_compat import BatchNorm


class DataLayout(Layout):
    """Other layouts that call the model itself, each rank on its own samples, derive from this one."""

    splits_calls = True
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
        self._may_recompute = options.activations == "keep" and bool(repeated_blocks(self._model))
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
        level = driver.terms.splitting.level
        norms = {name: layer for name, layer in self._norms.items() if uses_batch(layer)}
        if level == Level.CALLS:
            self._run_calls(driver, peers, norms)
            return
        is_split = level < Level.WHOLE
        is_safe = not self._context.splits_always
        couples = CouplesSamples(phase) in self._seen or (is_training and driver.profile.couples_samples)
        shares = SharesStatistics(phase) in self._seen or (is_training and driver.profile.shares_statistics)
        takes_totals = level == Level.TOTALS and driver.terms.is_adding_up
        in_lockstep = self.lockstep or (is_split and (bool(norms and is_safe) or couples or shares or takes_totals))
        driver.keeps_passes |= couples or (is_safe and (bool(norms) or shares))
        if driver.keeps_passes:
            self._move_samples_that_do_not_fit(driver, peers)

        # A rank with no samples must have seen one result, to know how the others' fit together.
        needs_example = phase == "prediction" or (is_training and driver.profile.carries and not self._example_carry)
        count = max(driver.count(), int(needs_example and is_split))
        if in_lockstep:
            count = max(peers.exchange("the start of the passes", count))
        if takes_totals and count > 1:
            raise Replan(NeedsTotals())

        def gather(is_dummy: bool, x: Tensor) -> Tensor:
            if is_split and not couples:
                raise Replan(CouplesSamples(phase))
            if count > 1:
                raise Replan(ALL_ROWS)
            return gather_samples(peers, x[:0] if is_dummy else x) if is_split and peers.size > 1 else x

        def share(is_dummy: bool, topic: str) -> Sharing | None:
            if is_split and not shares and (count > 1 or (peers.size > 1 and not in_lockstep)):
                raise Replan(SharesStatistics(phase))
            return Sharing(peers, is_dummy) if is_split else None

        with driver.reporting_gradients(in_runs=type(self) is DataLayout):  # Others bring gradients by other means too.
            for microbatch in driver.cut(count):
                driver.terms.peers = Sharing(peers, microbatch.is_dummy)
                with (
                    driver.guard(microbatch),
                    global_statistics(peers if is_split and is_safe else None, norms, microbatch.is_dummy),
                    gathering(functools.partial(gather, microbatch.is_dummy)),
                    shared_by(functools.partial(share, microbatch.is_dummy)),
                    self._during(phase, microbatch),
                ):
                    driver.run(microbatch)
                    self._collect_buffers(driver, microbatch, with_norms=not (is_split and is_safe))
        if is_training:
            driver.outputs = driver.outputs or self._example_carry
            self._example_carry = [(0, carry) for _, carry in driver.outputs[:1]]

    def _run_calls(self, driver: Driver, peers: Group, norms: dict[str, BatchNorm]) -> None:
        """Every rank runs the loss on the whole batch, with the same random numbers, so buffers need no merging."""
        objective = driver.objective
        splitting = driver.terms.splitting
        inside = {module: {*module.modules()} for module in splitting.calls}
        if any(layer in modules for layer in norms.values() for modules in inside.values()):
            driver.keeps_passes = True
            self._move_samples_that_do_not_fit(driver, peers)
        seed = peers.exchange("the start of the passes", int(torch.randint(2**62, (), device="cpu")))[0]

        @contextlib.contextmanager
        def around(module: nn.Module, is_dummy: bool) -> Iterator[None]:
            with contextlib.ExitStack() as stack:
                for context in objective.contexts if torch_compat.in_backward() else ():  # The loss has returned.
                    stack.enter_context(context())
                own = {name: layer for name, layer in norms.items() if layer in inside[module]}
                stack.enter_context(global_statistics(peers, own, is_dummy))
                yield

        chunks = 1 if driver.keeps_passes else max(driver.count(), 1)
        calls = SplitCalls(splitting.calls, peers, self._of_peers(driver), chunks, around, splitting.tolerance)
        whole = Microbatch(range(driver.batch.samples), len(driver.samples), last=True)
        draws_unlike = splitting.draws and not round_alike(peers.members)
        shared = {name: layer for name, layer in norms.items() if not any(layer in each for each in inside.values())}
        with (
            driver.reporting_gradients(),
            driver.guard(whole),
            private_generators(seed, objective.device),
            global_statistics(None, shared),
            self._during(driver.phase, whole),
            calls.installed(),
            # A loss that is itself compiled would trace its way into the calls' collectives.
            contextlib.nullcontext() if splitting.is_watched else torch.compiler.set_stance("force_eager"),
            DrawOnHost() if draws_unlike else contextlib.nullcontext(),  # type: ignore[no-untyped-call]
        ):
            driver.run(whole)

    def _move_samples_that_do_not_fit(self, driver: Driver, peers: Group) -> None:
        """For passes that must not shrink: to ranks with room. If there are none, recompute the blocks, or refuse."""
        limit = self._context.limit
        fitting = [limit.fitting(driver.batch, driver.phase, cautious=cautious) for cautious in (True, False)]
        is_excluded = self._context.shares and not self._context.shares[self._group.rank] and not driver.samples
        mine = [
            0 if is_excluded else x if x < (driver.chosen_size or math.inf) else driver.batch.samples for x in fitting
        ]
        estimated, known = zip(*peers.exchange("the room for one pass", mine), strict=True)
        split = self._of_peers(driver)
        is_whole = driver.terms.splitting.level == Level.WHOLE
        moved = within(split, estimated, is_whole)
        if moved is None and self._may_recompute and driver.backprop:
            self._may_recompute = False
            self._context.objective.contexts.append(for_blocks("recompute", self._model))
            limit.forget()
            return
        moved = moved or within(split, known, is_whole)
        if moved is None:
            raise too_large_for_one_pass(driver.terms.splitting)
        first = self._group.rank - peers.rank
        driver.use_split((*driver.split[:first], *moved, *driver.split[first + peers.size :]))

    def _of_peers(self, driver: Driver) -> Split:
        first = self._group.rank - driver.peers.rank
        return driver.split[first : first + driver.peers.size]

    def _collect_buffers(self, driver: Driver, microbatch: Microbatch, *, with_norms: bool) -> None:
        all_rows = max(sum(self._of_peers(driver)), 1)
        is_the_whole_batch = microbatch.own_samples == all_rows and driver.peers.size == 1
        if driver.backprop and not is_the_whole_batch:
            driver.backprop.buffers.collect(microbatch.own_samples / all_rows, with_norms=with_norms)


# What a step of the `data` layout takes: samples by speed, and gradients that travel while the last backward runs.


class DataEstimator(Estimator):
    doubt = 0.0

    def __init__(self, subject: Subject) -> None:
        """It takes any model."""

    def variants(self, plain: Data, situation: Situation) -> list[LayoutOptions]:
        return [plain]

    def estimate(self, options: Data, situation: Situation) -> Estimate:
        demands = situation.demands
        parts = situation.syncing_by_sites()
        leads = [p.update_seconds + sum(x.own_seconds[rank] for x in parts) for rank, p in enumerate(situation.paces)]
        # A gradient on its way to its bucket is there twice, and so are an optimizer's temporaries.
        held_bytes: float = demands.stored_bytes + demands.largest_bytes
        held_bytes += demands.traffic(situation.sync, situation.size).held_bytes * (situation.size > 1)
        dealt = situation.deal_samples(leads, [held_bytes] * situation.size)
        busiest = max(dealt.seconds)
        backward = last_backward_seconds(situation, dealt)
        arrivals = demands.arrivals
        if isinstance(situation.sync, ReducerOptions):  # Nothing leaves before its bucket is full.
            arrivals = [(end, 1 - start) for start, end in itertools.pairwise([0, *BUCKET_ENDS])]
        return Estimate(
            options,
            normalise(dealt.samples),
            busiest + sum(part.exposed_seconds(busiest, backward, arrivals) for part in parts),
            dealt.seconds,
            [held_bytes + max(each, demands.largest_bytes) for each in dealt.activation_bytes],
            "the gradients' transfer",
        )


def last_backward_seconds(situation: Situation, dealt: Dealt) -> float:
    """The shortest on any rank with samples: no gradient is ready on all before that begins."""
    seconds = [
        samples / passes * pace.sample_seconds + pace.pass_seconds
        for samples, passes, pace in zip(dealt.samples, dealt.passes, situation.paces, strict=True)
        if samples
    ]
    return min(seconds) * (1 - situation.demands.forward_part)
