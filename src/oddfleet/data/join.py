"""Joining what microbatches and ranks computed for their samples, such as a carry or a prediction, into one."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named, join_bytes, split_bytes
from oddfleet.config.errors import Error
from oddfleet.data.trees import children_of, leaves, map_leaves, path_of, rebuilt

Part = tuple[int, Any]
"""A number of samples, and the tree that was computed for them."""


def join_parts(group: Group, what: str, parts: Sequence[Part], padding: int = 0, starts: Sequence[int] = ()) -> Any:
    """One tree for all parts of all ranks, in order, or by their `starts`.

    Tensors and arrays are concatenated, and filled up with `padding` where their other dimensions differ. So are lists
    with an entry a sample. Scalars are averaged by samples. A model's cache, which is of some samples only, becomes
    None. A part of no samples only shows the containers' types.
    """
    like = parts[0][1] if parts else None
    filled = [part for part in parts if part[0]]
    if group.size == 1 and len(filled) == 1:
        return detached(filled[0][1])
    every, like = gather_parts(group, what, parts, like, starts)
    return _join(what, like, [tree for _, tree in every], [samples for samples, _ in every], padding) if every else None


def gather_parts(
    group: Group, what: str, parts: Sequence[Part], like: Any = None, starts: Sequence[int] = ()
) -> tuple[list[Part], Any]:
    """All ranks' parts with samples, in plain containers. Also a tree of their true types: `like`, or a peer's."""
    tensors: list[Tensor] = []
    numbered = zip(parts, starts or [0] * len(parts), strict=True)
    outlines = [[start, samples, _outline(tree, what, tensors)] for (samples, tree), start in numbered if samples]
    kinds = [[dtype_name(tensor.dtype), list(tensor.shape)] for tensor in tensors]
    by_rank = group.exchange(what, [outlines, kinds, outlines and _classes(like)])
    if like is None:
        like = next((_example(classes) for _, _, classes in by_rank if classes), None)
    message = join_bytes(tensors, group.device) if tensors else torch.empty(0, dtype=torch.uint8, device=group.device)
    every: list[tuple[int, Part]] = []
    for (listed, kinds, _), data in zip(by_rank, all_gather(group, f"the tensors of the {what}", message), strict=True):
        blanks = [torch.empty(shape, dtype=dtype_named(dtype), device="meta") for dtype, shape in kinds]
        arrived = iter(split_bytes(data, blanks) if blanks else ())
        every += [(start, (samples, _filled(outline, arrived))) for start, samples, outline in listed]
    return [part for _, part in sorted(every, key=lambda each: each[0])], like


def detached(tree: Any) -> Any:
    return map_leaves(lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


def padding_of(model: object) -> int:
    """The token with which the model's own `generate` fills samples that end early."""
    config = getattr(model, "generation_config", None)
    for token in (getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)):
        if token is not None:
            return int(token[0] if isinstance(token, list) else token)
    return 0


def _outline(tree: Any, path: str, tensors: list[Tensor]) -> Any:
    """The tree as JSON, without its tensors."""
    children = children_of(tree)
    if children is not None:
        inner = [_outline(child, path_of(tree, path, key), tensors) for key, child in children.items()]
        return (
            ["list", inner]
            if isinstance(tree, list)
            else ["tuple", inner]
            if isinstance(tree, tuple)
            else ["dict", inner, list(children)]
        )
    if isinstance(tree, Tensor) or (isinstance(tree, numpy.ndarray) and tree.dtype.kind in "biufc"):
        tensors.append(tree if isinstance(tree, Tensor) else torch.from_numpy(tree.copy()))
        return ["tensor" if isinstance(tree, Tensor) else "array"]
    if isinstance(tree, str | int | float | numpy.generic | None):
        return ["value", tree.item() if isinstance(tree, numpy.generic) else tree]
    if type(tree).__name__.endswith("Cache"):
        return ["value", None]
    raise Error(f"{path} is a {type(tree).__name__}, whose parts can't be joined. Return tensors, numbers or strings.")


def _filled(outline: Any, tensors: Iterator[Tensor]) -> Any:
    kind, *rest = outline
    if kind in ("tensor", "array"):
        return next(tensors) if kind == "tensor" else next(tensors).cpu().numpy()
    if kind == "value":
        return rest[0]
    inner = [_filled(child, tensors) for child in rest[0]]
    return inner if kind == "list" else tuple(inner) if kind == "tuple" else dict(zip(rest[1], inner, strict=True))


