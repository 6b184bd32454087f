"""Keeping buffers as one process would have them, when a batch is cut into parts.

Every part starts from the step's first values. The changes that the parts make are then added up, by the rule that
the rehearsal found for each buffer. BatchNorm's need none of this, as its statistics are global already.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from oddfleet.comm.collectives import summed
from oddfleet.comm.group import Group
from oddfleet.pieces.buffers import Snapshot, buffer_slots, in_float64, write_rounded
from oddfleet.spec.errors import Error
from oddfleet.spec.profile import BufferRule
from oddfleet.spec.tally import Tally


class BufferChanges:
    """Of one attempt at a step."""

    def __init__(self, group: Group, model: nn.Module, rules: dict[str, BufferRule | None]) -> None:
        self._group, self._rules = group, rules
        self._slots = {slot.name: slot for slot in buffer_slots(model) if slot.persistent or slot.name in rules}
        self._before = Snapshot(self._slots.values())
        self.sums: dict[str, Tensor] = {}

    def collect(self, fraction: float) -> None:
        """After a part with this fraction of the batch's rows."""
        changes = self._before.changes()
        for name, change in changes.items() if fraction else ():
            rule = self._rules.get(name, "mean")
            if rule is None and fraction < 1:
                raise Error(
                    f"The buffer {name} follows the rows of a batch in a way that is no mean or sum over them, so a "
                    "split batch would leave it wrong. Update it from oddfleet.all_rows(x), or keep the batch whole: "
                    "shares such as (1, 0), and no microbatches."
                )
            self.sums[name] = self.sums.get(name, 0) + change * (fraction if rule == "mean" else 1)
        if changes:
            self._before.restore(batch_norm=False)

    def commit(self, tallies: Sequence[Tally]) -> None:
        for name in sorted({name for tally in tallies for name in tally.changed_buffers}):
            buffer = self._slots[name].tensor
            assert buffer is not None
            old = in_float64(buffer)
            change = summed(self._group, f"the buffer {name}", self.sums.get(name, torch.zeros_like(old)))
            new = torch.where(change == 0, old, old.nan_to_num(0, 0, 0) + change)
            write_rounded(buffer, new)

    def roll_back(self) -> None:
        self._before.restore()
