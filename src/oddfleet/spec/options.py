"""The names that `layout=`, `sync=` and `ema=` take, each a frozen class of options.

As text, options follow the name: `"exact:bucket_mb=4"`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import ClassVar, TypeVar, get_args, get_type_hints

from oddfleet.spec.errors import Error


def check_positive(name: str, value: object, *, whole: bool = False) -> None:
    """Refuse anything but None or a number above zero."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not float(value) > 0:
        raise Error(f"{name} must be a {'whole ' if whole else ''}number above 0, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Options:
    name: ClassVar[str]

    def __str__(self) -> str:
        given = [f"{f.name}={getattr(self, f.name)}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"{self.name}:{','.join(given)}" if given else self.name


@dataclass(frozen=True, kw_only=True)
class Auto(Options):
    """Let oddfleet choose the layout."""

    name = "auto"


@dataclass(frozen=True, kw_only=True)
class Data(Options):
    """Every rank holds the whole model, and takes rows in proportion to its speed."""

    name = "data"


@dataclass(frozen=True, kw_only=True)
class Exact(Options):
    """Replicas sum their gradients, uncompressed."""

    name = "exact"
    bucket_mb: float | None = None
    """Megabytes of gradients in one message. Default: sized from the measured link."""

    def __post_init__(self) -> None:
        check_positive("bucket_mb", self.bucket_mb)
        if self.bucket_mb == math.inf:
            raise Error("bucket_mb must be finite. For a single bucket, give the size of the model or more.")


@dataclass(frozen=True, kw_only=True)
class Decay(Options):
    """An average in which the past fades: average = rate · average + (1 − rate) · weights."""

    name = "decay"
    rate: float = 0.999

    def __post_init__(self) -> None:
        if isinstance(self.rate, bool) or not isinstance(self.rate, Real) or not 0 <= float(self.rate) < 1:
            raise Error(f"The decay of ema must be at least 0 and below 1, such as 0.999, not {self.rate!r}.")


@dataclass(frozen=True, kw_only=True)
class Mean(Options):
    """A plain mean of the weights after each update."""

    name = "mean"
    restart: int | None = None
    """The mean starts afresh after this many updates. Default: never."""

    def __post_init__(self) -> None:
        check_positive("restart", self.restart, whole=True)


OptionsT = TypeVar("OptionsT", bound=Options)


def parse_layout(value: object) -> Auto | Data:
    known: list[type[Auto | Data]] = [Auto, Data]
    return _parse("layout", value, known)


def parse_sync(value: object) -> Exact:
    return _parse("sync", value, [Exact])


def parse_ema(value: object) -> Decay | Mean:
    known: list[type[Decay | Mean]] = [Decay, Mean]
    return Decay(rate=value) if isinstance(value, int | float) else _parse("ema", value, known)


def _parse(argument: str, value: object, known: Sequence[type[OptionsT]]) -> OptionsT:
    for cls in known:
        if isinstance(value, cls):
            return value
    by_name = {cls.name: cls for cls in known}
    name, _, listed = value.partition(":") if isinstance(value, str) else (repr(value), "", "")
    if (name := name.strip()) not in by_name:
        raise Error(f"Unknown {argument} '{name}'. The known ones: {', '.join(by_name)}.")
    cls = by_name[name]
    hints = get_type_hints(cls)
    types = {field.name: (get_args(hints[field.name]) or [hints[field.name]])[0] for field in fields(cls)}
    given = {}
    for item in filter(str.strip, listed.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        if key not in types:
            offer = f"The known ones: {', '.join(types)}." if types else "It takes none."
            raise Error(f"Unknown option '{key}' of the {argument} {name}. {offer}")
        if key in given:
            raise Error(f"The option {key} of the {argument} {name} is given twice. Keep one.")
        try:
            given[key] = types[key](text)
        except ValueError:
            kind = "a whole number" if types[key] is int else "a number"
            raise Error(f"The option {key} takes {kind}, as in '{name}:{key}=4', not '{text}'.") from None
    return cls(**given)
