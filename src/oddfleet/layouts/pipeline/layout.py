"""The `pipeline` layout. Every step captures the loss, finds its program, and runs this rank's order of passes."""

import dataclasses
import functools
import warnings
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from oddfleet.capture.profile import profile_of
from oddfleet.capture.trace import capture
from oddfleet.comm.channel import Channels
from oddfleet.layouts.context import Context
from oddfleet.layouts.driver import Backprop, Driver
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.loans import Loans
from oddfleet.layouts.pipeline.microbatches import Microbatches
from oddfleet.layouts.pipeline.planning import plan_stages
from oddfleet.layouts.pipeline.program import Captured
from oddfleet.layouts.pipeline.run import Run, channels_between
from oddfleet.layouts.pipeline.staging import Staging
from oddfleet.layouts.pipeline.wishes import decided_options, read_cuts, read_order
from oddfleet.layouts.protocol import Layout, LayoutView
from oddfleet.layouts.remote import predict_remotely
from oddfleet.layouts.units import repeated_blocks
from oddfleet.nn.pretrained import GlobalBalanceLoss
from oddfleet.pieces.buffers import buffer_slots, move_buffers
from oddfleet.pieces.piece import whole_box
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.gap import gap, tolerance_of
from oddfleet.rows.memory import retry_if_full
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.causes import Cause, OutOfMemory
from oddfleet.spec.errors import Error, NoGraph
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.profile import Rehearsal
from oddfleet.spec.schedule.orders import Action, Schedule
from oddfleet.spec.stages import schedule_for
from oddfleet.spec.tally import Tally

_LEAST_ROOM = 2**-8  # After running out of memory this often, a stage holds a single microbatch for sure.


