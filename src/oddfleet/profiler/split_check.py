"""The split check: how far may this loss's batches be split? It runs on one rank, alone, and leaves no trace.

One trial follows the samples through the operators. It proves that they meet only in sums and means, and shows what the
loss makes of those. That gives a few ways to weight the parts of a batch. The first is taken under which a few samples
give the same loss, metrics, gradient and buffers in two parts as in one, with the noise held still. The comparison
covers what has no rule, and whatever follows a sample's place or the batch's length. The proof covers what these
samples' values happen to hide.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import CPU, is_out_of_memory
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, Replan
from oddfleet.config.profile import BufferRule
from oddfleet.data.batch import Batch, Collation, read_batch
from oddfleet.data.join import detached, join_parts, padding_of
from oddfleet.data.modes import eval_mode, with_forwards
from oddfleet.data.splitting import SAMPLES, CallForm, Level, Site, Splitting
from oddfleet.data.terms import IMBALANCE, Pass, Terms
from oddfleet.data.trees import leaves, map_leaves
from oddfleet.layouts.data.calls import Call, SplitCalls, called, is_cache
from oddfleet.profiler.dependencies import LOOSE, OF_SITES
from oddfleet.profiler.trials import (
    BUFFER,
    Inspector,
    Trial,
    Trials,
    are_close,
    difference,
    gradients_differ,
    name_rows,
)
from oddfleet.state.buffers import Snapshot, buffer_slots

CHECKED_SAMPLES = 5  # Two unequal parts, so that a sum can't pass for a mean.
_MOST_TOTALS = 4096  # Elements of the sums that a first pass sends.
_LEAST_VOCABULARY = 256
_WORK_OVER_OUTPUT = 8  # A call inside the model is worth a gather if it makes so many times the bytes that it returns,
_LEAST_WORK = 0.3  # and all split calls together must make this part of the loss's bytes.


class Unsafe(Exception):
    """Its message says why, as a clause."""


class Uncuttable(Unsafe):
    """The loss fails on a part of the batch."""


class Finding(NamedTuple):
    splitting: Splitting
    samples: int
    """The most that were tried."""
    paths: Sequence[frozenset[Hashable]] = ()
    """Those that were checked."""
    is_final: bool = True
    """False if these samples could show nothing, as where the loss is NaN."""
    has_whole_calls: bool = False
    """Whether splitting only the model's calls was tried as a precaution, and they can't be split."""


@dataclass
class SplitCheck:
    trials: Trials
    alone: Group
    most_samples: int
    may_split_calls: bool
    is_forced: bool
    """Whether the samples are split whatever comes of it, so that only their weights are to be found."""
    is_cautious: bool
    """Whether only the calls are split where Python reads the samples, though the comparison shows no harm."""
    has_stand_ins: bool
    witness: Pass | None = None
    """A real pass to follow, in place of the first samples."""

    def __call__(self, batch: Batch, level: Level, reason: str) -> Finding:
        """The finest safe splitting from `level` on, which has that reason."""
        self._paths: list[frozenset[Hashable]] = []
        self._is_final = True
        self._has_whole_calls = False
        self.plain: Splitting | None = None
        """The parts weighted by one count, whether or not that is right."""
        splitting = None
        for collation in self._collations(batch) if level <= Level.TOTALS else ():
            try:
                splitting = self._by_samples(batch.using(collation), level)
                break
            except Unsafe as unsafe:
                reason = reason if collation == "apart" and batch.shapes and reason else str(unsafe)
                if not isinstance(unsafe, Uncuttable) and not batch.uncut:
                    break
        if splitting is None and self.is_forced and self.plain:
            splitting = dataclasses.replace(self.plain, reason=reason)
        splitting = splitting or self._coarser(batch.using("whole"), level, reason)
        return Finding(splitting, self.most_samples, self._paths, self._is_final, self._has_whole_calls)

    def fails(self, batch: Batch, samples: range) -> bool:
        try:
            self._run(batch, samples, generators=self.witness and self.witness.generators)
        except Uncuttable:
            return True
        return False

    def _collations(self, batch: Batch) -> list[Collation]:
        if all(loaded.items.are_stacked for loaded in batch.loaded):
            return ["own"]
        if batch.collation == "apart":
            return ["apart"]
        if self.witness and batch.collation == "own":  # Its shapes are still those for which that was shown.
            return ["own"]
        whole = batch.using("whole")
        if not whole.shapes:
            return ["apart"]
        return ["own" if batch.collation == "own" and _collates_apart(whole) else "whole", "apart"]

    # Splitting everything.

    def _by_samples(self, batch: Batch, level: Level) -> Splitting:
        few = self._few(batch)
        if batch.collation == "apart" and not self.witness:
            batch = batch.extremes_first()
        followed_samples = self.witness.samples if self.witness and len(self.witness.samples) > len(few) else few
        batch = batch.holding(range(few.start, max(few.stop, followed_samples.stop)))
        followed = self._follow(batch, followed_samples)
        inspector = followed.inspector
        assert inspector
        base = self._described(followed, batch, batch.collation)
        candidates = list(self._candidates(batch, followed, base, level))
        self.plain = self.plain or candidates[0]
        candidates = candidates[1:]
        if not batch.holds_microbatches:
            _require_apart(followed)
        self._require_no_effects(followed)
        if len(few) < 2 or followed.is_cut_short:
            return dataclasses.replace(self.plain if len(few) < 2 else base, is_proven=False)

        doubts = [
            tag.about for tags in (*followed.tags.values(), inspector.read) for tag in tags if tag.kind == "doubtful"
        ]
        is_loose = any(LOOSE in tags for what, tags in followed.tags.items() if what == "the loss")
        is_proven = not (doubts or is_loose or inspector.is_compiled or batch.collation == "apart")
        # Python may do anything with what it reads. If only the model's calls are split, that can't go wrong.
        in_the_loss = [place.text for place in doubts if not place.is_in_model]
        if batch.has_lists and batch.collation != "apart" and self._seeing_length:
            in_the_loss.append("a division by a number of Python's")
        if in_the_loss and followed.outcome and self.is_cautious and not batch.holds_microbatches:
            with contextlib.suppress(Unsafe):
                return self._by_calls(batch.using("whole"), f"{in_the_loss[0]} can't be followed", may_descend=False)
            self._has_whole_calls = True

        is_reusable = followed_samples == few and not followed.draws
        problem = None
        # numpy's numbers can't be held still, but a model draws none in eval mode.
        for quiet in ([], [self.trials.objective.model])[: 1 + followed.has_loose_noise]:
            with eval_mode(quiet):
                self.trials.wholes = self.trials.wholes if is_reusable else None
                whole = followed if is_reusable else self._run(batch, few, scale=1)
                for candidate in candidates:
                    try:
                        rules = self._compare(batch, whole, followed, candidate)
                    except Unsafe as unsafe:
                        problem = problem or unsafe
                        continue
                    is_finite = whole.outcome is None or math.isfinite(whole.outcome.mean)
                    self._is_final = is_finite or is_proven
                    return dataclasses.replace(
                        candidate, buffer_rules=rules, is_proven=is_proven and is_finite and not quiet
                    )
        raise problem or Unsafe(self._obstacle)

    def _require_no_effects(self, followed: Trial) -> None:
        if followed.misplaced:
            raise Unsafe(f"{followed.misplaced[0]} follows the samples, but is no sum or mean and has no row for each")
        if followed.effects.written:
            raise Unsafe("the loss changes a parameter, or a tensor outside the model")
        if followed.draws and self.trials.phase != "training":
            raise Unsafe(f"the {self.trials.phase} draws random numbers, which must be those of one process")
        if followed.seeds:
            raise Unsafe("the loss draws from a seeded generator, which would give each rank the same numbers")

    def _candidates(self, batch: Batch, followed: Trial, base: Splitting, level: Level) -> Iterator[Splitting]:
        """First the plain one, and then those that may be right, from the cheapest on."""
        inspector = followed.inspector
        assert inspector
        facts = inspector.sites
        of_outcome = {tag for what, tags in followed.tags.items() if not what.startswith(BUFFER) for tag in tags}
        every = {tag for tags in (*followed.tags.values(), inspector.read) for tag in tags}

        def sites(kind: str, among: Any = every) -> set[Site]:
            return {tag.about for tag in among if tag.kind == kind}

        def in_order(some: set[Site]) -> list[Site]:
            return [site for site in facts if site in some]

        def is_hidden(some: set[Site]) -> bool:
            return any(facts[site].is_hidden or inspector.is_compiled for site in some)

        used = {tag.about for tag in every if tag.kind in OF_SITES}
        fractions = sites("numerator") | sites("divisor")
        all_sums = {site for site in used if facts[site].kind == "sum"}
        read_sums = sites("term", inspector.read) & all_sums - fractions
        divided = set() if batch.holds_microbatches else sites("term") & all_sums
        self._seeing_length = self._divided_by_length(batch, followed, divided)
        sums = sites("term", of_outcome) & all_sums - self._seeing_length - read_sums
        counted = {site for site in used if facts[site].is_counted} | sites("divisor")
        bent = sites("bent")
        if inspector.dependencies.has_inexact_count and not followed.returns_count:
            bent |= fractions
        if followed.outcome is None or batch.holds_microbatches:  # Whose sums and means are their own.
            yield from (base, base)
            return
        if followed.returns_count and len(counted) == 1 and is_hidden(counted):  # Its count stands for that.
            counted = set()

        lead = [] if is_hidden(counted) else in_order(counted)[:1]
        is_sum = bool(sums) and sites("term", followed.tags["the loss"]) <= sums and not counted
        base = dataclasses.replace(base, counts=dict.fromkeys(lead, 1.0), is_sum=is_sum)
        yield dataclasses.replace(
            base, sums=frozenset(() if is_hidden(sums) else sums), counts={} if followed.returns_count else base.counts
        )

        checked = in_order(counted) + in_order({site for site in read_sums - counted if facts[site].elements == 1})
        by_samples = (sites("term") - counted) or any(
            what.startswith(BUFFER) and tags for what, tags in followed.tags.items()
        )
        counts = {site: facts[site].terms for site in checked}
        if (checked and by_samples) or (sums and followed.returns_count):
            samples = {SAMPLES: float(len(followed.samples))}
            counts = counts | samples if counted else samples | counts
        weight = followed.outcome.weight if followed.returns_count else next(iter(counts.values()), 1)
        ratios = {site: count / weight if weight else 1.0 for site, count in counts.items()}
        if level == Level.COUNTS and not bent and not is_hidden(sums | set(checked)):
            yield dataclasses.replace(base, counts=ratios, sums=frozenset(sums))

        needed = counted | fractions | bent
        self._obstacle = "the loss takes a sum or a mean over samples where a step can't weight it"
        if needed:
            self._obstacle = (
                f"{facts[in_order(needed)[0]].place.text} has a count of its own, where a step can't read it"
            )
        if self.is_forced and sites("bent", followed.tags["the loss"]):
            return
        options = [(needed | read_sums, sums), (used - self._seeing_length, set()), (used, set()), (needed, set())]
        for totals, scaled in dict.fromkeys((tuple(in_order(a)), frozenset(b - a)) for a, b in options):
            if not is_hidden({*totals, *scaled}) and sum(facts[site].elements for site in totals) <= _MOST_TOTALS:
                is_plain = not totals and not lead and not followed.returns_count
                yield dataclasses.replace(
                    base, level=Level.COUNTS if is_plain else Level.TOTALS, totals=totals, sums=scaled
                )

    def _divided_by_length(self, batch: Batch, followed: Trial, sums: set[Site]) -> set[Site]:
        """Those sums that meet other numbers of Python's when there are fewer samples."""
        if not sums or len(followed.samples) < 2:
            return set(sums)
        wholes = self.trials.wholes
        fewer = self._run(
            batch, followed.samples[: len(followed.samples) // 2], follow=True, generators=self._generators
        )
        self.trials.wholes = wholes
        assert followed.inspector
        assert fewer.inspector
        ours, theirs = (trial.dependencies.factors for trial in (followed.inspector, fewer.inspector))
        return {site for site in sums if ours[site] != theirs[site]}

    def _compare(self, batch: Batch, whole: Trial, followed: Trial, candidate: Splitting) -> dict[str, BufferRule]:
        """Raises unless the parts add up. Returns how their changes to buffers do."""
        objective = self.trials.objective
        samples = whole.samples
        middle = (len(samples) - 1) // 2 or 1
        parts = samples[:middle], samples[middle:]
        terms = Terms(candidate, self.trials.outline, batch, objective.device)
        terms.samples = len(samples)
        if candidate.level == Level.TOTALS:
            with terms.used_for("first pass"):
                outcomes = [self._run(batch, part, weighting=terms).outcome for part in parts]
            sums = [[float(x) * each.weight for x in each.metrics.values()] for each in outcomes if each]
            terms.totals = torch.tensor(sums, dtype=torch.float64).sum(0)
        trials = [self._run(batch, part, weighting=terms, scale=self.trials.other_scale) for part in parts]
        self._paths += [each.path for each in terms.passes]
        if any(trial.outcome and trial.outcome.metrics.get(IMBALANCE) for trial in trials):
            raise Unsafe("the terms of the loss have different counts")
        tolerance = self.trials.tolerance
        if problem := difference(whole, trials, tolerance):
            raise Unsafe(problem)
        if whole.by_rows is not None:
            self._require_same_rows(whole, trials)
        names = {what.removeprefix(BUFFER) for what, tags in followed.tags.items() if what.startswith(BUFFER) and tags}
        names |= {name for trial in (whole, *trials) for name in trial.changes}
        return {name: self._rule(name, whole, trials, followed, candidate) for name in sorted(names)}

    def _require_same_rows(self, whole: Trial, parts: Sequence[Trial]) -> None:
        objective = self.trials.objective
        results = [(len(part.samples), part.by_rows) for part in parts]
        try:
            joined = join_parts(self.alone, "result", results, padding_of(objective.model))
        except Error as error:
            raise Unsafe(str(error).partition(". ")[0]) from None
        if not are_close(whole.by_rows, joined, 10 * self.trials.tolerance):
            raise Unsafe(f"{len(whole.samples)} samples give other results than their parts do")

    def _rule(
        self, name: str, whole: Trial, parts: Sequence[Trial], followed: Trial, candidate: Splitting
    ) -> BufferRule:
        assert followed.inspector
        local = {tag.about for tag in followed.tags.get(f"{BUFFER}{name}", ()) if tag.kind == "term"}
        local -= {*candidate.totals, *candidate.sums, *self._seeing_length}
        rules: dict[BufferRule, list[float]] = {
            "mean": [len(part.samples) / len(whole.samples) for part in parts],
            "sum": [1] * len(parts),
        }
        adds_up = any(followed.inspector.sites[site].kind == "sum" for site in local)  # For where both rules fit.
        wanted = whole.changes.get(name, torch.zeros(()))
        tolerance = max(self.trials.tolerance, 1e-3)
        for rule, weights in sorted(rules.items(), reverse=adds_up):
            got = sum(part.changes.get(name, 0) * weight for part, weight in zip(parts, weights, strict=True))
            # A change is known no better than the buffer's own rounding, which may be far larger than it.
            if not (got - wanted).abs().max() > tolerance * wanted.abs().max() + 1e-6:
                return rule
        raise Unsafe(f"the buffer {name} follows the samples in a way that is no sum or mean")

    # Splitting less.

    def _coarser(self, batch: Batch, level: Level, reason: str) -> Splitting:
        if level <= Level.CALLS:
            with contextlib.suppress(Unsafe):
                return self._by_calls(batch, reason, may_descend=True)
        try:
            batch, followed = self._follow_any(batch)
        except Unsafe:
            if not self.has_stand_ins:  # It fails on the whole batch too, as it would in one process.
                raise self.error from None
            return Splitting(Level.WHOLE, reason, "none", is_watched=False)
        described = self._described(followed, batch, batch.collation)
        needs_true_scale = self._needs_true_scale(batch, followed)
        return dataclasses.replace(described, level=Level.WHOLE, reason=reason, needs_true_scale=needs_true_scale)

    def _needs_true_scale(self, batch: Batch, followed: Trial) -> bool:
        """Whether backward isn't linear in the gradient that it starts from."""
        if followed.gradients is None or followed.has_loose_noise:
            return False
        plain, scaled = (self._run(batch, followed.samples, scale=scale) for scale in (1, self.trials.other_scale))
        return gradients_differ(plain, [scaled], self.trials.tolerance)

    def _follow_any(self, batch: Batch) -> tuple[Batch, Trial]:
        """On an even number of samples, as pairs need, or else on the whole batch."""
        if batch.shapes and batch.collation != "none":
            with contextlib.suppress(Uncuttable):
                return batch, self._follow(batch, range(min(4, batch.samples)))
        batch = batch.using("none")
        return batch, self._follow(batch, batch.held)

    def _by_calls(self, batch: Batch, reason: str, *, may_descend: bool) -> Splitting:
        if not self.may_split_calls:
            raise Unsafe(reason)
        recorder = _CallRecorder(self.trials)
        with recorder.installed():
            batch, followed = self._follow_any(batch)
        if (
            set(followed.shared) - {"BatchNorm"}
            or followed.is_cut_short
            or (followed.draws and self.trials.phase != "training")
        ):
            raise Unsafe(reason)
        if followed.takes_gradients:  # Each rank has only a part of those.
            raise Unsafe(reason)
        chosen: list[_Recorded] = []
        refused: set[tuple[nn.Module, CallForm]] = set()
        waiting = recorder.outermost()
        while waiting:
            each = waiting.pop(0)
            if self._is_splittable(each, is_outermost=each.depth == 0):
                chosen.append(each)
                continue
            refused |= {(each.module, each.call.form)} if each.call else set()
            if not may_descend:
                raise Unsafe(reason)
            waiting += each.inner
        chosen = [each for each in chosen if each.call and (each.module, each.call.form) not in refused]
        is_worth_it = sum(each.made_bytes for each in chosen) >= _LEAST_WORK * sum(
            x.made_bytes for x in recorder.outermost()
        )
        if not chosen or not is_worth_it or self._needs_true_scale(batch, followed):
            raise Unsafe(reason)
        calls = {
            each.module: frozenset(x.call.form for x in chosen if x.call and x.module is each.module) for each in chosen
        }

        def split(loss: Callable[[], Any], _: range) -> Any:
            with SplitCalls(calls, self.alone, [1], 2, lambda *_: contextlib.nullcontext(), 0).installed():
                return loss()

        # A hook may pass on what happens inside a call, and a row's result may follow its place.
        self.trials.wholes = []
        for quiet in ([], [self.trials.objective.model])[: 1 + followed.has_loose_noise]:
            with eval_mode(quiet):
                whole, parts = (self._run(batch, followed.samples, weighting=how, scale=1) for how in (None, split))
            tolerance = self.trials.tolerance
            if not difference(whole, [parts], tolerance) and are_close(whole.by_rows, parts.by_rows, 10 * tolerance):
                described = self._described(followed, batch, batch.collation)
                return dataclasses.replace(described, level=Level.CALLS, reason=reason, calls=calls)
        raise Unsafe(reason)

    def _is_splittable(self, recorded: "_Recorded", *, is_outermost: bool) -> bool:
        call = recorded.call
        if call is None or call.rows < 2 or recorded.gathers:
            return False
        if not is_outermost and recorded.made_bytes < _WORK_OVER_OUTPUT * recorded.output_bytes:
            return False
        model = self.trials.objective.model
        rows = range(min(4, max(2, call.rows - 1)))
        trial = Trial(rows, inspector=Inspector(self.trials.outline, model))
        assert trial.inspector
        dependencies = trial.inspector.dependencies
        try:
            with self._catching(), self.trials.isolated(trial) as sandbox, self.trials.objective.autocast():
                before = Snapshot(buffer_slots(recorded.module))
                tree = map_leaves(lambda _, x: x.clone() if isinstance(x, Tensor) else x, call.take(rows))
                name_rows(dependencies, tree, "", call.form[0])
                output = called(recorded.module.forward, tree)
                sandbox.end_forward()
                buffers = [slot.tensor for slot in buffer_slots(recorded.module) if not slot.of_batch_norm]
                follows = any(dependencies.tags(buffer) for buffer in buffers if buffer is not None)
                has_traces = follows or before.changes() or sandbox.changed_attributes()
        except Unsafe:
            return False
        vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}

        def can_be_gathered(leaf: Any) -> bool:
            if not isinstance(leaf, Tensor):
                return leaf is None or is_cache(leaf)
            are_logits = leaf.dim() > 2 and leaf.shape[-1] >= _LEAST_VOCABULARY and leaf.shape[-1] in vocabularies
            is_mixed = any(tag.kind == "mixed" for tag in dependencies.tags(leaf))
            return (
                leaf.shape[:1] == (len(rows),)
                and dependencies.is_by_rows(leaf, len(rows))
                and not (are_logits or is_mixed)
            )

        is_clean = not (has_traces or trial.seeds or trial.effects.written)
        return is_clean and all(can_be_gathered(leaf) for _, leaf in leaves(output, ""))

    # Trials.

    @property
    def _generators(self) -> dict[str, Any] | None:
        return self.witness and self.witness.generators

    def _few(self, batch: Batch) -> range:
        count = min(self.most_samples, batch.samples)
        first = min(self.witness.samples.start, batch.samples - count) if self.witness else 0
        return range(first, first + count)

    def _follow(self, batch: Batch, samples: range) -> Trial:
        self.trials.wholes = None
        scale = 1 if len(samples) <= CHECKED_SAMPLES or batch.collation == "none" else None
        followed = self._run(batch, samples, follow=True, generators=self._generators, scale=scale)
        assert followed.inspector
        self._paths.append(frozenset(followed.inspector.path))
        return followed

    def _described(self, followed: Trial, batch: Batch, collation: Collation) -> Splitting:
        """With what holds at any level."""
        assert followed.inspector
        counters = []
        if followed.numbers:  # A cache's size changes only once.
            again = self._run(batch, followed.samples, repeats=2).numbers
            holders = {id(holder): holder for holder in followed.effects.holders}
            counters = [
                (holders[key], name) for (key, name), x in followed.numbers.items() if again.get((key, name)) != x
            ]
        return Splitting(
            collation=collation,
            effects=dataclasses.replace(followed.effects, counters=counters),
            draws=followed.draws,
            tolerance=self.trials.tolerance,
            takes_statistics=bool(followed.shared),
            is_watched=not (followed.inspector.is_compiled or followed.is_cut_short),
        )

    def _run(self, batch: Batch, samples: range, **how: Any) -> Trial:
        with self._catching():
            return self.trials.run(batch, samples, **how)

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        try:
            yield
        except Replan as replan:
            raise Unsafe(getattr(replan.cause, "reason", str(replan.cause))) from None
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.error = error
            cause = (str(error).strip().splitlines() or [""])[0].rstrip(".")
            raise Uncuttable(f"on some of the samples the loss raises {type(error).__name__}: {cause}") from None


