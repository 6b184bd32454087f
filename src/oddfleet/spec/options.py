"""Options: the frozen classes behind the names that `layout=`, `sync=` and `ema=` take. They check their own values."""

import dataclasses
import functools
import math
import types
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from oddfleet.spec.errors import Error


def check_positive(name: str, value: object, *, whole: bool = False) -> None:
    """Refuse anything but None or a number above zero."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real) or not float(value) > 0:
        raise Error(f"{name} must be a {'whole ' if whole else ''}number above 0, not {value!r}.")


def bounded(default: Any, **bounds: float) -> Any:
    """A field whose value is `above`, `at_least`, `below` or `at_most` some numbers."""
    return dataclasses.field(default=default, metadata=bounds)


@functools.cache
def option_types(cls: type) -> dict[str, tuple[Any, ...]]:
    """The types that each option may have."""
    hints = get_type_hints(cls)
    return {
        field.name: get_args(hint) if get_origin(hint := hints[field.name]) in (Union, types.UnionType) else (hint,)
        for field in dataclasses.fields(cls)
    }


@dataclass(frozen=True, kw_only=True)
class Options:
    name: ClassVar[str]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kinds = getattr(self, field.name), option_types(type(self))[field.name]  # type: ignore[arg-type]
            if not any(_is_of(value, kind) for kind in kinds) or not _is_within(value, field.metadata):
                limits = " and ".join(f"{word.replace('_', ' ')} {bound:g}" for word, bound in field.metadata.items())
                wanted = ", ".join(filter(None, [_wanted(kinds[0]), limits]))
                raise Error(f"The option {field.name} of {self.name} takes {wanted}, not {value!r}.")

    def __str__(self) -> str:
        # Options within options come last, since theirs run to the end of the text.
        fields = sorted(dataclasses.fields(self), key=lambda field: isinstance(getattr(self, field.name), Options))
        given = [f"{f.name}={getattr(self, f.name)}" for f in fields if getattr(self, f.name) != f.default]
        return f"{self.name}:{','.join(given)}" if given else self.name


def _is_of(value: object, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    return kind is Any or isinstance(value, kind)


def _is_within(value: Any, bounds: Any) -> bool:
    if not isinstance(value, Real):
        return True
    number = float(value)
    strictly = bounds.get("above", -math.inf) < number < bounds.get("below", math.inf)
    return bool(strictly and bounds.get("at_least", -math.inf) <= number <= bounds.get("at_most", math.inf))


def _wanted(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(map(str, get_args(kind)))
    return {int: "a whole number", float: "a number", bool: "true or false", str: "text"}.get(
        kind
    ) or f"a {kind.__name__}"


Activations = Literal["keep", "recompute", "offload"]


@dataclass(frozen=True, kw_only=True)
class LayoutOptions(Options):
    activations: Activations = "keep"
    """`recompute` keeps only each block's input for backward, and `offload` keeps that on the CPU."""
    ranks: str = ""
    """Those that take part, as in `0/2`. The others are idle, and hold nothing. Default: all."""

    def working_ranks(self, count: int) -> tuple[int, ...]:
        """In a fleet of `count` ranks."""
        listed = [int(word) if word.strip().isdecimal() else -1 for word in self.ranks.split("/")]
        if self.ranks and (len(set(listed)) < len(listed) or not all(0 <= rank < count for rank in listed)):
            raise Error(
                f"The option ranks of {self.name} is '{self.ranks}', and the fleet has "
                f"{f'ranks 0 to {count - 1}' if count > 1 else 'rank 0 only'}. List some of them, each once, with "
                "slashes between."
            )
        return tuple(sorted(listed) if self.ranks else range(count))

    def replica_size(self, ranks: int) -> int:
        """How many of the working ranks hold one copy of the model between them."""
        return 1


@dataclass(frozen=True, kw_only=True)
class SplitOptions(LayoutOptions):
    """Of a layout that splits the model."""

    replicas: int = bounded(1, at_least=1)
    """Copies of the model, each on a run of consecutive ranks, and joined by the sync."""

    def replica_size(self, ranks: int) -> int:
        if ranks % self.replicas:
            raise Error(
                f"replicas={self.replicas} needs equally many ranks for each, and there are {ranks} in all. Choose a "
                "number that divides that."
            )
        return ranks // self.replicas


@dataclass(frozen=True, kw_only=True)
class Auto(LayoutOptions):
    """Let oddfleet choose the layout, and the ranks, among those that take part."""

    name = "auto"

    def replica_size(self, ranks: int) -> int:
        """Until a layout is chosen, a model that fits no single rank lies on all."""
        return ranks


@dataclass(frozen=True, kw_only=True)
class Data(LayoutOptions):
    """Every rank holds the whole model, and takes rows in proportion to its speed."""

    name = "data"


@dataclass(frozen=True, kw_only=True)
class Decay(Options):
    """An average in which the past fades: average = rate · average + (1 − rate) · weights."""

    name = "decay"
    rate: float = bounded(0.999, at_least=0, below=1)


@dataclass(frozen=True, kw_only=True)
class Mean(Options):
    """A plain mean of the weights after each update."""

    name = "mean"
    restart: int | None = bounded(None, at_least=1)
    """The mean starts afresh after this many updates. Default: never."""
