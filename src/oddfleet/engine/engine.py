"""The training step, from top to bottom.

    backward   the layout turns a batch into gradients, and the sync sums them over the replicas
    ─────────  the commit point: all ranks have agreed that the step happens
    update     clip, step the optimizers, and follow the ranks' speeds

Before the commit point nothing lasting has changed. If any rank raises `Replan` there, all roll back, adapt to the
cause, and run the step's batches again. After it nothing is ever retried.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, GraphRefused, NoGraph, Replan
from oddfleet.config.options import Data
from oddfleet.config.plan import Plan
from oddfleet.config.results import BackwardResult, StepResult
from oddfleet.config.topology import Topology
from oddfleet.data.batch import Batch, fingerprint, read_batch, require_same_batch
from oddfleet.data.join import join_parts
from oddfleet.data.loss import LossFunction, check_loss
from oddfleet.data.stats import StepStats, accumulated, mean_loss, mean_metrics, total_count
from oddfleet.engine.parallelism import Parallelism
from oddfleet.engine.planning import Planner
from oddfleet.engine.state import BackwardCall, CallResult, PendingStep, TrainingState
from oddfleet.engine.telemetry import Meter, Recorder
from oddfleet.engine.tracing import StepTracer
from oddfleet.layouts.driver import Backprop, Driver
from oddfleet.state.buffers import BufferChanges
from oddfleet.state.shard import Shard
from oddfleet.state.update import Clipped
from oddfleet.timer import Stopwatch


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

    def backward(self, batch: Any, loss: LossFunction | None, *, last: bool, keep: bool) -> None:
        """Add a batch's gradients to the step's. With `keep`, the user's code runs again before the update."""
        with self._working_on_step() as step:
            if step.rank_stats is not None:
                raise Error("backward was called after one with last=True. Call update() first, or leave last out.")
            check_loss(loss)
            call = BackwardCall(read_batch(batch), self.state.loss.default if loss is None else loss)
            self.state.positions.check(call.batch)
            step.calls.append(call.kept(self.state.model) if keep else call)
            self._run_until_agreed(step, finish_sync=last)

    def update(self, optimizer: Any) -> StepResult:
        if self.pending is None:
            raise Error("update was called with no gradients. Call backward(batch) first, or step(batch) for both.")
        with self._working_on_step() as step:
            chosen = self.state.update.select(optimizer)
            if step.rank_stats is None:
                self._run_until_agreed(step, finish_sync=True)
            verdict = self._clip(step, chosen)
            diagnostics = self._step_optimizers(step, chosen, verdict)
            diagnostics |= self._conclude(step, verdict)
            result = _result(step, verdict, diagnostics)
            self._record(step, result)
        return result

    def reconfigure(self, topology: Topology) -> None:
        """Go on with another topology. The weights, the optimizers' state and the average move there."""
        if topology == self.parallelism.topology:
            return
        if self.state.progress.batches and self.parallelism.is_lossy:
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
        while True:
            if self.parallelism.profile is None:
                self._plan(step)
            parallelism = self.parallelism
            try:
                while len(step.results) < len(step.calls):
                    # With several losses, each one's gradients are scaled by its count before any may leave.
                    is_last = finish_sync and len(step.results) == len(step.calls) - 1
                    self._run_call(step, step.calls[len(step.results)], overlap=is_last and step.has_one_loss)
                if finish_sync and step.rank_stats is None:
                    self._begin_sync(step)
                    self._finish_sync(step, step.combine_losses(self._trained(step)))
                return
            except Replan as replan:
                causes = parallelism.retry_group.agree_on_causes(replan.cause)
            except NoGraph as error:
                if not self.planner.has_fallback(parallelism):
                    raise
                causes = parallelism.retry_group.agree_on_causes(GraphRefused(str(error).splitlines()[0]))
            # Only out here, since an exception's frames hold on to the activations.
            self._roll_back(step)
            parallelism.recover(causes)
            parallelism.retry_group.restart(causes)
            self.reconfigure(self.planner.revise(parallelism, causes))

    def _plan(self, step: PendingStep) -> None:
        """On a topology's first batch: measure, and under `auto` choose the layout."""
        call = step.calls[0]
        with call.as_made(self.state.loss), self.state.private_generators("dry_run"):
            if self.planner.is_open:
                if isinstance(self.parallelism.topology.layout, Data):
                    self.parallelism.dry_run(call.batch)
                self.reconfigure(self.planner.choose(self.parallelism, call.batch))
            if self.parallelism.profile is None:
                self.parallelism.dry_run(call.batch)
        self.planner.begin(self.parallelism, call.batch.samples)
        step.meter = Meter(self.state.group)  # A step's time leaves the measuring out.

    def _run_call(self, step: PendingStep, call: BackwardCall, *, overlap: bool) -> None:
        """One batch through the layout. With `overlap`, gradients leave as soon as they are complete."""
        state = self.state
        parallelism = self.parallelism
        peers = parallelism.sync.peers
        assert parallelism.profile is not None
        buffers = BufferChanges(state.model, parallelism.profile.buffer_rules)
        if not step.results:
            state.sharded_state.drop_gradients()
            step.buffers = buffers.before
            step.factor = state.scale.factor(call.batch.samples)
        step.switch_loss(call.loss, state.sharded_state.shards)

        with call.as_made(state.loss):
            trained = state.sharded_state.trained()
            step.trained |= state.sharded_state.trained_names()
            if overlap:
                self._begin_sync(step)
            earlier_count = sum(result.own.count for result in step.results)
            backprop = Backprop(step.factor, trained, buffers, parallelism.sync if overlap else None, earlier_count)
            with state.private_generators("step", state.progress.batches, offset=len(step.results)):
                driver, own = self._run_layout(step, call.batch, backprop)

        if overlap:
            calls = [*(result.own for result in step.results), own]
            rank_stats = self._finish_sync(step, accumulated(calls, [1] * len(calls)))
            rank_stats = [stats.of_last_call() for stats in rank_stats]
        else:  # The peers are at the end of the same batch, and keep their gradients too.
            rank_stats = [StepStats(**fields) for fields in peers.exchange("the end of a batch", vars(own))]
            self._require_same_batch(peers, rank_stats)
        buffers.merge(peers, {name for stats in rank_stats for name in stats.changed_buffers})
        has_carry = parallelism.profile.carries or any(stats.carries for stats in rank_stats)
        carry = join_parts(parallelism.workers, "carry", driver.outputs) if has_carry else None
        step.results.append(CallResult(driver.split, own, rank_stats, carry))

    def _run_layout(self, step: PendingStep, batch: Batch, backprop: Backprop) -> tuple[Driver, StepStats]:
        """Forward and backward, with the timings from which the shares follow."""
        group = self.state.group
        parallelism = self.parallelism
        marks = fingerprint(group, batch)
        between = self._between_batches
        if between:
            between.stop()
        with step.meter.phases.during("passes"):
            driver = parallelism.driver("training", batch, backprop=backprop)
            own = parallelism.layout.run(driver)
        own.fingerprint = marks
        own.lead_seconds = between.read() if between else None
        own.totals = self._recorder.totals
        self._between_batches = group.stopwatch().start()
        step.meter.forward_seconds += own.forward_seconds
        return driver, own

    def _begin_sync(self, step: PendingStep) -> None:
        self.parallelism.sync.begin(self._trained(step), step.factor, self.state.progress.seed)

    def _finish_sync(self, step: PendingStep, own: StepStats) -> list[StepStats]:
        """Leave the sum over the replicas in each gradient. No rank gets past this before all have computed."""
        sync = self.parallelism.sync
        with step.meter.phases.during("sync"):
            for shard in self._trained(step):
                if len(shard.ranks) > 1 and shard.tensor.grad is not None:  # Not taken during backward.
                    sync.add(shard, True)
            rank_stats = sync.finish(own)
        self._require_same_batch(sync.peers, rank_stats)
        step.own = own
        step.rank_stats = rank_stats
        return rank_stats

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
        stepped = state.sharded_state.of_optimizers(self._trained(step), chosen)
        divisor = step.factor * total_count(rank_stats)
        weight = parallelism.sync.gradient_weight(sum(stats.samples for stats in rank_stats) / step.samples)
        with step.meter.phases.during("optimizer"):
            clipped = state.update.clip(stepped, divisor, mean_loss(rank_stats), weight)

        carry = step.results[-1].carry
        if parallelism.membership.has_spares:
            rank_stats, clipped, carry = parallelism.membership.share_step(step, clipped, parallelism.view())
            self._require_same_batch(state.group, rank_stats)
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
        self.pending = None
        self.is_torn = True
        with step.meter.phases.during("optimizer"), state.group.span("optimizer"):
            if is_finite:
                state.update.step_optimizers(chosen)
        if verdict.is_inspected:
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
        shards = state.weights.shards()
        unstepped = {shard.label for shard in set(self._trained(step)) - set(verdict.stepped)}
        # Only gossip and DiLoCo talk here. They notice by themselves if a failure cuts that short.
        with step.meter.phases.during("sync"):
            known_steps = parallelism.sync.conclude(step.rank_stats, verdict.clipped.is_finite, shards, unstepped)
        for fleet_stats in [verdict.rank_stats] if parallelism.membership.has_spares else known_steps:
            parallelism.observe(fleet_stats)
            self.planner.observe(parallelism, step.meter.spent().seconds, fleet_stats)
            self._recorder.observe(fleet_stats)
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

    # Around a step.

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

    def _trained(self, step: PendingStep) -> list[Shard]:
        return [shard for shard in self.state.sharded_state.shards if shard.name in step.trained]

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
