"""What oddfleet must know of any optimizer: which parameters it stands for, how finely it may be cut, and its size."""

import inspect
import math
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet.config.errors import Error
from oddfleet.state.shard import Shard

OUTSIDE = "outside the model."


def parameters_of(model: nn.Module, optimizers: Sequence[Optimizer]) -> dict[str, nn.Parameter]:
    """The model's, and those that its optimizers train beside them, such as a criterion's."""
    own = dict(model.named_parameters())
    known = set(own.values())
    held = [tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]]
    if known.isdisjoint(held):  # The optimizer of another model, which `OptimizerBinding` refuses.
        return own
    others = dict.fromkeys(tensor for tensor in held if tensor not in known)
    return own | {f"{OUTSIDE}{number}": tensor for number, tensor in enumerate(others)}


class OptimizerBinding:
    """Pointing optimizers at a rank's shards, while remembering which parameters each of their groups stands for."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizers = optimizers
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._pointed: dict[tuple[int, int], tuple[list[str], int]] = {}
        """By optimizer and group: its parameters, and the number of this rank's shards of them."""
        self._numbers: dict[tuple[int, str], int] = {}
        """By optimizer and parameter: its group."""
        self.groups()

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer, on whichever rank. Users may add to them at any time."""
        groups: list[list[list[str]]] = [[] for _ in self._optimizers]
        for place, group in self._groups().items():
            names, count = self._pointed.get(place, ([], 0))
            groups[place[0]].append(names + self._named(group["params"][count:]))
        return groups

    def point(self, shards: Mapping[str, Sequence[Shard]], *, for_good: bool = False) -> None:
        """`for_good`: the shards are the model's own parameters, so the groups say everything themselves."""
        members = self.groups()
        self._pointed = {}
        for (index, number), group in self._groups().items():
            mine = [shard for name in members[index][number] for shard in shards.get(name, ())]
            group["params"][:] = [shard.tensor for shard in mine]
            if "param_names" in group:
                group["param_names"] = [shard.label for shard in mine]
            if not for_good:
                self._pointed[index, number] = members[index][number], len(mine)

    def has_grown(self) -> bool:
        return any(len(g["params"]) > self._pointed.get(place, ([], 0))[1] for place, g in self._groups().items())

    def take_states(self, tensor: Tensor) -> list[Any]:
        """Remove each optimizer's state of a shard."""
        return [optimizer.state.pop(tensor, None) or None for optimizer in self._optimizers]

    def states(self, tensor: Tensor) -> list[Any]:
        return [optimizer.state.get(tensor) or None for optimizer in self._optimizers]

    def give_states(self, name: str, tensor: Tensor, states: Sequence[Any]) -> None:
        scalar = not tensor.dim()  # Then its moments look like counts.
        for index, (optimizer, state) in enumerate(zip(self._optimizers, states, strict=True)):
            if state is not None:
                options = optimizer.param_groups[self._group_of(index, name)]
                counts_on_device = options.get("fused") or options.get("capturable")
                optimizer.state[tensor] = {
                    key: beside(value, tensor)
                    if isinstance(value, Tensor) and (value.dim() or counts_on_device or (scalar and key != "step"))
                    else value
                    for key, value in state.items()
                }

    def _group_of(self, index: int, name: str) -> int:
        if (index, name) not in self._numbers:
            listed = enumerate(self.groups()[index])
            self._numbers |= {(index, each): number for number, names in listed for each in names}
        return self._numbers.get((index, name), 0)

    def _groups(self) -> dict[tuple[int, int], dict[str, Any]]:
        return {(i, n): group for i, each in enumerate(self._optimizers) for n, group in enumerate(each.param_groups)}

    def _named(self, tensors: Sequence[Tensor]) -> list[str]:
        if foreign := [tensor for tensor in tensors if id(tensor) not in self._names]:
            raise Error(
                f"The optimizer holds {len(foreign)} tensors that are not parameters of this model, the first of "
                f"shape {tuple(foreign[0].shape)}. Build it from this model's parameters, or make them part of the "
                "model."
            )
        return [self._names[id(tensor)] for tensor in tensors]


def beside(value: Tensor, tensor: Tensor) -> Tensor:
    """On `tensor`'s device, and if it has its shape, in its memory layout, as fused optimizers need."""
    if value.shape == tensor.shape and value.stride() != tensor.stride() and not value.is_sparse:
        return tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=value.dtype).copy_(value)
    return value.to(tensor.device)


# How finely an optimizer's work may be cut, found by trying: a few steps on small tensors, whole and in parts.

Granularity = Literal["elements", "tensors", "none"]
"""The smallest things that it updates independently of each other."""

_STEPS = 12  # Some optimizers start as plain SGD.
_LONGEST = (256, 16)  # Of a dimension that is tried: of a vector or a matrix, and of any other tensor.
_OF_THE_PARAMETERS = ("params", "param_names")
_ELEMENTWISE = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad)
_OF_THE_DEVICE = {"fused": None, "foreach": None, "capturable": False}


def finest_cut(optimizer: Optimizer, shapes: Sequence[Sequence[Sequence[int]]]) -> Granularity:
    """`shapes` are those of each group's parameters. One that can't be built from its settings counts as "none"."""
    if type(optimizer) in _ELEMENTWISE:
        return "elements"
    if type(optimizer).__module__.startswith("bitsandbytes."):  # Its state is in blocks, but only on large tensors.
        return "tensors"
    trials = {}
    for group, own in zip(optimizer.param_groups, shapes, strict=True):
        settings = {key: value for key, value in group.items() if key not in _OF_THE_PARAMETERS}
        # A rule may go by a tensor's dimensions, or by its size. So the largest of each kind is tried.
        for shape in {len(shape): shape for shape in sorted(own, key=math.prod) if math.prod(shape)}.values():
            like = tuple(min(max(size, 2), _LONGEST[len(shape) > 2]) for size in shape or (2,))
            trials[repr(settings | {"lr": 0, "initial_lr": 0}), like] = group, like
    return min((_tried_cut(optimizer, *trial) for trial in trials.values()), key=CUTS.index, default="elements")


