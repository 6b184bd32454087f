"""Trials of the user's loss on a few samples: one that follows the samples through it, and others to compare."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from oddfleet import torch_compat
from oddfleet.config.errors import Phase
from oddfleet.data.batch import Batch
from oddfleet.data.coupling import shared_by, whole_batch_from
from oddfleet.data.join import detached
from oddfleet.data.loss import (
    HALF_TOLERANCE,
    Objective,
    Outcome,
    as_loss,
    backward,
    checked,
    graph_nodes,
    tolerance_of,
    weighted_by,
)
from oddfleet.data.modes import generator_states, local_forward, private_generators, with_forwards
from oddfleet.data.splitting import SideEffects, Site
from oddfleet.data.terms import UNCHECKED, ModelOutline, Reduction, Watch
from oddfleet.data.trees import leaves
from oddfleet.layouts.data.batch_norm import in_place_of_batch_norm, uses_batch
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.profiler.dependencies import LOOSE, OF_SITES, RAGGED, Dependencies, Tag
from oddfleet.profiler.sandbox import Sandbox
from oddfleet.state.buffers import Snapshot, buffer_slots
from oddfleet.torch_compat import BatchNorm

_READING = {"item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__", "__format__"}
_MOST_CALLS = 4  # Of one module in a prediction. More is a loop such as `generate`, which may go on for long.


class Place(NamedTuple):
    text: str
    is_in_model: bool


class SiteFacts(NamedTuple):
    place: Place
    kind: str
    is_counted: bool
    """Whether it is a mean whose count doesn't follow from the number of samples."""
    terms: float
    elements: int
    is_hidden: bool
    """Whether it lies where a step doesn't watch."""


