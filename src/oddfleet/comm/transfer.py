"""`Transfer`: the one way in which ranks deal bytes out to each other, in any sizes, beside their computing.

Gathers and reductions of shards, tokens on their way to experts, a pipeline's activations and gossip all use it.
"""

import functools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributed import Work

from oddfleet import accelerator
from oddfleet.comm.group import BLOCKING, Group
from oddfleet.comm.raw import (
    as_bytes,
    dtype_name,
    dtype_named,
    from_bytes,
    host_bytes,
    split_bytes,
)


class Transfer:
    """An all-to-all that is under way on a process group. Sizes are in bytes, and by the ranks of the process group."""

    def __init__(
        self,
        group: Group,
        process_group_name: str,
        sent: Tensor,
        sent_sizes: Sequence[int],
        into_sizes: Sequence[int],
        into: Tensor | None = None,
    ) -> None:
        """The tensors are flat bytes. By default what arrives goes into a new one, beside `sent`."""
        process_group = group.process_group(process_group_name)
        self._group = group
        self._into = sent.new_empty(sum(into_sizes)) if into is None else into
        group.count(sum(sent_sizes) - sent_sizes[process_group.rank])
        self.work: Work | None = process_group.all_to_all(self._into, sent, into_sizes, sent_sizes)

    @classmethod
    def in_pair(cls, group: Group, process_group_name: str, sent: Tensor, into: Tensor) -> Self:
        """On a process group of two ranks, to the other and from it. Either tensor may be empty."""
        is_first = group.process_group(process_group_name).rank == 0
        sent_sizes, into_sizes = ([0, len(tensor)] if is_first else [len(tensor), 0] for tensor in (sent, into))
        return cls(group, process_group_name, sent, sent_sizes, into_sizes, into)

    def is_completed(self) -> bool:
        return self.work is None or self.work.is_completed()

    def wait(self) -> Tensor:
        """What has arrived, rank after rank."""
        if self.work is not None:
            self._group.wait(self.work)
            self.work = None  # It holds on to what was sent.
        return self._into


# A channel: messages of tensors from one rank to another, which never block the sender.
#
# Each has a process group of its own, so no order holds between channels, and receives can be posted long before they
# are due. They go through the host's memory over Gloo, also between GPUs: NCCL's early receives would occupy the GPU,
# and can deadlock with its allocator. Gloo copies a CUDA tensor to the host on a stream and a thread of its own.

Kinds = Sequence[tuple[Sequence[int], torch.dtype]]
"""The shapes and dtypes of a message's tensors, which both ends know."""


_ALIGNMENT_BYTES = 16


class Channel(NamedTuple):
    purpose: str
    source: int
    target: int

    @property
    def process_group(self) -> str:
        return f"{self.purpose} {self.source}>{self.target}"

    @property
    def of_sizes(self) -> "Channel":
        """The one that announces this one's messages, where the target can't know their sizes."""
        return self._replace(purpose=f"sizes of {self.purpose}")


class Message(NamedTuple):
    tensors: Sequence[Tensor | None]
    head: Any = None
    """JSON. Only a message that describes itself has one."""


class Arrival(NamedTuple):
    transfer: Transfer
    like: Sequence[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor | None]:
        message = self.transfer.wait()
        device = self.device
        data, flags = message.split([len(message) - len(self.like), len(self.like)])
        present = flags.tolist()
        tensors = split_bytes(data.to(device, non_blocking=accelerator.copies_in_background(device)), self.like)
        # Some kernels, such as the grouped product, refuse a tensor that begins at any other address.
        tensors = [tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor for tensor in tensors]
        return [tensor if there else None for tensor, there in zip(tensors, present, strict=True)]

    def message(self) -> Message:
        return Message(self.wait())


class Announced:
    """A message that describes itself. Its receive is posted once its size has arrived."""

    def __init__(self, group: Group, post: Callable[[int], Transfer], sizes: Transfer) -> None:
        self.sizes = sizes
        self._group = group
        self._post = post
        self._parts: list[Transfer] = []

    def post(self) -> None:
        self._parts = self._parts or [self._post(size) for size in self.sizes.wait().view(torch.int64).tolist()]

    def wait(self) -> Message:
        self.post()
        text, body = self._parts
        head, kinds = json.loads(bytes(host_bytes(text.wait())))
        like = _blanks([(shape, dtype_named(dtype)) for shape, dtype in kinds])
        return Message(Arrival(body, like, self._group.device).wait() if like else [], head)