def _tried_cut(optimizer: Optimizer, group: dict[str, Any], shape: tuple[int, ...]) -> Granularity:
    generator = torch.Generator().manual_seed(0)
    # Of two tensors: the first value, then a gradient a step. No two rows or columns have the same scale.
    scales = torch.linspace(0.1, 3, 2 * math.prod(shape), dtype=torch.float32, device="cpu").view(2, 1, *shape)
    a, b = torch.randn(2, 1 + _STEPS, *shape, generator=generator, dtype=torch.float32, device="cpu") * scales
    top, rest = a.tensor_split([max(1, shape[0] // 3)], dim=1)
    sides = rest.tensor_split([1], dim=2) if len(shape) > 1 else [rest]
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            together = _trained(optimizer, group, [a, b])
            (alone,) = _trained(optimizer, group, [a])
            if torch.equal(alone, a[0]) or not _alike(together[0] - a[0], alone - a[0]):
                return "none"
            parts = _trained(optimizer, group, [top, *sides])
    except Exception:
        return "none"
    joined = torch.cat([parts[0], torch.cat(parts[1:], dim=min(1, len(shape) - 1))])
    return "elements" if _alike(joined - a[0], alone - a[0]) else "tensors"


def state_per_element(optimizer: Optimizer) -> float:
    """How many numbers it keeps for each of a parameter's. Adam's two, if it can't be tried."""
    parameter = nn.Parameter(torch.ones(64, 64, dtype=torch.float32, device="cpu"))
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            twin = twin_of(optimizer, [parameter])
            parameter.grad = parameter.detach().clone()
            twin.step()
    except Exception:
        return 2
    return sum(x.nbytes for x in twin.state[parameter].values() if isinstance(x, Tensor)) / parameter.nbytes


def _trained(like: Optimizer, group: dict[str, Any], histories: Sequence[Tensor]) -> list[Tensor]:
    parameters = [nn.Parameter(history[0].clone()) for history in histories]
    optimizer = twin_of(like, parameters, group)
    for step in range(1, 1 + _STEPS):
        for parameter, history in zip(parameters, histories, strict=True):
            gradient = history[step].clone() + history[1]  # With a trend, which step-size rules look for.
            parameter.grad = gradient.to_sparse() if isinstance(like, torch.optim.SparseAdam) else gradient
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def twin_of(like: Optimizer, parameters: list[nn.Parameter], group: dict[str, Any] | None = None) -> Optimizer:
    """One of the same class, with the settings of a group or of its first, for other parameters."""
    given = {**like.defaults, **(group or like.param_groups[0])}
    settings: dict[str, Any] = {key: value for key, value in given.items() if key not in _OF_THE_PARAMETERS}
    settings |= {key: value for key, value in _OF_THE_DEVICE.items() if key in settings}
    if settings.get("lr") is not None:  # A warm-up starts from 0.
        settings["lr"] = max(float(settings["lr"]), 0.01)
    accepted = inspect.signature(type(like).__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    twin = type(like)(parameters, **arguments)
    twin.param_groups[0].update({key: value for key, value in settings.items() if key not in arguments})
    return twin


def _alike(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() <= 1e-4 * b.abs().max() + 1e-6)


# What a model's parameters take in training, and how finely they may be cut.

CUTS: list[Granularity] = ["none", "tensors", "elements"]
Groups = Sequence[Sequence[Sequence[str]]]
"""The parameters in each group of each optimizer."""


class Sizes(NamedTuple):
    stored_bytes: Mapping[str, int]
    """Of each whole parameter, with its gradient, its optimizer state and its average."""
    trained: Set[str]
    cut: Granularity


def sizes_of(model: nn.Module, optimizers: Sequence[Optimizer], *, averaged: bool = False) -> Sizes:
    """Of a model that no trainer has. It may be on the meta device."""
    parameters = dict(model.named_parameters())
    groups = OptimizerBinding(optimizers, parameters).groups()
    stored = stored_bytes(parameters, optimizers, groups, averaged)
    return Sizes(stored, trained_names(parameters, groups), common_cut(optimizers, parameters, groups))


def trained_names(parameters: Mapping[str, nn.Parameter], groups: Groups) -> set[str]:
    return {name for own in groups for names in own for name in names if parameters[name].requires_grad}


def stored_bytes(
    parameters: Mapping[str, nn.Parameter], optimizers: Sequence[Optimizer], groups: Groups, averaged: bool
) -> dict[str, int]:
    trained = trained_names(parameters, groups)
    copies = dict.fromkeys(trained, 2.0)
    for optimizer, own in zip(optimizers, groups, strict=True):
        state = state_per_element(optimizer)
        for name in trained_names(parameters, [own]):
            copies[name] += state
    return {
        name: round(p.nbytes * copies.get(name, 1))
        + p.numel() * max(4, p.element_size()) * (averaged and name in trained)
        for name, p in parameters.items()
    }


def common_cut(optimizers: Sequence[Optimizer], parameters: Mapping[str, nn.Parameter], groups: Groups) -> Granularity:
    """The smallest things that all of them update independently of each other."""
    if any(name.startswith(OUTSIDE) for name in parameters):  # No layout has a place for those.
        return "none"
    shapes = [[[tuple(parameters[name].shape) for name in names] for names in own] for own in groups]
    return min(map(finest_cut, optimizers, shapes), key=CUTS.index)
