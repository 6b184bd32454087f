"""A channel: messages of tensors from one rank to another, which never block the sender.

Each has a lane of its own, so no order holds between channels, and receives can be posted long before they are due.
They go through the host's memory over Gloo, also between GPUs: NCCL's early receives would occupy the GPU, and can
deadlock with its allocator.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes, join_bytes, split_bytes

_CPU = torch.device("cpu")


class Channel(NamedTuple):
    purpose: str
    source: int
    target: int

    @property
    def lane(self) -> str:
        return f"{self.purpose} {self.source}>{self.target}"


class Arrival(NamedTuple):
    group: Group
    work: Work | None
    message: Tensor
    like: Sequence[Tensor]

    def wait(self) -> list[Tensor]:
        if self.work is not None:
            self.group.wait(self.work)
        return split_bytes(self.message.to(self.group.device, non_blocking=True), self.like)


class Channels:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._open: set[Channel] = set()
        self._sending: list[Work] = []

    def begin(self, channels: Iterable[Channel]) -> None:
        """Open those that are new. All ranks name the same ones."""
        self._sending = []
        if new := sorted(set(channels) - self._open):
            self._group.open_lanes({c.lane: sorted((c.source, c.target)) for c in new}, on_host=True)
            self._open.update(new)

    def send(self, channel: Channel, tensors: Sequence[Tensor]) -> None:
        """They must not change until `finish`."""
        if any(tensor.numel() for tensor in tensors):
            message = as_bytes(tensors[0]).cpu() if len(tensors) == 1 else join_bytes(tensors, _CPU)
            self._group.count(message.nbytes)
            self._sending = [work for work in self._sending if not work.is_completed()]
            self._sending.append(self._start(channel, message.new_empty(0), message))

    def receive(self, channel: Channel, kinds: Sequence[tuple[Sequence[int], torch.dtype]]) -> Arrival:
        """The next message, which has tensors of these shapes and dtypes."""
        like = [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds]
        size_bytes, pinned = sum(tensor.nbytes for tensor in like), self._group.device.type == "cuda"
        message = torch.empty(size_bytes, dtype=torch.uint8, device=_CPU, pin_memory=pinned)
        work = self._start(channel, message, message.new_empty(0)) if size_bytes else None
        return Arrival(self._group, work, message, like)

    def finish(self) -> None:
        """Wait until all that was sent has left."""
        while self._sending:
            self._group.wait(self._sending.pop())

    def _start(self, channel: Channel, into: Tensor, sent: Tensor) -> Work:
        first = self._group.rank == min(channel.source, channel.target)
        into_sizes, sent_sizes = ([0, len(tensor)] if first else [len(tensor), 0] for tensor in (into, sent))
        return self._group.lane(channel.lane).all_to_all(into, sent, into_sizes, sent_sizes)