def _join(path: str, like: Any, parts: Sequence[Any], samples: Sequence[int], padding: int) -> Any:
    first = parts[0]
    if len(parts) == 1 and children_of(like) is None:
        return first
    if any(type(part) is not type(first) for part in parts) and not all(isinstance(part, Real) for part in parts):
        raise Error(f"{path} has another type for some rows than for others. Return the same kind for all.")
    if isinstance(first, Tensor):
        return _join_tensors(path, parts, samples, padding)
    if isinstance(first, numpy.ndarray):
        return _join_tensors(path, [torch.from_numpy(part) for part in parts], samples, padding).numpy()
    if len(parts) > 1 and isinstance(first, list | tuple) and _has_an_entry_a_sample(path, parts, samples):
        return type(first)(entry for part in parts for entry in part)
    children = children_of(first)
    if children is not None:
        if any(list(children_of(part) or ()) != list(children) for part in parts):
            raise Error(f"{path} has other entries for some rows than for others. Stack or pad them into a tensor.")
        own = children_of(like) or {}
        shape, own = (like, own) if list(own) == list(children) else (first, children)
        joined = {
            key: _join(path_of(shape, path, key), own[key], [p[key] for p in parts], samples, padding) for key in own
        }
        return rebuilt(shape, joined)
    if all(part == first for part in parts):
        return first
    if any(isinstance(part, float) for part in parts):
        return math.fsum(part * count for part, count in zip(parts, samples, strict=True)) / sum(samples)
    raise Error(f"{path} is {first!r} for some rows and something else for others. Return a list with an entry a row.")


def _has_an_entry_a_sample(path: str, parts: Sequence[Sequence[Any]], samples: Sequence[int]) -> bool:
    """Otherwise the entries are several results, each for all samples."""
    if any(len(part) % count or not part for part, count in zip(parts, samples, strict=True)):
        return False
    if len({len(part) for part in parts}) > 1:
        return all(len(part) * samples[0] == len(parts[0]) * count for part, count in zip(parts, samples, strict=True))
    if isinstance(parts[0], tuple):
        return all(isinstance(entry, str) for entry in parts[0])
    sizes = {
        len(x) == n
        for part, n in zip(parts, samples, strict=True)
        for _, x in leaves(part, "")
        if getattr(x, "ndim", 0)
    }
    if sizes == {True} and len(set(samples)) == 1 and len(parts[0]) == samples[0]:
        raise Error(
            f"{path} may hold a tensor a row, or several tensors of rows. Stack the first; make the second a tuple."
        )
    return sizes != {True} and len(set(samples)) == 1


def _join_tensors(path: str, tensors: Sequence[Tensor], samples: Sequence[int], padding: int) -> Tensor:
    first = tensors[0]
    if not any(tensor.dim() for tensor in tensors):
        if all(torch.equal(tensor, first) for tensor in tensors):
            return first
        return torch.stack([tensor * count for tensor, count in zip(tensors, samples, strict=True)]).sum(0) / sum(
            samples
        )
    for tensor, count in zip(tensors, samples, strict=True):
        if tensor.dim() != first.dim() or len(tensor) % count or len(tensor) * samples[0] != len(first) * count:
            raise Error(
                f"{path} has the shape {tuple(tensor.shape)} for {count} rows, so its parts can't be joined. "
                "Put rows in its first dimension; an LSTM's state needs .transpose(0, 1)."
            )
    sizes = [max(tensor.shape[dim] for tensor in tensors) for dim in range(first.dim())]

    def padded(tensor: Tensor) -> Tensor:
        widths = [width for dim in range(tensor.dim() - 1, 0, -1) for width in (0, sizes[dim] - tensor.shape[dim])]
        value = 0 if tensor.is_floating_point() or tensor.dtype == torch.bool else padding
        return F.pad(tensor, widths, value=value) if any(widths) else tensor

    return torch.cat([padded(tensor) for tensor in tensors])


def _classes(tree: Any) -> list[Any]:
    children = children_of(tree)
    inner = None if children is None else [[key, _classes(child)] for key, child in children.items()]
    return [type(tree).__module__, type(tree).__qualname__, inner]


def _example(classes: list[Any]) -> Any:
    """A tree of the same containers, as far as this process has their classes already. It imports and runs nothing."""
    module, name, inner = classes
    if inner is None:
        return None
    children = {key: _example(child) for key, child in inner}
    cls: Any = getattr(sys.modules.get(module), name, None)
    if isinstance(cls, type) and issubclass(cls, tuple | list):
        return getattr(cls, "_make", list if cls is list else tuple)(children.values())
    if isinstance(cls, type) and issubclass(cls, dict):
        mapping = cls.__new__(cls)
        for key, child in children.items():
            mapping[key] = torch.empty(0, device="cpu") if child is None else child  # Some leave out what is None.
        return mapping
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        record = object.__new__(cls)
        for key, child in children.items():
            object.__setattr__(record, key, child)
        return record
    return children
