"""The plan of one trainer: made from a rehearsal on the first batch, and revised from the timings of each step."""

import dataclasses
import warnings
from collections.abc import Sequence

from oddfleet.comm.buckets import SMALLEST_BYTES
from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.planner.balance import Balance
from oddfleet.probe.links import probe_all_reduce
from oddfleet.probe.rehearsal import rehearse
from oddfleet.rows.batch import Batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.fleet import Collective
from oddfleet.spec.plan import Plan
from oddfleet.spec.profile import Profile

_FORWARD_PART = 1 / 3  # Of a step's computing. Gradients can travel during the rest.


class Planner:
    def __init__(self, group: Group, shares: tuple[float, ...] | None, sends_gradients: bool) -> None:
        self.balance = Balance(group.size, shares)
        self.profile: Profile | None = None
        self._group, self._sends_gradients = group, sends_gradients
        # With three replicas or more, the cut into buckets sets the order of a sum. Fixed shares promise the same
        # bits in every run, so there nothing measured may shape the buckets.
        self._repeatable = shares is not None and group.size > 2
        self._transfer_seconds = 0.0

    def plan(self, layout: str) -> Plan:
        compute = self.balance.compute_seconds
        return Plan(
            layout=layout,
            shares=self.balance.shares,
            predicted_seconds=compute and max(compute, compute * _FORWARD_PART + self._transfer_seconds),
            devices=tuple(f"{member.device} on {member.host}" for member in self._group.members),
        )

    def measure(
        self, objective: Objective, batch: Batch, trained: Sequence[Piece], limit: RowLimit, reserved_bytes: int
    ) -> tuple[Profile, Collective | None]:
        """Rehearse on every rank. Returns the profile that all agree on, and the link if buckets may follow it."""
        group = self._group
        gradient_bytes = sum(piece.tensor.nbytes for piece in trained)
        gradient_bytes = max(group.exchange("the start of the rehearsal", gradient_bytes))
        mine = rehearse(group, objective, batch, trained, limit, reserved_bytes)
        rehearsals = group.exchange("the end of the rehearsal", [dataclasses.asdict(mine), batch.rows])
        self.balance.start([rehearsal["seconds_per_row"] for rehearsal, _ in rehearsals], rehearsals[0][1])
        profile = _agreed([Profile(**rehearsal["profile"]) for rehearsal, _ in rehearsals if rehearsal["profile"]])
        if profile.split_losses and group.rank == 0:
            warnings.warn(
                "On a few rows of the first batch the loss is {:.6g}, but {:.6g} when they are split, so training "
                "will differ from one process's. Likely causes: the loss is no mean over rows, so return "
                "(mean, count) with the number of its terms; rows depend on each other, so use oddfleet.all_rows; "
                "or the first dimension is time, so put rows first.".format(*profile.split_losses),
                stacklevel=4,
            )
        link = None
        if self._sends_gradients and group.size > 1 and gradient_bytes > SMALLEST_BYTES:
            link = probe_all_reduce(group, gradient_bytes)
            self._transfer_seconds = link.seconds(gradient_bytes)
        self.profile = profile
        return profile, None if self._repeatable else link


def _agreed(profiles: Sequence[Profile]) -> Profile:
    """Ranks may have rehearsed different rows. What any of them found holds for all."""
    if not profiles:
        return Profile()
    return Profile(
        gradient_order=profiles[0].gradient_order,
        sparse=sorted({name for profile in profiles for name in profile.sparse}),
        terms_per_row=max(profile.terms_per_row for profile in profiles),
        couples_rows=any(profile.couples_rows for profile in profiles),
        carries=any(profile.carries for profile in profiles),
        buffer_rules={name: rule for profile in reversed(profiles) for name, rule in profile.buffer_rules.items()},
        split_losses=next((profile.split_losses for profile in profiles if profile.split_losses), None),
    )
