"""Capturing the user's loss, by running it on tensors without data.

That costs a fraction of a millisecond an operator, so layouts do it in every step, at its shapes. Then no Python
value that the loss reads can go stale, however it got there, and a graph's key tells whether anything has changed.
"""

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.accelerator import posing_as
from oddfleet.capture.contents import Unknown
from oddfleet.capture.graph import Graph, Source, is_value, needed
from oddfleet.capture.switches import tracing
from oddfleet.capture.symbol import NO_ADDRESS, Symbol
from oddfleet.capture.tracer import Tracer
from oddfleet.pieces.buffers import Slot, buffer_slots
from oddfleet.pieces.piece import hollow
from oddfleet.rows.batch import Batch
from oddfleet.rows.coupling import gathering
from oddfleet.rows.generators import private_generators
from oddfleet.rows.loss import Loss, Objective, as_loss
from oddfleet.rows.modes import local_forward, with_forwards
from oddfleet.rows.sharing import shared_by
from oddfleet.rows.tree import leaves, map_leaves
from oddfleet.spec.errors import Error, NoGraph

_CPU = torch.device("cpu")
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent, contextlib.__file__))
_ADVICE = "The layouts data and sharded run any model."


def capture(objective: Objective, batch: Batch, rows: range, seed: int) -> Graph:
    """Ranks that must get the same graph pass the same `seed`, for what the loss draws in Python."""
    model, slots = objective.model, buffer_slots(objective.model)
    buffers = {slot: tensor for slot in slots if (tensor := slot.tensor) is not None}
    sources = {id(tensor): Source("buffer", slot.name) for slot, tensor in reversed(buffers.items())}
    sources |= {id(parameter): Source("parameter", name) for name, parameter in model.named_parameters()}
    tracer = Tracer(sources, {id(p) for p in model.parameters() if p.requires_grad}, objective.device, rows.start)
    autocasts = objective.autocast_dtype or torch.is_autocast_enabled(objective.device.type)
    real = batch.take(rows, _CPU, copy=False)
    symbols = map_leaves(lambda path, x: tracer.row_symbol(path, x) if isinstance(x, Tensor) else x, real, "batch")
    couplings: list[None] = []
    topics: list[str] = []

    def couple(x: Tensor) -> Tensor:
        couplings.append(None)
        return x

    norms: dict[torch.nn.Module, Any] = {
        m: local_forward(m) for m in model.modules() if isinstance(m, torch.nn.SyncBatchNorm)
    }
    try:
        with private_generators(seed, _CPU), gathering(couple), shared_by(topics.append), with_forwards(norms):
            with (
                _refusing(),
                _as_if_placed(model, objective.device),
                posing_as(objective.least_capability),
                tracing(tracer, model, objective.device if autocasts else None),
            ):
                loss = as_loss(objective.answer(symbols))
            result = map_leaves(lambda _, x: tracer.value_of(x) if isinstance(x, Tensor) else x, loss)
    finally:
        replaced = _put_buffers_back(slots, buffers)

    changed = [
        value for value in tracer.tensors if value.storage.mutated and value.source and value.source[0] != "batch"
    ]
    statistics = {slot.name for slot in slots if slot.of_batch_norm}
    _refuse_changes([*replaced, *(v.source for v in changed if v.source and v.source.name not in statistics)])
    results = [value for _, value in leaves(result, "", is_value) if is_value(value)]
    nodes = needed(tracer.nodes, results, [value.storage for value in changed])
    used = {*results, *(value for node in nodes for value in node.inputs)}
    return Graph(
        nodes,
        [value for value in tracer.tensors if value in used],
        Loss(*result),
        {v: t for v, t in tracer.tensors.items() if v in used and v.source and v.source.kind in ("buffer", "constant")},
        # A collate's lists have an entry a row, and Python reads them unseen.
        tracer.read_rows or (bool(batch.loaded) and not all(isinstance(x, Tensor | None) for _, x in leaves(real, ""))),
        bool(couplings),
        bool(topics),
    )


def _put_buffers_back(slots: Sequence[Slot], before: dict[Slot, Tensor]) -> list[Source]:
    """One that was replaced by a table that follows from shapes alone is a cache, and gets its real contents."""
    replaced = []
    for slot in slots:
        if isinstance(symbol := slot.tensor, Symbol):
            torch_compat.buffer_table(slot.module)[slot.key] = before.get(slot)
            tracer: Any = symbol.maker
            inputs = {value.source for node in needed(tracer.nodes, [symbol.value]) for value in node.inputs}
            follows = any(s and (s.kind in ("batch", "parameter") or s.name == slot.name) for s in inputs)
            if slot.persistent or follows or symbol.value.source:
                replaced.append(Source("buffer", slot.name))
            else:
                torch_compat.buffer_table(slot.module)[slot.key] = symbol.real_tensor()
    return replaced


def _refuse_changes(changed: Sequence[Source]) -> None:
    if changed:
        kind, name = changed[0]
        what = f"the {kind} {name}" if name else "a tensor that is neither the model's nor the batch's"
        raise NoGraph(
            f"The loss can't be captured as a graph: it changes {what}, and of such changes a graph holds only "
            f"BatchNorm's. {_ADVICE}"
        )


@contextlib.contextmanager
def _as_if_placed(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Models ask their weights for the device, and before a plan, those are wherever the user left them."""
    elsewhere = [(p, p.data) for p in model.parameters() if p.device != device and not p.is_meta]
    try:
        for parameter, values in elsewhere:
            parameter.data = hollow(values.shape, values.dtype, device)
        yield
    finally:
        for parameter, values in elsewhere:
            parameter.data = values


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
            yield
    except Error:
        raise
    except (Unknown, RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith(_LIBRARIES) or _is_a_package(f.filename)] or frames
        cause, fix = (
            str(error).strip().splitlines()[0].rstrip("."),
            "If the loss runs in plain PyTorch, change that line.",
        )
        if any(frame.name == "pack_padded_sequence" for frame in frames):
            cause, fix = "it packs sequences", "Run the layer on the padded rows, and mask or index its output."
        elif NO_ADDRESS in cause or "data pointer" in cause:
            cause, fix = NO_ADDRESS, "Switch that kernel off, or register it with torch.library.custom_op."
        elif isinstance(error, Unknown):
            fix = "Keep it a tensor there: use torch.where or a mask, and return metrics without .item()."
        elif any(frame.name in ("grad", "backward") for frame in frames):
            cause, fix = "it takes a gradient itself", ""
        raise NoGraph(
            f'The loss can\'t be captured as a graph: {cause}, at line {own[-1].lineno} of "{own[-1].filename}": '
            f"{own[-1].line}\n{fix} {_ADVICE}".replace("\n ", "\n")
        ) from error


def _is_a_package(filename: str) -> bool:
    """Installed packages, the user's or transformers, may lie inside the standard library's folder."""
    return "-packages" in filename and not filename.startswith(_LIBRARIES[:2])
