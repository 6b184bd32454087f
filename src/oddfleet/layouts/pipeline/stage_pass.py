"""One stage's forward pass without a graph: the user's own loss, run from its start.

A unit of an earlier stage does nothing. It returns the tensors that were received, and placeholders for those that no
later level reads. The first unit of a later stage ends the call. The last stage runs on to the loss.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.comm.transfer import Message
from oddfleet.data.batch import Batch
from oddfleet.data.loss import Objective, Outcome, checked
from oddfleet.data.modes import seed_generators
from oddfleet.data.trees import children_of, leaves, path_of
from oddfleet.layouts.pipeline.dataflow import Dataflow, Origins, Read, refusal, reseeded


class Model(NamedTuple):
    """What every pass must know of it."""

    units: Mapping[str, nn.Module]
    names: Mapping[int, str]
    """Of the parameters, by their ids."""
    levels: Mapping[str, int]
    """Of each unit, unless the call has got further already."""
    classes: dict[str, type]
    """Those that units have returned in dry runs, by their names."""
    draws_on_cpu: bool


class Missing(Exception):
    """A stage has read what it doesn't have."""

    def __init__(self, reads: list[Read]) -> None:
        super().__init__(reads)
        self.reads = reads


class _End(BaseException):
    """The stage's last unit has run. No `except Exception` of the user's catches this."""


class StagePass(Dataflow):
    def __init__(
        self,
        model: Model,
        levels: range,
        arrived: Message,
        *,
        needed_later: Collection[str] | None,
        absent: Collection[str] = (),
        between_units: Callable[[], None] = lambda: None,
    ) -> None:
        """`needed_later` are the origins that later stages read, and None on the last. `absent` names parameters."""
        super().__init__(model.units, model.names, draws_on_cpu=model.draws_on_cpu)
        self._model = model
        self._levels = levels
        self._needed_later = needed_later
        self._missing = set(absent)
        self._between_units = between_units
        head = arrived.head or {"calls": {}, "numbers": {}, "tensors": {}}
        self._calls_before: dict[str, Any] = dict(head["calls"])
        """For each call of a unit, the shapes of its arguments and the outline of its result."""
        self._numbers: dict[str, Any] = dict(head["numbers"])
        """What the glue has turned into Python's numbers. Later stages are told, so they take the same branches."""
        self._values: dict[str, Tensor] = {
            origin: tensor.detach().requires_grad_(requires_grad)
            for (origin, requires_grad), tensor in zip(head["tensors"].items(), arrived.tensors, strict=True)
            if tensor is not None
        }
        self.inputs = [tensor for tensor in self._values.values() if tensor.requires_grad]

    def run(self, objective: Objective, batch: Batch, samples: range, seed: int) -> Message | Outcome:
        """All stages pass the same `seed`."""
        self._device = objective.device
        objective = dataclasses.replace(objective, contexts=[*objective.contexts, self.following])
        seed_generators(seed, objective.device)
        if self._needed_later is None:
            return objective_read_by(self, objective, batch, samples)
        with contextlib.suppress(_End):
            objective.answer(batch.take(samples, objective.device), samples)
        sent = {origin: tensor for origin, tensor in self._values.items() if origin in self._needed_later}
        learning = {origin: tensor.requires_grad for origin, tensor in sent.items()}
        return Message(
            list(sent.values()), {"calls": self._calls_before, "numbers": self._numbers, "tensors": learning}
        )

    def unit(self, name: str, call: str, run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        self._between_units()
        self.level = max(self.level, self._model.levels[name])
        if self.level >= self._levels.stop:
            raise _End
        shapes = [list(leaf.shape) for leaf in arguments.values() if isinstance(leaf, Tensor)]
        if self.level < self._levels.start:
            their_shapes, outline = self._calls_before.get(call, (None, None))
            if their_shapes != shapes:
                raise refusal(f"it does something else on each rank before it calls {name}")
            result = reseeded(self._device, self._rebuilt, outline, call, arguments)
            return self.marked(call, result, arguments, lambda _, tensor: tensor)

        self.read(self.origins(arguments.values()))
        result = self.marked(call, run(), arguments, self._keep)
        if self._needed_later is not None:
            self._calls_before[call] = shapes, outline_of(result, arguments, name, self._model.classes)
        return result

    def read(self, origins: Origins, *, onwards: bool = False) -> None:
        if missing := origins & self._missing:
            level = max(self.level, self._levels.start)
            raise Missing([Read(origin, level, onwards) for origin in sorted(missing)])

    def to_python(self, origins: Origins, place: str, run: Callable[[], Any]) -> Any:
        if place not in self._numbers:
            self._numbers[place] = super().to_python(origins, place, run)
        return self._numbers[place]

    def _keep(self, origin: str, tensor: Tensor) -> Tensor:
        tensor = tensor.view_as(tensor) if tensor.is_leaf and tensor.requires_grad else tensor  # Such as a parameter.
        if self._needed_later and origin in self._needed_later:
            self._values[origin] = tensor.clone()  # The glue may write into it, and will do so again on the next stage.
        if tensor.requires_grad:
            tensor.register_hook(functools.partial(_call_only, self._between_units))
        return tensor

    def _rebuilt(self, outline: list[Any], path: str, arguments: dict[str, Any]) -> Any:
        kind, *fields = outline
        if kind == "value":
            return fields[0]
        if kind == "argument":
            return arguments[fields[0]]
        if kind == "tensor" and path in self._values:
            return self._values[path].clone()
        if kind == "tensor":
            self._missing.add(path)
            dtype = dtype_named(fields[1])
            return torch.full(fields[0], torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=self._device)
        cls: Any = self._model.classes[kind]
        children = {key: self._rebuilt(child, path + step, arguments) for key, step, child in fields[0]}
        if issubclass(cls, tuple | list):
            return cls._make(children.values()) if hasattr(cls, "_make") else cls(children.values())
        return cls(**children) if hasattr(cls, "__dataclass_fields__") else cls(children)


def _call_only(function: Callable[[], None], _: Tensor) -> None:
    function()


def objective_read_by(dataflow: Dataflow, objective: Objective, batch: Batch, samples: range) -> Outcome:
    """The loss, whose results count as read."""
    answer = objective.answer(batch.take(samples, objective.device), samples)
    dataflow.read(dataflow.origins(leaf for _, leaf in leaves(answer, "")))
    return checked(answer, len(samples))


def outline_of(result: Any, arguments: Mapping[str, Any], unit: str, classes: dict[str, type]) -> list[Any]:
    """A unit's result as JSON, without the tensors' values. `classes` learns of its containers."""
    if isinstance(result, bool | int | float | str | None):
        return ["value", result]
    if path := next((path for path, leaf in arguments.items() if leaf is result), None):
        return ["argument", path]
    if isinstance(result, Tensor):
        return ["tensor", list(result.shape), dtype_name(result.dtype)]
    children = children_of(result)
    if children is None:
        raise refusal(f"{unit} returns a {type(result).__name__}, which can't be sent to another stage")
    classes[type(result).__qualname__] = type(result)
    fields = [(key, path_of(result, "", key), outline_of(x, arguments, unit, classes)) for key, x in children.items()]
    return [type(result).__qualname__, fields]
