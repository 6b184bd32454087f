"""Parameters as matrices, and the linear algebra that low-rank methods share."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def compressible(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel() > max(len(tensor), tensor[:1].numel())


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def as_matrix(tensor: Tensor) -> Tensor:
    """Its first dimension by the rest, in 32 bits at least: a view where that is possible."""
    return widened(tensor).reshape(len(tensor), -1).contiguous()


def in_chunks(tensor: Tensor, chunk: int) -> Tensor:
    """Rows of `chunk` entries, the last filled up with zeros."""
    flat = tensor.reshape(-1)
    return (F.pad(flat, (0, -len(flat) % chunk)) if len(flat) % chunk else flat).view(-1, chunk)


def from_chunks(chunks: Tensor, like: Tensor) -> Tensor:
    return chunks.reshape(-1)[: like.numel()].view(like.shape)


def factors_are_smaller(rows: int, columns: int, rank: int) -> bool:
    return rank * (rows + columns) < rows * columns


def gaussian(rows: int, columns: int, generator: torch.Generator, like: Tensor) -> Tensor:
    return torch.randn(rows, columns, generator=generator, dtype=like.dtype, device=generator.device).to(like.device)


def orthonormal(factors: Sequence[Tensor]) -> list[Tensor]:
    """Orthonormal columns with the same span. Factors of one shape go as a batch.

    A column that adds nothing to the span becomes zero: QR would make one up, and another on another device.
    """
    bases: dict[int, Tensor] = {}
    for kind in dict.fromkeys((factor.shape, factor.dtype) for factor in factors):
        alike = [index for index, factor in enumerate(factors) if (factor.shape, factor.dtype) == kind]
        columns = F.normalize(torch.stack([factors[index] for index in alike]), dim=1, eps=1e-30)
        q, kept = _decomposed(columns)
        if (kept[:, 1:] > kept[:, :-1]).any():  # A made-up column has bent those after it, so it must go last.
            q, _ = _decomposed(columns.take_along_dim((~kept).byte().argsort(dim=1, stable=True)[:, None], dim=2))
        bases |= zip(alike, q, strict=True)
    return [bases[index] for index in range(len(factors))]


def _decomposed(columns: Tensor) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(columns)
    diagonal = r.diagonal(dim1=1, dim2=2)
    kept = diagonal.abs() > 100 * torch.finfo(q.dtype).eps
    return q * (diagonal.sign() * kept)[:, None], kept


def revived(factor: Tensor | None, rows: int, rank: int, generator: torch.Generator, like: Tensor) -> Tensor:
    """A start for a power iteration: the last factor in unit columns, with fresh ones where it has none.

    A column that is zero would stay zero for ever.
    """
    fresh = gaussian(rows, rank, generator, like)
    if factor is not None:
        norms = factor.norm(dim=0)
        fresh = torch.where(norms > 100 * torch.finfo(factor.dtype).eps * norms.max(), factor, fresh)
    return F.normalize(fresh, dim=0, eps=1e-30)
