"""Nested Python values as strict JSON and named tensors, and back, with no pickling.

What JSON lacks is written as an object whose one key starts with `$`.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from oddfleet.spec.errors import Error


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Its tensors are added to `tensors`, under `name` and their path."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Tensor | numpy.ndarray):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to_dense() if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"$tensor" if isinstance(value, Tensor) else "$array": name}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        pairs = [[encode(key, name, tensors), encode(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        if isinstance(value, Counter):
            return {"$counter": pairs}
        return dict(pairs) if all(isinstance(key, str) and key[:1] != "$" for key in value) else {"$dict": pairs}
    raise Error(
        f"{name} is a {type(value).__name__}, which can't be saved. A checkpoint holds tensors, numbers, strings, "
        "None, and lists, tuples and dicts of them."
    )


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case list():
            return [decode(item, tensors) for item in value]
        case {"$float": text}:
            return float(text)
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$counter": pairs}:
            return Counter(dict(decode(pairs, tensors)))
        case {"$dict": pairs}:
            return dict(decode(pairs, tensors))
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value
