"""`Reducer`, the one small protocol behind every compressed sync, and `Reduction`, what it has to work with."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import gather_tensors, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.rows.generators import derive_seed

Reduced = dict[str, tuple[Tensor, Tensor]]


class Reduction:
    """One step, as a reducer sees it. All ranks must await the same collectives, on tensors of the same shapes."""

    def __init__(self, group: Group, seed: int, number: int, weight: float, state: dict[str, Any]) -> None:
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
        self._group = group

    async def sum(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one message."""
        return await sum_tensors(self._group, tensors)

    async def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        return [total.div_(self.ranks) for total in await self.sum(tensors)]

    async def gather(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        """Each rank's list, by rank, in one message. The tensors may have different dtypes."""
        return await gather_tensors(self._group, tensors)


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
