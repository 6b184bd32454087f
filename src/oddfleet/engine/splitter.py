"""`Splitter`: for each loss, how far its batches are split. It has that checked first, and again whenever a pass does
something new. Nothing reaches the commit point that the check hasn't seen.
"""

import contextlib
import dataclasses
import functools
import json
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oddfleet import torch_compat
from oddfleet.accelerator import is_out_of_memory
from oddfleet.comm.collectives import send
from oddfleet.comm.group import Group
from oddfleet.config.errors import Cause, Error, NeedsTotals, NoGraph, OutOfMemory, Phase, Replan, UnsafeSplit
from oddfleet.config.profile import BufferRule
from oddfleet.data.batch import Batch, is_loaded, read_batch
from oddfleet.data.limit import free_caches
from oddfleet.data.loss import LossFunction
from oddfleet.data.splitting import Level, Splitting
from oddfleet.data.stats import StepStats
from oddfleet.data.terms import ModelOutline, Pass, Terms
from oddfleet.data.trees import leaves
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.base import Layout
from oddfleet.layouts.driver import Context
from oddfleet.profiler.split_check import CHECKED_SAMPLES, Finding, SplitCheck
from oddfleet.profiler.trials import Trials
from oddfleet.state.buffers import move_buffers
from oddfleet.state.guard import changed_in_a_pass
from oddfleet.state.optimizer import OUTSIDE
from oddfleet.state.stand_ins import stand_ins
from oddfleet.state.start import is_claimed, send_what_differs

_MOST_REVISIONS = 4  # A loss that keeps changing is split a level less.
_MOST_PATHS = 16  # After so many, only a place that is new counts, and not a new choice among the known ones.
_MOST_BLOCK_SIZES = 4
_MOST_REPLAYS = 8  # Of a path that a generator outside torch, numpy and Python's own may have chosen.
_LARGE_MODEL = 50e6  # Parameters. Its check takes as long as some steps, so it has fewer samples and is rarer.
_MOST_UNSHOWN = 4  # Batches on which the check could show nothing.


@dataclass
class _Known:
    """Of one loss, in one phase, on batches of one form."""

    splitting: Splitting
    form: object
    checked_samples: int
    paths: set[frozenset[Hashable]]
    revisions: int
    unshown: int
    has_whole_calls: bool
    sizes: set[tuple[type, int]] = field(default_factory=set)
    size_checks: int = 0
    batches: int = 0
    witness: Pass | None = None
    needs_first_pass: bool = False


class _Report(NamedTuple):
    """Of one rank's check, for the others."""

    outline: list[Any]
    effects: list[Any]
    level: int
    reason: str
    buffer_rules: Mapping[str, BufferRule]
    samples: int
    is_final: bool

    @classmethod
    def of(cls, finding: Finding) -> "_Report":
        splitting = finding.splitting
        outlines = [splitting.outline(), splitting.effects.outline()]
        outline, effects = json.loads(json.dumps(outlines))  # As the other ranks' will arrive.
        rules = dict(splitting.buffer_rules)
        return cls(outline, effects, splitting.level, splitting.reason, rules, finding.samples, finding.is_final)


