"""How the job updates a model: its optimizer, its learning rate at each step, and filters of unit norm."""

import dataclasses
import difflib
import math
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet.config.errors import Error
from oddfleet.config.settings import parse_sync
from oddfleet.config.syncs import ReducerOptions
from oddfleet.recipes.job.config import DEFAULT_STEPS, Config, Override, parse_override
from oddfleet.recipes.tasks.task import Task


def trained_convolutions(model: nn.Module) -> dict[str, torch.Size]:
    """The shapes of their weights, by name. There is at least one."""
    weights = {id(m.weight) for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d)}
    if trained := {name: p.shape for name, p in model.named_parameters() if id(p) in weights and p.requires_grad}:
        return trained
    raise Error("--unit-filters needs a convolution that trains, and this model has none. Leave it out.")


def held_filters(optimizer: Optimizer, shapes: Mapping[str, torch.Size]) -> list[Tensor]:
    """This rank's shards of those weights. Under a layout that splits the model, only the optimizer has them."""
    shards = []
    for group in optimizer.param_groups if shapes else ():
        for label, shard in zip(group["param_names"], group["params"], strict=True):
            name = label.partition("[")[0]
            if name in shapes:
                if shard.shape[1:] != shapes[name][1:]:
                    raise Error(f"--unit-filters needs whole filters, and this layout cuts {name}'s. Use another.")
                shards.append(shard)
    return shards


@torch.no_grad()
def normalise_filters(weights: Sequence[Tensor]) -> None:
    for weight in weights:  # (output channels, input channels, *kernel)
        norms = torch.linalg.vector_norm(weight, dim=tuple(range(1, weight.dim())), keepdim=True)
        weight.div_(norms.where(norms > 0, 1))


# The optimizer and its parameter groups: weight decay that spares norms and biases, and overrides by name.

_SGD_RATE = 0.1
_WEIGHT_DECAYS = {"adamw": 0.1, "adam": 0.0, "sgd": 5e-4, "nesterov": 5e-4}


class Optimization(NamedTuple):
    optimizer: torch.optim.Optimizer
    settings: list[dict[str, Any]]
    """Each group's, with its peak learning rate."""
    filters: dict[str, torch.Size]
    """The weights whose filters every update leaves at unit norm."""

    def normalise_filters(self) -> None:
        normalise_filters(held_filters(self.optimizer, self.filters))

    def set_rates(self, factor: float) -> None:
        """Sets the rest as well: a checkpoint brings back the settings of its time, which flags may override."""
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=True):
            group.update(settings, lr=settings["lr"] * factor)


def with_optimizer_defaults(config: Config, task: Task) -> Config:
    name: Any = config.optimizer or task.optimizer
    return dataclasses.replace(
        config,
        optimizer=name,
        lr=config.lr or (task.learning_rate if name.startswith("adam") else _SGD_RATE),
        weight_decay=_WEIGHT_DECAYS[name] if config.weight_decay is None else config.weight_decay,
        clip_norm=task.clip_norm if config.clip_norm is None else config.clip_norm,
        clip_value=task.clip_value if config.clip_value is None else config.clip_value,
    )


def check_syncs(config: Config) -> None:
    """Where one needs another optimizer than an exact run does. A comparison must know before its first run."""
    for options in map(parse_sync, config.sync):
        options.check_optimizer(config.lr or 0, config.momentum, is_adaptive=config.optimizer in ("adamw", "adam"))
        if isinstance(options, ReducerOptions) and options.momentum and config.momentum:
            warnings.warn(
                f"The sync {options} has a momentum of its own, and with the optimizer's on top it trains badly. Add "
                "--momentum 0.",
                stacklevel=2,
            )


