"""Catching ranks that have drifted apart, because a script changed something on only some of them.

The optimizers' settings are compared in every step. The weights and the loss are compared every 100 steps, and before
the model is saved or evaluated. Unlike devices round an update differently, and that is mended, not reported.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from oddfleet.comm.collectives import send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error
from oddfleet.data.fingerprint import project
from oddfleet.data.stats import StepStats
from oddfleet.state.shard import Shard
from oddfleet.state.update import norms_of

AUDIT_STEPS = 100  # So many steps between two copies of the trained weights add a hundredth or two to the traffic.
MENDING_LOSSY_STEPS = 5000
ADVICE = "Make every such change on every rank, and not under `if trainer.is_main`."
# What rounding may add up to in so many steps, as a part of a tensor's norm, by the bytes of an element.
_TOLERANCES = {1: 2e-2, 2: 2e-2, 4: 1e-4, 8: 1e-6}


def settings_mark(settings: Mapping[str, str]) -> list[Any]:
    """A checksum, and the first of them for a message."""
    return [zlib.crc32(repr(settings).encode()), next(iter(settings.values()), "")]


def require_same_settings(group: Group, rank_stats: Sequence[StepStats]) -> None:
    marks = [stats.settings for stats in rank_stats]
    for rank, mark in enumerate(marks):
        if mark and marks[0] and mark != marks[0]:
            rates = f" Their first learning rates are {mark[1]} and {marks[0][1]}." * (mark[1] != marks[0][1])
            raise Error(
                f"Rank {group.name(rank)} has other optimizer settings than rank {group.name(0)}.{rates} {ADVICE}"
            )


def require_same_weights(group: Group, shards: Sequence[Shard], *, mend: bool) -> None:
    """All ranks call it, with the shards that have replicas. With `mend`, all get the first holder's last bits."""
    held = {shard.label: shard.tensor.detach() for shard in shards if not shard.tensor.is_sparse}
    holders: dict[str, dict[int, int]] = {}
    for rank, sums in enumerate(group.exchange("the weights' checksums", {k: checksum(x) for k, x in held.items()})):
        for label, value in sums.items():
            holders.setdefault(label, {})[rank] = value
    apart = [label for label, sums in holders.items() if len(set(sums.values())) > 1]
    if not apart:
        return
    marks = group.exchange("the weights that differ", {label: _mark(held[label]) for label in apart if label in held})
    for label in apart:
        first, *others = holders[label]
        projection, norm, tolerance = marks[first][label]
        for rank in others:
            gap = max(abs(marks[rank][label][0] - projection), abs(marks[rank][label][1] - norm))
            if not gap <= tolerance * norm + 1e-9:
                raise Error(
                    f"{label} has other values on rank {group.name(rank)} than on rank {group.name(first)}. {ADVICE}"
                )
    for label in apart if mend else ():
        first, *others = holders[label]
        send(group, held.get(label), first, others)


def _mark(tensor: Tensor) -> list[float]:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return [checksum(tensor), 0, 0]
    values = tensor.nan_to_num(0, 0, 0)
    return [project(values)[0], norms_of([values])[0], _TOLERANCES[values.real.element_size()]]


def require_same_loss(group: Group, value: Callable[[], tuple[float, float] | None]) -> None:
    """All ranks call it. `value` is the loss of the same few samples and its tolerance, or None if it can't be had."""
    mine = value()
    reports = {rank: each for rank, each in enumerate(group.exchange("the loss of a few samples", mine)) if each}
    values = {rank: loss for rank, (loss, _) in reports.items() if math.isfinite(loss)}
    tolerance = 5 * max((each for _, each in reports.values()), default=0)

    def agree(losses: Sequence[float]) -> bool:
        return all(math.isclose(loss, losses[0], rel_tol=tolerance, abs_tol=tolerance * 1e-3) for loss in losses)

    if agree(list(values.values())):
        return
    again = value()  # A loss or a dataset with a generator of its own gives another value each time.
    if all(group.exchange("whether the loss is steady", not (mine and again) or agree([mine[0], again[0]]))):
        (first, wanted), *others = values.items()
        rank, other = max(others, key=lambda item: abs(item[1] - wanted))
        raise Error(
            f"On the same samples the loss is {other:.6g} on rank {group.name(rank)}, and {wanted:.6g} on rank "
            f"{group.name(first)}. Its weights, a teacher or the model's mode differ between them. {ADVICE}"
        )