class Splitter:
    """The ranks that share a batch call each method together."""

    def __init__(
        self, context: Context, layout: Layout, findings: dict[Hashable, Finding], *, is_spare: bool, steps_apart: bool
    ) -> None:
        """`findings` outlive the topology, so that a batch that is planned for again is not checked again."""
        self._findings = findings
        self._context = context
        self._layout = layout
        self._is_spare = is_spare
        self._steps_apart = steps_apart
        model = context.objective.model
        marks = (torch_compat.COMPILED_CHILD, torch_compat.COMPILED_CALL)
        compiled = [module for module in model.modules() if any(getattr(module, x, None) is not None for x in marks)]
        inside = {inner for module in compiled for inner in module.modules() if inner is not module}
        blocks = [
            block for block in dict.fromkeys([*compiled, *repeated_blocks(model).values()]) if block not in inside
        ]
        self._outline = ModelOutline(blocks, {id(each) for each in context.sharded_state.parameters.values()})
        is_large = sum(each.numel() for each in context.sharded_state.parameters.values()) > _LARGE_MODEL
        self._checked_samples = 3 if is_large else CHECKED_SAMPLES
        self._first_recheck = 16 if is_large else 4
        self._known: dict[Hashable, _Known] = {}
        self._key: Hashable = None
        self._demand: UnsafeSplit | None = None
        self._has_spoken = False
        self._has_room = True
        """For the whole batch's outputs, where splitting only the calls is a mere precaution."""
        self.shown_streams: set[str] = set()
        """Those of which a rank may collate just its own samples."""

    def terms(self, phase: Phase, batch: Batch, loss: LossFunction, peers: Group) -> Terms:
        """Before a batch runs."""
        device = self._context.group.device
        # Each of the user's own microbatches gets a prediction for itself.
        if self._is_spare or (phase == "prediction" and batch.holds_microbatches):
            level = Level.WHOLE if self._demand and not self._is_spare else Level.COUNTS
            self._key = self._demand = None
            return Terms(Splitting(level, is_watched=False), self._outline, batch, device)
        streams = [loaded.end.stream for loaded in batch.loaded]
        form = tuple(path for path, _ in leaves(batch.tree, "", is_loaded)) if streams else batch.form
        self._key = phase, _code_of(loss), *streams, form
        known = self._known.get(self._key)
        demand = self._demand
        self._demand = None
        if known is None or demand or known.unshown or known.checked_samples < min(batch.samples, 3):
            known = self._known[self._key] = self._agree(phase, batch, loss, peers, known, demand)
            update = (
                self.shown_streams.update
                if known.splitting.collation == "own"
                else self.shown_streams.difference_update
            )
            update(streams)
        terms = Terms(known.splitting, self._outline, batch, device)
        if known.splitting.level <= Level.TOTALS and _form_of(terms.batch) != known.form:
            raise Replan(UnsafeSplit(Level.COUNTS, ""))
        return terms

    @property
    def needs_first_pass(self) -> bool:
        known = self._known.get(self._key)
        return bool(known and known.needs_first_pass and known.splitting.level == Level.TOTALS)

    @contextlib.contextmanager
    def reviewing(self, phase: Phase, terms: Terms, loss: LossFunction) -> Iterator[None]:
        """Around this rank's passes. It raises `Replan` if they have shown the splitting to be unsafe."""
        try:
            yield
        except Exception as error:
            is_the_losses = not isinstance(error, Error | Replan) and not is_out_of_memory(error)
            if is_the_losses and terms.latest and self._fails_for_the_cut(phase, terms, loss):
                reason = f"on some of the samples the loss raises {type(error).__name__}"
                raise Replan(UnsafeSplit(max(terms.splitting.level + 1, Level.CALLS), reason)) from None
            raise
        known = self._reviewed(terms)
        if known is None:
            return
        known.batches += 1
        if not known.sizes:  # A layout adds nodes of its own, so the first real passes show what is usual.
            known.sizes = set().union(*(each.sizes for each in terms.passes))
        is_due = not known.splitting.is_proven and known.batches in (self._first_recheck * 4**n for n in range(12))
        for each in terms.passes:
            if is_due or self._is_new(known, each):
                is_due = False
                self._recheck(phase, terms, loss, known, each)
        self.require_balance(terms)

    def require_balance(self, terms: Terms) -> None:
        """Once the results of this rank's passes have been read."""
        if terms.is_imbalanced and not self._context.splits_always and self._reviewed(terms):
            raise Replan(UnsafeSplit(Level.TOTALS, "the terms of the loss have different counts"))

    def recover(self, causes: set[Cause]) -> None:
        demands = [cause for cause in causes if isinstance(cause, UnsafeSplit)]
        self._demand = max(demands, key=lambda cause: (cause.level, cause.reason), default=None)
        known = self._known.get(self._key)
        if known and NeedsTotals() in causes:
            known.needs_first_pass = True
        is_full = any(isinstance(cause, OutOfMemory) for cause in causes)
        if known and known.splitting.level == Level.CALLS and is_full and self._has_room:
            self._has_room = False
            del self._known[self._key]

    def share_effects(self, terms: Terms, peers: Group, rank_stats: Sequence[StepStats]) -> None:
        """After a batch: give all peers what the loss has changed on those that ran it."""
        effects = terms.splitting.effects
        source = next((rank for rank, stats in enumerate(rank_stats) if stats.samples), 0)
        if effects.counters:
            effects.set_numbers(peers.exchange("the model's counters", effects.numbers())[source])
        if effects.written and terms.splitting.level == Level.WHOLE:
            peers.exchange("what the loss has changed")
            for tensor in effects.written:
                send(peers, tensor, source, range(peers.size))

    def value_of(self, batch: Batch, loss: LossFunction) -> tuple[float, float] | None:
        """Of the loss on a few samples, with the noise held still, and its tolerance. Ranks that train alike agree."""
        is_split = self._context.sharded_state.is_split
        with self._checking("training", loss, 2, all_stand_ins=is_split) as check, contextlib.suppress(Exception):
            check.trials.room_bytes = 0
            few = range(min(2, batch.samples))
            outcome = check.trials.run(batch.using("apart") if batch.loaded else batch, few).outcome
            return None if outcome is None else (float(outcome.mean), check.trials.tolerance)
        return None

    # Checking.

    def _reviewed(self, terms: Terms) -> _Known | None:
        """Of the running loss, unless this batch is too small to show anything."""
        known = self._known.get(self._key)
        return known if known and terms.batch.samples >= min(known.checked_samples, 2) else None

    def _agree(
        self,
        phase: Phase,
        batch: Batch,
        loss: LossFunction,
        peers: Group,
        before: _Known | None,
        demand: UnsafeSplit | None,
    ) -> _Known:
        """Each peer checks for itself. If they find different things, all try again a level coarser."""
        revisions = before.revisions + bool(demand) if before else 0
        level, reason = _least_level(before, demand, revisions)
        witness = before.witness if before else None
        if before and not before.unshown and not all(loaded.items.are_stacked for loaded in batch.loaded):
            batch = batch.using("apart" if before.splitting.collation == "apart" else "whole")
        while True:
            finding = self._find(phase, batch, loss, level, reason, witness, before)
            mine = finding and _Report.of(finding)
            reports = [_Report(*fields) for fields in peers.exchange("the split check", mine) if fields]
            if level == Level.WHOLE or all(report.outline == reports[0].outline for report in reports):
                break
            coarsest = max(reports, key=lambda report: report.level)
            level = Level(max(level + 1, coarsest.level))
            reason = coarsest.reason or "the loss takes other paths on other ranks"
        self._require_shown(batch, reports)

        if finding is None:  # Not even one sample fits here. If this rank is given any, that step says so.
            unwatched = Splitting(Level(reports[0].level if reports else 0), is_watched=False)
            finding = Finding(dataclasses.replace(unwatched, collation=batch.collation), 0)
        rules = {name: rule for report in reports for name, rule in report.buffer_rules.items()}
        splitting = dataclasses.replace(finding.splitting, buffer_rules=rules)
        effects = splitting.effects
        unshown = 0
        if not all(report.is_final for report in reports) and not self._context.splits_always:
            reason = "the loss is not finite on the samples that were tried"
            splitting = Splitting(Level.WHOLE, reason, "none", effects=effects, is_watched=False)
            unshown = ((before.unshown if before else 0) + 1) % _MOST_UNSHOWN
        if outside := [x for x in (*effects.trained, *effects.written) if id(x) not in self._outline.parameters]:
            send_what_differs(peers, outside, 0)
        if not unshown:
            self._tell(splitting, batch, peers)
        paths = {*finding.paths, *([witness.path] if witness else [])}
        form = _form_of(batch.using(splitting.collation))
        return _Known(splitting, form, batch.samples, paths, revisions, unshown, finding.has_whole_calls)

    def _require_shown(self, batch: Batch, reports: Sequence[_Report]) -> None:
        is_unchecked = batch.samples > 1 and max((report.samples for report in reports), default=2) < 2
        if is_unchecked and not self._context.splits_always:
            raise Error(
                "Two rows fit in no rank's memory, even without gradients, so oddfleet can't check that the batch may "
                "be split. Use shorter rows, or pass split='always' if your loss is a mean over independent rows."
            )
        if any(report.effects != reports[0].effects for report in reports):
            raise Error(
                "The loss trains or changes other tensors outside the model on each rank. Make them part of the model."
            )

    def _find(
        self,
        phase: Phase,
        batch: Batch,
        loss: LossFunction,
        level: Level,
        reason: str,
        witness: Pass | None,
        before: _Known | None,
    ) -> Finding | None:
        """If memory runs out, it does with fewer samples and without gradients. None if not even one fits."""
        most = max(2, min(self._checked_samples, self._context.limit.chosen(batch) or CHECKED_SAMPLES))
        is_first = before is None and level == Level.COUNTS and phase == "training" and not self._steps_apart
        if is_first and (earlier := self._findings.get(self._key)):
            return earlier._replace(splitting=self._within_the_layout(phase, earlier.splitting, None))
        for is_tight, samples in ((False, most), (True, 2), (True, 1)):
            if witness and is_tight:
                witness = witness._replace(samples=witness.samples[:samples])
            try:
                with self._checking(phase, loss, samples, witness=witness) as check:
                    check.trials.room_bytes *= not is_tight
                    check.is_cautious &= not (witness and before and before.has_whole_calls)
                    finding = check(batch, level, reason)
                if is_first and finding.splitting.level == Level.COUNTS:  # Which no layout's abilities have shaped.
                    self._findings[self._key] = finding
                return finding._replace(splitting=self._within_the_layout(phase, finding.splitting, before))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            free_caches(self._context.group.device)
        return None

    @contextlib.contextmanager
    def _checking(
        self,
        phase: Phase,
        loss: LossFunction,
        samples: int,
        *,
        witness: Pass | None = None,
        all_stand_ins: bool = False,
    ) -> Iterator[SplitCheck]:
        context = self._context
        state = context.sharded_state
        device = context.group.device
        held = {id(shard.tensor) for shard in state.shards if shard.tensor.device == device and not all_stand_ins}
        absent = {name: parameter for name, parameter in state.parameters.items() if id(parameter) not in held}
        move_buffers(context.objective.model, device)
        held_bytes = sum(shard.tensor.nbytes for shard in state.shards) + state.bytes_to_come()
        room_bytes = (context.budgets[context.group.rank] - held_bytes) / 2
        trials = Trials(dataclasses.replace(context.objective, loss=loss), self._outline, phase, room_bytes)
        trials.only_the_loss = self._steps_apart and phase == "training"
        is_forced = context.splits_always or trials.only_the_loss
        may_split_calls = self._layout.splits_calls and not is_forced
        with stand_ins(absent, device):
            yield SplitCheck(
                trials,
                context.group.alone(),
                samples,
                may_split_calls,
                is_forced,
                self._has_room,
                bool(absent),
                witness,
            )

    def _within_the_layout(self, phase: Phase, splitting: Splitting, before: _Known | None) -> Splitting:
        """Raises if the layout can't follow the loss at all."""
        context = self._context
        layout = self._layout
        effects = splitting.effects
        earlier = before.splitting.effects.trained if before else ()
        trained = [x for x in dict.fromkeys([*earlier, *effects.trained]) if id(x) not in self._outline.parameters]
        trained = [tensor for tensor in trained if phase == "training" and not is_claimed(tensor)]
        splitting = dataclasses.replace(splitting, effects=dataclasses.replace(effects, trained=trained))
        names = [name for name, x in context.sharded_state.parameters.items() if any(x is y for y in effects.written)]
        is_outside = trained or any(name.startswith(OUTSIDE) for name in context.sharded_state.parameters)
        if layout.captures and (is_outside or effects.written) and phase != "prediction":
            what = "trains a tensor outside the model" if is_outside else f"changes {names[0] if names else 'a tensor'}"
            raise NoGraph(f"The loss can't be captured as a graph: it {what}. The layout data runs any model.")
        if names and context.replica.size > 1:
            raise changed_in_a_pass(names[0])
        is_coupled = splitting.level >= Level.CALLS or splitting.reason
        if is_coupled and self._steps_apart and phase == "training" and not context.splits_always:
            raise Error(
                f"Under a local sync each replica has only its own samples, and {splitting.reason}. If each may "
                "take the loss of its own, pass split='always'. Or else use a sync under which all ranks step together."
            )
        if splitting.takes_statistics and layout.splits_statistics and not context.splits_always:
            reason = "BatchNorm or a router takes statistics of the whole batch"
            splitting = Splitting(Level.WHOLE, reason, effects=splitting.effects, draws=splitting.draws)
        if splitting.level == Level.WHOLE and not layout.splits_calls:
            return dataclasses.replace(splitting, collation="none")
        return splitting

    def _is_new(self, known: _Known, each: Pass) -> bool:
        if not each.sizes <= known.sizes and known.size_checks < _MOST_BLOCK_SIZES:
            known.size_checks += 1
            known.sizes |= each.sizes
            return True
        if len(known.paths) > _MOST_PATHS or self._layout.runs_parts:
            return not each.path <= frozenset().union(*known.paths)
        return each.path not in known.paths

    def _recheck(self, phase: Phase, terms: Terms, loss: LossFunction, known: _Known, each: Pass) -> None:
        """On this rank alone. The others hear of it only if something must change."""
        old = known.splitting
        for _ in range(1 if self._layout.captures else _MOST_REPLAYS):
            finding = self._find(phase, terms.batch, loss, old.level, old.reason, each, known)
            if finding is None or finding.samples < 2 or not finding.is_final:
                return
            new = finding.splitting
            if not old.covers(new):
                known.witness = each
                raise Replan(UnsafeSplit(new.level, new.reason))
            known.paths |= {*finding.paths}
            if old.level >= Level.CALLS or each.path <= frozenset().union(*known.paths):
                break
        known.paths.add(each.path)

    def _fails_for_the_cut(self, phase: Phase, terms: Terms, loss: LossFunction) -> bool:
        """Whether the loss that has just raised does so for a part of the batch only."""
        assert terms.latest
        if terms.splitting.level >= Level.CALLS or self._context.splits_always or self._steps_apart:
            return False
        with self._checking(phase, loss, 2, witness=terms.latest) as check, contextlib.suppress(Exception):
            check.trials.room_bytes = 0
            whole = terms.batch.using("none")
            samples = terms.latest.samples
            return check.fails(terms.batch.holding(samples), samples) and not check.fails(whole, whole.held)
        return False

    def _tell(self, splitting: Splitting, batch: Batch, peers: Group) -> None:
        limit = self._context.limit.chosen(batch)
        costs = peers.size > 1 or (limit or math.inf) < batch.samples
        if splitting.level < Level.WHOLE or not costs or batch.samples < 2 or self._has_spoken:
            return
        self._has_spoken = True
        how = "it runs as one microbatch on one replica" if self._layout.captures else "one rank computes all of it"
        cost = f"which may take {peers.size} times as long" if peers.size > 1 else "whatever microbatch_size says"
        fix = "Combine samples only by sums and means, or outside the model, with rows first in its inputs and outputs"
        if splitting.takes_statistics or not self._layout.splits_calls:
            fix = "The layouts data and sharded may split more of it"
        if peers.rank == 0:
            warnings.warn(
                f"The batch is not split, since {splitting.reason}. The result is exact, but {how}, {cost}. {fix}; "
                "or pass split='always' to split it regardless, as DDP does.",
                stacklevel=8,
            )