class PipelineLayout(Layout):
    rows_by_replica = captures = True
    data_parallel = False

    def __init__(self, options: Pipeline, context: Context) -> None:
        model = context.objective.model
        read_cuts(options, model, len(read_order(options, context)))
        context.holdings.require_cut("tensors", options.name)
        move_buffers(model, context.group.device)
        context.objective.contexts.append(GlobalBalanceLoss(model))
        self._options, self._context, self._replica = options, context, context.replica
        slots = {slot.name: slot for slot in buffer_slots(model)}
        self._recomputing = Recomputing(options.activations, repeated_blocks(model), slots)
        self._channels = Channels(self._replica)
        self._staging: Staging | None = None
        self._is_final = False
        self._microbatches = Microbatches(options, context, self._recomputing)
        self._room = 1.0

    def prepare(self, driver: Driver) -> Rehearsal:
        group, batch = self._context.group, driver.batch
        require_same_batch(group, group.exchange("the first batch", fingerprint(group, batch)), "at the first step")
        if not self._is_final:
            self._plan(driver)
            self._is_final = True
        rows = batch.held[:2]
        profile = profile_of(capture(self._context.objective, batch, rows, 0), batch, rows)
        return Rehearsal(dataclasses.replace(profile, split_losses=self._check_split(driver)))

    def run(self, driver: Driver) -> Tally:
        if driver.phase == "prediction":
            return predict_remotely(self._context, driver)
        if driver.backprop:
            return self._train(driver, driver.backprop)
        if self._staging is None:
            with torch.enable_grad():
                self._plan(driver)
        self._infer(driver, self._microbatches.of(driver, self._room))
        return driver.tally()

    def recover(self, causes: set[Cause]) -> None:
        if not causes.isdisjoint([OutOfMemory("training"), OutOfMemory("evaluation")]):
            self._room /= 2

    def rebalance(self, tallies: Sequence[Tally]) -> dict[str, float]:
        context, size = self._context, self._replica.size
        if context.shares or size == 1 or not context.may_move or len(tallies) < context.group.size:
            return {}
        replicas = [tallies[first : first + size] for first in range(0, len(tallies), size)]
        busiest = max(replicas, key=lambda ranks: max(tally.busy_seconds for tally in ranks))
        if busiest[0].loads["count"] and self._planned().follow([t.busy_seconds for t in busiest], **busiest[0].loads):
            self._adopt(self._planned())
        return {}

    def view(self) -> LayoutView:
        staging = self._staging
        if staging is None:
            return LayoutView()
        if self._context.shares:  # Nothing was measured.
            return LayoutView(staging.text, staging.work_shares)
        seconds = staging.seconds if self._replica.size > 1 else None
        return LayoutView(staging.text, staging.work_shares, seconds, decided_options(staging.stages))

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self._staging) | {"room": self._room} if self._staging and self._is_final else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._room, self._is_final = state.pop("room"), True
        self._adopt(Staging.from_json(state))

    @property
    def _works(self) -> bool:
        return self._replica.rank in self._planned().stages.order

    def _planned(self) -> Staging:
        assert self._staging is not None
        return self._staging

    def _plan(self, driver: Driver) -> None:
        self._adopt(plan_stages(self._options, self._context, self._recomputing, driver.batch, max(driver.split)))

    def _adopt(self, staging: Staging) -> None:
        holdings, ranks = self._context.holdings, staging.rank_of_levels(staging.stages)
        holdings.place(
            {n: {whole_box(p.shape): (ranks[staging.of_parameter[n]],)} for n, p in holdings.parameters.items()}
        )
        self._staging = staging
        self._microbatches.adopt(staging)
        self._loans = Loans(self._replica, holdings, self._channels)
        self._schedule: Callable[[int, float, float], Schedule]
        self._schedule = functools.cache(functools.partial(schedule_for, staging.chain, staging.stages))

    def _train(self, driver: Driver, backprop: Backprop) -> Tally:
        staging = self._planned()
        microbatches = self._microbatches.of(driver, self._room)
        count = len(microbatches)
        size = len(driver.rows) * self._context.limit.growth(driver.batch) / staging.chain.rows
        schedule = self._schedule(count, float(f"{size:.2g}"), self._room) if microbatches else None
        order = schedule.orders[staging.stages.order.index(self._replica.rank)] if schedule and self._works else ()
        self._run(driver, microbatches, order, bool(schedule and schedule.joined), backprop.factor)
        if driver.peers.size > 1:
            fraction = len(driver.rows) / driver.batch.rows if driver.peers.size > self._replica.size else 1
            changed = {name for microbatch in microbatches for name in microbatch.program.changed_buffers}
            backprop.buffers.collect_statistics(changed, fraction)
        return dataclasses.replace(driver.tally(), loads={"count": count, "size": size})

    def _check_split(self, driver: Driver) -> tuple[float, float] | None:
        """The last stage finds out."""
        objective = self._context.objective
        with eval_mode([objective.model]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            self._infer(driver, self._microbatches.for_the_split_check(driver.batch))
        losses = [(float(outcome.mean), outcome.weight) for _, outcome in driver.outcomes]
        return gap(losses[0][0], losses[1:], tolerance_of(objective)) if losses else None

    def _infer(self, driver: Driver, microbatches: list[Captured]) -> None:
        chunks = [chunk for chunk, rank in enumerate(self._planned().stages.ranks) if rank == self._replica.rank]
        order = [Action("F", chunk, microbatch) for chunk in chunks for microbatch in range(len(microbatches))]
        self._run(driver, microbatches, order, False, 1)

    def _run(
        self, driver: Driver, microbatches: list[Captured], order: Sequence[Action], joined: bool, factor: float
    ) -> None:
        ranks = self._planned().stages.ranks
        channels = [*channels_between(ranks), *self._loans.find(microbatches, ranks)]
        mine = [[microbatch.program.signature for microbatch in microbatches], self._loans.stamps()]
        signatures, stamps = zip(*self._replica.exchange("the programs", mine), strict=True)
        if astray := [rank for rank, theirs in enumerate(signatures) if theirs != signatures[0]]:
            raise NoGraph(
                f"The loss does something else on rank {self._replica.name(astray[0])} than on rank "
                f"{self._replica.name(0)}, so the stages don't fit together. Give all ranks the same Python values "
                "and modes, and freeze the same parameters on all, or use the layout data."
            )
        self._channels.begin(channels)
        run = Run(self._replica, self._channels, self._loans, driver, microbatches, ranks)
        with retry_if_full(self._require_room, driver.phase):
            self._loans.lend(ChainMap(*stamps))
            run(order, joined, factor)

    def _require_room(self, error: BaseException) -> None:
        if self._room < _LEAST_ROOM:
            raise Error(
                f"Not even one microbatch fits beside this stage's weights ({error}). Use activations=recompute, "
                "shorter rows, or a lower memory for this rank, which gives it fewer layers."
            ) from error
