"""The experts' parameters that this rank lacks. Its layers never touch them, but a user's own code may."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from oddfleet.pieces.holdings import Holdings

_TO_PYTHON = {"item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__repr__", "__format__", "__array__"}


def absent(holdings: Holdings) -> dict[str, nn.Parameter]:
    held = {id(piece.tensor) for piece in holdings.pieces}
    return {name: parameter for name, parameter in holdings.parameters.items() if id(parameter) not in held}


@contextlib.contextmanager
def watching(parameters: Mapping[str, nn.Parameter], used: Callable[[str], NoReturn]) -> Iterator[None]:
    """Call `used` with the name of one whose values are read. A class of their own slows no other tensor."""
    kinds = {parameter: type(parameter) for parameter in parameters.values()}
    try:
        for name, parameter in parameters.items():
            parameter.__class__, vars(parameter)["_used"] = _Watched, functools.partial(used, name)
        yield
    finally:
        for parameter, kind in kinds.items():
            parameter.__class__ = kind
            vars(parameter).pop("_used", None)


@contextlib.contextmanager
def gathered(holdings: Holdings, names: list[str], ranks: int) -> Iterator[None]:
    """Give these parameters their values on every rank of a replica, for a while."""
    hollows = {name: parameter.data for name, parameter in absent(holdings).items()}
    try:
        for name in names:
            whole = holdings.whole(name, range(ranks))
            if name in hollows and whole is not None:
                holdings.parameters[name].data = whole.to(hollows[name].device)
        yield
    finally:
        for name, hollow in hollows.items():
            holdings.parameters[name].data = hollow


class _Watched(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _TO_PYTHON or any(isinstance(x, Tensor) for x in tree_leaves(result)):
            vars(next(x for x in tree_leaves((args, kwargs)) if type(x) is cls))["_used"]()
        return result