class Channels:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._open: set[Channel] = set()
        self._sending: list[Transfer] = []
        self._announced: dict[Channel, deque[Announced]] = {}

    def begin(self, channels: Iterable[Channel]) -> None:
        """Open those that are new. All ranks name the same ones."""
        self._sending = []
        self._announced = {}
        if new := sorted(set(channels) - self._open):
            self._group.open_process_groups({c.process_group: sorted((c.source, c.target)) for c in new}, on_host=True)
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
        self._start(channel, message)

    def receive(self, channel: Channel, kinds: Kinds) -> Arrival:
        """The next message."""
        like = _blanks(kinds)
        return Arrival(self._post(channel, _size_bytes(like)), like, self._group.device)

    def announce(self, channel: Channel, message: Message) -> None:
        """Send a message that describes itself. The channel `of_sizes` must be open too."""
        kinds = [(tensor.shape, tensor.dtype) for tensor in message.tensors if tensor is not None]
        text = json.dumps([message.head, [(shape, dtype_name(dtype)) for shape, dtype in kinds]]).encode()
        sizes = torch.tensor([len(text), _size_bytes(_blanks(kinds))], device=accelerator.CPU)
        self._start(channel.of_sizes, as_bytes(sizes))
        self._start(channel, from_bytes(text, torch.uint8, (-1,)))
        self.send(channel, kinds, message.tensors)

    def expect(self, channel: Channel) -> Announced:
        """The next message that describes itself. They must be waited for in order."""
        sizes = self._post(channel.of_sizes, 2 * torch.int64.itemsize)
        announced = Announced(self._group, functools.partial(self._post, channel), sizes)
        self._announced.setdefault(channel, deque()).append(announced)
        return announced

    def advance(self) -> None:
        """Post the receives whose sizes have arrived. Only then do those messages travel, so call this often."""
        for waiting in self._announced.values():
            while waiting and waiting[0].sizes.is_completed():
                waiting.popleft().post()

    def finish(self) -> None:
        """Wait until all that was sent has left."""
        while self._sending:
            self._sending.pop().wait()

    def _start(self, channel: Channel, message: Tensor) -> None:
        self._sending = [transfer for transfer in self._sending if not transfer.is_completed()]
        self._sending.append(Transfer.in_pair(self._group, channel.process_group, message, message.new_empty(0)))

    def _post(self, channel: Channel, size_bytes: int) -> Transfer:
        pinned = accelerator.copies_in_background(self._group.device)
        message = torch.empty(size_bytes, dtype=torch.uint8, device=accelerator.CPU, pin_memory=pinned)
        return Transfer.in_pair(self._group, channel.process_group, message.new_empty(0), message)


def _size_bytes(like: Sequence[Tensor]) -> int:
    """A message is the tensors' bytes, and then a byte for each that says whether it is there."""
    return sum(tensor.nbytes + 1 for tensor in like)


def _blanks(kinds: Kinds) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds]


# Collectives on shards of unequal size, with gradients: each one's backward pass is its adjoint.
#
# All ranks know all sizes, so nothing travels but the tensors. A padded collective fills every shard up to the largest,
# and uses the backend's own algorithm. An exact one sends each shard as it is, in one group of transfers.


class Cut(NamedTuple):
    """A dimension as `outer` equal runs, of each of which rank r holds `sizes[r]` consecutive entries."""

    dim: int
    outer: int
    sizes: tuple[int, ...]

    def shape(self, like: Sequence[int], rank: int | None) -> tuple[int, ...]:
        """Of that rank's shard, or of the whole."""
        size = sum(self.sizes) if rank is None else self.sizes[rank]
        return (*like[: self.dim], self.outer * size, *like[self.dim + 1 :])

    def take(self, whole: Tensor, rank: int) -> Tensor:
        runs: Tensor = whole.unflatten(self.dim, (self.outer, sum(self.sizes)))
        return runs.narrow(self.dim + 1, sum(self.sizes[:rank]), self.sizes[rank]).flatten(self.dim, self.dim + 1)

    def join(self, shards: Sequence[Tensor]) -> Tensor:
        runs = [shard.unflatten(self.dim, (self.outer, size)) for shard, size in zip(shards, self.sizes, strict=True)]
        return torch.cat(runs, self.dim + 1).flatten(self.dim, self.dim + 1)

    def pad(self, shard: Tensor, rank: int) -> Tensor:
        """The whole, with zeros for the other ranks' shards."""
        ranks = range(len(self.sizes))
        return self.join([shard if r == rank else shard.new_zeros(self.shape(shard.shape, r)) for r in ranks])


