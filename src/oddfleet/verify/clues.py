"""Trials on a script's model, loss and data, which may later explain a difference."""

import math
import warnings
import zlib
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from oddfleet.pieces.buffers import Snapshot, buffer_slots
from oddfleet.rows.batch import Batch, LoadedRows, is_loaded
from oddfleet.rows.gap import gap, tolerance_of
from oddfleet.rows.generators import private_generators
from oddfleet.rows.loss import Objective
from oddfleet.rows.modes import eval_mode
from oddfleet.rows.tree import leaves
from oddfleet.torch_compat import Dropout
from oddfleet.verify.record import Flaw

_MOST_ROWS = 64


def mark_of(tree: Any) -> list[Any]:
    """A fingerprint that doesn't depend on the ranks or their shares, for `rows.fingerprint.alike`."""
    exact, projections = 0, []
    for path, leaf in sorted(leaves(tree, "", is_loaded), key=lambda item: item[0]):
        if isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.astype("float64"))
        if isinstance(leaf, LoadedRows):
            exact = zlib.crc32(f"{path}{leaf.end.epoch} {leaf.end.row}".encode(), exact)
        elif isinstance(leaf, str | int):
            exact = zlib.crc32(ascii((path, leaf)).encode(), exact)
        elif isinstance(leaf, Tensor):
            exact = zlib.crc32(f"{path}{tuple(leaf.shape)}".encode(), exact)
            values = plain(leaf).double().reshape(-1).nan_to_num(0, 0, 0)
            weights = torch.arange(len(values), dtype=values.dtype, device=values.device).square_().sin_()
            projections.append([float(values @ weights), float(values.norm())])
    return [exact, *projections]


def mark_of_dataset(dataset: Any, *settings: object) -> list[Any]:
    """By its ends. A stream is left alone, since reading may use it up."""
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        return mark_of(settings)
    with private_generators(0, torch.device("cpu")):
        return mark_of([settings, len(dataset), dataset[0], dataset[len(dataset) - 1]])


def plain(tensor: Tensor) -> Tensor:
    """Dense, real and on the CPU."""
    dense = tensor.detach().to_dense().cpu().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).contiguous()


def switch_off_dropout(model: nn.Module) -> None:
    """Attention and recurrent layers keep their rate as a number of their own."""
    for module in model.modules():
        if isinstance(module, Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "drop_prob")):
                vars(module)[name] = 0.0


def try_loss(objective: Objective, batch: Batch, most_rows: int | None) -> tuple[bool, Flaw]:
    """Whether the loss is random, and what keeps it from being split. A trial that fails proves nothing."""
    rows, tolerance = range(min(batch.rows, most_rows or _MOST_ROWS, _MOST_ROWS)), tolerance_of(objective)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            first, second = (_loss(objective, batch, rows, seed)[0] for seed in (0, 1))
            is_random = abs(first - second) > tolerance / 100 * abs(first)
            with eval_mode([objective.model]):
                return is_random, _flaw(objective, batch, rows, tolerance) if len(rows) > 2 else ""
    except Exception:
        return False, ""


def _flaw(objective: Objective, batch: Batch, rows: range, tolerance: float) -> Flaw:
    i, j = max(1, len(rows) // 5), max(2, len(rows) // 2)
    whole, ab, bc = (_loss(objective, batch, part)[0] for part in (rows, rows[:j], rows[i:]))
    parts = [_loss(objective, batch, part) for part in (rows[:i], rows[i:j], rows[j:])]
    if (found := gap(whole, parts, tolerance)) is None:
        return ""
    a, b, c = (mean for mean, _ in parts)
    if math.isclose(a + b + c, whole, rel_tol=10 * tolerance):
        return "sum"
    if math.isnan(a + b + c) or ab in (a, b) or bc in (b, c):  # A part has no terms.
        return "count"
    # If it is a mean with other weights, two pairs of parts give those away, and they must then predict the whole.
    of_a, of_c = (b - ab) / (ab - a), (b - bc) / (bc - c)
    fits = (
        min(of_a, of_c) > 0 and abs((of_a * a + b + of_c * c) / (of_a + 1 + of_c) - whole) < abs(found[1] - whole) / 50
    )
    return "count" if fits else "coupled"


def _loss(objective: Objective, batch: Batch, rows: range, seed: int = 0) -> tuple[float, float]:
    before = Snapshot(buffer_slots(objective.model))
    try:
        with private_generators(seed, objective.device):
            outcome = objective(batch, rows)
        return float(outcome.mean), outcome.weight
    finally:
        before.restore()
