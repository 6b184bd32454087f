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
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oddfleet import torch_compat
from oddfleet.accelerator import posing_as
from oddfleet.config.errors import Error, NoGraph
from oddfleet.config.profile import Profile
from oddfleet.data.batch import Batch
from oddfleet.data.coupling import gathering, shared_by
from oddfleet.data.loss import Loss, Objective, as_loss
from oddfleet.data.modes import drew_outside_torch, generator_states, local_forward, private_generators, with_forwards
from oddfleet.data.trees import leaves, map_leaves
from oddfleet.graph.ir import Graph, GraphInput, Replay, is_value, needed
from oddfleet.graph.symbol import NO_ADDRESS, Symbol, Unknown
from oddfleet.graph.tracer import Tracer, showing_functions
from oddfleet.state import quantized
from oddfleet.state.buffers import BufferSlot, buffer_slots
from oddfleet.state.shard import placeholder


@contextlib.contextmanager
def tracing(tracer: Tracer, model: nn.Module, autocast_device: torch.device | None) -> Iterator[None]:
    names = {module: name for name, module in model.named_modules()}
    exporting: list[bool] = []

    def enter(module: nn.Module, _: Any) -> None:
        tracer.modules.append(names.get(module, tracer.modules[-1]))
        # transformers' layers leave out their Triton kernels only for an export. Its whole models would then build
        # attention masks that they can do without, so to them it is none.
        is_a_layer = type(module).__module__.startswith("transformers") and not hasattr(module, "save_pretrained")
        exporting.append(torch_compat.pretend_exporting(is_a_layer))

    def leave(*_: Any) -> None:
        tracer.modules.pop()
        torch_compat.pretend_exporting(exporting.pop())

    with contextlib.ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
        # Libraries then leave out their looks at the data, and torch.compile and fused inference step aside.
        stack.callback(torch_compat.pretend_compiling, torch_compat.pretend_compiling(True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if autocast_device is not None:
            stack.enter_context(_NoteAutocast(tracer, autocast_device.type))
        stack.enter_context(torch_compat.beneath_autograd())
        stack.enter_context(tracer)
        stack.enter_context(showing_functions(tracer))
        yield


class _NoteAutocast(TorchFunctionMode):
    """Its casts differ between devices, so a node only notes whether it was on, and each device makes its own."""

    def __init__(self, tracer: Tracer, device_type: str) -> None:
        super().__init__()
        self._tracer = tracer
        self._device_type = device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        enabled = torch.is_autocast_enabled(self._device_type)
        self._tracer.autocast = torch.get_autocast_dtype(self._device_type) if enabled else None
        with torch_compat.without_autocast():
            return func(*args, **(kwargs or {}))


_CPU = torch.device("cpu")
_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, Path(__file__).parent, contextlib.__file__))
_ADVICE = "The layouts data and sharded run any model."


def capture(objective: Objective, batch: Batch, samples: range, seed: int) -> Graph:
    """Ranks that must get the same graph pass the same `seed`, for what the loss draws in Python."""
    model = objective.model
    if quantized.is_in(model):
        raise NoGraph(f"The loss can't be captured as a graph: the model has quantised layers. {_ADVICE}")
    slots = buffer_slots(objective.model)
    buffers = {slot: tensor for slot in slots if (tensor := slot.tensor) is not None}
    sources = {id(tensor): GraphInput("buffer", slot.name) for slot, tensor in reversed(buffers.items())}
    sources |= {id(parameter): GraphInput("parameter", name) for name, parameter in model.named_parameters()}
    tracer = Tracer(sources, {id(p) for p in model.parameters() if p.requires_grad}, objective.device, samples.start)
    autocasts = objective.autocast_dtype or torch.is_autocast_enabled(objective.device.type)
    real = batch.take(samples, _CPU, copy=False)
    symbols = map_leaves(lambda path, x: tracer.sample_symbol(path, x) if isinstance(x, Tensor) else x, real, "batch")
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
            generators = generator_states(_CPU)
            with (
                _refusing(),
                _as_if_placed(model, objective.device),
                posing_as(objective.least_capability),
                tracing(tracer, model, objective.device if autocasts else None),
            ):
                loss = as_loss(objective.answer(symbols, samples))
            has_drawn = drew_outside_torch(generators)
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
    draws_arrays = has_drawn and any(v.shape and v.source and v.source.kind == "constant" for v in used)
    return Graph(
        nodes,
        [value for value in tracer.tensors if value in used],
        Loss(*result),
        {v: t for v, t in tracer.tensors.items() if v in used and v.source and v.source.kind in ("buffer", "constant")},
        tracer.read_samples or batch.has_lists or draws_arrays,
        bool(couplings),
        bool(topics),
        draws_arrays,
    )


