"""Running any call, such as `generate`, on a model whose weights are spread over the ranks of a replica.

One rank runs the call, and the others serve it, so no control flow can differ between them. A product with a weight
that another rank holds is computed there. Once that has cost as many bytes as the weight has, or for any other use,
the weight is fetched, and kept while there is room.
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oddfleet import torch_compat
from oddfleet.comm.collectives import send
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.data.modes import with_forwards
from oddfleet.data.stats import StepStats
from oddfleet.layouts.driver import Context, Driver
from oddfleet.state import quantized
from oddfleet.state.serialization import decode, encode
from oddfleet.torch_compat import tree_leaves, tree_map_only

_TOPIC = "the use of a weight"
_SERVED: dict[str, Callable[..., Any]] = {
    "linear": F.linear,
    "addmm": torch.addmm,
    "embedding": F.embedding,
    "conv1d": F.conv1d,
    "conv2d": F.conv2d,
    "conv3d": F.conv3d,
}
_NAMES = {function: name for name, function in _SERVED.items()}
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_meta", "is_sparse")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__")
_OF_THE_SHAPE = {*(getattr(Tensor, name).__get__ for name in _PROPERTIES), *(getattr(Tensor, m) for m in _METHODS)}
_ROOM = 0.5  # Of what the budget leaves, for fetched weights. The rest is for the call's own tensors.


def needs_one_caller(driver: Driver) -> bool:
    """Any prediction; and an evaluation that draws noise, which must all come from one rank's generators."""
    return driver.phase == "prediction" or (
        driver.phase == "evaluation" and driver.terms.splitting.draws and driver.keeps_passes
    )


def predict_remotely(context: Context, driver: Driver) -> StepStats:
    """`Layout.run` in prediction, for a replica whose ranks all have its samples."""
    replica = context.replica
    caller = max(range(replica.size), key=lambda rank: (replica.members[rank].device != "cpu", -rank))
    if replica.rank != caller:
        with context.objective.autocast():
            while request := replica.exchange(_TOPIC, None)[caller]:
                _answer(context, caller, request, {})
        return driver.stats()
    held_bytes = (
        sum(shard.tensor.nbytes for shard in context.sharded_state.shards) + context.sharded_state.bytes_to_come()
    )
    room_bytes = _ROOM * (context.budgets[context.group.rank] - held_bytes)
    driver.require_room()
    remote = _RemoteWeights(context, room_bytes)
    layers = quantized.layers(context.objective.model)
    forwards = {layer: functools.partial(remote.packed_layer, name, layer.forward) for name, layer in layers.items()}
    with torch.compiler.set_stance("force_eager"), with_forwards(forwards), remote:
        for microbatch in driver.cut(driver.count()):
            with driver.guard(microbatch):
                driver.run(microbatch)
    replica.exchange(_TOPIC, None)  # The others stop serving.
    driver.starts = [driver.samples.start] * len(driver.outputs)
    return driver.stats()


