"""From a reducer's options to the reducer: a built-in one by its name, or the user's own."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from oddfleet.config.errors import Error
from oddfleet.config.syncs import Custom, ReducerOptions
from oddfleet.sync.reducers import quantized
from oddfleet.sync.reducers.base import Reducer
from oddfleet.sync.reducers.low_rank import AtomoCodec, HalfRankReducer, PowerSGDReducer, RandomRankReducer, SVDCodec
from oddfleet.sync.reducers.sparse import GlobalTopKReducer, RandomBlockReducer, RandomKReducer, TopKCodec

_REDUCERS: dict[str, Callable[[Any], Reducer]] = {
    "atomo": AtomoCodec,
    "globaltopk": GlobalTopKReducer,
    "half": quantized.HalfReducer,
    "halfrank": HalfRankReducer,
    "hintquant": quantized.HintQuantReducer,
    "intsgd": quantized.IntSGDReducer,
    "natural": quantized.NaturalCodec,
    "powersgd": PowerSGDReducer,
    "qsgd": quantized.QSGDCodec,
    "randomblock": RandomBlockReducer,
    "randomk": RandomKReducer,
    "randomrank": RandomRankReducer,
    "sign": quantized.SignReducer,
    "signnorm": quantized.SignNormCodec,
    "signum": quantized.SignumReducer,
    "svd": SVDCodec,
    "topk": TopKCodec,
}


def make_reducer(options: ReducerOptions) -> Reducer:
    return _users_own(options) if isinstance(options, Custom) else _REDUCERS[options.name](options)


def _users_own(options: Custom) -> Reducer:
    if isinstance(options.reducer, type):
        raise Error(f"The reducer {options.reducer.__name__} is a class. Pass an instance of it, or its dotted path.")
    if options.arguments and not isinstance(options.reducer, str):
        raise Error(f"The reducer {options} is made already, so it takes no arguments. Pass them to its class.")
    reducer = _by_path(options.reducer, options.arguments) if isinstance(options.reducer, str) else options.reducer
    if not isinstance(reducer, Reducer) or not inspect.iscoroutinefunction(reducer.reduce):
        raise Error(f"{options} is no instance of oddfleet.Reducer with an `async def reduce`. Derive it from that.")
    return reducer


def _by_path(path: str, arguments: str) -> object:
    module, _, name = path.rpartition(".")
    sys.path.append("")  # The working folder, which a console script leaves out.
    try:
        cls = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise Error(
            f"The reducer {path} can't be imported: {error}. Give module.Class, found on every rank."
        ) from error
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index("")]
    items = (item.partition("=") for item in filter(str.strip, arguments.split(",")))
    given = {key.strip(): _literal(text.strip()) for key, _, text in items}
    try:
        return cls(**given)
    except TypeError as error:
        raise Error(f"The reducer {path} can't be made from '{arguments}': {error}.") from error


def _literal(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return text
