"""BatchNorm's running statistics, under layouts in which only some ranks run a layer. All ranks keep all of them."""

from collections.abc import Sequence

import torch

from oddfleet.comm.collectives import summed
from oddfleet.comm.group import Group
from oddfleet.pieces.buffers import Slot, Snapshot, in_float64, write_rounded
from oddfleet.spec.tally import Tally


class Statistics:
    """Of one attempt at a step."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._before = Snapshot(slots)
        self._buffers = {slot.name: slot.tensor for slot in slots if slot.tensor is not None}
        self._old = {name: in_float64(buffer).clone() for name, buffer in self._buffers.items()}

    def commit(self, peers: Group, tallies: Sequence[Tally], weight: float) -> None:
        """Add up the changes to the tallies' `changed_buffers`, this rank's times `weight`, in one message."""
        names = sorted({name for tally in tallies for name in tally.changed_buffers})
        if not names or peers.size == 1:
            return
        changes = torch.cat([(in_float64(self._buffers[name]) - self._old[name]).flatten() for name in names])
        total = summed(peers, "BatchNorm's statistics", changes * weight)
        for name, change in zip(names, total.split([self._old[name].numel() for name in names]), strict=True):
            write_rounded(self._buffers[name], self._old[name] + change.view_as(self._old[name]))

    def roll_back(self) -> None:
        self._before.restore()