def _put_buffers_back(slots: Sequence[BufferSlot], before: dict[BufferSlot, Tensor]) -> list[GraphInput]:
    """One that was replaced by a table that follows from shapes alone is a cache, and gets its real contents."""
    replaced = []
    for slot in slots:
        symbol = slot.tensor
        if isinstance(symbol, Symbol):
            torch_compat.buffer_table(slot.module)[slot.key] = before.get(slot)
            tracer: Any = symbol.maker
            inputs = {value.source for node in needed(tracer.nodes, [symbol.value]) for value in node.inputs}
            follows = any(s and (s.kind in ("batch", "parameter") or s.name == slot.name) for s in inputs)
            if slot.persistent or follows or symbol.value.source:
                replaced.append(GraphInput("buffer", slot.name))
            else:
                torch_compat.buffer_table(slot.module)[slot.key] = symbol.real_tensor()
    return replaced


def _refuse_changes(changed: Sequence[GraphInput]) -> None:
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
            parameter.data = placeholder(values.shape, values.dtype, device)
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
        cause = str(error).strip().splitlines()[0].rstrip(".")
        fix = "If the loss runs in plain PyTorch, change that line."
        if any(frame.name == "pack_padded_sequence" for frame in frames):
            cause = "it packs sequences"
            fix = "Run the layer on the padded rows, and mask or index its output."
        elif NO_ADDRESS in cause or "data pointer" in cause:
            cause = NO_ADDRESS
            fix = "Switch that kernel off, or register it with torch.library.custom_op."
        elif isinstance(error, Unknown):
            fix = "Keep it a tensor there: use torch.where or a mask, and return metrics without .item()."
        elif any(frame.name in ("grad", "backward") for frame in frames):
            cause = "it takes a gradient itself"
            fix = ""
        raise NoGraph(
            f'The loss can\'t be captured as a graph: {cause}, at line {own[-1].lineno} of "{own[-1].filename}": '
            f"{own[-1].line}\n{fix} {_ADVICE}".replace("\n ", "\n")
        ) from error


def _is_a_package(filename: str) -> bool:
    """Installed packages, the user's or transformers, may lie inside the standard library's folder."""
    return "-packages" in filename and not filename.startswith(_LIBRARIES[:2])


def profile_of(graph: Graph, batch: Batch, samples: range) -> Profile:
    """`graph` is that of these samples."""
    used = [v.source.name for v in graph.sources if v.source and v.source.kind == "parameter"]
    tables = [node.args for node in graph.nodes if node.op is torch.ops.aten.embedding.default]
    sparse = [args[0].source.name for args in tables if args[4:] == (True,) and args[0].source]
    return Profile(
        gradient_order=used[::-1],
        sparse=sparse,
        terms_per_sample=_count(graph, batch, samples) / len(samples),
        couples_samples=graph.couples_samples,
        shares_statistics=graph.shares_statistics,
        carries=graph.result.carry is not None,
    )


def _count(graph: Graph, batch: Batch, samples: range) -> float:
    """As far as it is known without the weights. Whether it is a proper count shows when the loss runs."""
    count: Any = graph.result.count
    if is_value(count) and not count.storage.weighted and count.numel == 1:
        tensors = graph.bind(batch, samples, count.kind.device)
        Replay(needed(graph.nodes, [count]), [count], count.kind.device)(tensors, {})
        return float(tensors[count.index])
    return count if isinstance(count, int | float) else len(samples)
