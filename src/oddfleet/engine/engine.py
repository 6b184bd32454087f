"""The training step, from top to bottom.

    backward   the layout turns a batch into gradients, and the sync sums them over the replicas
    ─────────  the commit point: all ranks have agreed that the step happens
    update     clip, step the optimizers, and follow the ranks' speeds

Before the commit point nothing lasting has changed. If any rank raises `Replan` there, all roll back, adapt to the
cause, and run the step's batches again. After it nothing is ever retried.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oddfleet import torch_compat
from oddfleet.comm.collectives import require_same
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, GraphRefused, NoGraph, Replan
from oddfleet.config.options import Data
from oddfleet.config.plan import Plan
from oddfleet.config.results import BackwardResult, StepResult
from oddfleet.config.topology import Topology
from oddfleet.data.batch import read_batch
from oddfleet.data.fingerprint import fingerprint, require_same_batch
from oddfleet.data.join import join_parts
from oddfleet.data.limit import free_caches
from oddfleet.data.loss import LossFunction, check_loss
from oddfleet.data.modes import derive_seed
from oddfleet.data.stats import StepStats, accumulated, mean_loss, mean_metrics, total_count
from oddfleet.data.terms import Terms
from oddfleet.engine import drift
from oddfleet.engine.parallelism import Parallelism
from oddfleet.engine.planning import Planner
from oddfleet.engine.state import BackwardCall, CallResult, PendingStep, TrainingState
from oddfleet.engine.telemetry import Meter, Recorder
from oddfleet.engine.tracing import StepTracer
from oddfleet.layouts.driver import Backprop, Driver
from oddfleet.state.buffers import BufferChanges
from oddfleet.state.hooks import call_gradient_hooks, guarding_step_hooks, hooked
from oddfleet.state.shard import Shard
from oddfleet.state.update import Clipped
from oddfleet.timer import Stopwatch

_MOST_SKIPPED_STEPS = 50  # In a row. The loss scale of fp16 comes down from its start to its least in 32.


class Verdict(NamedTuple):
    """What every rank, a spare too, knows of a step before it changes any weight."""

    rank_stats: list[StepStats]
    clipped: Clipped
    carry: Any
    stepped: list[Shard]
    """This rank's shards that the chosen optimizers train."""
    counts: bool
    """Whether the step is counted. A skipped one is not, unless replicas step apart: they must still count alike."""
    is_inspected: bool


