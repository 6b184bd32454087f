"""Giving a result its own container types on a rank that computed nothing of it."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch

from oddfleet.comm.group import Group
from oddfleet.rows.join import Part, join_rows
from oddfleet.rows.tree import children_of


def join_parts(group: Group, what: str, parts: Sequence[Part], padding: int | None = 0) -> Any:
    """`join_rows`, where some ranks have no part."""
    known = list(filter(None, group.exchange(f"the classes of the {what}", parts and _classes(parts[0][1]))))
    return join_rows(group, what, parts, parts[0][1] if parts else _example(known[0]), padding) if known else None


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
