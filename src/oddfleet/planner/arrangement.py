"""An arrangement: a layout and a sync on some ranks. A trainer has one at a time, and `auto` may replace it."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oddfleet.comm.group import Group
from oddfleet.layouts.choose import layout_class
from oddfleet.layouts.idle import IdleLayout
from oddfleet.layouts.protocol import Context
from oddfleet.pieces.average import Average
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.update import Applied, Update
from oddfleet.planner.planner import Planner, View
from oddfleet.planner.sidelines import Sidelines
from oddfleet.probe.instruments import Instruments
from oddfleet.report.inspection import Inspection
from oddfleet.rows.fingerprint import require_same_batch
from oddfleet.rows.loss import Objective
from oddfleet.rows.memory import RowLimit
from oddfleet.spec.devices import round_alike
from oddfleet.spec.errors import Error
from oddfleet.spec.local_syncs import LOCAL_SYNCS
from oddfleet.spec.options import Auto, LayoutOptions
from oddfleet.spec.settings import Settings
from oddfleet.spec.shares import normalise
from oddfleet.spec.syncs import Exact, SyncOptions
from oddfleet.spec.tally import Tally
from oddfleet.sync.choose import make_sync

# So many steps between two copies of the trained weights add a hundredth or two to the traffic.
_REALIGN_STEPS, _REALIGN_LOSSY_STEPS = 100, 5000


@dataclass(frozen=True)
class Means:
    """What a trainer has, whatever its arrangement."""

    group: Group
    settings: Settings
    objective: Objective
    holdings: Holdings
    update: Update
    average: Average | None
    instruments: Instruments
    budgets: tuple[int, ...]


class Arrangement:
    """All ranks make it at once. An idle one gets a layout and a sync with nothing to do."""

    def __init__(self, means: Means, options: LayoutOptions) -> None:
        group, settings, holdings = means.group, means.settings, means.holdings
        ranks, kind = options.working_ranks(group.size), layout_class(options.name)
        size = options.replica_size(len(ranks))
        self.options, self.rows_by_replica, self.sidelines = options, kind.rows_by_replica, Sidelines(group, ranks)
        self._means = means
        if self.sidelines.exist:
            _check_idling(means, ranks)
        idle = self.sidelines.is_idle
        working = self.working = group.alone() if idle else group.among(ranks)
        first = working.rank - working.rank % size
        replica = self.replica = working if idle else working.among(range(first, first + size))
        holdings.regroup([ranks[start : start + size] for start in range(0, len(ranks), size)], replica)

        # Where the planner has found a way without replicas, a lossy sync has nothing to save.
        is_needless = isinstance(settings.layout, Auto) and len(ranks) == (1 if kind.data_parallel else size)
        sync: SyncOptions = Exact() if idle or (is_needless and group.size > 1) else settings.sync
        self._drifts = not round_alike(working.members) and not isinstance(sync, tuple(LOCAL_SYNCS))
        self._realign_every = _REALIGN_STEPS if isinstance(sync, Exact) else _REALIGN_LOSSY_STEPS
        self._steps, self._failures = 0, working.failures
        means.update.regroup(replica, group.rank if idle else ranks[first], working if self._drifts else None)
        self.repeats_plan = settings.shares is not None or not isinstance(sync, Exact)
        objective, limit = dataclasses.replace(means.objective, contexts=[]), RowLimit(settings.microbatch_size)
        shares = settings.shares and normalise([settings.shares[rank] for rank in ranks])
        context = self.context = Context(
            working,
            replica,
            objective,
            limit,
            holdings,
            means.instruments.among(working, objective, limit),
            shares if self.sidelines.exist else settings.shares,
            tuple(means.budgets[rank] for rank in ranks),
            may_move=isinstance(sync, Exact) or replica is working,
        )
        self.layout = (IdleLayout if idle else kind)(options, context)
        try:
            self.sync = make_sync(sync, working, replica, self.layout)
            inspected = sync if idle else settings.sync
            self.inspection = Inspection(working, replica, inspected, holdings, means.update)
        except BaseException:
            self.layout.close()
            raise
        self.planner = Planner(group, ranks, context, options, self.layout, self.sync.sends_gradients)
        self.peers = group if self.sidelines.exist else self.sync.peers
        """The ranks that take a step together."""
        self.retrying = (working if len(ranks) == 1 else self.peers).retrying
        """A retry starts all lanes afresh, so idle ranks take part, unless one rank works alone."""

    def at_work(self, peers: Group) -> Group:
        """Those among some peers that the layout may count on."""
        return self.working if self.sidelines.exist else peers

    def tell_idle_ranks(self, own: Tally, applied: Applied, carry: Any, step: int) -> tuple[list[Tally], Applied, Any]:
        """Takes a step as this rank saw it. Gives all ranks' tallies, and the working ranks' update and carry."""
        group, sidelines = self._means.group, self.sidelines
        news = [applied.updated, applied.grad_norm, carry is not None, self.planner.view()]
        tallies, (updated, grad_norm, carries, view) = group.retrying(lambda: sidelines.report(own, news), _nothing)
        require_same_batch(group, [tally.fingerprint for tally in tallies], f"at step {step}")
        if sidelines.is_idle:
            self.planner.heard = View(*view)
            if updated:  # With no parameters, but schedulers and the user's hooks count on it.
                self._means.update.step_optimizers()
        if carries:
            carry = sidelines.show("carry", sum(tally.rows for tally in tallies), carry)
        return tallies, Applied(updated, grad_norm, {}), carry

    def realign(self) -> None:
        """After each step. Unlike devices round an update differently, and nothing else pulls replicas together."""
        if self._failures != self.working.failures:  # A failure may have ended a step on some ranks only.
            self._failures, self._steps = self.working.failures, 0
        self._steps += 1
        if self._drifts and self._steps % self._realign_every == 0:
            self._means.holdings.realign(self.working)

    def close(self) -> None:
        self.layout.close()


def _nothing(_reasons: set[str]) -> None:
    """An idle rank waits while the others repeat their step, and has nothing to recover."""


def _check_idling(means: Means, ranks: Sequence[int]) -> None:
    settings, listed = means.settings, "/".join(map(str, ranks))
    if isinstance(settings.sync, tuple(LOCAL_SYNCS)):
        raise Error(
            f"Under {settings.sync.name} no step waits for all ranks, so ranks={listed} can't keep the others "
            "informed. Leave that option out, and give them a share of 0, or don't start them."
        )
    if settings.shares and any(share for rank, share in enumerate(settings.shares) if rank not in ranks):
        raise Error(f"A rank outside ranks={listed} has a share above 0. Add it to ranks, or set its share to 0.")
    if 0 not in ranks and means.holdings.finest_cut() == "none":
        raise Error(
            f"ranks={listed} leaves out the main rank, which saves the optimizer's settings, and this optimizer may "
            "keep state in them. Add rank 0, or start the ranks in another order."
        )
