"""Surveying a model for the cost model: its work and its memory, from shapes alone, and each layout's view of it."""

import contextlib
import dataclasses
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error, NoGraph
from oddfleet.config.options import Activations
from oddfleet.config.plan import ModelMark, Plan, mark_model
from oddfleet.config.plan_file import check_plan
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Objective
from oddfleet.data.modes import eval_mode
from oddfleet.graph.ir import Graph, counted_parts
from oddfleet.layouts.activations import repeated_blocks
from oddfleet.layouts.base import estimator_class
from oddfleet.layouts.cost_model import Demands, Estimator, Subject
from oddfleet.layouts.pipeline.trace import Trace
from oddfleet.nn.moe import MoE
from oddfleet.nn.routing import GlobalBalanceLoss
from oddfleet.profiler.profiler import described_device
from oddfleet.state.optimizer import Sizes
from oddfleet.state.quantized import is_part, shape_of
from oddfleet.torch_compat import BatchNorm


class Identity:
    """Whom a plan is for: a model, and the devices of a fleet."""

    def __init__(self, group: Group, model: nn.Module) -> None:
        self.model = mark_of(model)
        self.hardware = tuple(group.exchange("the devices' names", described_device(group.device)))
        self._devices = [f"{member.device} on {member.host}" for member in group.members]

    def check(self, plan: Plan) -> None:
        check_plan(plan, self.model, self._devices, self.hardware)


def mark_of(model: nn.Module) -> ModelMark:
    model = torch_compat.uncompiled_module(model)
    return mark_model(
        type(model).__name__, {name: shape_of(p) for name, p in model.named_parameters() if not is_part(name)}
    )


_MOMENTS = 32  # Of backward, at which the gradients' progress is noted.
_GUESSED_ACTIVATIONS = 4  # Numbers for each that a matrix puts out, where there is no graph.


@dataclass
class Survey:
    mark: ModelMark
    demands: Demands
    subject: Subject
    is_guess: bool
    """Whether there was no graph to count in."""
    _estimators: dict[str, Estimator | Error] = field(default_factory=dict)

    def estimator(self, layout: str) -> Estimator:
        """Raises if that layout can't take this model."""
        if layout not in self._estimators:
            try:
                self._estimators[layout] = estimator_class(layout)(self.subject)
            except Error as error:
                self._estimators[layout] = error
        found = self._estimators[layout]
        if isinstance(found, Error):
            raise found
        return found


def survey_model(
    objective: Objective, batch: Batch, sizes: Sizes, *, may_run: bool = False, evaluates: bool = True
) -> Survey:
    """The model may be on the meta device. With `may_run`, a loss that has no graph is run on stand-in weights."""
    model = objective.model
    subject = Subject(dataclasses.replace(objective, contexts=[GlobalBalanceLoss(model)]), batch, sizes)
    trained = [p for name, p in model.named_parameters() if name in sizes.trained]
    buffer_bytes = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    demands = Demands(
        samples=batch.samples,
        flops=0,
        moved_bytes=0,
        forward_part=1 / 3,
        operators=sum(1 for _ in model.modules()),
        sample_bytes={},
        weight_bytes=sum(p.nbytes for p in model.parameters()),
        gradient_bytes=sum(p.nbytes for p in trained),
        stored_bytes=sum(sizes.stored_bytes.values()) + buffer_bytes,
        largest_bytes=max((p.nbytes for p in trained), default=0),
        shapes=[tuple(p.shape) for p in trained],
        is_half=bool(objective.autocast_dtype) or any(p.element_size() == 2 for p in trained),
        arrivals=[(moment / 8, 1.125 - moment / 8) for moment in range(1, 9)],
        splitting="statistics" if any(isinstance(m, BatchNorm) and m.training for m in model.modules()) else "free",
    )
    graph = None
    with _noting_refusal(subject):
        graph = subject.graph(subject.few)
        if any(str(node.op).startswith(("c10d", "_c10d")) for node in graph.nodes):
            raise Error("The loss has collectives of its own.")
        if hasattr(model, torch_compat.COMPILED_CHILD):
            raise Error("The model is compiled, and a captured graph would run without that.")
        with eval_mode([model]), torch.no_grad():
            if evaluates:  # Or a later evaluation would be refused.
                Subject(subject.objective, batch, sizes).graph(subject.few)
    demands = _counted(demands, subject, graph) if graph else _guessed(demands, subject)
    if may_run and graph is None and repeated_blocks(model):
        with contextlib.suppress(NoGraph):
            trace = Trace(subject.objective, batch, batch.first(1 if batch.holds_microbatches else 2))
            trace.verify()
            subject.trace = trace if len(trace.barriers) < trace.count - 1 else None
        demands = _traced(demands, subject) if subject.trace else demands
    return Survey(mark_of(model), demands, subject, graph is None)


@contextlib.contextmanager
def _noting_refusal(subject: Subject) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Error as error:
        subject.refusal = str(error)
    except (
        Exception
    ) as error:  # The loss may need real tensors, or more samples. If it is broken, a step will show that.
        subject.refusal = f"The loss can't be captured as a graph: it raised {type(error).__name__}."