@dataclass(frozen=True)
class Uneven:
    """The collectives of a group. Its ranks call the same ones in the same order, in forward and so in backward."""

    group: Group
    widen: bool = False
    """Send 16-bit floats as float32, since autocast picks dtypes by device and these ranks' devices differ."""

    def all_gather(self, shard: Tensor, cut: Cut, padded: bool) -> Tensor:
        return self._with_adjoint(shard, self._gather, self._scatter, cut=cut, padded=padded)

    def reduce_scatter(self, term: Tensor, cut: Cut, padded: bool) -> Tensor:
        return self._with_adjoint(term, self._scatter, self._gather, cut=cut, padded=padded)

    def all_reduce(self, term: Tensor) -> Tensor:
        return self._with_adjoint(term, self._sum, self._sum)

    def all_to_all(self, shard: Tensor, old: Cut, new: Cut) -> Tensor:
        """The cuts are along different dimensions."""
        there, back = functools.partial(self._recut, old=old, new=new), functools.partial(self._recut, old=new, new=old)
        return self._with_adjoint(shard, there, back)

    def sum_gradient(self, whole: Tensor) -> Tensor:
        """Changes nothing, but gives `whole` the sum of all ranks' gradients."""
        result: Tensor = _Adjoint.apply(whole, Tensor.detach, functools.partial(self._on_process_group, self._sum))  # type: ignore[no-untyped-call]
        return result

    def _with_adjoint(
        self, x: Tensor, forward: Callable[..., Tensor], backward: Callable[..., Tensor], **settings: Any
    ) -> Tensor:
        there, back = (functools.partial(self._on_process_group, run, **settings) for run in (forward, backward))
        result: Tensor = _Adjoint.apply(x, there, back)  # type: ignore[no-untyped-call]
        return result

    def _on_process_group(self, collective: Callable[..., Tensor], x: Tensor, **settings: object) -> Tensor:
        if self.group.size == 1:
            return x.clone()
        dtype = torch.uint8 if x.dtype == torch.bool else x.dtype
        if self.widen and x.is_floating_point():
            dtype = torch.promote_types(dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            sent = x.to_dense().resolve_conj().to(self.group.process_group(BLOCKING).device, dtype)
            return collective(sent, **settings).to(x.device, x.dtype)

    def _sum(self, term: Tensor) -> Tensor:
        group = self.group
        total = term.clone(memory_format=torch.contiguous_format)
        group.count_sum(total)
        group.wait(group.process_group(BLOCKING).all_reduce(total))
        return total

    def _gather(self, shard: Tensor, cut: Cut, padded: bool) -> Tensor:
        group = self.group
        shapes = [cut.shape(shard.shape, rank) for rank in range(group.size)]
        if not padded:
            return cut.join(self._deal([shard] * group.size, shapes))
        mine = _filled(shard, max(map(math.prod, shapes)))
        shards = [torch.empty_like(mine) for _ in shapes]
        group.count(mine.nbytes * (group.size - 1))
        group.wait(group.process_group(BLOCKING).all_gather([as_bytes(each) for each in shards], as_bytes(mine)))
        return cut.join([each[: math.prod(shape)].view(shape) for each, shape in zip(shards, shapes, strict=True)])

    def _scatter(self, term: Tensor, cut: Cut, padded: bool) -> Tensor:
        group = self.group
        parts = [cut.take(term, rank) for rank in range(group.size)]
        mine = parts[group.rank]
        if not padded:
            return functools.reduce(torch.add, self._deal(parts, [mine.shape] * group.size))
        filled = [_filled(part, max(part.numel() for part in parts)) for part in parts]
        if group.backend == "nccl" and not term.is_complex():
            total = torch.empty_like(filled[0])
            group.count(total.nbytes * (group.size - 1))
            group.wait(group.process_group(BLOCKING).reduce_scatter(total, filled))
        else:
            total = functools.reduce(torch.add, self._deal(filled, [filled[0].shape] * group.size))
        return total[: mine.numel()].view(mine.shape)

    def _recut(self, shard: Tensor, old: Cut, new: Cut) -> Tensor:
        ranks = range(self.group.size)
        shapes = [old.shape(new.shape(shard.shape, self.group.rank), rank) for rank in ranks]
        return old.join(self._deal([new.take(shard, rank) for rank in ranks], shapes))

    def _deal(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send each rank its part. Returns each rank's part for this one, which have these shapes."""
        me = self.group.rank
        width = parts[0].element_size()
        others = [part.reshape(-1) for rank, part in enumerate(parts) if rank != me]
        sent = as_bytes(others[0] if len(others) == 1 else torch.cat(others))
        sent_sizes = [part.numel() * width * (rank != me) for rank, part in enumerate(parts)]
        counts = [math.prod(shape) * (rank != me) for rank, shape in enumerate(shapes)]
        into = parts[0].new_empty(sum(counts))
        Transfer(self.group, BLOCKING, sent, sent_sizes, [count * width for count in counts], as_bytes(into)).wait()
        return [parts[me] if rank == me else flat.view(shapes[rank]) for rank, flat in enumerate(into.split(counts))]


def _filled(tensor: Tensor, length: int) -> Tensor:
    """Flat, with zeros up to that length."""
    return torch.cat([tensor.reshape(-1), tensor.new_zeros(length - tensor.numel())])


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.there = there
        ctx.back = back
        ctx.set_materialize_grads(False)  # Where no rank has a gradient, the parameters behind it must get none.
        # Detached, since autograd forbids writing to a view that a function returns.
        return there(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else _Adjoint.apply(gradient, ctx.back, ctx.there), None, None  # type: ignore[no-untyped-call]
