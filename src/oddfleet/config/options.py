"""Options: the frozen classes behind the names that `layout=`, `sync=` and `ema=` take. They check their own values."""

import dataclasses
import functools
import math
import re
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Union, get_args, get_origin, get_type_hints

from oddfleet.config.errors import Error
from oddfleet.config.shares import normalise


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
        """How many of the working ranks hold one copy of the model between them, where all copies are alike."""
        return 1

    def replicas_among(self, ranks: int) -> tuple[tuple[int, ...], ...]:
        """Those of so many working ranks that hold each copy of the model."""
        size = self.replica_size(ranks)
        return tuple(tuple(range(first, first + size)) for first in range(0, ranks, size))

    @property
    def are_unlike(self) -> bool:
        """Whether each replica is laid out in its own way."""
        return False

    @property
    def has_groups(self) -> bool:
        """Whether a stage has several ranks."""
        return False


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


SCHEDULES = ("auto", "gpipe", "1f1b", "zb-h1", "zb-h2", "zb-v")

Groups = tuple[tuple[int, ...], ...]
"""The ranks of each stage of a pipeline, from the first stage on."""


def order_text(replicas: Iterable[Groups]) -> str:
    """As the option `order` takes it."""
    return ":".join("/".join("+".join(map(str, group)) for group in groups) for groups in replicas)


@dataclass(frozen=True, kw_only=True)
class Pipeline(SplitOptions):
    """The model is cut into stages, through which microbatches flow."""

    name = "pipeline"
    schedule: str = "auto"
    """One of `SCHEDULES`, or each stage's passes, as in `FFBWBW/FBFBWW`."""
    microbatches: int | None = bounded(None, at_least=1)
    """Of each replica's rows. Default: the number that is predicted to be fastest."""
    warmup: int | None = bounded(None, at_least=1)
    """The forward passes that the first stage runs before its first backward. Default: the schedule's own."""
    cuts: str = ""
    """The modules at which the second and later stages begin, as in `blocks.2/blocks.5.mlp`. Default: measured.

    Unequal replicas each have their own, with colons between.
    """
    order: str = ""
    """A replica's ranks from the first stage to the last, as in `1/0/2`. Default: the fastest.

    A plus joins the ranks of one stage, as in `0+1/2+3`. A colon parts unequal replicas, as in `0:1/2`.
    """
    stages: Literal["auto", "captured", "eager"] = "auto"
    """Parts of a captured graph, or runs of the model's own blocks. Default: whichever is possible and faster."""
    bits: Literal[8, 4] | None = None
    """Lossy: in training, activations cross the cuts in so many bits, and their gradients in 8."""
    bits_between: Literal["ranks", "hosts", "sites"] = "ranks"
    """The cuts to which `bits` applies."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule not in SCHEDULES:
            object.__setattr__(self, "schedule", _written_schedule(self.schedule))
        if self.are_unlike and self.replicas > 1:
            raise Error(f"order={self.order} lists every replica itself, so leave out replicas={self.replicas}.")

    @property
    def are_unlike(self) -> bool:
        return ":" in self.order

    @property
    def has_groups(self) -> bool:
        return "+" in self.order

    def listed_groups(self) -> list[Groups]:
        """Of each replica that `order` lists. What is no rank is -1."""

        def ranks(group: str) -> tuple[int, ...]:
            return tuple(sorted(int(word) if word.strip().isdecimal() else -1 for word in group.split("+")))

        return [tuple(map(ranks, replica.split("/"))) for replica in self.order.split(":")] if self.order else []

    def replicas_among(self, ranks: int) -> tuple[tuple[int, ...], ...]:
        if not self.are_unlike:
            return super().replicas_among(ranks)
        replicas = tuple(tuple(sorted(sum(groups, ()))) for groups in self.listed_groups())
        if sorted(sum(replicas, ())) != list(range(ranks)):
            raise Error(
                f"The option order is '{self.order}', and {ranks} rank{'s work' if ranks > 1 else ' works'}. Number "
                "them from 0, and list each once: a colon between replicas, and a slash between stages, as in "
                "order=0:1/2. Leave ranks out with the option ranks."
            )
        return replicas


def _written_schedule(text: str) -> str:
    """The letters alone, also from a drawing of `oddfleet schedule` that numbers its passes."""
    is_drawing = bool(re.search(r"stage \d", text))
    lines = re.findall(r"stage (\d+) (.*)", text) if is_drawing else list(enumerate(re.split(r"[/\n]", text.strip())))
    stages: dict[int, str] = {}
    for stage, line in lines:  # A long drawing goes on in further bands.
        stages[int(stage)] = stages.get(int(stage), "") + re.sub(r"[\s.]", "", line)
    one_pass = r"[FBWfbw]\d+" if is_drawing else r"[FBWfbw]\d*"
    if not all(re.fullmatch(f"({one_pass})+", line) for line in stages.values()):
        raise Error(
            f"The option schedule of pipeline takes {' or '.join(SCHEDULES)}, or each stage's passes, not {text!r}. "
            "Copy the last line that oddfleet schedule prints, as in schedule=FFBWBW/FBFBWW."
        )
    for stage, line in stages.items():
        for letter in "FBWfbw":
            numbers = [int(number) for number in re.findall(rf"{letter}(\d+)", line)]
            if numbers != list(range(len(numbers))):
                raise Error(
                    f"Stage {stage} of the schedule must run {letter} for microbatches 0, 1, 2 and so on, in order."
                )
    return "/".join(re.sub(r"\d", "", line) for line in stages.values())


Keep = Literal["none", "forward", "all"]
Prefetch = Literal["none", "before", "after"]


@dataclass(frozen=True, kw_only=True)
class Sharded(SplitOptions):
    """Each rank stores a part of every parameter, by its memory, and takes rows by its speed."""

    name = "sharded"
    keep: Literal["auto", "none", "forward", "all"] = "auto"
    """How long gathered weights stay: not at all, from forward to backward, or always. Default: the most that fits."""
    prefetch: Prefetch = "before"
    """When backward starts to gather the next unit: before or after the present one's, or not until it is needed."""
    offload: bool = False
    """Whether the shards, and the optimizer's step, are on the CPU."""
    unit: float | None = bounded(None, at_least=1)
    """The least number of parameters that are gathered as one. Default: the model's repeated blocks."""
    storage: str = ""
    """What each rank of a replica stores, as in `3:1`. Default: by their memory."""

    def __post_init__(self) -> None:
        given: object = self.storage
        if isinstance(given, Iterable) and not isinstance(given, str):
            object.__setattr__(self, "storage", ":".join(map(str, given)))
        super().__post_init__()
        self.storage_shares()
        if self.unit is not None:
            object.__setattr__(self, "unit", math.ceil(self.unit))

    def storage_shares(self) -> tuple[float, ...] | None:
        try:
            values = [float(text) for text in self.storage.split(":")] if self.storage else None
        except ValueError:
            values = [math.nan]
        if values and not (any(values) and all(0 <= value < math.inf for value in values)):
            raise Error(
                f"The option storage of sharded takes numbers of 0 or more, one a rank and not all 0, such as 3:1, "
                f"not {self.storage!r}."
            )
        return normalise(values) if values else None

    def replica_size(self, ranks: int) -> int:
        size = super().replica_size(ranks)
        shares = self.storage_shares()
        if shares and len(shares) != size:
            raise Error(
                f"storage={self.storage} has {len(shares)} entries for {size} rank{'s' * (size > 1)}"
                f"{' in each replica' * (self.replicas > 1)}. Give one a rank."
            )
        return size


