"""`Reducer`, the one small protocol behind every compressed sync, and `Reduction`, what it has to work with."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import gather_tensors, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.rows.generators import derive_seed
from oddfleet.spec.errors import Error

Reduced = dict[str, tuple[Tensor, Tensor]]


class Reduction:
    """One step, as a reducer sees it. All ranks must await the same collectives, on tensors of the same shapes."""

    def __init__(
        self, group: Group, seed: int, number: int, weight: float, state: dict[str, Any], checked: bool = False
    ) -> None:
        self.rank, self.ranks = group.rank, group.size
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
        self._group, self._checked = group, checked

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