def _counted(demands: Demands, subject: Subject, graph: Graph) -> Demands:
    # A graph shows every expert all tokens.
    used = {
        f"{name}.experts".lstrip("."): m.k / len(m.experts)
        for name, m in subject.model.named_modules()
        if isinstance(m, MoE)
    }
    blocks = repeated_blocks(subject.model)
    gradients = _gradient_bytes(subject)
    flops = moved_bytes = forward = captured = 0.0
    kept = defaultdict[object, float](float)
    by_block = defaultdict[object, float](float)
    seen = set()
    backward = []
    ready = []
    for node in graph.nodes:
        part = used.get(_enclosing(node.module, used) or "", 1)
        own_flops, own_bytes, work = counted_parts(node)
        learns = node.grad_enabled and any(value.requires_grad for value in (*node.outputs, *node.mutated))
        again = learns * (max(1, sum(value.requires_grad for value in node.inputs[:2])) + (node.region is not None))
        flops = flops + part * own_flops * (1 + again)
        moved_bytes = moved_bytes + part * own_bytes * (1 + again)
        forward = forward + part * work
        captured = captured + work * (1 + again)
        backward.append(part * work * again)
        ready.append(sum(gradients.pop(v.storage.source.name, 0) for v in node.inputs if v.storage.source))
        for value in node.outputs if learns else ():
            if value.storage not in seen and not value.storage.source:
                seen.add(value.storage)
                by_block[_enclosing(node.module, blocks)] += part * value.nbytes
                kept[node.region] += part * value.nbytes

    entering = _entering_bytes(graph, blocks)
    outside = kept.pop(None, 0)
    regions = list(kept.values())
    sample_bytes: dict[Activations, float] = {"keep": outside + max(regions, default=0) + entering * bool(regions)}
    if blocks and not regions:
        sample_bytes["recompute"] = by_block.pop(None, 0) + entering + max(by_block.values(), default=0)
    total = forward + sum(backward) or 1
    splitting = "statistics" if graph.shares_statistics else demands.splitting
    return dataclasses.replace(
        demands,
        flops=flops / subject.few,
        moved_bytes=moved_bytes / subject.few,
        forward_part=forward / total,
        operators=len(graph.nodes),
        sample_bytes={option: size_bytes / subject.few for option, size_bytes in sample_bytes.items()},
        arrivals=_arrivals(backward, ready),
        splitting="coupled" if graph.couples_samples else splitting,
        captured_factor=max(1, captured / total),
    )


def _guessed(demands: Demands, subject: Subject) -> Demands:
    """As if every weight met every position of a sample once."""
    positions = max(subject.batch.sample_sizes.values(), default=1)
    matrices = [(shape_of(p), max(p.element_size(), 2)) for p in subject.model.parameters() if p.dim() > 1]
    sample_bytes = _GUESSED_ACTIVATIONS * positions * sum(shape[-2] * width for shape, width in matrices)
    flops = 6 * positions * sum(shape.numel() for shape, _ in matrices)
    return dataclasses.replace(
        demands, flops=flops or 1, moved_bytes=3 * sample_bytes, sample_bytes={"keep": sample_bytes}
    )


def _traced(guessed: Demands, subject: Subject) -> Demands:
    """What a run has shown, with the user's own checkpointing. A block that is recomputed needs room for a moment."""
    assert subject.trace
    options: list[Activations] = ["keep", "recompute"]
    costs = {option: subject.trace.costs(subject.sizes.stored_bytes, option) for option in options}
    samples = costs["keep"].samples
    passing_bytes = guessed.sample_bytes["keep"] / subject.trace.count
    sample_bytes = {option: sum(each.held_bytes) / samples + passing_bytes for option, each in costs.items()}
    return dataclasses.replace(guessed, flops=costs["keep"].work.sum() / samples, sample_bytes=sample_bytes)


def _gradient_bytes(subject: Subject) -> dict[str, int]:
    return {name: p.nbytes for name, p in subject.model.named_parameters() if name in subject.sizes.trained}


def _arrivals(backward: list[float], ready_bytes: list[int]) -> list[tuple[float, float]]:
    """From each node's work in backward, and the bytes of the parameters that it is the first to use."""
    work = sum(backward) or 1
    size_bytes = sum(ready_bytes) or 1
    moments: dict[int, tuple[float, float]] = {}
    for before, left, own in zip(
        itertools.accumulate(backward, initial=0), itertools.accumulate(ready_bytes), ready_bytes, strict=False
    ):
        if own:
            moments[int(_MOMENTS * before / work)] = 1 - before / work, left / size_bytes
    return list(moments.values())


def _entering_bytes(graph: Graph, blocks: Collection[str]) -> float:
    """Of the activations that blocks take in."""
    sizes = {
        value.storage: value.nbytes
        for node in graph.nodes
        if (block := _enclosing(node.module, blocks))
        for value in node.inputs
        if value.node and not value.storage.source and _enclosing(value.node.module, blocks) != block
    }
    return sum(sizes.values())


def _enclosing(path: str, modules: Collection[str]) -> str | None:
    while path and path not in modules:
        path = path.rpartition(".")[0]
    return path or None
