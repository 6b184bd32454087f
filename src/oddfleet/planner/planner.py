"""The shares of one arrangement: set by a rehearsal on the first batch, and revised from the timings of each step."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from oddfleet.comm.buckets import SMALLEST_BYTES
from oddfleet.comm.group import Group
from oddfleet.layouts.choose import layout_class
from oddfleet.layouts.protocol import Context, Layout
from oddfleet.probe.links import probe_all_reduce
from oddfleet.rows.batch import Batch
from oddfleet.spec.balance import Balance
from oddfleet.spec.fleet import Collective
from oddfleet.spec.options import LayoutOptions
from oddfleet.spec.plan import Plan
from oddfleet.spec.profile import Profile
from oddfleet.spec.shares import Split, normalise, split_rows
from oddfleet.spec.tally import Tally, merged

T = TypeVar("T")

_FORWARD_PART = 1 / 3  # Of a step's computing. Gradients can travel during the rest.


class View(NamedTuple):
    """What a layout says of itself. It travels to idle ranks as JSON."""

    work_shares: Sequence[float] | None
    seconds: float | None
    details: str
    decided: dict[str, Any]


class Planner:
    """Rows go to takers: working ranks, or whole replicas under a layout whose ranks work on the same rows."""

    def __init__(
        self,
        group: Group,
        ranks: Sequence[int],
        context: Context,
        options: LayoutOptions,
        layout: Layout,
        sends_gradients: bool,
    ) -> None:
        """`group` is the whole fleet, and `ranks` are those at work, which the context speaks of."""
        shares, size = context.shares, options.replica_size(len(ranks))
        self._taker_size = size = size if layout_class(options.name).rows_by_replica else 1
        self.taker = ranks.index(group.rank) // size if group.rank in ranks else None
        """This rank's entry in a `Split`."""
        self.balance = Balance(len(ranks) // size, shares and tuple(map(math.fsum, self._by_taker(shares))))
        self.profile: Profile | None = None
        self.paces: list[float | None] = []
        """The seconds of a row on each rank, as rehearsed. So are the bytes of its activations."""
        self.row_bytes = 0.0
        self.transfer_seconds = 0.0
        """Of summing the gradients."""
        self.heard: View | None = None
        """On an idle rank, the latest view of the others."""
        self._group, self._ranks, self._context, self._options, self._layout = group, ranks, context, options, layout
        self._sends_gradients = sends_gradients
        # With three replicas or more, the cut into buckets sets the order of a sum. Fixed shares promise the same
        # bits in every run, so there nothing measured may shape the buckets.
        self._repeatable = shares is not None and len(ranks) > 2
        self._decisions: tuple[str | None, dict[str, Any]] = None, {}

    def view(self) -> View:
        compute, layout = self.balance.compute_seconds, self._layout
        by_paces = compute and max(compute, compute * _FORWARD_PART + self.transfer_seconds)
        own = View(layout.work_shares(), layout.predicted_seconds() or by_paces, layout.describe(), layout.decided())
        return self.heard if self.heard and self.taker is None else own

    def plan(self) -> Plan:
        view = self.view()
        within = view.work_shares or normalise([1] * self._taker_size)
        shares = self._context.shares or [share * part for share in self.balance.shares for part in within]
        by_rank = dict(zip(self._ranks, shares, strict=True))
        if self._decisions[0] != view.details or self.taker is None:  # They can be long, and change with the details.
            self._decisions = view.details, self._layout.state_dict()
        return Plan(
            layout=self._options.name,
            shares=tuple(by_rank.get(rank, 0.0) for rank in range(self._group.size)),
            predicted_seconds=view.seconds,
            devices=tuple(f"{member.device} on {member.host}" for member in self._group.members),
            options=str(dataclasses.replace(self._options, **view.decided)).partition(":")[2],
            details=view.details,
            decisions=self._decisions[1],
        )

    def own_split(self, rows: int, peers: Group) -> Split:
        """All rows to the takers among `peers`, which are this rank's replica, or the whole fleet."""
        first, count = (self._group.rank - peers.rank) // self._taker_size, peers.size // self._taker_size
        own = self.balance.shares[first : first + count]
        counts = split_rows(rows, own if any(own) else [1] * count)
        return (0,) * first + counts + (0,) * (len(self.balance.shares) - first - count)

    def observe(self, tallies: Sequence[Tally]) -> None:
        """Of all ranks of the fleet."""
        self.balance.observe([merged(together) for together in self._by_taker(self._of_workers(tallies))])

    def start(self, paces: Sequence[float | None], rows: int) -> None:
        """Set the shares from the seconds of a row on each rank of the fleet."""
        together = self._by_taker([pace or 0 for pace in self._of_workers(paces)])
        self.balance.start([max(paces) or None for paces in together], rows)

    def measure(self, batch: Batch, split: Split) -> tuple[Profile, Collective | None]:
        """Let the layout rehearse. Returns the profile that all agree on, and the link if buckets may follow it."""
        group, working = self._group, self._context.group
        group.exchange("the start of the rehearsal")
        mine = self._layout.prepare(batch, split)
        own_bytes = sum(piece.tensor.nbytes for piece in self._context.holdings.trained() if len(piece.ranks) > 1)
        reports = group.exchange("the end of the rehearsal", [dataclasses.asdict(mine), batch.rows, own_bytes])
        rehearsals, gradient_bytes = [report[0] for report in reports], max(report[2] for report in reports)
        self.paces = [rehearsal["seconds_per_row"] for rehearsal in rehearsals]
        self.row_bytes = max(rehearsal["bytes_per_row"] or 0 for rehearsal in rehearsals)
        self.start(self.paces, reports[0][1])
        profile = _agreed([Profile(**rehearsal["profile"]) for rehearsal in rehearsals if rehearsal["profile"]])
        if profile.split_losses and group.rank == 0:
            warnings.warn(
                "On a few rows of the first batch the loss is {:.6g}, but {:.6g} when they are split, so training "
                "will differ from one process's. Likely causes: the loss is no mean over rows, so return "
                "(mean, count) with the number of its terms; rows depend on each other, so use oddfleet.all_rows; "
                "or the first dimension is time, so put rows first.".format(*profile.split_losses),
                stacklevel=4,
            )
        link = None
        if self._sends_gradients and working.size > 1 and gradient_bytes > SMALLEST_BYTES:
            link = probe_all_reduce(working, gradient_bytes)
            self.transfer_seconds = link.seconds(gradient_bytes)
        self.profile = profile
        self._layout.learn(profile)
        return profile, None if self._repeatable else link

    def _of_workers(self, values: Sequence[T]) -> list[T]:
        return [values[rank] for rank in self._ranks]

    def _by_taker(self, values: Sequence[T]) -> list[Sequence[T]]:
        return [values[first : first + self._taker_size] for first in range(0, len(values), self._taker_size)]


def _agreed(profiles: Sequence[Profile]) -> Profile:
    """Ranks may have rehearsed different rows. What any of them found holds for all."""
    if not profiles:
        return Profile()
    return Profile(
        gradient_order=list(dict.fromkeys(name for profile in profiles for name in profile.gradient_order)),
        sparse=sorted({name for profile in profiles for name in profile.sparse}),
        terms_per_row=max(profile.terms_per_row for profile in profiles),
        couples_rows=any(profile.couples_rows for profile in profiles),
        shares_statistics=any(profile.shares_statistics for profile in profiles),
        carries=any(profile.carries for profile in profiles),
        buffer_rules={name: rule for profile in reversed(profiles) for name, rule in profile.buffer_rules.items()},
        split_losses=next((profile.split_losses for profile in profiles if profile.split_losses), None),
    )
