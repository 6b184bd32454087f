"""Which stored tensors make each tensor of a model.

A key may be any name of a tied weight. Inside a model of transformers it may also lack peft's additions, lack or have
the base model's prefix, or be of an older layout, which that library's own tables rename, fuse or split.
"""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.pieces.fill.blanks import Kept, Slot, adapted_layer, is_pretrained
from oddfleet.pieces.piece import Box, inside, whole_box
from oddfleet.pieces.tensor_reader import TensorReader
from oddfleet.spec.errors import Error

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|base_layer|original_module|modules_to_save\.[^.]+)\.")


class Source(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]


def find_sources(tensors: Sequence[Kept], reader: TensorReader) -> dict[Kept, Source]:
    stored = _stored(reader)
    hosted: dict[Any, dict[str, Kept]] = {}
    sources: dict[Kept, Source] = {}
    for kept in tensors:
        for slot in kept.slots:
            if key := next(
                (key for key in (slot.name, slot.name.replace(f"{torch_compat.COMPILED_CHILD}.", "")) if key in stored),
                None,
            ):
                sources.setdefault(kept, stored[key])
            if inner := _within_host(slot):
                hosted.setdefault(inner[0], {}).setdefault(inner[1], kept)
    for host, named in hosted.items():
        converted = _converted(host, named, reader, stored)
        for kept in dict.fromkeys(named.values()):
            keys = [inner[1] for slot in kept.slots if (inner := _within_host(slot)) and inner[1] in converted]
            if keys and (kept not in sources or sources[kept].shape != kept.tensor.shape or kept.name in converted):
                sources[kept] = converted[keys[0]]
    return sources


def find_untied(tensors: Sequence[Kept], reader: TensorReader) -> list[str]:
    """The places that a config ties to a weight, though the files hold other values for them.

    `from_pretrained` believes the files then, and so must we, or the stored head would be lost.
    """
    untied = []
    for kept in tensors:
        places = {inner[1]: slot for slot in kept.slots if (inner := _within_host(slot))}
        if not kept.blank or kept.kind != "parameter" or len(places) < 2:
            continue
        host: Any = next(module for module in next(iter(places.values())).path if is_pretrained(module))
        stored = _converted(host, dict.fromkeys(places, kept), reader, _stored(reader))
        for target, source in host.all_tied_weights_keys.items():
            if {target, source} <= places.keys() & stored.keys():
                one, other = (stored[key].read(whole_box(stored[key].shape)) for key in (target, source))
                if not torch.equal(one.to(kept.tensor.dtype), other.to(kept.tensor.dtype)):
                    untied.append(places[target].name)
    return untied


def untie(slot: Slot, optimizers: Sequence[Optimizer]) -> None:
    """Gives that place a parameter of its own, which trains as the tied one does."""
    tied = slot.table[slot.key]
    own = slot.table[slot.key] = nn.Parameter(torch.empty_like(tied), tied.requires_grad)
    if inner := _within_host(slot):
        del inner[0].all_tied_weights_keys[inner[1]]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if any(parameter is tied for parameter in group["params"]):
            group["params"].append(own)
            if "param_names" in group:
                group["param_names"].append(slot.name)


def _stored(reader: TensorReader) -> dict[str, Source]:
    return {key: Source(entry.shape, functools.partial(reader.read, key)) for key, entry in reader.entries.items()}


def is_new_head(kept: Kept) -> bool:
    """Whether pretrained weights may well lack it, as it belongs to the head for a task."""
    if not (inner := _within_host(kept.slots[0])):
        return False
    host, name = inner
    if "pooler" in name.split("."):
        return True
    return not {host.base_model, host.get_output_embeddings()} & set(kept.slots[0].path)


def _within_host(slot: Slot) -> tuple[Any, str] | None:
    """The outermost model of transformers around a tensor, and the name that it gave the tensor."""
    depth = next((depth for depth, module in enumerate(slot.path) if is_pretrained(module)), None)
    if depth is None or adapted_layer(slot) is not None:
        return None
    return slot.path[depth], _WRAPPERS.sub("", ".".join(slot.name.split(".")[depth:]))


def _converted(host: Any, named: dict[str, Kept], reader: TensorReader, stored: dict[str, Source]) -> dict[str, Source]:
    from transformers import conversion_mapping, core_model_loading

    transforms = conversion_mapping.get_model_conversion_mapping(host)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    rename = core_model_loading.rename_source_key
    sources: dict[str, Source] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters, host.base_model_prefix, named)
        if name not in named:
            name, pattern = rename(key, [], [], host.base_model_prefix, named)
        if name in named and pattern is None:
            sources[name] = stored[key]
        elif name in named:
            parts.setdefault(name, []).append((key, pattern))

    def convert(first: str, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(next(each for each in converters if parts[first][0][1] in each.source_patterns))
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, functools.partial(load, key))
        try:
            made = converter.convert(first, model=host, config=host.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise Error(f"The weights for {first} don't fit together ({error}). Give those of this model.") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(first: str, name: str, box: Box) -> Tensor:
        whole = convert(first, reader.read)[name]
        return inside(whole, whole_box(whole.shape), box).clone(memory_format=torch.contiguous_format)

    for first in parts:
        for name, value in convert(first, lambda key: torch.empty(stored[key].shape, device="meta")).items():
            sources[name] = Source(tuple(value.shape), functools.partial(read, first, name))
    return sources
