"""A run's length and its learning rate at each step. Both follow from the config, so neither has state to save."""

import dataclasses
import math

from oddfleet.zoo.job.config import DEFAULT_STEPS, Config

_LONGEST_DEFAULT_WARMUP = 100


def with_schedule_defaults(config: Config, epoch_batches: int) -> Config:
    total = total_steps(config, epoch_batches)
    warmup = min(total // 10, _LONGEST_DEFAULT_WARMUP) if config.warmup is None else config.warmup
    return dataclasses.replace(config, steps=None if config.epochs else total, warmup=warmup)


def total_steps(config: Config, epoch_batches: int) -> int:
    return config.epochs * epoch_batches if config.epochs else config.steps or DEFAULT_STEPS


def rate_factor(config: Config, epoch_batches: int, steps: int) -> float:
    """The part of the peak learning rate for the update that follows `steps` others."""
    total, warmup = total_steps(config, epoch_batches), config.warmup or 0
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