class Inspector(Watch):
    """Tells `Dependencies` which calls are sums over samples, and notes what Python reads."""

    def __init__(self, outline: ModelOutline, model: nn.Module) -> None:
        super().__init__(outline)
        self.dependencies = Dependencies()
        self.sites: dict[Site, SiteFacts] = {}
        self.read: set[Tag] = set()
        """Of the values that Python has read, which the loss may return in any form."""
        self.is_compiled = False
        self._modules = {id(module) for module in model.modules()}
        self._latest: tuple[FrameType, Any] | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Afterwards it holds no frame of the loss, which would keep its tensors until the next garbage collection."""
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_latest", None)
            undo.callback(setattr, self.dependencies, "place", self.dependencies.place)
            self.dependencies.place = self._place
            with self.dependencies:
                yield

    def stepping_aside(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def call(self, frame: FrameType, site: Site | None, reduction: Reduction | None, run: Any) -> Any:
        self._latest = frame, run.func
        is_hidden = site is None
        if not self.in_blocks and any(map(torch_compat.is_compiled_frame, _callers(frame))):
            self.is_compiled = True
        result = run()
        if getattr(run.func, "__name__", "") in _READING and run.args and isinstance(run.args[0], Tensor):
            self._note_reading(run.args[0], run.func.__name__)
        if reduction:
            self._note_reduction(site or (-1, len(self.sites)), is_hidden, reduction, result)
        return result

    def _note_reduction(self, site: Site, is_hidden: bool, reduction: Reduction, result: Tensor) -> None:
        dependencies = self.dependencies
        inputs = [x for x in (*reduction.args, *reduction.kwargs.values()) if isinstance(x, Tensor)]
        before = set[Tag]().union(*map(dependencies.tags, inputs))
        if any(tag.kind in ("mixed", *OF_SITES) for tag in before):
            return
        has_mixed = any(tag.kind == "mixed" for tag in dependencies.tags(result))
        if has_mixed or (LOOSE in before and result.numel() == 1):
            is_counted = reduction.kind == "weighted mean" or (reduction.kind == "mean" and RAGGED in before)
            terms = float(torch.as_tensor(reduction.terms(result)).real.sum())
            self.sites[site] = SiteFacts(self._place(), reduction.kind, is_counted, terms, result.numel(), is_hidden)
            dependencies.retag(result, before - {LOOSE, RAGGED} | {Tag("term", site)})
            if reduction.kind == "sum":
                dependencies.sums[site] = result.detach().clone()

    def _note_reading(self, tensor: Tensor, how: str) -> None:
        tags = self.dependencies.tags(tensor)
        if not (tags or self.dependencies.has_owners(tensor)):
            return
        place = self._place()
        # A model's own branches only choose its path, and a new path is checked again.
        if how == "__bool__" and place.is_in_model:
            return
        sites = {tag.about for tag in tags if tag.kind in OF_SITES}
        self.read |= {Tag("term", site) for site in sites}
        are_means = all(
            tag.kind in ("numerator", "divisor") or self.sites[tag.about].kind != "sum"
            for tag in tags
            if tag.kind in OF_SITES
        )
        if not sites or not are_means or any(tag.kind == "mixed" for tag in tags):
            self.read.add(Tag("doubtful", place))

    def _place(self) -> Place:
        frame, function = self._latest or (sys._getframe(), None)
        name = getattr(function, "__name__", "an operator").strip("_")
        called = (
            each.f_locals.get("self") for each in _callers(sys._getframe()) if each.f_code.co_name == "_call_impl"
        )
        is_in_model = any(id(module) in self._modules or _is_a_network(module) for module in called)
        return Place(f"`{name}` at line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}", is_in_model)


def _is_a_network(module: Any) -> bool:
    """As a teacher or a reference model is, unlike a criterion."""
    return isinstance(module, nn.Module) and any(isinstance(inner, nn.ModuleList) for inner in module.modules())


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


@dataclass
class Trial:
    samples: range
    outcome: Outcome | None = None
    returns_count: bool = False
    by_rows: Any = None
    """The carry, or the prediction."""
    gradients: dict[int, tuple[float, float]] | None = None
    changes: dict[str, Tensor] = field(default_factory=dict)
    """Of buffers."""
    numbers: dict[tuple[int, str], float] = field(default_factory=dict)
    """The attributes that it has changed."""
    effects: SideEffects = field(default_factory=SideEffects)
    draws: bool = False
    has_loose_noise: bool = False
    seeds: bool = False
    takes_gradients: bool = False
    shared: list[str] = field(default_factory=list)
    """What has asked for statistics of the whole batch."""
    is_cut_short: bool = False
    # Only where the samples were followed:
    inspector: Inspector | None = None
    tags: dict[str, frozenset[Tag]] = field(default_factory=dict)
    """Of each result: the loss, a metric, a buffer and so on."""
    misplaced: list[str] = field(default_factory=list)
    """The results that hold samples, but not a row for each."""


class _Enough(Exception):
    pass


class Trials:
    """Of one loss. What it takes from the whole batch on purpose, as BatchNorm does, is held constant."""

    def __init__(self, objective: Objective, outline: ModelOutline, phase: Phase, room_bytes: float) -> None:
        self.objective = dataclasses.replace(objective, contexts=[GlobalBalanceLoss(objective.model)])
        self.outline = outline
        self.phase = phase
        self.room_bytes = room_bytes
        self.wholes: list[Tensor] | None = None
        """What `all_rows` and `over_ranks` give. If None, the next trial sets it."""
        self.tolerance = tolerance_of(objective)
        """It grows if a trial computes in 16 bits."""
        self.only_the_loss = False
        """Under a local sync, each replica has metrics and buffers of its own in any case."""
        self.gathers = 0
        self.sandbox: Sandbox | None = None
        self._statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        with private_generators(0, objective.device):
            self._generators = generator_states(objective.device)

    def run(
        self,
        batch: Batch,
        samples: range,
        *,
        weighting: Callable[[Callable[[], Any], range], Any] | None = None,
        follow: bool = False,
        generators: dict[str, Any] | None = None,
        scale: float | None = None,
        repeats: int = 1,
    ) -> Trial:
        """To `follow` the samples, it draws real noise. With a `scale` it takes so many times the gradient."""
        trial = Trial(samples, inspector=Inspector(self.outline, self.objective.model) if follow else None)
        inspector = trial.inspector

        def inspected(loss: Callable[[], Any], _: range) -> Any:
            assert inspector
            with inspector.watching():
                return loss()

        with self.isolated(trial, generators) as sandbox, weighted_by(inspected if follow else weighting):
            before = Snapshot(buffer_slots(self.objective.model))
            try:
                for _ in range(repeats):
                    tree = batch.take(samples, self.objective.device)
                    if inspector:
                        _name_owners(inspector.dependencies, batch, tree, len(samples))
                    answer = self.objective.answer(tree, samples)
            except _Enough as enough:
                trial.is_cut_short = True
                trial.tags["a call"] = enough.args[0]
                answer = None
            sandbox.end_forward()
            if self.phase != "prediction":
                trial.outcome = checked(answer, len(samples))
                trial.returns_count = as_loss(answer).count is not None
            trial.by_rows = trial.outcome.carry if trial.outcome else answer
            attributes = sandbox.changed_attributes()
            if inspector:
                inspector.dependencies.is_on = False
                self._read_tags(trial, inspector.dependencies, attributes)
            if trial.outcome and scale and sandbox.has_graph and torch.is_grad_enabled():
                backward(trial.outcome.mean, scale if trial.outcome.weight else 0)
                trial.gradients = {key: (x / scale, norm / scale) for key, (x, norm) in sandbox.gradients.items()}
            with torch_compat.without_dispatch_modes():
                trial.outcome = trial.outcome and trial.outcome._replace(mean=trial.outcome.mean.detach(), carry=None)
                trial.by_rows = detached(trial.by_rows)
                trial.changes = before.changes()
            if self.only_the_loss and trial.outcome:
                if not weighting:  # Whose own figures travel as metrics.
                    trial.outcome = trial.outcome._replace(metrics={})
                trial.tags = {"the loss": trial.tags["the loss"]} if follow else {}
                trial.changes = {}
                trial.misplaced = [what for what in trial.misplaced if what == "the loss"]
            trial.numbers = {key: value for key, value in attributes.items() if not isinstance(value, Tensor)}
        return trial

    @property
    def other_scale(self) -> float:
        """A step scales gradients in its own way, which a hook that clips an activation's would notice."""
        return 256 if self.tolerance < HALF_TOLERANCE else 0.25  # float16 must not overflow.

    @contextlib.contextmanager
    def isolated(self, trial: Trial, generators: dict[str, Any] | None = None) -> Iterator[Sandbox]:
        """Whatever runs in this leaves no trace, but in the trial."""
        objective = self.objective
        dependencies = trial.inspector and trial.inspector.dependencies
        sandbox = Sandbox(objective.model, objective.loss, objective.device, self.room_bytes, still=not dependencies)
        self.sandbox = sandbox
        wholes = iter(self.wholes or ())
        recorded: list[Tensor] = []

        def held(x: Tensor) -> Tensor:
            self.gathers += 1
            recorded.append(next(wholes, x).detach().clone())
            result = recorded[-1] + 0 * x.sum() if x.requires_grad else recorded[-1]  # The loss may ask for a gradient.
            if dependencies:
                dependencies.retag(result, ())
            return result

        norms = [module for module in objective.model.modules() if isinstance(module, BatchNorm) and uses_batch(module)]
        forwards = {
            norm: in_place_of_batch_norm(functools.partial(self._normalised, trial, norm), local_forward(norm))
            for norm in norms
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(with_forwards(dict(forwards.items())))
            stack.enter_context(trial.inspector.following() if trial.inspector else contextlib.nullcontext())
            stack.enter_context(sandbox.running(generators or self._generators))
            stack.enter_context(whole_batch_from(held))
            stack.enter_context(shared_by(trial.shared.append))
            if dependencies and self.phase == "prediction":
                stop = functools.partial(_stop_loops, Counter[nn.Module](), dependencies)
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(stop))
            yield sandbox
            with torch_compat.without_dispatch_modes():
                trial.effects = sandbox.effects()
        self.wholes = recorded if self.wholes is None else self.wholes
        trial.draws = sandbox.draws
        trial.has_loose_noise = sandbox.has_loose_noise
        trial.seeds = sandbox.seeds
        trial.takes_gradients = sandbox.takes_gradients
        self.tolerance = max(self.tolerance, HALF_TOLERANCE * sandbox.has_half)

    def _normalised(self, trial: Trial, norm: nn.Module, x: Tensor, *_: object, **settings: Any) -> Tensor:
        trial.shared.append("BatchNorm")
        if norm not in self._statistics:
            with torch_compat.without_dispatch_modes(), torch.no_grad():
                wide = x.to(torch.promote_types(x.dtype, torch.float32))
                variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
                # So few samples may hardly differ, and dividing by that would blow up rounding.
                self._statistics[norm] = mean, variance + 0.1 * wide.square().mean()
        dtype = x.dtype if settings["weight"] is None else settings["weight"].dtype
        settings["training"] = False
        mean, variance = (each.to(dtype) for each in self._statistics[norm])
        return F.batch_norm(x, mean, variance, **settings)

    def _read_tags(self, trial: Trial, dependencies: Dependencies, attributes: Mapping[tuple[int, str], Any]) -> None:
        totals: dict[str, Any] = {}
        if trial.outcome:
            totals["the loss"] = trial.outcome.mean
            totals |= {f"the metric {name}": value for name, value in trial.outcome.metrics.items()}
        buffers = [slot for slot in buffer_slots(self.objective.model) if not slot.of_batch_norm]
        totals |= {f"{BUFFER}{slot.name}": slot.tensor for slot in buffers}
        for what, tensor in totals.items():
            if isinstance(tensor, Tensor):
                trial.tags[what] = dependencies.tags(tensor)
                trial.misplaced += [what] * dependencies.has_owners(tensor)
        for path, leaf in leaves(trial.by_rows, "the carry" if trial.outcome else "the prediction"):
            if isinstance(leaf, Tensor):
                trial.tags[path] = dependencies.tags(leaf)
                is_reduced = any(tag.kind in OF_SITES for tag in trial.tags[path])
                is_astray = dependencies.has_owners(leaf) and not dependencies.is_by_rows(leaf, len(trial.samples))
                trial.misplaced += [path] * (is_reduced or is_astray)
        for (_, name), value in attributes.items():  # Such as a running mean that isn't a buffer.
            if isinstance(value, Tensor) and not value.requires_grad:
                is_kept = any(tag.kind in ("mixed", *OF_SITES) for tag in dependencies.tags(value))
                trial.misplaced += [f"the attribute {name}"] * is_kept
        nodes = graph_nodes(trial.outcome.mean) if trial.outcome else ()
        if any(isinstance(node, BackwardCFunction) for node in nodes):  # Its kernels may be anything.
            trial.tags["the loss"] |= {Tag("doubtful", Place("an autograd function", is_in_model=True))}