class _RemoteWeights(TorchFunctionMode):
    def __init__(self, context: Context, room_bytes: float) -> None:
        super().__init__()
        self._context = context
        self._room_bytes = room_bytes
        self._names = {id(parameter): name for name, parameter in context.sharded_state.parameters.items()}
        self._here: dict[str, Tensor] = {
            shard.name: shard.tensor
            for shard in context.sharded_state.shards
            if shard.label == shard.name and shard.tensor.device == context.group.device
        }
        self._spent_bytes = Counter[str]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = (
            [] if func in _OF_THE_SHAPE else [self._names[id(x)] for x in _flat(args, kwargs) if id(x) in self._names]
        )
        if not used:
            return func(*args, **kwargs)
        if func in _NAMES and (owner := self._owner(used)) is not None:
            return self._served({"run": _NAMES[func], "on": owner}, used[0], args, kwargs)
        args, kwargs = tree_map_only(Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def packed_layer(self, name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A 4-bit layer is served whole, since it takes its weight apart before the product."""
        layer = self._context.objective.model.get_submodule(name)
        used = [self._names[id(parameter)] for parameter in layer.parameters()]
        owner = self._owner(used)
        if owner is None:
            return forward(x)
        with torch_compat.without_torch_function():
            return self._served({"layer": name, "on": owner}, used[0], [x], {})

    def _served(self, request: dict[str, Any], weight: str, args: Any, kwargs: Any) -> Tensor:
        tensors: dict[str, Tensor] = {}
        marked = tree_map_only(
            Tensor, lambda x: {"weight": self._names[id(x)]} if id(x) in self._names else x, [args, kwargs]
        )
        arguments = encode(marked, "", tensors)
        kinds = {path: [dtype_name(tensor.dtype), tensor.shape] for path, tensor in tensors.items()}
        kind = self._context.group.device.type
        autocast = torch.is_autocast_enabled(kind) and dtype_name(torch.get_autocast_dtype(kind))
        result = self._ask(request | {"arguments": arguments, "kinds": kinds, "autocast": autocast}, tensors)
        self._spent_bytes[weight] += result.nbytes + sum(tensor.nbytes for tensor in tensors.values())
        return result

    def _owner(self, names: list[str]) -> int | None:
        """The other rank that holds all these whole, if it is cheaper to compute there."""
        sharded_state = self._context.sharded_state
        size_bytes = sum(sharded_state.parameters[name].nbytes for name in names)
        if names[0] in self._here or self._spent_bytes[names[0]] >= size_bytes <= self._room_bytes:
            return None
        owners = {tuple(sharded_state.placement[name].values()) for name in names}
        if len(owners) > 1 or len(places := owners.pop()) > 1 or self._context.replica.rank in places[0]:
            return None
        return places[0][0]

    def _real(self, tensor: Tensor) -> Tensor:
        name = self._names.get(id(tensor))
        if name is None or name in self._here:
            return tensor if name is None else self._here[name]
        whole = self._ask({"fetch": name}, {})
        if whole.nbytes <= self._room_bytes:
            self._here[name] = whole
            self._room_bytes = self._room_bytes - whole.nbytes
        return whole

    def _ask(self, request: dict[str, Any], tensors: dict[str, Tensor]) -> Tensor:
        self._context.replica.exchange(_TOPIC, request)
        answer = _answer(self._context, self._context.replica.rank, request, tensors)
        assert answer is not None
        return answer.to(self._context.group.device)


def _answer(context: Context, caller: int, request: Mapping[str, Any], tensors: dict[str, Tensor]) -> Tensor | None:
    """Every rank takes its part, and the caller gets the tensor."""
    replica = context.replica
    sharded_state = context.sharded_state
    device = context.group.device
    if "fetch" in request:
        return sharded_state.whole(request["fetch"], [caller])
    owner = request["on"]
    result = None
    for path, (dtype, shape) in request["kinds"].items():
        if replica.rank == owner:
            tensors[path] = torch.empty(shape, dtype=dtype_named(dtype), device=device)
        send(replica, tensors.get(path), caller, [owner])
    if replica.rank == owner:

        def real(item: Any) -> Any:
            return sharded_state.of(item["weight"])[0].tensor.to(device) if isinstance(item, dict) else item

        run = (
            _SERVED[request["run"]] if "run" in request else functools.partial(_packed_layer, context, request["layer"])
        )
        args, kwargs = decode(request["arguments"], tensors)
        autocast = dtype_named(request["autocast"]) if request["autocast"] else None
        with torch.autocast(device.type, autocast, enabled=bool(autocast), cache_enabled=False):
            result = run(*map(real, args), **{key: real(item) for key, item in kwargs.items()})
    dtype, shape = replica.exchange(_TOPIC, result is not None and [dtype_name(result.dtype), result.shape])[owner]
    if replica.rank == caller:
        result = torch.empty(shape, dtype=dtype_named(dtype), device=device)
    send(replica, result, owner, [caller])
    return result


def _packed_layer(context: Context, name: str, x: Tensor) -> Any:
    """Of this rank's shards, which before the first plan are in the host's memory."""
    layer = context.objective.model.get_submodule(name)
    with contextlib.ExitStack() as undo:
        for key, parameter in layer.named_parameters(name):
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = context.sharded_state.of(key)[0].tensor.data.to(x.device)
        return layer.forward(x)


def _flat(args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    items = [*args, *kwargs.values()]
    return tree_leaves(items) if any(isinstance(item, list | tuple) for item in items) else items