class Engine:
    """All ranks call each method, inside a call of the group."""

    def __init__(self, state: TrainingState, planner: Planner, recorder: Recorder, tracer: StepTracer) -> None:
        self.state = state
        self.planner = planner
        self.parallelism = Parallelism(state, planner.first_topology)
        self.pending: PendingStep | None = None
        """From a step's first `backward` to its update."""
        self.is_torn = False
        """Whether a failure has cut an update short, so that the model is neither the old one nor the new."""
        self._recorder = recorder
        self._tracer = tracer
        self._checked_failures = state.group.failures
        self._between_batches: Stopwatch | None = None
        self._last_seconds = 0.0
        self._skipped_steps = 0
        """In a row."""
        self._unaudited: BackwardCall | None = None
        """The latest, unless the ranks' losses have been compared since."""

    def backward(self, batch: Any, loss: LossFunction | None, *, last: bool, keep: bool, alone: bool = False) -> None:
        """Add a batch's gradients to the step's. With `keep`, the user's code runs again before the update.

        With `alone`, its loss is added as it is, where it would else form one mean with the function's other calls.
        """
        with self._working_on_step() as step:
            if step.rank_stats is not None:
                raise Error("backward was called after one with last=True. Call update() first, or leave last out.")
            check_loss(loss)
            call = BackwardCall(
                read_batch(batch), self.state.loss.default if loss is None else loss, stands_alone=alone
            )
            self.state.positions.check(call.batch)
            step.calls.append(call.kept(self.state.model) if keep else call)
            step.updates_next = not keep
            self._run_until_agreed(step, finish_sync=last)

    def update(self, optimizer: Any) -> StepResult:
        if self.pending is None:
            raise Error("update was called with no gradients. Call backward(batch) first, or step(batch) for both.")
        with self._working_on_step() as step:
            chosen = self.state.update.select(optimizer)
            self.state.update.check_fit(self.state.settings.sync)
            if step.rank_stats is None:
                step.updates_next = True
                self._run_until_agreed(step, finish_sync=True)
            verdict = self._clip(step, chosen)
            diagnostics = self._step_optimizers(step, chosen, verdict)
            diagnostics |= self._conclude(step, verdict)
            result = _result(step, verdict, diagnostics)
            self._last_seconds = result.seconds
            self._record(step, result)
            self._watch_over(step, result)
        return result

    def reconfigure(self, topology: Topology, *, keeps_sync: bool = False) -> None:
        """Go on with another topology. The weights, the optimizers' state and the average move there.

        With `keeps_sync`, the caller sees to the state of a lossy sync.
        """
        if topology == self.parallelism.topology:
            return
        if self.state.progress.batches and self.parallelism.is_lossy and not keeps_sync:
            raise Error(f"The state of the sync {self.state.settings.sync} can't move to other ranks or layouts.")
        if self.pending:
            self._roll_back(self.pending)
        if not self.parallelism.change_shares(topology):
            self.parallelism.catch_up_spares()
            self.state.group.close_subgroups()
            self.parallelism = Parallelism(self.state, topology)

    # Before the commit point.

    def _run_until_agreed(self, step: PendingStep, *, finish_sync: bool) -> None:
        """Run the calls that have no result yet: the latest, or after a roll-back all of them."""
        if not step.results:
            self.reconfigure(self.planner.replacement(self.parallelism))
        while True:
            try:
                with torch_compat.without_gradient_hooks(self.state.sharded_state.parameters.values()):
                    if self.parallelism.profile is None:
                        self._plan(step)
                    while len(step.results) < len(step.calls):
                        is_last = finish_sync and len(step.results) == len(step.calls) - 1
                        self._run_call(step, step.calls[len(step.results)], is_last=is_last)
                if finish_sync and step.rank_stats is None:
                    self._begin_sync(step)
                    self._finish_sync(step, step.combine_losses())
                return
            except Replan as replan:
                causes = self.parallelism.retry_group.agree_on_causes(replan.cause)
            except NoGraph as error:
                if not self.planner.has_fallback(self.parallelism):
                    raise
                causes = self.parallelism.retry_group.agree_on_causes(GraphRefused(str(error).splitlines()[0]))
            # Only out here, since an exception's frames hold on to the activations.
            parallelism = self.parallelism
            self._roll_back(step)
            parallelism.recover(causes)
            parallelism.retry_group.restart(causes)
            self.reconfigure(self.planner.revise(parallelism, causes))

    def _plan(self, step: PendingStep) -> None:
        """On a topology's first batch: measure, and under `auto` choose the layout."""
        call = step.calls[0]
        with call.as_made(self.state.loss), self.state.private_generators("dry_run"), contextlib.ExitStack() as undo:
            self.state.findings.clear()
            undo.callback(self.state.findings.clear)
            if self.planner.is_open:
                if isinstance(self.parallelism.topology.layout, Data):
                    self.parallelism.dry_run(call.batch)
                self.reconfigure(self.planner.choose(self.parallelism, call.batch))
            if self.parallelism.profile is None:
                self.parallelism.dry_run(call.batch)
        self.planner.begin(self.parallelism, call.batch.samples)
        # What measuring has left must not count against a budget, nor be collected in a step that sets the shares.
        free_caches(self.state.group.device)
        step.meter = Meter(self.state.group)  # A step's time leaves the measuring out.

    def _run_call(self, step: PendingStep, call: BackwardCall, *, is_last: bool) -> None:
        """One batch through the layout."""
        state = self.state
        parallelism = self.parallelism
        peers = parallelism.sync.peers
        assert parallelism.profile is not None
        with call.as_made(state.loss):
            terms = parallelism.terms("training", call.batch, call.loss)
            terms.seed = derive_seed(state.progress.seed, "all ranks", state.progress.batches, len(step.results))
            splitting = terms.splitting
            call.is_sum = splitting.is_sum
            buffers = BufferChanges(state.model, splitting.buffer_rules)
            if not step.results:
                state.sharded_state.drop_gradients()
                step.buffers = buffers.before
                step.factor = state.scale.factor(call.batch.samples)
            step.switch_loss(call.term, state.sharded_state.shards)
            step.undo_effects.append(splitting.effects.saved())
            step.outside.include(splitting.effects.trained)
            trained = state.sharded_state.trained()
            step.trained |= state.sharded_state.trained_names()
            step.shards = [shard for shard in state.sharded_state.shards if shard.name in step.trained]

            # Gradients leave as soon as they are complete, unless several losses must first be scaled by their counts.
            overlap = is_last and step.has_one_loss
            if overlap:
                self._begin_sync(step)
            earlier_count = sum(result.own.count for result in step.results)
            backprop = Backprop(
                step.factor,
                state.scale.terms_per_row or 1,
                trained,
                buffers,
                parallelism.sync if overlap else None,
                earlier_count,
                is_first=not step.results,
                reads_late=parallelism.reads_late,
                reads_last=parallelism.reads_last and overlap and not step.results and self._clips_all_next(step),
                meanwhile=functools.partial(fingerprint, state.group, call.batch),
            )
            with (
                state.private_generators("step", state.progress.batches, offset=len(step.results)),
                torch_compat.without_gradient_hooks(step.outside.tensors),
            ):
                driver, own = self._run_layout(step, terms, call.loss, backprop)

        if backprop.reads_last:
            rank_stats = self._finish_sync_and_read(step, driver, own)
        elif overlap:
            calls = [*(result.own for result in step.results), own]
            rank_stats = self._finish_sync(step, accumulated(calls, [1] * len(calls)))
            rank_stats = [stats.of_last_call() for stats in rank_stats]
        else:  # The peers are at the end of the same batch, and keep their gradients too.
            rank_stats = [StepStats(**fields) for fields in peers.exchange("the end of a batch", vars(own))]
            self._require_same_batch(peers, rank_stats)
        if call.modes and parallelism.repeats_losses(splitting):
            call.require_same_loss(mean_loss(rank_stats), 10 * splitting.tolerance)
        step.meter.forward_seconds += own.forward_seconds
        buffers.merge(peers, {name for stats in rank_stats for name in stats.changed_buffers})
        parallelism.splitter.share_effects(terms, peers, rank_stats)
        has_carry = parallelism.profile.carries or any(stats.carries for stats in rank_stats)
        carry = join_parts(parallelism.workers, "carry", driver.outputs, starts=driver.starts) if has_carry else None
        step.results.append(CallResult(driver.split, own, rank_stats, carry))

    def _run_layout(
        self, step: PendingStep, terms: Terms, loss: LossFunction, backprop: Backprop
    ) -> tuple[Driver, StepStats]:
        """Forward and backward, with the timings from which the shares follow."""
        group = self.state.group
        between = self._between_batches
        if between:
            between.stop()
        with step.meter.phases.during("passes"):
            driver, own = self.parallelism.run("training", terms, loss, backprop=backprop)
        own.fingerprint = fingerprint(group, step.calls[len(step.results)].batch)
        own.last_seconds = self._last_seconds
        own.settings = drift.settings_mark(self.state.update.settings())
        own.lead_seconds = between.read() if between else None
        own.totals = self._recorder.totals
        self._between_batches = group.stopwatch().start()
        return driver, own

    def _begin_sync(self, step: PendingStep) -> None:
        self.parallelism.sync.begin(step.shards, step.factor, self.state.progress.seed)

    def _finish_sync(self, step: PendingStep, own: StepStats) -> list[StepStats]:
        """Leave the sum over the replicas in each gradient. No rank gets past this before all have computed."""
        with step.meter.phases.during("optimizer"):  # A norm that travels with the statistics saves a round trip.
            step.norms = self.state.update.norms(step.shards) if self._has_final_gradients(step) else None
        own.grad_norm = step.norms.report() if step.norms else None
        with step.meter.phases.during("sync"):
            step.rank_stats = self._sum_gradients(step, own)
        return step.rank_stats

    def _finish_sync_and_read(self, step: PendingStep, driver: Driver, own: StepStats) -> list[StepStats]:
        """On GPUs: the last gradients leave right behind backward, and the losses are read with their sum's norm."""
        parallelism = self.parallelism
        with step.meter.phases.during("passes"):  # The host is ahead, so this is where it waits for them.
            self._sum_gradients(step, own)
            step.norms = self.state.update.norms(step.shards)
            driver.read(own)
        parallelism.splitter.require_balance(driver.terms)
        own.grad_norm = step.norms.report() if self._is_one_split_replica() else None
        # The peers have read theirs too.
        step.rank_stats = [StepStats(**fields) for fields in parallelism.sync.peers.exchange("the results", vars(own))]
        return step.rank_stats

    def _sum_gradients(self, step: PendingStep, own: StepStats) -> list[StepStats]:
        sync = self.parallelism.sync
        for shard in step.shards:
            if len(shard.ranks) > 1 and shard.tensor.grad is not None:  # Not taken during backward.
                sync.add(shard, True)
        rank_stats = sync.finish(own)
        self._require_same_batch(sync.peers, rank_stats)
        step.own = own
        return rank_stats

    def _has_final_gradients(self, step: PendingStep) -> bool:
        """Whether only a hook could still change this rank's, while other ranks hold the rest of the model."""
        has_no_copies = all(len(shard.ranks) == 1 for shard in step.shards)
        return self._is_one_split_replica() and self._clips_all_next(step) and has_no_copies

    def _is_one_split_replica(self) -> bool:
        return self.parallelism.replica.size == self.parallelism.workers.size > 1

    def _clips_all_next(self, step: PendingStep) -> bool:
        """Whether the update follows before any code of the user's, and takes the norm of all gradients."""
        return step.updates_next and len(self.state.update.optimizers) == 1

    def _roll_back(self, step: PendingStep) -> None:
        step.roll_back()
        self.state.sharded_state.drop_gradients()

    # After the commit point.

    def _clip(self, step: PendingStep, chosen: list[int]) -> Verdict:
        """Turn the summed gradients into clipped ones of the mean loss, and find out whether they are finite."""
        state = self.state
        parallelism = self.parallelism
        assert step.rank_stats is not None
        rank_stats = step.rank_stats
        stepped = state.sharded_state.of_optimizers(step.shards, chosen)
        divisor = step.factor * total_count(rank_stats)
        weight = parallelism.sync.gradient_weight(sum(stats.samples for stats in rank_stats) / step.samples)
        with step.meter.phases.during("optimizer"):
            if step.outside.tensors:
                step.outside.conclude(parallelism.sync.peers, divisor * math.isfinite(mean_loss(rank_stats)))
            if divisor and (names := hooked(state.sharded_state)):
                state.update.divide(step.shards, divisor)
                call_gradient_hooks(state.sharded_state, parallelism.replica, names)
                divisor = 1
                step.norms = None
            reports = [stats.grad_norm for stats in rank_stats if stats.grad_norm and step.norms]
            clipped = state.update.clip(
                step.norms or state.update.norms(stepped),
                reports if len(reports) == len(rank_stats) else None,
                divisor,
                mean_loss(rank_stats),
                weight,
            )
        carry = step.results[-1].carry
        if parallelism.membership.has_spares:
            rank_stats, clipped, carry = parallelism.membership.share_step(step, clipped, parallelism.view())
            self._require_same_batch(state.group, rank_stats)
        drift.require_same_settings(parallelism.peers, rank_stats)
        if not clipped.is_finite:
            step.restore_buffers()
        counts = clipped.is_finite or parallelism.sync.local
        is_inspected = parallelism.inspection.is_due(state.progress.batches + 1)
        return Verdict(rank_stats, clipped, carry, stepped, counts, is_inspected)

    def _step_optimizers(self, step: PendingStep, chosen: list[int], verdict: Verdict) -> dict[str, float]:
        """This can't be undone. If it raises, `is_torn` stays set, and only a checkpoint mends the model."""
        state = self.state
        parallelism = self.parallelism
        is_finite = verdict.clipped.is_finite
        assert step.rank_stats is not None
        diagnostics = state.scale.diagnostics()
        state.sharded_state.outdate_aliases()
        self.pending = None
        self.is_torn = True
        with step.meter.phases.during("optimizer"), state.group.span("optimizer"):
            for place in chosen if is_finite else ():
                with guarding_step_hooks(state.sharded_state, state.update.optimizers[place]):
                    state.update.optimizers[place].step()
        if verdict.is_inspected:
            with step.meter.paused():
                diagnostics |= parallelism.inspection.figures(verdict.stepped, verdict.clipped.grad_norms)
        state.count_step(step, chosen if verdict.counts else None)
        if total_count(verdict.rank_stats):
            state.scale.record(finite=is_finite)
        if is_finite:
            diagnostics |= parallelism.layout.rebalance([stats.of_last_call() for stats in step.rank_stats])
        self.is_torn = False
        return diagnostics

    def _conclude(self, step: PendingStep, verdict: Verdict) -> dict[str, float]:
        """Let the sync exchange weights, follow the ranks' speeds, and update the average."""
        state = self.state
        parallelism = self.parallelism
        assert step.rank_stats is not None
        shards = state.weights.shards() if parallelism.sync.local or state.average else []
        unstepped = {shard.label for shard in set(step.shards) - set(verdict.stepped)}
        # Only the local syncs talk here. They notice by themselves if a failure cuts that short.
        with step.meter.phases.during("sync"):
            known_steps = parallelism.sync.conclude(step.rank_stats, verdict.clipped.is_finite, shards, unstepped)
        for fleet_stats in [verdict.rank_stats] if parallelism.membership.has_spares else known_steps:
            drift.require_same_settings(state.group, fleet_stats)
            parallelism.balancer.observe(fleet_stats)
            self.planner.observe(parallelism, fleet_stats)
            self._recorder.observe(fleet_stats)
        with step.meter.paused() if verdict.is_inspected else contextlib.nullcontext():
            diagnostics = parallelism.sync.diagnostics(verdict.is_inspected)
        if verdict.counts and state.average:
            self.is_torn = True
            state.average.update(shards)
            self.is_torn = False
        return diagnostics

    def _record(self, step: PendingStep, result: StepResult) -> None:
        self.state.traffic.add(result.bytes_sent, result.diagnostics["messages_sent"])
        self._recorder.step(self.state.progress.steps, result, step.split, self.plan)
        self._tracer.end_step()

    def _watch_over(self, step: PendingStep, result: StepResult) -> None:
        """Let nothing go bad in silence."""
        batches = self.state.progress.batches
        self._unaudited = step.calls[-1]
        if batches % drift.AUDIT_STEPS == 0 and not self.parallelism.sync.local:
            self.audit(mend=not self.parallelism.is_lossy or batches % drift.MENDING_LOSSY_STEPS == 0)
        self._skipped_steps = self._skipped_steps + 1 if result.skipped else 0
        if self._skipped_steps >= _MOST_SKIPPED_STEPS:
            self._skipped_steps = 0
            cause = (
                "a gradient was not finite" if math.isfinite(result.loss) else "the loss was not finite or had no terms"
            )
            raise Error(
                f"The last {_MOST_SKIPPED_STEPS} steps were all skipped, so nothing is being learnt. In the latest, "
                f"{cause}. Look for NaN in the data and for batches without labels, or lower the learning rate."
            )

    # Around a step.

    def audit(self, *, mend: bool = True) -> None:
        """Raise if the ranks have drifted apart by more than rounding."""
        state = self.state
        group = state.group
        parallelism = self.parallelism
        if group.size == 1:
            return
        require_same(group, "their optimizers", state.update.settings(), drift.ADVICE)
        if parallelism.sync.local:
            return
        is_spare = parallelism.membership.is_spare
        shards = [] if is_spare else [shard for shard in state.weights.shards() if len(shard.ranks) > 1]
        drift.require_same_weights(group, shards, mend=mend)
        call = self._unaudited
        self._unaudited = None
        if not is_spare and parallelism.workers.size > 1:
            value = functools.partial(parallelism.splitter.value_of, call.batch, call.loss) if call else lambda: None
            drift.require_same_loss(parallelism.workers, value)

    def plan(self) -> Plan:
        return self.planner.annotated(self.parallelism)

    def latest_result(self) -> BackwardResult:
        """Of the batch that `backward` has just run. Spares hear of it."""
        with self._working_on_step() as step:
            rank_stats, carry = self.parallelism.membership.share_call(step.results[-1])
        return BackwardResult(loss=mean_loss(rank_stats), metrics=mean_metrics(rank_stats), carry=carry)

    def discard_step(self) -> None:
        """Forget the batches since the last update, as if they had never run."""
        step = self.pending
        self.pending = None
        self._tracer.abandon_step()
        if step:
            self._roll_back(step)

    def require_whole(self) -> None:
        """Refuse to train, read or save a model of which a failure has updated only a part."""
        group = self.state.group
        if group.failures != self._checked_failures or self.is_torn:
            # Every rank has been through the same failures by now. Under a local sync each is at a step of its own.
            progress = None if self.parallelism.sync.local else self.state.progress.batches
            reports = group.exchange("the state after a failure", [self.is_torn, progress])
            if any(is_torn or theirs != progress for is_torn, theirs in reports):
                raise Error(
                    "A failure cut the last update short, so only a part of the model has it. Go back to a whole one "
                    "with trainer.load(checkpoint) on every rank."
                )
            self._checked_failures = group.failures

    @contextlib.contextmanager
    def _working_on_step(self) -> Iterator[PendingStep]:
        """Gives the pending step, or a new one. Any error discards it."""
        try:
            if self.pending is None:
                self.require_whole()
                progress = self.state.progress
                self._tracer.begin_step(progress.steps + 1)
                self._recorder.begin(progress.run, progress.steps)
                self.pending = PendingStep(Meter(self.state.group))
            step = self.pending
            step.meter.resume()
            with torch.enable_grad():
                yield step
            step.meter.pause()
        except BaseException:
            self.discard_step()
            raise

    def _require_same_batch(self, group: Group, rank_stats: Sequence[StepStats]) -> None:
        marks = [stats.fingerprint for stats in rank_stats]
        require_same_batch(group, marks, f"at step {self.state.progress.steps + 1}")


def _result(step: PendingStep, verdict: Verdict, diagnostics: dict[str, float]) -> StepResult:
    spent = step.meter.spent()
    return StepResult(
        loss=mean_loss(verdict.rank_stats),
        grad_norm=verdict.clipped.grad_norm,
        skipped=not verdict.clipped.is_finite,
        seconds=spent.seconds,
        bytes_sent=spent.bytes_sent,
        metrics=mean_metrics(verdict.rank_stats),
        diagnostics=step.meter.diagnostics() | diagnostics,
        carry=verdict.carry,
    )