BUFFER = "the buffer "


def name_rows(dependencies: Dependencies, tree: Any, root: str, paths: Sequence[str]) -> None:
    """Give each row or entry of what stands at these paths an owner of its own."""
    for path, entries in leaves(tree, root, at=paths):
        if path in paths and isinstance(entries, Tensor):
            dependencies.own(entries)
        elif path in paths:
            for sample, entry in enumerate(entries):
                for _, leaf in leaves(entry, ""):
                    if isinstance(leaf, Tensor):
                        dependencies.own(leaf, sample, [RAGGED])


def _name_owners(dependencies: Dependencies, batch: Batch, tree: Any, samples: int) -> None:
    if batch.collation not in ("apart", "none") and samples > 1:
        name_rows(dependencies, tree, "batch", list(batch.shapes))
        return
    for _, leaf in leaves(tree, ""):
        if isinstance(leaf, Tensor) and leaf.dim():
            dependencies.retag(leaf, [LOOSE, RAGGED] if batch.collation == "apart" else [LOOSE])


def _stop_loops(calls: Counter[nn.Module], dependencies: Dependencies, module: nn.Module, args: Any) -> None:
    calls[module] += bool(torch_compat.parameter_table(module))
    if calls[module] > _MOST_CALLS:
        raise _Enough(frozenset[Tag]().union(*(dependencies.tags(x) for x in args if isinstance(x, Tensor))))


