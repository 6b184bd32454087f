"""A few numbers that tell whether ranks were passed the same batch.

Integers must be equal. Floats need only be close: the same loader rounds differently on different processors.
"""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.raw import host_bytes
from oddfleet.config.errors import Error
from oddfleet.data.batch import Batch, LoadedBatch, is_loaded
from oddfleet.data.trees import leaves

_TOLERANCE = 1e-5


def fingerprint(group: Group, batch: Batch) -> list[Any]:
    """A checksum of what must be equal, then a projection of each float tensor and its scale."""
    if group.size == 1:
        return [0]
    if not batch.marks:
        batch.marks.extend(_marks(batch))
    return batch.marks


def _marks(batch: Batch) -> list[Any]:
    exact = 0
    projections = []
    # Sorted, since the order of a dict that was built from a set differs between processes.
    given = [loaded.data for loaded in batch.loaded if loaded.is_given]
    for path, leaf in sorted(leaves(given or batch.tree, "", is_loaded), key=lambda item: item[0]):
        if isinstance(leaf, LoadedBatch):
            exact = zlib.crc32(f"{path}{leaf.split}{leaf.end}".encode(), exact)
        elif isinstance(leaf, str | int | float):
            exact = zlib.crc32(ascii((path, f"{leaf:.5g}" if isinstance(leaf, float) else leaf)).encode(), exact)
        elif isinstance(leaf, Tensor):
            exact = zlib.crc32(f"{path}{tuple(leaf.shape)}".encode(), exact)
            values = leaf.detach().coalesce().values() if leaf.is_sparse else leaf.detach()
            if not (values.is_floating_point() or values.is_complex()):
                exact = zlib.crc32(host_bytes(values), exact)
            elif values.numel():
                projections.append(project(values))
    return [exact, *projections]


def require_same_batch(group: Group, fingerprints: Sequence[list[Any]], when: str) -> None:
    for rank, other in enumerate(fingerprints):
        if not alike(fingerprints[0], other):
            raise Error(
                f"Rank {group.name(rank)} passed another batch than rank 0 {when}. Seed the loader alike on every "
                "rank, with no DistributedSampler, or use trainer.batches()."
            )


def alike(a: list[Any], b: list[Any], tolerance: float = _TOLERANCE) -> bool:
    if a[0] != b[0] or len(a) != len(b):
        return False
    return not any(abs(x - y) > tolerance * scale for (x, scale), (y, _) in zip(a[1:], b[1:], strict=True))


def project(tensor: Tensor) -> list[float]:
    """A weighted sum of its elements, and the scale of that."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    matrix = real.reshape(len(real) if real.dim() else 1, -1).float()
    columns = _weights(matrix.shape[1], matrix.device)
    samples = matrix @ columns
    if not math.isfinite(samples.sum()):  # Masks and missing values.
        samples = matrix.nan_to_num(0, 0, 0).clamp(-1e15, 1e15) @ columns
    scale = samples.abs().sum() + matrix[0].nan_to_num(0, 0, 0).abs().max()  # The second term, for samples that cancel.
    return [float(samples @ _weights(len(samples), matrix.device)), float(scale)]


@functools.lru_cache(maxsize=16)
def _weights(count: int, device: torch.device) -> Tensor:
    """Spread over ±1 with no short period, so that moving a value changes the projection."""
    return ((torch.arange(1, count + 1, device="cpu") * 40_503 % 65_537) / 32_768.5 - 1).float().to(device)