def _require_apart(followed: Trial) -> None:
    for what, tags in followed.tags.items():
        if mixed := sorted(tag.about.text for tag in tags if tag.kind == "mixed"):
            raise Unsafe(f"{mixed[0]} brings different samples together, and {what} follows that")


def _collates_apart(whole: Batch) -> bool:
    """Whether a few samples are collated just as they are in the whole batch: not padded to it, mixed or sorted."""
    for loaded in whole.loaded:
        alone = read_batch(loaded)
        for part in (range(1), range(whole.samples // 2, whole.samples)):
            data, held = loaded.items.holding(part)
            if alone.uncut or held != part or not are_close(alone.take(part, CPU, copy=False), data, 0):
                return False
    return whole.samples > 2


@dataclass
class _Recorded:
    """A call of one of the model's modules."""

    module: nn.Module
    call: Call | None
    depth: int
    made_bytes: int = 0
    output_bytes: int = 0
    gathers: int = 0
    inner: list["_Recorded"] = field(default_factory=list)


class _CallRecorder:
    """Of the modules with parameters, but for repeated blocks, which would need a gather each."""

    def __init__(self, trials: Trials) -> None:
        self._trials = trials
        self._calls: list[_Recorded] = []
        self._open: list[_Recorded] = []
        self._sandbox: object = None

    def installed(self) -> contextlib.AbstractContextManager[None]:
        model = self._trials.objective.model
        blocks = self._trials.outline.blocks
        compiled = [block for block in blocks if hasattr(block, torch_compat.COMPILED_CHILD)]
        inside = {inner for block in blocks for inner in block.modules()} - {*compiled[: len(blocks) == 1]}
        modules = [m for m in model.modules() if m not in inside and next(m.parameters(), None) is not None]
        return with_forwards({module: functools.partial(self._call, module, module.forward) for module in modules})

    def outermost(self) -> list[_Recorded]:
        """Of the latest trial."""
        return list(self._calls)

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        trials = self._trials
        sandbox = trials.sandbox
        assert sandbox
        if sandbox is not self._sandbox:
            self._sandbox = sandbox
            self._calls = []
        recorded = _Recorded(
            module, Call.of(*detached((args, kwargs))), len(self._open), -sandbox.made_bytes, gathers=-trials.gathers
        )
        if not torch_compat.in_backward():
            (self._open[-1].inner if self._open else self._calls).append(recorded)
        self._open.append(recorded)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._open.pop()
        recorded.made_bytes += sandbox.made_bytes
        recorded.gathers += trials.gathers
        recorded.output_bytes = sum(leaf.nbytes for _, leaf in leaves(output, "") if isinstance(leaf, Tensor))
        return output