# Whether the trials of a batch's parts add up to that of the whole.


def difference(whole: Trial, parts: Sequence[Trial], tolerance: float) -> str | None:
    """Of the loss, the metrics, the gradient and the numbers that the loss keeps."""
    if any(part.numbers != whole.numbers for part in parts):
        return "the loss sets an attribute by its samples"
    if whole.outcome is None:
        return None
    weighted = [(part, part.outcome) for part in parts if part.outcome and part.outcome.weight]
    total = sum(outcome.weight for _, outcome in weighted)
    figures: dict[str, tuple[Any, list[Any]]] = {
        "the loss": (whole.outcome.mean, [outcome.mean for _, outcome in weighted])
    }
    for name, value in whole.outcome.metrics.items():
        if not name.startswith(UNCHECKED):
            figures[f"the metric {name}"] = value, [outcome.metrics.get(name, value) for _, outcome in weighted]
    for what, (value, values) in figures.items() if total else ():
        wanted = float(value)
        got = sum(float(each) * outcome.weight for each, (_, outcome) in zip(values, weighted, strict=True)) / total
        scale = max(abs(wanted), *(abs(float(each)) for each in values))
        if math.isfinite(wanted) and not abs(got - wanted) <= tolerance * scale + 1e-12:
            return f"on {len(whole.samples)} samples {what} is {wanted:.6g}, but {got:.6g} from their parts"

    if gradients_differ(whole, parts, tolerance):
        return f"on {len(whole.samples)} samples the gradient is another than from their parts"
    return None


