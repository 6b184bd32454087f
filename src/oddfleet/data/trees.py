"""Trees of tuples, lists, mappings and dataclasses, which is what batches, carries and predictions are."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def leaves(
    tree: Any, path: str, is_leaf: Callable[[Any], bool] | None = None, *, at: Collection[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the Python expression that reaches it from `path`. What stands `at` those paths is one too."""
    children = None if path in at or (is_leaf and is_leaf(tree)) else children_of(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from leaves(child, path_of(tree, path, key), is_leaf, at=at)


def map_leaves(
    function: Callable[[str, Any], Any], tree: Any, path: str = "", is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A tree of the same types, with `function(path, leaf)` for each leaf."""
    children = None if is_leaf and is_leaf(tree) else children_of(tree)
    if children is None:
        return function(path, tree)
    mapped = {key: map_leaves(function, child, path_of(tree, path, key), is_leaf) for key, child in children.items()}
    return rebuilt(tree, mapped)


def children_of(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, Mapping):
        return dict(tree.items())
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def path_of(tree: Any, path: str, key: Any) -> str:
    return f"{path}[{key!r}]" if isinstance(tree, Mapping | tuple | list) else f"{path}.{key}"


def rebuilt(tree: Any, children: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple | list):
        kind: Any = type(tree)
        return kind._make(children.values()) if hasattr(kind, "_make") else kind(children.values())
    if isinstance(tree, MutableMapping):
        # A shallow copy of a wrapper would share the dict inside it.
        wraps = not isinstance(tree, dict | UserDict)
        twin = copy.deepcopy(tree, {id(child): child for child in tree.values()}) if wraps else copy.copy(tree)
        for key, child in children.items():
            twin[key] = child
        return twin
    if isinstance(tree, Mapping):
        return children
    twin = copy.copy(tree)
    for key, child in children.items():
        object.__setattr__(twin, key, child)  # Frozen dataclasses too, and without running __post_init__ again.
    return twin


def tensors_in(result: Any) -> list[Tensor]:
    """Among an operator's arguments or results."""
    if isinstance(result, Tensor):
        return [result]
    return [tensor for item in result for tensor in tensors_in(item)] if isinstance(result, list | tuple) else []