@dataclass(frozen=True, kw_only=True)
class Experts(SplitOptions):
    """Each expert of a mixture lives on one rank, and tokens travel to it."""

    name = "experts"
    rebalance: int = bounded(16, at_least=0)
    """The steps between two looks at the load, after which experts may move. With 0 they never do."""
    lend: bool | None = None
    """Whether a rank with too much to do lends an expert's weights for a pass. Default: where the link makes it pay."""
    chunks: int | None = bounded(None, at_least=1)
    """The parts in which tokens travel, so that one is served while the next arrives. Default: by the link."""


Wish = Literal["auto", "always", "never"]


@dataclass(frozen=True, kw_only=True)
class SPMD(SplitOptions):
    """All ranks run one synthesised program, on shards of unequal size."""

    name = "spmd"
    collectives: Literal["auto", "padded", "exact"] = "auto"
    """Whether unequal shards are filled up to the largest for one collective, or sent as they are."""
    stored: Wish = "auto"
    """Whether a parameter that is used whole is kept split, and gathered for use."""
    factors: Wish = "auto"
    """Whether a linear layer's gradient is formed from gathered inputs and output gradients, and not summed."""
    gflops: str | float | None | Sequence[float] = None  # noqa: RUF036
    """Each rank's GFLOP/s, as `(50, 20)` or `50/20`, or one number for all. Default: measured."""
    mbit: float | None = bounded(None, above=0)
    """What each rank sends in a second, and receives. Default: each collective is measured."""
    latency_ms: float | None = bounded(None, at_least=0)
    """Of a collective. Default: measured, or 0.2 where `mbit` is given."""
    search_seconds: float = bounded(60, at_least=0)
    """After this time a search takes the best program so far."""

    def __post_init__(self) -> None:
        if self.gflops is not None:
            given = self.gflops if isinstance(self.gflops, tuple | list) else str(self.gflops).split("/")
            try:
                speeds = [float(speed) for speed in given]
            except (TypeError, ValueError):
                speeds = []
            if not speeds or not all(0 < speed < math.inf for speed in speeds):
                raise Error(
                    f"The option gflops of spmd takes a number above 0 a rank, as in 50/20, not {self.gflops!r}."
                )
            object.__setattr__(self, "gflops", "/".join(f"{speed:g}" for speed in speeds))
        super().__post_init__()

    def flops_per_second(self) -> tuple[float, ...]:
        return tuple(float(speed) * 1e9 for speed in str(self.gflops).split("/")) if self.gflops else ()
