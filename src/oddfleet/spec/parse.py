"""From text such as `powersgd:rank=4` to options.

An option may itself be a method, which then takes the options that the outer one doesn't know:
`diloco:every=30,reducer=topk,fraction=0.01`.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

from oddfleet.spec.errors import Error
from oddfleet.spec.experts import Experts
from oddfleet.spec.local_syncs import LOCAL_SYNCS
from oddfleet.spec.options import Auto, Data, Decay, LayoutOptions, Mean, Options, option_types
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.sharded import Sharded
from oddfleet.spec.spmd import SPMD
from oddfleet.spec.syncs import REDUCERS, Custom, Exact, ReducerOptions, SyncOptions

OptionsT = TypeVar("OptionsT", bound=Options)

LAYOUTS: list[type[LayoutOptions]] = [Auto, Data, Sharded, Pipeline, Experts, SPMD]
SYNCS: list[type[SyncOptions]] = [Exact, *REDUCERS, *LOCAL_SYNCS]
_SWITCHES = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def parse_layout(value: object) -> LayoutOptions:
    return parse_options("layout", value, LAYOUTS)


def parse_ema(value: object) -> Decay | Mean:
    known: list[type[Decay | Mean]] = [Decay, Mean]
    return Decay(rate=value) if isinstance(value, int | float) else parse_options("ema", value, known)


def parse_sync(value: object) -> SyncOptions:
    return _custom(value) or parse_options("sync", value, SYNCS)


def _custom(value: object) -> Custom | None:
    if isinstance(value, Custom):
        return value
    if hasattr(value, "reduce"):
        return Custom(reducer=value)
    if not isinstance(value, str) or "." not in (path := value.partition(":")[0].strip()):
        return None
    given, common = _pairs(path, value.partition(":")[2]), option_types(ReducerOptions)
    arguments = ",".join(f"{key}={text}" for key, text in given.items() if key not in common)
    return Custom(
        reducer=path, arguments=arguments, **{k: _read(t, common[k]) for k, t in given.items() if k in common}
    )


def parse_options(argument: str, value: object, known: Sequence[type[OptionsT]]) -> OptionsT:
    for cls in known:
        if isinstance(value, cls):
            return value
    by_name = {cls.name: cls for cls in known}
    name, _, listed = value.partition(":") if isinstance(value, str) else (repr(value), "", "")
    if (name := name.strip()) not in by_name:
        raise Error(f"Unknown {argument} '{name}'. The known ones: {', '.join(by_name)}.")
    cls = by_name[name]
    types, given = option_types(cls), _pairs(name, listed)  # type: ignore[arg-type]
    values = {key: _read(text, types[key]) for key, text in given.items() if key in types}
    unknown = {key: text for key, text in given.items() if key not in types}

    inner = next((field for field in dataclasses.fields(cls) if ReducerOptions in types[field.name]), None)
    if inner and (text := given.get(inner.name) or (str(inner.default) if inner.default and unknown else "")):
        method, _, own = text.partition(":")
        if inner.name not in given:  # The default's own options give way.
            own = ",".join(f"{key}={value}" for key, value in _pairs(method, own).items() if key not in unknown)
        text = f"{method}:{','.join([own, *(f'{key}={value}' for key, value in unknown.items())])}"
        try:
            values[inner.name] = _custom(text) or parse_options(inner.name, text, REDUCERS)
        except Error as error:
            raise Error(f"{error} Those of {name} itself: {', '.join(types)}." if unknown else str(error)) from None
    elif unknown:
        offer = f"The known ones: {', '.join(reversed(types))}." if types else "It takes none."
        raise Error(f"Unknown option '{next(iter(unknown))}' of the {argument} {name}. {offer}")
    return cls(**values)


def _pairs(name: str, listed: str) -> dict[str, str]:
    pairs = {}
    for item in filter(str.strip, listed.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        if key in pairs:
            raise Error(f"The option {key} of {name} is given twice. Keep one.")
        pairs[key] = text
    return pairs


def _read(text: str, kinds: Sequence[Any]) -> Any:
    """The value, or else the text, which the options then refuse with what they take."""
    kind = type(get_args(kinds[0])[0]) if get_origin(kinds[0]) is Literal else kinds[0]
    if kind is bool:
        return _SWITCHES.get(text.lower(), text)
    with contextlib.suppress(ValueError):
        return kind(text) if kind in (int, float) else text
    return text
