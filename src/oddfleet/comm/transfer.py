"""`Transfer`: the one way in which ranks deal bytes out to each other, in any sizes, beside their computing.

Gathers and reductions of shards, tokens on their way to experts, a pipeline's activations and gossip all use it.
"""

from collections.abc import Sequence
from typing import Self

from torch import Tensor
from torch.distributed import Work

from oddfleet.comm.group import Group


class Transfer:
    """An all-to-all that is under way on a lane. Sizes are in bytes, and by the ranks of the lane."""

    def __init__(
        self,
        group: Group,
        lane_name: str,
        sent: Tensor,
        sent_sizes: Sequence[int],
        into_sizes: Sequence[int],
        into: Tensor | None = None,
    ) -> None:
        """The tensors are flat bytes. By default what arrives goes into a new one, beside `sent`."""
        lane = group.lane(lane_name)
        self._group = group
        self._into = sent.new_empty(sum(into_sizes)) if into is None else into
        group.count(sum(sent_sizes) - sent_sizes[lane.rank])
        self._work: Work | None = lane.all_to_all(self._into, sent, into_sizes, sent_sizes)

    @classmethod
    def in_pair(cls, group: Group, lane_name: str, sent: Tensor, into: Tensor) -> Self:
        """On a lane of two ranks, to the other and from it. Either tensor may be empty."""
        is_first = group.lane(lane_name).rank == 0
        sent_sizes, into_sizes = ([0, len(tensor)] if is_first else [len(tensor), 0] for tensor in (sent, into))
        return cls(group, lane_name, sent, sent_sizes, into_sizes, into)

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def wait(self) -> Tensor:
        """What has arrived, rank after rank."""
        if self._work is not None:
            self._group.wait(self._work)
            self._work = None  # It holds on to what was sent.
        return self._into
