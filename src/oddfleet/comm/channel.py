"""A channel: messages of tensors from one rank to another, which never block the sender.

Each has a lane of its own, so no order holds between channels, and receives can be posted long before they are due.
They go through the host's memory over Gloo, also between GPUs: NCCL's early receives would occupy the GPU, and can
deadlock with its allocator. Gloo copies a CUDA tensor to the host on a stream and a thread of its own.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oddfleet import accelerator
from oddfleet.comm.group import Group
from oddfleet.comm.raw import split_bytes
from oddfleet.comm.transfer import Transfer

Kinds = Sequence[tuple[Sequence[int], torch.dtype]]
"""The shapes and dtypes of a message's tensors, which both ends know."""


_ALIGNMENT_BYTES = 16


class Channel(NamedTuple):
    purpose: str
    source: int
    target: int

    @property
    def lane(self) -> str:
        return f"{self.purpose} {self.source}>{self.target}"


class Arrival(NamedTuple):
    transfer: Transfer
    like: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor | None]:
        message, device = self.transfer.wait(), self.device
        data, flags = message.split([len(message) - len(self.like), len(self.like)])
        present = flags.tolist()
        tensors = split_bytes(data.to(device, non_blocking=accelerator.copies_in_background(device)), self.like)
        # Some kernels, such as the grouped product, refuse a tensor that begins at any other address.
        tensors = [tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor for tensor in tensors]
        return [tensor if there else None for tensor, there in zip(tensors, present, strict=True)]


class Channels:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._open: set[Channel] = set()
        self._sending: list[Transfer] = []

    def begin(self, channels: Iterable[Channel]) -> None:
        """Open those that are new. All ranks name the same ones."""
        self._sending = []
        if new := sorted(set(channels) - self._open):
            self._group.open_lanes({c.lane: sorted((c.source, c.target)) for c in new}, on_host=True)
            self._open.update(new)

    def send(self, channel: Channel, kinds: Kinds, tensors: Sequence[Tensor | None]) -> None:
        """A None, such as the gradient of something unused, arrives as None."""
        like = _blanks(kinds)
        device = self._group.device if accelerator.gloo_takes(self._group.device) else accelerator.CPU
        message = torch.empty(_size_bytes(like), dtype=torch.uint8, device=device)
        *parts, present = split_bytes(message, [*like, torch.empty(len(like), dtype=torch.uint8, device="meta")])
        present.fill_(1)  # A copy from the host would wait for the GPU.
        for index, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
            if tensor is None:
                part.zero_()
                present[index].zero_()
            else:
                part.copy_(tensor.detach().to_dense())
        self._sending = [transfer for transfer in self._sending if not transfer.is_completed()]
        self._sending.append(Transfer.in_pair(self._group, channel.lane, message, message.new_empty(0)))

    def receive(self, channel: Channel, kinds: Kinds) -> Arrival:
        """The next message."""
        like = _blanks(kinds)
        pinned = accelerator.copies_in_background(self._group.device)
        message = torch.empty(_size_bytes(like), dtype=torch.uint8, device=accelerator.CPU, pin_memory=pinned)
        return Arrival(
            Transfer.in_pair(self._group, channel.lane, message.new_empty(0), message), like, self._group.device
        )

    def finish(self) -> None:
        """Wait until all that was sent has left."""
        while self._sending:
            self._sending.pop().wait()


def _size_bytes(like: Sequence[Tensor]) -> int:
    """A message is the tensors' bytes, and then a byte for each that says whether it is there."""
    return sum(tensor.nbytes + 1 for tensor in like)


def _blanks(kinds: Kinds) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds]