def gradients_differ(whole: Trial, parts: Sequence[Trial], tolerance: float) -> bool:
    weighted = [(part.gradients, part.outcome.weight) for part in parts if part.outcome and part.outcome.weight]
    total = sum(weight for _, weight in weighted)
    gaps = Counter[int]()
    norms = []
    for gradients, weight in [(whole.gradients, -total), *weighted] if total else ():
        if gradients is None:  # Memory was short.
            return False
        norms.append(math.hypot(*(norm for _, norm in gradients.values())))
        gaps.update({key: projection * weight / total for key, (projection, _) in gradients.items()})
    # Gradients round far worse than a loss does.
    return math.hypot(*gaps.values()) > 10 * tolerance * max(norms, default=0)


def are_close(a: Any, b: Any, tolerance: float) -> bool:
    """Two trees."""
    ours, theirs = dict(leaves(a, "")), dict(leaves(b, ""))
    return ours.keys() == theirs.keys() and all(_is_close(ours[path], theirs[path], tolerance) for path in ours)


def _is_close(a: Any, b: Any, tolerance: float) -> bool:
    if isinstance(a, Tensor | numpy.ndarray | float) and getattr(getattr(a, "dtype", None), "kind", "f") in "biufc":
        a, b = (torch.as_tensor(x).to_dense().cpu() for x in (a, b))
        if a.shape != b.shape or not (a.is_floating_point() or a.is_complex()):
            return a.shape == b.shape and bool((a == b).all())
        scale = float(a.nan_to_num(0, 0, 0).abs().max()) if a.numel() else 0
        return torch.allclose(a, b.to(a.dtype), rtol=0, atol=tolerance * scale, equal_nan=True)
    return not isinstance(a, str | bytes | int | numpy.ndarray) or bool(numpy.array_equal(a, b))
