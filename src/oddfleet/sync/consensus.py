"""The mean of the replicas' models, and a replica's distance from it, in the parameters and in the whole state."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from oddfleet.accelerator import CPU, widest_float
from oddfleet.comm.buckets import make_buckets
from oddfleet.comm.collectives import summed
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.pieces.piece import Piece
from oddfleet.reducers.matrices import in_chunks, widened

_BUCKET_BYTES = 16_000_000
_INFINITE = 1e18
_SKETCH_SIZE = 127  # A prime, so that it has no period in common with a matrix. A distance comes out within about 6%.


@contextlib.contextmanager
def averaged(
    group: Group, state: Sequence[Piece], parameter_weight: float, buffer_weight: float
) -> Iterator[dict[str, float]]:
    """Put the weighted mean in place of each tensor, and give the distances. The weights sum to 1 over the ranks."""
    # What is alike already, such as a mask or a table of constants, must stay so to the bit.
    marks = zip(*group.exchange("what differs", [checksum(piece.tensor) for piece in state]), strict=True)
    tensors = {index: state[index].tensor for index, mark in enumerate(marks) if len(set(mark)) > 1}
    own = {index: tensor.data for index, tensor in tensors.items()}
    on_host = {index: tensor.cpu() for index, tensor in own.items()}  # Where they are summed, and float64 exists.
    wide = {
        index: widened(t) if t.is_floating_point() or t.is_complex() else t.double() for index, t in on_host.items()
    }
    squares = {True: 0.0, False: 0.0}
    try:
        for bucket in make_buckets(wide, _BUCKET_BYTES):
            for index, view in bucket.views.items():
                # With no weight it adds nothing, even if it is infinite, as a running minimum is at first.
                if weight := parameter_weight if isinstance(tensors[index], nn.Parameter) else buffer_weight:
                    torch.mul(wide[index], weight, out=view)
            bucket.flat.copy_(summed(group, "the average model", bucket.flat))
            for index, mean in bucket.views.items():
                if tensors[index].is_floating_point() or tensors[index].is_complex():
                    distance = _measurable(mean - wide[index], tensors[index]).norm()
                    squares[isinstance(tensors[index], nn.Parameter)] += float(distance) ** 2
                else:
                    mean.round_()
                tensors[index].data = mean.to(own[index].dtype, copy=True).to(own[index].device)
        yield _distances(squares[True], squares[False])
    finally:
        for index, tensor in tensors.items():
            tensor.data = own[index]


def sketch(state: Sequence[Piece]) -> Tensor:
    """A few random sums of the parameters, and of the buffers, whose distances are about those of the models."""
    device = state[0].tensor.device if state else CPU
    sums = torch.zeros(2, _SKETCH_SIZE, dtype=widest_float(device), device=device)
    for number, piece in enumerate(state):
        if piece.tensor.is_floating_point() and piece.tensor.numel():
            chunks = in_chunks(_measurable(widened(piece.tensor), piece.tensor), _SKETCH_SIZE)
            signs = _signs(len(chunks), number, chunks.device).to(chunks.dtype)
            with torch.autocast(chunks.device.type, enabled=False):
                sums[int(not isinstance(piece.tensor, nn.Parameter))] += (signs @ chunks).roll(number).to(sums.device)
    return sums.float().cpu()


def sketched_distances(sketches: Sequence[Tensor], rank: int) -> dict[str, float]:
    stacked = torch.stack(list(sketches)).double()
    return _distances(*(stacked[rank] - stacked.mean(0)).square().sum(1).tolist())


def _measurable(values: Tensor, of: Tensor) -> Tensor:
    """A buffer may rightly hold infinities, or numbers that stand for them."""
    return values if isinstance(of, nn.Parameter) else values.where(values.abs() < _INFINITE, 0)


@functools.cache
def _signs(count: int, seed: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (count,), generator=torch.Generator().manual_seed(seed), device=CPU) - 1).to(
        device, torch.int8
    )


def _distances(of_parameters: float, of_buffers: float) -> dict[str, float]:
    return {
        "consensus_distance": math.sqrt(of_parameters),
        "state_consensus_distance": math.sqrt(of_parameters + of_buffers),
    }
