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
from oddfleet.comm.group import Group
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.loans import Loans
from oddfleet.layouts.pipeline.microbatches import Microbatches
from oddfleet.layouts.pipeline.planning import plan_stages
from oddfleet.layouts.pipeline.program import Microbatch
from oddfleet.layouts.pipeline.run import Run, channels_between
from oddfleet.layouts.pipeline.staging import Staging
from oddfleet.layouts.pipeline.wishes import decided_options, read_cuts, read_order
from oddfleet.layouts.protocol import Context, Layout, Listener
from oddfleet.layouts.remote import predict_remotely
from oddfleet.layouts.statistics import Statistics
from oddfleet.layouts.units import repeated_blocks
from oddfleet.nn.pretrained import GlobalBalanceLoss
from oddfleet.pieces.buffers import buffer_slots, move_buffers
from oddfleet.pieces.piece import Piece, whole_box
from oddfleet.rows.batch import Batch
from oddfleet.rows.containers import join_parts
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.gap import gap, tolerance_of
from oddfleet.rows.join import Part
from oddfleet.rows.loss import add_outcome
from oddfleet.rows.memory import free_caches, retry_if_full
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error, NoGraph
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.profile import Profile, Rehearsal
from oddfleet.spec.schedule.orders import Action, Schedule
from oddfleet.spec.shares import Split, rows_of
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
        self._number = context.group.rank // context.replica.size
        slots = {slot.name: slot for slot in buffer_slots(model)}
        self._norm_slots = [slot for slot in slots.values() if slot.of_batch_norm]
        self._recomputing = Recomputing(options.activations, repeated_blocks(model), slots)
        self._channels = Channels(self._replica)
        self._staging: Staging | None = None
        self._is_final = self._carries = False
        self._microbatches = Microbatches(options, context, self._recomputing)
        self._room = 1.0
        self._latest: _Step | None = None

    def prepare(self, batch: Batch, split: Split) -> Rehearsal:
        group = self._context.group
        require_same_batch(group, group.exchange("the first batch", fingerprint(group, batch)), "at the first step")
        if not self._is_final:
            self._adopt(plan_stages(self._options, self._context, self._recomputing, batch, max(split)))
            self._is_final = True
        rows = batch.held[:2]
        profile = profile_of(capture(self._context.objective, batch, rows, 0), batch, rows)
        return Rehearsal(dataclasses.replace(profile, split_losses=self._check_split(batch)))

    def backward(
        self, batch: Batch, split: Split, trained: Sequence[Piece], factor: float, listener: Listener
    ) -> Tally:
        busy, rows, staging = self._replica.stopwatch().start(), rows_of(split, self._number), self._planned()
        self._context.holdings.drop_gradients()
        part = len(rows) / batch.rows if listener.peers.size > self._replica.size else 1
        step = self._latest = _Step(Statistics(self._norm_slots), listener.peers, part)
        microbatches = self._microbatches.of(batch, rows, listener.peers, self._room)
        growth = self._context.limit.growth(batch)
        count, size = len(microbatches), len(rows) * growth / staging.chain.rows
        schedule = self._schedule(count, float(f"{size:.2g}"), self._room) if microbatches else None
        order = schedule.orders[staging.stages.order.index(self._replica.rank)] if schedule and self._works else ()
        tally, run = self._run(batch, microbatches, order, bool(schedule and schedule.joined), factor)
        for piece in trained:
            if piece.tensor.grad is not None:
                listener.add(piece, True)

        step.carries = [(own, outcome.carry) for own, outcome in run.outcomes if outcome.carry is not None]
        tally.changed_buffers = sorted({name for each in microbatches for name in each.program.changed_buffers})
        tally.carries, tally.growth, tally.loads = bool(step.carries), growth, {"count": count, "size": size}
        tally.busy_seconds, tally.forward_seconds = busy.read(), run.forward.read()
        return tally

    def commit(self, tallies: Sequence[Tally]) -> None:
        assert self._latest is not None
        self._latest.statistics.commit(self._latest.peers, tallies, self._latest.part)
        self._latest, context, size = None, self._context, self._replica.size
        if context.shares or size == 1 or not context.may_move or len(tallies) < context.group.size:
            return
        replicas = [tallies[first : first + size] for first in range(0, len(tallies), size)]
        busiest = max(replicas, key=lambda ranks: max(tally.busy_seconds for tally in ranks))
        if busiest[0].loads["count"] and self._planned().follow([t.busy_seconds for t in busiest], **busiest[0].loads):
            self._adopt(self._planned())

    def roll_back(self) -> None:
        if self._latest is not None:
            self._latest.statistics.roll_back()
        self._latest = None

    def carry(self, tallies: Sequence[Tally]) -> Any:
        assert self._latest is not None
        carries, group = self._latest.carries, self._context.group
        if not self._carries and not any(tally.carries for tally in tallies):
            return None
        return join_parts(group, "carry", carries)

    def recover(self, reasons: set[str]) -> None:
        self.roll_back()
        self._context.holdings.drop_gradients()
        self._room /= 2 if "memory" in reasons else 1
        free_caches(self._replica.device)

    def evaluate(self, batch: Batch, split: Split, peers: Group) -> Tally:
        if self._staging is None:
            with torch.enable_grad():
                self._adopt(plan_stages(self._options, self._context, self._recomputing, batch, max(split)))
        return self._infer(batch, self._microbatches.of(batch, rows_of(split, self._number), peers, self._room))[0]

    def predict(
        self, batch: Batch, split: Split, peers: Group, call: Callable[[Any, Any], Any], padding: int | None
    ) -> Any:
        return predict_remotely(self._context, batch, rows_of(split, self._number), peers, call, padding)

    def learn(self, profile: Profile) -> None:
        self._carries = profile.carries

    def describe(self) -> str:
        return self._staging.text if self._staging else ""

    def decided(self) -> dict[str, Any]:
        return decided_options(self._staging.stages) if self._staging and not self._context.shares else {}

    def work_shares(self) -> Sequence[float] | None:
        return self._staging.work_shares if self._staging else None

    def predicted_seconds(self) -> float | None:
        return self._staging.seconds if self._staging and not self._context.shares and self._replica.size > 1 else None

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

    def _check_split(self, batch: Batch) -> tuple[float, float] | None:
        """The last stage finds out."""
        objective = self._context.objective
        with eval_mode([objective.model]), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            outcomes = self._infer(batch, self._microbatches.for_the_split_check(batch))[1].outcomes
        losses = [(float(outcome.mean), outcome.weight) for _, outcome in outcomes]
        return gap(losses[0][0], losses[1:], tolerance_of(objective)) if losses else None

    def _infer(self, batch: Batch, microbatches: list[Microbatch]) -> tuple[Tally, Run]:
        chunks = [chunk for chunk, rank in enumerate(self._planned().stages.ranks) if rank == self._replica.rank]
        order = [Action("F", chunk, microbatch) for chunk in chunks for microbatch in range(len(microbatches))]
        return self._run(batch, microbatches, order, False, 1)

    def _run(
        self, batch: Batch, microbatches: list[Microbatch], order: Sequence[Action], joined: bool, factor: float
    ) -> tuple[Tally, Run]:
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
        run = Run(self._replica, self._channels, self._loans, batch, microbatches, ranks)
        with retry_if_full(self._require_room):
            self._loans.lend(ChainMap(*stamps))
            run(order, joined, factor)
        tally = Tally(rows=sum(count for count, _ in run.outcomes))
        for _, outcome in run.outcomes:
            add_outcome(tally, outcome)
        return tally, run

    def _require_room(self, error: BaseException) -> None:
        if self._room < _LEAST_ROOM:
            raise Error(
                f"Not even one microbatch fits beside this stage's weights ({error}). Use activations=recompute, "
                "shorter rows, or a lower memory for this rank, which gives it fewer layers."
            ) from error


@dataclasses.dataclass
class _Step:
    statistics: Statistics
    peers: Group
    part: float
    """This replica's, of the peers' rows."""
    carries: list[Part] = dataclasses.field(default_factory=list)
