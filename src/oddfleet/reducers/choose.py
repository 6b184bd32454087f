"""From a reducer's options to the reducer."""

import ast
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from oddfleet.reducers.atomo import AtomoCodec
from oddfleet.reducers.globaltopk import GlobalTopKReducer
from oddfleet.reducers.half import HalfReducer
from oddfleet.reducers.halfrank import HalfRankReducer
from oddfleet.reducers.hintquant import HintQuantReducer
from oddfleet.reducers.intsgd import IntSGDReducer
from oddfleet.reducers.natural import NaturalCodec
from oddfleet.reducers.powersgd import PowerSGDReducer
from oddfleet.reducers.protocol import Reducer
from oddfleet.reducers.qsgd import QSGDCodec
from oddfleet.reducers.randomblock import RandomBlockReducer
from oddfleet.reducers.randomk import RandomKReducer
from oddfleet.reducers.randomrank import RandomRankReducer
from oddfleet.reducers.sign import SignReducer
from oddfleet.reducers.signnorm import SignNormCodec
from oddfleet.reducers.signum import SignumReducer
from oddfleet.reducers.svd import SVDCodec
from oddfleet.reducers.topk import TopKCodec
from oddfleet.spec.errors import Error
from oddfleet.spec.syncs import Custom, ReducerOptions


def make_reducer(options: ReducerOptions) -> Reducer:
    return _REDUCERS[options.name](options)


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


_REDUCERS: dict[str, Callable[[Any], Reducer]] = {
    "atomo": AtomoCodec,
    "custom": _users_own,
    "globaltopk": GlobalTopKReducer,
    "half": HalfReducer,
    "halfrank": HalfRankReducer,
    "hintquant": HintQuantReducer,
    "intsgd": IntSGDReducer,
    "natural": NaturalCodec,
    "powersgd": PowerSGDReducer,
    "qsgd": QSGDCodec,
    "randomblock": RandomBlockReducer,
    "randomk": RandomKReducer,
    "randomrank": RandomRankReducer,
    "sign": SignReducer,
    "signnorm": SignNormCodec,
    "signum": SignumReducer,
    "svd": SVDCodec,
    "topk": TopKCodec,
}
