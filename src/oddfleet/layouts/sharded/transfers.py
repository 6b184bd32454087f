"""A unit's two transfers, each one all-to-all of bytes, which takes uneven sizes and any mix of dtypes.

Gathering sends each rank's rows to the ranks that compute. Reducing sends each rank its rows of their gradients, which
it sums itself: half of what Gloo's reduce-scatter sends.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes
from oddfleet.comm.transfer import Transfer
from oddfleet.pieces.piece import Piece

_UP, _DOWN = "weights", "weights, downwards"
_ALIGNMENT_BYTES = 16


class Shard(NamedTuple):
    """How one parameter lies in a replica."""

    name: str
    parameter: nn.Parameter
    like: Tensor
    """On the meta device, with the parameter's shape, dtype and memory format."""
    sizes: list[int]
    """The bytes of each rank's rows."""
    piece: Piece | None


def open_lanes(group: Group) -> None:
    """Gloo gets one for each direction between two ranks.

    It sends only once it hears that the receiver is ready. On a single connection that word can queue behind the
    receiver's own payload, and the two directions then take turns.
    """
    group.open_lanes(dict.fromkeys([_UP] if group.backend == "nccl" else [_UP, _DOWN], range(group.size)))


class _BothWays:
    """One all-to-all, on as many lanes as `open_lanes` has opened."""

    def __init__(self, group: Group, sent: Tensor, sent_sizes: list[int], into_sizes: list[int]) -> None:
        self._group, self._into, self._into_sizes = group, sent, into_sizes
        self._transfers: list[Transfer] = []
        if group.size == 1:
            return
        me = group.rank
        sent = sent.to(group.lane(_UP).device)
        self._into = sent.new_empty(sum(into_sizes))
        if group.backend == "nccl":
            self._transfers = [Transfer(group, _UP, sent, sent_sizes, into_sizes, self._into)]
            return
        below, above = slice(me), slice(me + 1, None)
        for name, sources, targets in [(_UP, slice(me + 1), slice(me, None)), (_DOWN, above, below)]:
            (into, received), (part, given) = _of(self._into, into_sizes, sources), _of(sent, sent_sizes, targets)
            self._transfers.append(Transfer(group, name, part, given, received, into))

    def is_completed(self) -> bool:
        return all(transfer.is_completed() for transfer in self._transfers)

    def wait(self) -> None:
        for transfer in self._transfers:
            transfer.wait()


class Gather(_BothWays):
    def __init__(self, group: Group, shards: Sequence[Shard], receivers: Collection[int]) -> None:
        self._shards, ranks = shards, range(group.size)
        own = [as_bytes(shard.piece.tensor) for shard in shards if shard.piece]
        sizes = [sum(shard.sizes[rank] for shard in shards) for rank in ranks]
        sent_sizes = [sizes[group.rank] * (rank in receivers and rank != group.rank) for rank in ranks]
        into_sizes = [sizes[rank] * (group.rank in receivers and rank != group.rank) for rank in ranks]
        super().__init__(group, _joined(own * sum(map(bool, sent_sizes))), sent_sizes, into_sizes)

    def wholes(self) -> list[Tensor]:
        """On a receiver, after `wait`."""
        me, device = self._group.rank, self._group.device
        by_rank = {
            rank: message.split([shard.sizes[rank] for shard in self._shards])
            for rank, message in enumerate(self._into.to(device).split(self._into_sizes))
            if rank != me
        }
        wholes = []
        for index, shard in enumerate(self._shards):
            parts = [runs[index] for runs in by_rank.values()]
            if shard.piece:
                parts.insert(me, as_bytes(shard.piece.tensor).to(device))
            whole = torch.cat(parts).view(shard.like.dtype).view(shard.like.shape)
            if not shard.like.is_contiguous():
                whole = torch.empty_like(shard.like, device=device).copy_(whole)
            wholes.append(whole.data)  # No view, and at version 0.
        return wholes


class Reduce(_BothWays):
    def __init__(
        self, group: Group, shards: Sequence[Shard], senders: Collection[int], gradients: Mapping[str, Tensor]
    ) -> None:
        """A sender gives zeros for the gradients that it lacks."""
        self._shards = sorted(shards, key=lambda shard: -shard.like.element_size())  # So that all are aligned.
        self._senders, ranks = len(senders), range(group.size)
        sizes = [sum(shard.sizes[rank] for shard in shards) for rank in ranks]
        padded = [size + -size % _ALIGNMENT_BYTES for size in sizes]
        parts = []
        if group.rank in senders:
            zero = torch.zeros(1, dtype=torch.uint8, device=group.device)
            flat = [
                as_bytes(gradients[s.name]) if s.name in gradients else zero.expand(sum(s.sizes)) for s in self._shards
            ]
            runs = [whole.split(shard.sizes) for shard, whole in zip(self._shards, flat, strict=True)]
            for rank in ranks:
                parts += [*(run[rank] for run in runs), zero.expand(padded[rank] - sizes[rank])]
        into_sizes = [padded[group.rank] * (rank in senders) for rank in ranks]
        super().__init__(group, _joined(parts), padded if parts else [0] * group.size, into_sizes)

    def sums(self) -> list[tuple[Piece, Tensor]]:
        """Of this rank's pieces, after `wait`."""
        sums, start = [], 0
        for piece in filter(None, (shard.piece for shard in self._shards)):
            tensor = piece.tensor
            parts = self._into.view(self._senders, -1)[:, start : start + tensor.nbytes].view(tensor.dtype)
            sums.append((piece, parts.sum(0).view(tensor.shape).to(tensor.device)))
            start += tensor.nbytes
        return sums


def _of(message: Tensor, sizes: list[int], ranks: slice) -> tuple[Tensor, list[int]]:
    """The part of a message that belongs to a run of ranks, and its sizes by rank."""
    start, chosen = sum(sizes[: ranks.start or 0]), range(len(sizes))[ranks]
    return message[start : start + sum(sizes[ranks])], [size * (rank in chosen) for rank, size in enumerate(sizes)]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device="cpu")