def make_optimization(model: nn.Module, config: Config) -> Optimization:
    """`config` has its defaults filled in. Parameters whose override says `lr=0` are frozen."""
    is_adam = config.optimizer in ("adamw", "adam")
    common: dict[str, Any] = {"lr": config.lr}
    if is_adam:
        common["betas"] = (config.momentum, config.beta2)
    else:
        common |= {"momentum": config.momentum, "nesterov": config.optimizer == "nesterov" and config.momentum > 0}

    groups = []
    settings = []
    for (decays, overridden), parameters in _group(model, [parse_override(text) for text in config.override]).items():
        groups.append({"params": parameters})
        settings.append(common | {"weight_decay": config.weight_decay if decays else 0.0} | dict(overridden))
    if not groups:
        raise Error("The overrides freeze every parameter, so nothing would train. Narrow their patterns.")
    adam = torch.optim.AdamW if config.optimizer == "adamw" else torch.optim.Adam
    optimizer = adam(groups, fused=True) if is_adam else torch.optim.SGD(groups)
    optimization = Optimization(optimizer, settings, trained_convolutions(model) if config.unit_filters else {})
    if optimization.filters:
        optimization.normalise_filters()
        # In the optimizer's step, so that gossip, DiLoCo and the running average take in the projected update.
        optimizer.register_step_post_hook(lambda *_: optimization.normalise_filters())
    optimization.set_rates(1.0)
    return optimization


def _group(
    model: nn.Module, overrides: list[Override]
) -> dict[tuple[bool, tuple[tuple[str, float], ...]], list[tuple[str, nn.Parameter]]]:
    """The trained parameters, by whether they decay and by what is overridden. Later overrides win."""
    names: dict[nn.Parameter, list[str]] = {}  # A tied weight answers to each of its names.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.requires_grad:
            names.setdefault(parameter, []).append(name)
    values: dict[nn.Parameter, dict[str, float]] = {parameter: {} for parameter in names}
    for pattern, given in overrides:
        matched = [parameter for parameter, own in names.items() if any(fnmatchcase(name, pattern) for name in own)]
        if not matched:
            close = difflib.get_close_matches(pattern, [own[0] for own in names.values()], cutoff=0)
            raise Error(
                f"The override '{pattern}' matches no trained parameter. It must match a whole name, with * for any "
                f"part. The closest: {', '.join(close)}."
            )
        for parameter in matched:
            values[parameter] |= given

    groups: dict[tuple[bool, tuple[tuple[str, float], ...]], list[tuple[str, nn.Parameter]]] = {}
    for parameter, overridden in values.items():
        if overridden.get("lr") == 0:
            parameter.requires_grad_(False)
        else:
            decays = parameter.dim() > 1 and not names[parameter][0].endswith("bias")
            groups.setdefault((decays, tuple(sorted(overridden.items()))), []).append((names[parameter][0], parameter))
    return groups


# A run's length and its learning rate at each step. Both follow from the config, so neither has state to save.

_LONGEST_DEFAULT_WARMUP = 100


def with_schedule_defaults(config: Config, epoch_batches: int) -> Config:
    total = total_steps(config, epoch_batches)
    warmup = min(total // 10, _LONGEST_DEFAULT_WARMUP) if config.warmup is None else config.warmup
    return dataclasses.replace(config, steps=None if config.epochs else total, warmup=warmup)


def total_steps(config: Config, epoch_batches: int) -> int:
    return config.epochs * epoch_batches if config.epochs else config.steps or DEFAULT_STEPS


def rate_factor(config: Config, epoch_batches: int, steps: int) -> float:
    """The part of the peak learning rate for the update that follows `steps` others."""
    total = total_steps(config, epoch_batches)
    warmup = config.warmup or 0
    if steps < warmup:
        return (steps + 1) / warmup
    passed = (steps - warmup) / max(total - warmup, 1)
    match config.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * passed)) / 2
        case "linear":
            return 1 - passed
        case "step":
            drops = [epoch * epoch_batches for epoch in config.decay_epochs] or [total / 2, total * 3 / 4]
            return config.decay_factor ** sum(steps >= drop for drop in drops)
        case "constant":
            return 1.0