def _least_level(before: _Known | None, demand: UnsafeSplit | None, revisions: int) -> tuple[Level, str]:
    """A loss is never split finer than it was before. One that keeps changing is split coarser."""
    floors: list[tuple[int, str]] = [(demand.level, demand.reason)] if demand else [(Level.COUNTS, "")]
    if before and not before.unshown:
        floors.append((before.splitting.level, before.splitting.reason))
    if demand and revisions > 4 * _MOST_REVISIONS:
        raise Error(f"The loss keeps doing what no check has seen: {demand.reason}. Use layout='data' on one rank.")
    if revisions >= _MOST_REVISIONS:
        floors.append((min(Level.TOTALS + revisions // _MOST_REVISIONS, Level.WHOLE), "the loss keeps changing"))
    level, reason = max(floors, key=lambda floor: floor[0])
    return Level(level), reason


def _code_of(loss: Any) -> Hashable:
    """The same for a lambda that is made anew in each step."""
    while isinstance(loss, functools.partial):
        loss = loss.func
    code: Hashable = getattr(loss, "__code__", None) or id(type(loss))
    return code


def _form_of(batch: Batch) -> object:
    """What the check has relied on in what a user's collate made. Under `own`, no rank may pad otherwise."""
    parts = [
        read_batch(loaded) for loaded in batch.loaded if not loaded.items.are_stacked and batch.collation != "apart"
    ]
    return [(part.shapes, part.uncut) if batch.collation == "own" else part.form for part in parts]
