"""`Reducer`, the one small protocol behind every compressed sync, and `Reduction`, what it has to work with."""

import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.comm.coroutines import gather_tensors, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.data.modes import derive_seed

Reduced = dict[str, tuple[Tensor, Tensor]]


class Reduction:
    """One step, as a reducer sees it. All ranks must await the same collectives, on tensors of the same shapes."""

    def __init__(
        self, group: Group, seed: int, number: int, weight: float, state: dict[str, Any], checked: bool = False
    ) -> None:
        self.rank = group.rank
        self.ranks = group.size
        self.number = number
        """How many reductions have counted before this one."""
        self.weight = weight
        """What this rank's matrices were multiplied by: ranks × its count / the total. 0 if it had no rows."""
        self.state = state
        """This rank's tensors and JSON values. Changes count only if the step does, and are kept in checkpoints."""
        self.diagnostics: dict[str, float] = {}
        """Joins the step's."""
        self.shared_generator = torch.Generator().manual_seed(derive_seed(seed, number))
        """Draws the same numbers on all ranks. It is on the CPU, since a GPU would draw others."""
        self.own_generator = torch.Generator(group.device).manual_seed(derive_seed(seed, number, group.rank))
        """Draws other numbers on each rank, on its device."""
        self._group = group
        self._checked = checked

    async def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one message."""
        return await sum_tensors(self._group, await self._listed("a sum", tensors))

    async def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        return [total.div_(self.ranks) for total in await self.sum(tensors)]

    async def gather(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Each rank's list, by rank, in one message. The tensors may have different dtypes."""
        return await gather_tensors(self._group, await self._listed("a gather", tensors))

    async def _listed(self, collective: str, tensors: Iterable[Tensor]) -> list[Tensor]:
        listed = list(tensors)
        if isinstance(tensors, Tensor) or not all(isinstance(each, Tensor) for each in listed):
            raise Error("A reducer's collectives take a list of tensors, as in `(total,) = await step.sum([x])`.")
        if self._checked:
            await compare_ranks(self._group, f"{collective} of {[(tuple(t.shape), t.dtype) for t in listed]}")
        return listed


async def compare_ranks(group: Group, point: str, value: float = 0) -> list[float]:
    """Every rank's value, if all are at this point. A backend that is given unequal messages ends the process."""
    mine = torch.tensor([zlib.crc32(point.encode()), value], dtype=torch.float64, device="cpu")
    marks, values = zip(*(message.tolist() for (message,) in await gather_tensors(group, [mine])), strict=True)
    if len(set(marks)) > 1:
        raise Error(
            f"The ranks' reducers went different ways, and that of rank {group.rank} reached {point[:200]}. All must "
            "await the same collectives on tensors of the same shapes: pad what varies to a fixed size."
        )
    return list(values)


class Reducer(ABC):
    """A way to estimate the mean of the ranks' gradients while sending less. Pass one as `sync=`."""

    error_feedback = True
    """Whether what was not sent is added to the next step's input, unless the user says otherwise."""
    overlaps = True
    """Whether `reduce` may be called several times a step, each with some matrices, while backward still runs."""

    def compresses(self, rows: int, columns: int) -> bool:
        """Whether a matrix of this shape goes through `reduce`. Others, and all vectors, are sent whole."""
        return True

    @abstractmethod
    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        """For each name: the estimate of the ranks' mean, the same on all, and what was sent of this rank's matrix.

        Each parameter comes as a finite matrix of its first dimension by the rest, in 32 bits or more. Don't edit it.
        """


class Codec(Reducer):
    """Reducers that compress each rank's matrix on its own. The results can't be summed on the way, so all are
    gathered.
    """

    @abstractmethod
    def encode(self, matrix: Tensor, generator: torch.Generator) -> list[Tensor]:
        """What goes on the wire. Its shapes depend on the matrix's shape alone."""

    @abstractmethod
    def decode(self, payload: Sequence[Tensor], like: Tensor) -> Tensor: ...

    def encode_all(self, matrices: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self.encode(matrix, generator) for matrix in matrices))

    def decode_one(self, message: Sequence[Tensor], matrices: Sequence[Tensor], index: int) -> Tensor:
        """One matrix from a message of `encode_all`."""
        parts = len(message) // len(matrices)
        return self.decode(message[index * parts : (index + 1) * parts], matrices[index])

    async def reduce(self, matrices: dict[str, Tensor], step: Reduction) -> Reduced:
        inputs = list(matrices.values())
        messages = await step.gather(self.encode_all(inputs, step.own_generator))
        reduced = {}
        for index, name in enumerate(matrices):
            sent = self.decode_one(messages[step.rank], inputs, index)
            total = torch.zeros_like(inputs[index])
            for rank, message in enumerate(messages):
                total += sent if rank == step.rank else self.decode_one(message, inputs, index)
            reduced[name] = total.div_(step.ranks), sent
        return reduced


# Parameters as matrices, and the linear algebra that low-rank methods share.


def compressible(tensor: Tensor) -> bool:
    return tensor.dim() > 1 and tensor.is_floating_point() and tensor.numel() > max(len(tensor), tensor[:1].numel())


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))


def as_matrix(tensor: Tensor) -> Tensor:
    """Its first dimension by the rest, in 32 bits at least: a view where that is possible."""
    return widened(tensor).reshape(len(tensor), -1).contiguous()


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


def round_randomly(values: Tensor, generator: torch.Generator) -> Tensor:
    """To one of the two nearest integers, so that the expectation is the value."""
    noise = torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
    return noise.add_(values).floor_()
