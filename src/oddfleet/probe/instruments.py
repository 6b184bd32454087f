"""The measurements that a layout may ask for. Each of the fleet is made once."""

import functools

from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.probe.fleet import probe_fleet
from oddfleet.probe.links import probe_link
from oddfleet.probe.memory import rank_memory
from oddfleet.probe.rehearsal import rehearse
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.profile import Rehearsal


class Instruments:
    def __init__(
        self, group: Group, objective: Objective, holdings: Holdings, limit: RowLimit, budget_bytes: int
    ) -> None:
        self._budget_bytes = budget_bytes
        self._group, self._objective, self._holdings, self._limit = group, objective, holdings, limit
        self.fleet = functools.cache(functools.partial(probe_fleet, group))
        self.link = functools.cache(functools.partial(probe_link, group))

    def rehearse(self, batch: Batch) -> Rehearsal:
        trained, reserved_bytes = self._holdings.trained(), self._holdings.bytes_to_come()
        held_bytes = sum(p.tensor.nbytes for p in self._holdings.pieces if p.tensor.device == self._group.device)
        free_bytes = max(0, min(rank_memory(self._group).free_bytes, self._budget_bytes - held_bytes))
        return rehearse(self._group, self._objective, batch, trained, self._limit, free_bytes, reserved_bytes)
