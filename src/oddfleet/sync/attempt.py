"""The matrices of one attempt at a step: collected into buckets, which a job reduces in order as they fill."""

import functools
import math

import torch
from torch import Tensor

from oddfleet.comm.coroutines import Job, Pause, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.update import norms_of
from oddfleet.reducers.feedback import Feedback
from oddfleet.reducers.matrices import widened
from oddfleet.sync.momentum import Momentum


class Attempt:
    def __init__(
        self, group: Group, feedback: Feedback, momentum: Momentum, buckets: list[list[Piece]], factor: float, seed: int
    ) -> None:
        self.buckets, self.finite = buckets, True
        self._group, self._feedback, self._momentum, self._factor, self._seed = group, feedback, momentum, factor, seed
        self._bucket_of = {piece: number for number, bucket in enumerate(buckets) for piece in bucket}
        self._gradients: dict[Piece, Tensor] = {}
        self._used: set[Piece] = set()
        self._sealed = 0
        self._job: Job[dict[str, Tensor]] | None = None

    def start(self, count: float) -> Job[dict[str, Tensor]]:
        self._job = self._job or Job(self._group, self._reduce(count))
        return self._job

    def take(self, piece: Piece) -> None:
        """A gradient that grows after its bucket was sealed stays where it is, and is summed exactly."""
        self._collect(piece)
        while self._sealed < len(self.buckets) and self._used.issuperset(self.buckets[self._sealed]):
            self._seal_next()
        if self._job:
            self._job.advance()

    def close(self, count: float) -> Job[dict[str, Tensor]]:
        for piece in self._bucket_of:
            self._collect(piece)
        while self._sealed < len(self.buckets):
            self._seal_next()
        job = self.start(count)
        job.advance()
        return job

    def unused(self) -> list[int]:
        return [index for index, piece in enumerate(self._bucket_of) if piece not in self._used]

    def _collect(self, piece: Piece) -> None:
        gradient = piece.tensor.grad
        if gradient is not None and not gradient.is_sparse and self._bucket_of.get(piece, -1) >= self._sealed:
            earlier = self._gradients.get(piece)
            self._gradients[piece] = widened(gradient) if earlier is None else earlier + gradient
            self._used.add(piece)
            piece.tensor.grad = None

    def _seal_next(self) -> None:
        bucket = self.buckets[self._sealed]
        finite = math.isfinite(sum(norms_of([self._gradients[piece] for piece in bucket if piece in self._used])))
        for piece in bucket:
            if not finite or piece not in self._used:
                self._gradients[piece] = widened(torch.zeros_like(piece.tensor))
        self.finite &= finite
        self._sealed += 1

    async def _reduce(self, count: float) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        if not self.buckets:
            return means
        (summed,) = await sum_tensors(self._group, [torch.tensor(count, dtype=torch.float64, device="cpu")])
        total = float(summed) if float(summed) > 0 else math.inf
        self._feedback.begin(self._seed, self._group.size * count / total if total < math.inf else 0)
        scale = self._group.size / (self._factor * total)
        for number, bucket in enumerate(self.buckets):
            await Pause(functools.partial(self._is_sealed, number))
            inputs = {p.name: self._momentum.apply(p.name, self._gradients.pop(p) * scale, p.tensor) for p in bucket}
            means |= await self._feedback.reduce(inputs)
        return means

    def _is_sealed(self, number: int) -> bool:
        return number < self._sealed
