"""The trainer's plain arguments, read from text such as `powersgd:rank=4` or `24GB`, and checked once."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_origin

from oddfleet.config import options
from oddfleet.config.errors import Error
from oddfleet.config.local_syncs import LOCAL_SYNCS
from oddfleet.config.plan import Plan
from oddfleet.config.shares import check_shares
from oddfleet.config.syncs import REDUCERS, AutoSync, Custom, Exact, ReducerOptions, SyncOptions
from oddfleet.config.units import read_bytes

# From text such as `powersgd:rank=4` to options.
#
# An option may itself be a method, which then takes the options that the outer one doesn't know:
# `diloco:every=30,reducer=topk,fraction=0.01`.

OptionsT = TypeVar("OptionsT", bound=options.Options)

LAYOUTS: list[type[options.LayoutOptions]] = [
    options.Auto,
    options.Data,
    options.Sharded,
    options.Pipeline,
    options.Experts,
    options.SPMD,
]
SYNCS: list[type[SyncOptions]] = [Exact, AutoSync, *REDUCERS, *LOCAL_SYNCS]
_SWITCHES = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def parse_layout(value: object) -> options.LayoutOptions:
    return parse_options("layout", value, LAYOUTS)


def parse_ema(value: object) -> options.Decay | options.Mean:
    known: list[type[options.Decay | options.Mean]] = [options.Decay, options.Mean]
    return options.Decay(rate=value) if isinstance(value, int | float) else parse_options("ema", value, known)


def parse_sync(value: object) -> SyncOptions:
    return _custom(value) or parse_options("sync", value, SYNCS)


def _custom(value: object) -> Custom | None:
    if isinstance(value, Custom):
        return value
    if hasattr(value, "reduce"):
        return Custom(reducer=value)
    if not isinstance(value, str) or "." not in (path := value.partition(":")[0].strip()):
        return None
    given = _pairs(path, value.partition(":")[2])
    common = options.option_types(ReducerOptions)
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
    name = name.strip()
    if name not in by_name:
        raise Error(f"Unknown {argument} '{name}'. The known ones: {', '.join(by_name)}.")
    cls = by_name[name]
    types, given = options.option_types(cls), _pairs(name, listed)  # type: ignore[arg-type]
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


# The trainer's plain arguments, checked once.

_LONGEST_SECONDS = 1e7  # Backends count milliseconds in few bits, so "for ever" is some months.


@dataclass(frozen=True)
class Settings:
    layout: options.LayoutOptions
    sync: SyncOptions
    shares: tuple[float, ...] | None
    clip_norm: float | None
    clip_value: float | None
    microbatch_size: int | None
    ema: options.Decay | options.Mean | None
    split: Literal["safe", "always"] = "safe"

    def common(self) -> dict[str, str]:
        """Those that must be the same on every rank."""
        return {name: str(value) for name, value in vars(self).items() if name != "microbatch_size"}


def read_settings(
    ranks: int,
    layout: object,
    sync: object,
    shares: Sequence[float] | None,
    clip_norm: float | None,
    clip_value: float | None,
    microbatch_size: int | None,
    ema: object,
    split: Any = "safe",
) -> Settings:
    if split not in ("safe", "always"):
        raise Error(f"Unknown split {split!r}. The known ones: 'safe', 'always'.")
    if isinstance(layout, Plan):
        shares = layout.shares if shares is None else shares
        layout = f"{layout.layout}:{layout.options}"
    chosen = parse_layout(layout)
    options.check_positive("clip_norm", clip_norm)
    options.check_positive("clip_value", clip_value)
    options.check_positive("microbatch_size", microbatch_size, whole=True)
    return Settings(
        chosen,
        parse_sync(sync),
        None if shares is None else check_shares(shares, ranks),
        clip_norm,
        clip_value,
        microbatch_size,
        None if ema is None else parse_ema(ema),
        split,
    )


def check_timeout(seconds: float) -> float:
    options.check_positive("timeout", 0 if seconds is None else seconds)
    return min(seconds, _LONGEST_SECONDS)


class MemoryBudget(NamedTuple):
    """Memory budgets as users write them: bytes, or text such as `24GB`, one for all ranks or one a rank.

    What one rank has.
    """

    budget_bytes: int
    overhead_bytes: int = 0
    """The part of the budget that the process needs for itself."""
    host_bytes: int | None = None
    """For its shards, if they are offloaded to another memory."""
    is_given: bool = False
    """Whether the budget is the user's, and not measured."""


def read_memory(value: object, ranks: int) -> tuple[int, ...] | None:
    """Each rank's budget in bytes, or None if they are to be measured. Text may list several: `24GB,8GB`."""
    if value is None:
        return None
    if isinstance(value, str):
        value = re.split("[,:]", value)
    budgets = tuple(map(_read_bytes, value if isinstance(value, Iterable) else [value]))
    if len(budgets) not in (1, ranks):
        raise Error(
            f"memory has {len(budgets)} entries for {ranks} rank{'s' * (ranks > 1)}. Give one for all, or one a rank."
        )
    return budgets * (ranks // len(budgets))


def _read_bytes(value: object) -> int:
    count = math.nan
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            count = read_bytes(value)
    elif isinstance(value, Real) and not isinstance(value, bool):
        count = float(value)
    if not 1 <= count < math.inf:
        raise Error(f"memory must be a number of bytes above 0, or text such as '24GB' or '8 GiB', not {value!r}.")
    return round(count)
