"""Finding a model's layers of experts, ours and transformers', and running one expert from given tensors."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.config.errors import Error, NeedsExpertWeights, Phase, Replan
from oddfleet.nn.moe import ExpertList, fused_count, is_fused, run_fused
from oddfleet.state.guard import Keeper
from oddfleet.state.shard import Box, box_shape, whole_box
from oddfleet.state.sharded_state import ShardedState
from oddfleet.torch_compat import BatchNorm


class NoExperts(Error):
    """The model has no layer of experts."""


class ExpertSlice(NamedTuple):
    """One expert's box of a parameter."""

    name: str
    box: Box
    parameter: nn.Parameter

    @property
    def size(self) -> int:
        return torch.Size(box_shape(self.box)).numel()

    @property
    def size_bytes(self) -> int:
        return self.size * self.parameter.element_size()


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    module: nn.Module
    """Called with tokens [n, width], their choices [n, k] and their weights [n, k]."""
    experts: list[dict[str, ExpertSlice]]
    """What each expert has for itself, by the names that its module uses. What it shares is of the dense rest."""
    work: list[int]
    """The weights that a token meets in each expert."""

    @property
    def fused(self) -> bool:
        return not isinstance(self.module, ExpertList)

    @property
    def parts(self) -> list[ExpertSlice]:
        return [part for expert in self.experts for part in expert.values()]

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.module.parameters())

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
        return inspect.signature(type(self.module).forward).bind(None, *args, **kwargs).args[1:] if kwargs else args

    def out_width(self, tokens: Tensor) -> int:
        return self.module.out_width if isinstance(self.module, ExpertList) else tokens.shape[1]

    def run(self, expert: int, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        if not isinstance(self.module, ExpertList):
            return run_fused(self.module, tensors, x)
        module = self.module[expert]
        others = {key: tensor for key, tensor in tensors.items() if tensor is not self.experts[expert][key].parameter}
        return self.module.checked(expert, x, torch.func.functional_call(module, others, (x,)) if others else module(x))


def find_layers(model: nn.Module) -> list[Layer]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    shared = _kept_twice(model)
    layers: list[Layer] = []
    for name, module in model.named_modules():
        if any(name.startswith(f"{layer.name}.") for layer in layers):  # Experts within an expert stay with it.
            continue
        if hasattr(module, "parameter_name") and is_fused(getattr(module, "get_base_layer", nn.Module)()):
            raise Error(
                f"An adapter changes the fused experts of {name} as a whole, so they can't be placed one by one. "
                "Use layout='data', or leave them out of the adapter's target_parameters."
            )
        if isinstance(module, ExpertList):
            layers.append(_listed(name, module, names, shared))
        elif is_fused(module):
            layers.append(_fused(name, module, names, shared))
    if not layers:
        raise NoExperts(
            f"The experts layout found no experts in this {type(model).__name__}. It places those of oddfleet.nn.MoE "
            "and the fused ones of transformers' models, such as Mixtral's. Use layout='data' or 'auto'."
        )
    return layers


def _kept_twice(model: nn.Module) -> set[int]:
    """The parameters that an expert shares with another, or with the rest. A layer that is called twice shares none."""
    modules = list(model.modules())
    holders = Counter(
        id(each)
        for m in modules
        for each in (*torch_compat.parameter_table(m).values(), *torch_compat.child_table(m).values())
    )
    inner = {
        module for each in modules if isinstance(each, ExpertList) for expert in each for module in expert.modules()
    }
    in_shared_modules = {id(p) for module in inner if holders[id(module)] > 1 for p in module.parameters()}
    return in_shared_modules | {id(p) for p in model.parameters() if holders[id(p)] > 1}


def _listed(name: str, experts: ExpertList, names: dict[int, str], shared: set[int]) -> Layer:
    for inner, module in experts.named_modules(prefix=name):
        if isinstance(module, BatchNorm):
            raise Error(
                f"The expert's BatchNorm {inner} needs all its tokens at once, and the experts layout serves them in "
                "parts. Use layout='data'."
            )
    parts = [
        {
            key: ExpertSlice(names[id(p)], whole_box(p.shape), p)
            for key, p in expert.named_parameters()
            if id(p) not in shared
        }
        for expert in experts
    ]
    return Layer(name, experts, parts, [max(1, sum(p.numel() for p in expert.parameters())) for expert in experts])


def _fused(name: str, module: nn.Module, names: dict[int, str], shared: set[int]) -> Layer:
    count = fused_count(module)
    k = getattr(getattr(module, "config", None), "num_experts_per_tok", None)
    if isinstance(k, int) and k > count:
        raise Error(
            f"The router of {name} picks num_experts_per_tok={k} experts, above their number, {count}. Lower it in "
            "the model's configuration, or add experts."
        )
    if tied := [names[id(p)] for p in module.parameters() if id(p) in shared]:
        raise Error(f"The fused experts {tied[0]} are tied to another parameter. Use layout='data'.")
    parts = [
        {
            key: ExpertSlice(names[id(p)], ((e, e + 1), *whole_box(p.shape[1:])), p)
            for key, p in module.named_parameters()
        }
        for e in range(count)
    ]
    return Layer(name, module, parts, [sum(part.size for part in each.values()) for each in parts])


class Checks:
    """Refuses, before the update, what would make a step with experts apart differ from one process's."""

    def __init__(self, layers: Sequence[Layer], sharded_state: ShardedState) -> None:
        own = {part.name for layer in layers for part in layer.parts}
        inside = {id(parameter) for layer in layers for parameter in layer.module.parameters()}
        self._shared = {n: p for n, p in sharded_state.parameters.items() if id(p) in inside and n not in own}
        self._buffers = {name for layer in layers for name, _ in layer.module.named_buffers(prefix=layer.name)}

    def after_passes(self, changed_buffers: Iterable[str]) -> None:
        if changed := self._buffers.intersection(changed_buffers):
            raise Error(
                f"The expert's buffer {min(changed)} changes in a pass, and the experts layout serves an expert's "
                "tokens in parts, on any rank. Use layout='data'."
            )
        for name, parameter in self._shared.items():
            if parameter.requires_grad:
                raise Error(
                    f"An expert shares the trained parameter {name} with another part of the model, so it has no one "
                    "rank to live on. Freeze it, or use layout='data'."
                )


class NotHere(Keeper):
    """A rank's layers never touch the experts that it lacks, but the user's own code may."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def whole(self, name: str) -> NoReturn:
        if self._phase == "prediction":
            raise Replan(NeedsExpertWeights())
        raise Error(
            f"The loss uses the expert's parameter {name} outside its layer, and this rank doesn't hold it. For a "
            "penalty on weights use the optimizer's weight decay, or else use layout='data'."
        )


@contextlib.contextmanager
def gathered(sharded_state: ShardedState, names: list[str], ranks: int) -> Iterator[None]:
    """Give these parameters their values on every rank of a replica, for a while."""
    placeholders = {name: parameter.data for name, parameter in sharded_state.lacking.items()}
    try:
        for name in names:
            whole = sharded_state.whole(name, range(ranks))
            if name in placeholders and whole is not None:
                sharded_state.parameters[name].data = whole.to(placeholders[name].device)
        yield
    finally:
        for name, placeholder in placeholders.items():
            sharded_state.parameters[name].data = placeholder
