"""Surveying a model for the cost model: its work and its memory, from shapes alone, and each layout's view of it."""

import contextlib
import dataclasses
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch

from oddfleet import torch_compat
from oddfleet.capture.graph import Graph
from oddfleet.capture.work import counted_parts
from oddfleet.layouts.choose import estimator_class
from oddfleet.layouts.estimating import Estimator, Subject
from oddfleet.layouts.units import repeated_blocks
from oddfleet.nn.moe import MoE
from oddfleet.nn.pretrained import GlobalBalanceLoss
from oddfleet.pieces.sizes import Sizes
from oddfleet.planner.identity import mark_of
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.modes import eval_mode
from oddfleet.spec.errors import Error
from oddfleet.spec.estimate import Demands
from oddfleet.spec.options import Activations
from oddfleet.spec.plan import ModelMark
from oddfleet.torch_compat import BatchNorm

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
        if isinstance(found := self._estimators[layout], Error):
            raise found
        return found


def survey_model(objective: Objective, batch: Batch, sizes: Sizes) -> Survey:
    """The model may be on the meta device."""
    model = objective.model
    subject = Subject(dataclasses.replace(objective, contexts=[GlobalBalanceLoss(model)]), batch, sizes)
    trained = [p for name, p in model.named_parameters() if name in sizes.trained]
    buffer_bytes = sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())
    demands = Demands(
        rows=batch.rows,
        flops=0,
        moved_bytes=0,
        forward_part=1 / 3,
        operators=sum(1 for _ in model.modules()),
        row_bytes={},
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
        with eval_mode([model]), torch.no_grad():  # Or a later evaluation would be refused.
            Subject(subject.objective, batch, sizes).graph(subject.few)
    demands = _counted(demands, subject, graph) if graph else _guessed(demands, subject)
    return Survey(mark_of(model), demands, subject, graph is None)


@contextlib.contextmanager
def _noting_refusal(subject: Subject) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Error as error:
        subject.refusal = str(error)
    except Exception as error:  # The loss may need real tensors, or more rows. If it is broken, a step will show that.
        subject.refusal = f"The loss can't be captured as a graph: it raised {type(error).__name__}."


def _counted(demands: Demands, subject: Subject, graph: Graph) -> Demands:
    # A graph shows every expert all tokens.
    used = {
        f"{name}.experts".lstrip("."): m.k / len(m.experts)
        for name, m in subject.model.named_modules()
        if isinstance(m, MoE)
    }
    blocks, gradients = repeated_blocks(subject.model), _gradient_bytes(subject)
    flops = moved_bytes = forward = captured = 0.0
    kept, by_block = defaultdict[object, float](float), defaultdict[object, float](float)
    seen, backward, ready = set(), [], []
    for node in graph.nodes:
        part = used.get(_enclosing(node.module, used) or "", 1)
        own_flops, own_bytes, work = counted_parts(node)
        learns = node.grad_enabled and any(value.requires_grad for value in (*node.outputs, *node.mutated))
        again = learns * (max(1, sum(value.requires_grad for value in node.inputs[:2])) + (node.region is not None))
        flops, moved_bytes = flops + part * own_flops * (1 + again), moved_bytes + part * own_bytes * (1 + again)
        forward, captured = forward + part * work, captured + work * (1 + again)
        backward.append(part * work * again)
        ready.append(sum(gradients.pop(v.storage.source.name, 0) for v in node.inputs if v.storage.source))
        for value in node.outputs if learns else ():
            if value.storage not in seen and not value.storage.source:
                seen.add(value.storage)
                by_block[_enclosing(node.module, blocks)] += part * value.nbytes
                kept[node.region] += part * value.nbytes

    entering = _entering_bytes(graph, blocks)
    outside, regions = kept.pop(None, 0), list(kept.values())
    row_bytes: dict[Activations, float] = {"keep": outside + max(regions, default=0) + entering * bool(regions)}
    if blocks and not regions:
        row_bytes["recompute"] = by_block.pop(None, 0) + entering + max(by_block.values(), default=0)
    total, splitting = forward + sum(backward) or 1, "statistics" if graph.shares_statistics else demands.splitting
    return dataclasses.replace(
        demands,
        flops=flops / subject.few,
        moved_bytes=moved_bytes / subject.few,
        forward_part=forward / total,
        operators=len(graph.nodes),
        row_bytes={option: size_bytes / subject.few for option, size_bytes in row_bytes.items()},
        arrivals=_arrivals(backward, ready),
        splitting="coupled" if graph.couples_rows else splitting,
        captured_factor=max(1, captured / total),
    )


def _guessed(demands: Demands, subject: Subject) -> Demands:
    """As if every weight met every position of a row once."""
    positions = max(subject.batch.row_sizes.values(), default=1)
    matrices = [p for p in subject.model.parameters() if p.dim() > 1]
    row_bytes = _GUESSED_ACTIVATIONS * positions * sum(p.shape[-2] * p.element_size() for p in matrices)
    flops = 6 * positions * sum(p.numel() for p in matrices)
    return dataclasses.replace(demands, flops=flops or 1, moved_bytes=3 * row_bytes, row_bytes={"keep": row_bytes})


def _gradient_bytes(subject: Subject) -> dict[str, int]:
    return {name: p.nbytes for name, p in subject.model.named_parameters() if name in subject.sizes.trained}


def _arrivals(backward: list[float], ready_bytes: list[int]) -> list[tuple[float, float]]:
    """From each node's work in backward, and the bytes of the parameters that it is the first to use."""
    work, size_bytes = sum(backward) or 1, sum(ready_bytes) or 1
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
