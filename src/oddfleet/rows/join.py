"""Joining what passes and ranks computed for their rows, such as a carry or a prediction, into one for all rows."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.rows.tree import leaves, map_leaves
from oddfleet.spec.errors import Error

Part = tuple[int, Any]
"""A number of rows, and the tree that was computed for them."""


def join_rows(group: Group, what: str, parts: Sequence[Part], like: Any, padding: float = 0) -> Any:
    """One tree for the rows of all parts of all ranks, in order. `like` is a tree of the same structure.

    Tensors are concatenated, and padded at the end where their other dimensions differ. Scalar tensors are averaged
    by rows. Lists with a plain value a row are concatenated. Any other object can't travel, and becomes None.
    """
    mine = [dict(leaves(tree, what, _is_plain)) for _, tree in parts]
    outlines = [
        [rows, {path: _outline(leaf) for path, leaf in found.items()}]
        for (rows, _), found in zip(parts, mine, strict=True)
    ]
    by_rank = group.exchange(what, outlines)
    every = [outline for listed in by_rank for outline in listed]
    _check(what, every)
    if len(every) == 1 == group.size:
        return map_leaves(lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, parts[0][1])
    if [path for path, _ in leaves(like, what, _is_plain)] != list(every[0][1]):
        raise Error(f"The {what} changed its structure. Return the same tuples, lists and keys for every batch.")
    counts = [rows for rows, _ in every]

    def join(path: str, _: Any) -> Any:
        described = [found[path] for _, found in every]
        if "shape" not in described[0]:
            return _join_values([entry.get("value") for entry in described], counts)
        own = [found[path].detach().flatten() for found in mine]
        flats = all_gather(group, path, (torch.cat(own) if own else torch.empty(0)).to(group.device))
        flat = torch.cat([flat for flat, listed in zip(flats, by_rank, strict=True) if listed])
        shapes = [torch.Size(entry["shape"]) for entry in described]
        runs = flat.split([shape.numel() for shape in shapes])
        return _join_tensors([run.view(shape) for run, shape in zip(runs, shapes, strict=True)], counts, padding)

    return map_leaves(join, like, what, _is_plain)


def padding_of(model: object) -> int:
    """The token with which the model's own `generate` fills rows that end early."""
    config = getattr(model, "generation_config", None)
    for token in (getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)):
        if token is not None:
            return int(token[0] if isinstance(token, list) else token)
    return 0


def _is_plain(tree: Any) -> bool:
    """Whether JSON keeps it as it is."""
    if isinstance(tree, list):
        return all(_is_plain(item) or (isinstance(item, dict) and _is_plain([*item, *item.values()])) for item in tree)
    return isinstance(tree, str | int | float | None)


def _outline(leaf: Any) -> dict[str, Any]:
    if isinstance(leaf, Tensor):
        return {"shape": list(leaf.shape)}
    return {"value": leaf} if _is_plain(leaf) else {}


def _check(what: str, outlines: Sequence[list[Any]]) -> None:
    def structure(found: dict[str, Any]) -> list[tuple[str, int]]:
        return [(path, len(entry["shape"]) if "shape" in entry else -1) for path, entry in found.items()]

    for rows, found in outlines:
        if structure(found) != structure(outlines[0][1]):
            raise Error(
                f"The {what} has another structure for some rows than for others. Stack or pad it into tensors."
            )
        for path, entry in found.items():
            if len(outlines) > 1 and entry.get("shape") and entry["shape"][0] % rows:
                raise Error(
                    f"{path} has the shape {tuple(entry['shape'])} for {rows} rows, so its parts can't be joined. "
                    "Put rows in its first dimension; an LSTM's state needs .transpose(0, 1)."
                )


def _join_tensors(tensors: Sequence[Tensor], rows: Sequence[int], padding: float) -> Tensor:
    if not tensors[0].dim():
        if all(torch.equal(tensor, tensors[0]) for tensor in tensors):
            return tensors[0]
        return torch.stack([tensor * count for tensor, count in zip(tensors, rows, strict=True)]).sum(0) / sum(rows)
    sizes = [max(tensor.shape[dim] for tensor in tensors) for dim in range(tensors[0].dim())]
    value = 0 if tensors[0].is_floating_point() or tensors[0].dtype == torch.bool else padding

    def padded(tensor: Tensor) -> Tensor:
        widths = [width for dim in range(tensor.dim() - 1, 0, -1) for width in (0, sizes[dim] - tensor.shape[dim])]
        return F.pad(tensor, widths, value=value) if any(widths) else tensor

    return torch.cat([padded(tensor) for tensor in tensors])


def _join_values(values: Sequence[Any], rows: Sequence[int]) -> Any:
    if all(isinstance(value, list) and len(value) % count == 0 for value, count in zip(values, rows, strict=True)):
        return [item for value in values for item in value]
    return values[0] if all(value == values[0] for value in values) else None
