"""A run's settings. Each is declared here or in `TaskOptions`, once; flags, their help and config keys follow."""

import contextlib
import dataclasses
import difflib
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import tomli_w
from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic.dataclasses import dataclass

from oddfleet.config.errors import Error
from oddfleet.config.plan_file import names_plan_file, read_plan
from oddfleet.config.settings import parse_ema, parse_layout, parse_sync, read_memory
from oddfleet.config.shares import check_shares
from oddfleet.config.stored import parse_toml
from oddfleet.recipes.readers.files import read_chunks, read_start
from oddfleet.recipes.tasks.options import TaskOptions, flag

DEFAULT_STEPS = 1200


def _number(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():
        with contextlib.suppress(ValueError):
            return kind(value)
    return value


def _numbers(value: Any) -> Any:
    """A flag gives a list as `1,2,3`, and TOML as an array."""
    if isinstance(value, str) and value != "all":
        return tuple(_number(part) for part in value.split(",") if part.strip())
    return tuple(value) if isinstance(value, list) else value


def _texts(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else (value,) if isinstance(value, str) else value


def _joined(value: Any) -> Any:
    """TOML may give a budget as a number, and several as an array."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int | float) else value


Fraction = Annotated[float, Field(ge=0, lt=1)]
Epochs = Annotated[tuple[PositiveInt, ...] | Literal["all"], BeforeValidator(_numbers)]


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True))
class Config(TaskOptions):
    """None leaves a choice to the task or the optimizer."""

    steps: PositiveInt | None = None
    """Updates in the whole run. Default: 1200."""
    epochs: PositiveInt | None = None
    """Passes over the data, in place of --steps."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the first weights, the order of the rows and their augmentation."""

    optimizer: Literal["adamw", "adam", "sgd", "nesterov"] | None = None
    """Default: adamw, or adam for moe-large."""
    lr: PositiveFloat | None = None
    """The peak learning rate. Default: one that suits the model, or 0.1 for sgd and nesterov."""
    momentum: Fraction = 0.9
    """SGD's momentum, or Adam's first beta."""
    beta2: Fraction = 0.99
    """Adam's second beta."""
    weight_decay: NonNegativeFloat | None = None
    """It spares norms and biases. Default: 0.1 for adamw, 0 for adam, 0.0005 for sgd and nesterov."""
    override: Annotated[tuple[str, ...], BeforeValidator(_texts)] = ()
    """Other values for parameters by name, as in 'head.*:lr=0.01,weight_decay=0'. lr=0 freezes. May be repeated."""
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: NonNegativeInt | None = None
    """Steps in which the learning rate rises. Default: a tenth of the run, and 100 at most."""
    decay_epochs: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_numbers)] = ()
    """After which epochs the schedule `step` drops, as in 30,60. Default: at half and three quarters of the run."""
    decay_factor: Fraction = 0.1
    """What each drop multiplies the learning rate by."""
    clip_norm: NonNegativeFloat | None = None
    """The most that the gradient's norm may be, or 0 for no limit. Default: 1, or 0 for moe-large."""
    clip_value: NonNegativeFloat | None = None
    """The most that any element of the gradient may be, or 0 for no limit. Default: 0, or 0.05 for moe-large."""
    unit_filters: bool = False
    """Keep each filter of the convolutions at unit norm."""
    ema: Annotated[float | str | None, BeforeValidator(_number)] = None
    """Keep and evaluate an average of the weights: a decay such as 0.999, or mean:restart=100."""

    layout: str = "auto"
    """Where parameters and work go: a layout, or a plan's .json file."""
    sync: Annotated[tuple[str, ...], BeforeValidator(_texts)] = ("exact",)
    """How replicas agree. Repeat it to train with each, and compare them."""
    shares: Annotated[tuple[NonNegativeFloat, ...], BeforeValidator(_numbers)] = ()
    """Each rank's fixed part of the rows, as in 3,1. Default: measured, and followed."""
    memory: Annotated[str | None, BeforeValidator(_joined)] = None
    """The most that a rank may use, as in 24GB, or one for each: 24GB,8GB. Default: measured."""
    precision: Literal["none", "bf16", "fp16"] = "none"
    """Mixed precision."""
    microbatch_size: PositiveInt | None = None
    """The most rows in one pass. Default: what fits each device."""
    workers: NonNegativeInt = 0
    """Processes that load rows for each rank."""

    eval_every: NonNegativeInt = 0
    """Steps between evaluations. With 0, only the end and --eval-epochs have one."""
    eval_epochs: Epochs = ()
    """Evaluate after these epochs, as in 1,5,10, or after all."""
    save_every: NonNegativeInt = 500
    """Steps between checkpoints. With 0, only the end and --save-epochs have one."""
    save_epochs: Epochs = ()
    """Save and evaluate after these epochs, as in 1,5,10, or after all."""
    keep: PositiveInt = 3
    """How many of the latest checkpoints stay. Those of epochs listed by number stay too."""
    tensorboard: bool = False
    """Also write the figures for TensorBoard."""
    wandb: bool = False
    """Also send them to Weights & Biases."""
    trace: Annotated[str, Field(min_length=1)] | None = None
    """A file for a Chrome trace of a few steps of all ranks, which Perfetto opens."""
    trace_steps: PositiveInt | None = None
    """The steps in that trace. Default: 3."""
    trace_warmup: NonNegativeInt | None = None
    """Steps before them. Default: 5, or fewer in a short run."""
    trace_operators: bool = False
    """Add torch.profiler's operators to the trace."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not names_plan_file(self.layout):
            parse_layout(self.layout)
        names = [str(parse_sync(text)) for text in self.sync]
        if not names:
            raise Error('The list of syncs is empty. Name one, as in: sync = "exact"')
        if repeated := [name for name in names if names.count(name) > 1]:
            raise Error(f"The sync {repeated[0]} is given twice. Keep one.")
        if self.ema is not None:
            parse_ema(self.ema)
        if self.shares:
            check_shares(self.shares, len(self.shares))
        if self.memory is not None:
            read_memory(self.memory, budgets_in(self.memory))
        for text in self.override:
            parse_override(text)
        if self.steps and self.epochs:
            raise Error("Both steps and epochs are given. Keep one of them.")

    @property
    def on_meta(self) -> bool:
        # Filters get their unit norm before the trainer has them, so they need values.
        may_split = names_plan_file(self.layout) or parse_layout(self.layout).name not in ("auto", "data")
        return super().on_meta or (may_split and not self.unit_filters)

    @property
    def may_pack(self) -> bool:
        layout = read_plan(self.layout).layout if names_plan_file(self.layout) else parse_layout(self.layout).name
        return layout not in ("spmd", "experts")


def budgets_in(memory: str) -> int:
    return len(re.split("[,:]", memory))


class Override(NamedTuple):
    pattern: str
    values: dict[str, float]


def parse_override(text: str) -> Override:
    pattern, _, listed = text.rpartition(":")
    pairs = [item.partition("=") for item in listed.split(",")]
    values = {key.strip(): _number(value) for key, _, value in pairs}
    numeric = all(not isinstance(value, str) and 0 <= value < math.inf for value in values.values())
    if not (pattern.strip() and numeric and len(values) == len(pairs) and set(values) <= {"lr", "weight_decay"}):
        raise Error(
            f"Can't read the override '{text}'. Give a pattern of names, then lr, weight_decay or both, each a number "
            "of 0 or more: 'head.*:lr=0.01,weight_decay=0'."
        )
    return Override(pattern.strip(), values)


# Settings from flags and from TOML, checked where they come in; and `config.toml` as a run stores it.

VERSION = 1
_MOST_CHUNKS = 32  # More than `parse_toml` takes, so that an endless file is refused without being read.
_KEYS = [field.name for field in dataclasses.fields(Config)]
_ONLY_FLAGS = (
    *("out", "resume", "config", "ranks", "devices", "backend", "timeout", "json", "dry_run"),
    *("join", "ray", "nodes", "max_restarts", "secret_file", "trusted_network"),
)
_OTHER_NAMES = {"learning_rate": "lr", "warmup_steps": "warmup", "max_steps": "steps", "num_workers": "workers"}
_TYPES = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "tuple_type": "a list in square brackets",
}


def read_settings(path: Path) -> dict[str, Any]:
    """The settings that a file gives, and no defaults."""
    if not path.is_file():
        raise Error(f"There is no file {path}. Give --config a TOML file, with lines such as: steps = 100")
    if read_start(path)[1] is None:
        raise Error(f"{path} is a binary file. Give --config a TOML file, with lines such as: steps = 100")
    text = "".join(itertools.islice(read_chunks(path), _MOST_CHUNKS))
    table = parse_toml(text, str(path), 'Write a setting a line, as in: model = "gpt"')
    if table.keys() >= {"version", "augment"} and "flip" not in table:
        # A run stored this before these settings existed. It goes on with the rows that it began with.
        table = {"flip": table["augment"], "overflow": "split", "all_files": True} | table
    version = table.pop("version", VERSION)
    if version != VERSION:
        raise Error(f"{path} has version {version!r}, and this oddfleet reads version {VERSION}. Upgrade oddfleet.")
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in _KEYS:
            raise Error(f"{path}: unknown key `{key}`. {_advice(name, value)}")
        if name in settings:
            raise Error(f"{path}: `{name}` is given twice, once as `{key}`. Keep one.")
        settings[name] = value
    return checked(settings, path)


def checked(settings: Mapping[str, Any], path: Path | None = None) -> dict[str, Any]:
    """The same settings with their proper types. Without a `path`, they come from flags."""
    try:
        config = Config(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        value = settings[name]
        subject = "each entry" if isinstance(first["loc"][-1], int) else "it"
        need = _TYPES.get(first["type"]) or first["msg"].removeprefix("Input should be ")
        if path is None:
            raise Error(f"{flag(name)} is {value}, but {subject} must be {need}.") from None
        unquote = " Leave the quotes out." * (isinstance(value, str) and first["type"] in _TYPES and subject == "it")
        raise Error(f"{path}: `{name}` is {value!r}, but {subject} must be {need}.{unquote}") from None
    except Error as error:
        raise Error(f"{path}: {error}" if path else str(error)) from None
    return {name: getattr(config, name) for name in settings}


def to_toml(config: Config) -> str:
    settings = {name: value for name in _KEYS if (value := getattr(config, name)) not in (None, ())}
    if len(config.sync) == 1:
        settings["sync"] = config.sync[0]
    return tomli_w.dumps({"version": VERSION, **settings})


def _advice(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"The file has no sections: remove the line [{name}]."
    if name in _ONLY_FLAGS:
        return f"Give it on the command line, as {flag(name)}."
    close = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else difflib.get_close_matches(name, _KEYS, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The known ones: {', '.join(_KEYS)}."
