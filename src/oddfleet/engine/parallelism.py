"""`Parallelism`: a topology brought to life, with this rank's groups, layout, sync and load balancer."""

import contextlib
import dataclasses
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch

from oddfleet import torch_compat
from oddfleet.comm.collectives import SMALLEST_BYTES
from oddfleet.comm.group import Group
from oddfleet.config.errors import Cause, Error, NoTerms, Phase
from oddfleet.config.fleet import round_alike
from oddfleet.config.local_syncs import LocalOptions, SparseLoCo
from oddfleet.config.options import Auto, Data, Pipeline
from oddfleet.config.plan import Plan
from oddfleet.config.profile import Profile, agreed_profile
from oddfleet.config.settings import Settings
from oddfleet.config.shares import Split, all_to, deal_by_size
from oddfleet.config.syncs import AutoSync, Exact, SyncOptions
from oddfleet.config.topology import Topology
from oddfleet.data.batch import Batch, has_rows, is_loaded
from oddfleet.data.limit import MicrobatchLimit, collector_paused, free_caches
from oddfleet.data.loss import LossFunction, weighted_by
from oddfleet.data.modes import generator_states, restore_generators
from oddfleet.data.splitting import Level, Splitting
from oddfleet.data.stats import StepStats
from oddfleet.data.terms import Terms, totals_of
from oddfleet.data.trees import leaves
from oddfleet.engine.membership import Membership, NoLayout
from oddfleet.engine.splitter import Splitter
from oddfleet.engine.state import TrainingState
from oddfleet.engine.telemetry import Inspection
from oddfleet.layouts.base import LayoutView, layout_class
from oddfleet.layouts.driver import Backprop, Context, Driver
from oddfleet.planner.balancer import LoadBalancer
from oddfleet.profiler.profiler import probe_all_reduce
from oddfleet.state.buffers import Snapshot, buffer_slots
from oddfleet.state.hooks import OutsideGradients
from oddfleet.sync.replica_groups import make_sync

_PATIENCE = 8
_FORWARD_PART = 1 / 3  # Of a step's computing. Gradients can travel during the rest.


def step_under_data(compute_seconds: float, transfer_seconds: float) -> float:
    return max(compute_seconds, compute_seconds * _FORWARD_PART + transfer_seconds)


class Parallelism:
    """All ranks make it at once, and call each method. Making it moves the model's shards where they belong."""

    def __init__(self, state: TrainingState, topology: Topology) -> None:
        _check(state, topology)
        group = state.group
        options = topology.layout
        self.topology = topology
        self.membership = Membership(group, topology)
        self._state = state
        is_spare = self.membership.is_spare

        self.workers = group.alone() if is_spare else group.among(topology.workers)
        copies = [tuple(topology.workers[worker] for worker in replica) for replica in topology.replicas]
        own = next((ranks for ranks in topology.replicas if self.workers.rank in ranks), ())
        self.replica = self.workers if is_spare else self.workers.among(own)
        state.sharded_state.regroup(copies, self.replica)

        self._kind = NoLayout if isinstance(options, Auto) else layout_class(options.name)
        sync = self._sync_options()
        self.is_lossy = not isinstance(sync, Exact)
        if is_spare:
            sync = Exact()
        # Unlike devices round an update differently, as unlike replicas do the gradient's norm, and under these syncs
        # nothing else pulls replicas together.
        are_alike = round_alike(self.workers.members) and not options.are_unlike
        drifts = not are_alike and not sync.steps_apart and not is_spare
        in_fleet = next((ranks for ranks in copies if group.rank in ranks), (group.rank,))
        state.update.regroup(self.replica, in_fleet, (self.workers, topology.replicas[0]) if drifts else None)

        objective = dataclasses.replace(state.objective, contexts=[])
        limit = MicrobatchLimit(state.settings.microbatch_size)
        self.context = Context(
            group=self.workers,
            replica=self.replica,
            replicas=((0,),) if is_spare else topology.replicas,
            objective=objective,
            limit=limit,
            sharded_state=state.sharded_state,
            probe=state.profiler.among(self.workers, objective, limit),
            shares=topology.shares,
            budgets=tuple(state.budgets[rank] for rank in topology.workers),
            may_move=not self.is_lossy or (self.replica is self.workers and not options.has_groups),
            may_reorder=isinstance(state.settings.layout, Auto),
            splits_always=state.settings.split == "always",
        )
        self.layout = (NoLayout if is_spare else self._kind)(options, self.context)
        self.sync = make_sync(sync, self.workers, self.replica, self.context.replicas, self.layout)
        inspected = sync if is_spare else state.settings.sync
        self.inspection = Inspection(self.workers, self.replica, inspected, state.sharded_state, state.update)
        self.balancer = self._make_balancer()
        steps_apart = self.sync.peers.size < self.workers.size
        self.splitter = Splitter(self.context, self.layout, state.findings, is_spare=is_spare, steps_apart=steps_apart)
        self._whole_taker: int | None = None
        self.reads_late = not self.is_lossy and any(member.device.startswith("cuda") for member in self.workers.members)
        """Whether counts stay on a GPU until the passes are over. A lossy sync needs them earlier."""

        self.peers = group if topology.has_spares else self.sync.peers
        """The ranks that take a step together."""
        self.retry_group = self.workers if len(topology.workers) == 1 else self.peers
        """A retry opens all process groups afresh, so spares take part, unless one rank works alone."""
        self.profile: Profile | None = None
        self.paces: list[float | None] = []
        """The seconds of a sample on each rank, in the dry run. So are the bytes of its activations."""
        self.sample_bytes = 0.0
        self.transfer_seconds = 0.0
        """Of summing the gradients."""
        self._decisions: tuple[str | None, dict[str, Any]] = None, {}

    @property
    def samples_by_replica(self) -> bool:
        return self._kind.samples_by_replica

    @property
    def reads_last(self) -> bool:
        """Whether nothing in a step needs the host to wait for a GPU before the gradients' norm."""
        stays_on_gpus = self.workers.size == 1 or self.workers.backend == "nccl"
        return self.reads_late and stays_on_gpus and not (self.layout.captures or self.membership.is_spare)

    def repeats_losses(self, splitting: Splitting) -> bool:
        """Whether a batch that runs again must give the same loss. Other microbatches draw and round otherwise."""
        layout = self.topology.layout
        rounds = self.is_lossy or (isinstance(layout, Pipeline) and layout.bits)
        follows_the_cut = splitting.draws or splitting.takes_statistics or self.context.splits_always
        return splitting.is_watched and not (rounds or follows_the_cut)

    def terms(self, phase: Phase, batch: Batch, loss: LossFunction, among: Group | None = None) -> Terms:
        """How this batch is split. On a loss's first batch, that is checked now."""
        peers = self.sync.peers if phase == "training" or among else self.workers
        return self.splitter.terms(phase, batch, loss, peers)

    def run(
        self,
        phase: Phase,
        terms: Terms,
        loss: LossFunction,
        among: Group | None = None,
        backprop: Backprop | None = None,
    ) -> tuple[Driver, StepStats]:
        """One batch through the layout: of the whole fleet, or with `among` only of this rank's peers."""
        with weighted_by(terms), self.splitter.reviewing(phase, terms, loss):
            if self.splitter.needs_first_pass:
                self._collect_totals(phase, terms, among)
            driver = self._driver(phase, terms, among, backprop)
            if phase == "prediction":
                driver.objective = dataclasses.replace(driver.objective, loss=loss, contexts=[])
            with collector_paused() if backprop else contextlib.nullcontext():
                return driver, self.layout.run(driver)

    @contextlib.contextmanager
    def trying(self, batch: Batch) -> Iterator[Terms]:
        """For dry runs of the loss on this batch, which leave no trace."""
        terms = self.terms("training", batch, self._state.loss.function)
        outside = OutsideGradients()
        outside.include(terms.splitting.effects.trained)
        try:
            with (
                terms.used_for("dry run"),
                weighted_by(terms),
                torch_compat.without_gradient_hooks(outside.tensors),
                torch.compiler.set_stance("force_eager"),  # Or each number of samples would cost a graph.
            ):
                yield terms
        finally:
            outside.roll_back()

    def _collect_totals(self, phase: Phase, terms: Terms, among: Group | None) -> None:
        """A first pass, with the microbatches and the random numbers of the real one, and no backward."""
        device = self.workers.device
        states = generator_states(device)
        buffers = Snapshot(buffer_slots(self._state.model))
        driver = self._driver(phase, terms, among, None)
        driver.phase = "evaluation"
        with terms.used_for("first pass"), torch.set_grad_enabled(torch.is_grad_enabled() and not self.layout.captures):
            own = self.layout.run(driver)
        buffers.restore()
        restore_generators(states, device)
        # The peers have made their own first passes.
        terms.totals = totals_of([StepStats(**fields) for fields in driver.peers.exchange("the sums", vars(own))])

    def _driver(self, phase: Phase, terms: Terms, among: Group | None, backprop: Backprop | None) -> Driver:
        batch = terms.batch
        split = self.split(batch.samples, training=phase == "training", among=among)
        loaded = batch.loaded[0].split if batch.loaded else ()
        if len(loaded) == len(split) > 1 and not among:  # It was split when it was loaded, some steps ago.
            split = loaded
        taker = self.balancer.taker
        relative_size = 1.0
        if backprop and taker is not None and self._goes_by_size(terms, split):
            sizes = batch.sizes()
            dealt = deal_by_size(sizes, self.balancer.balance.shares)
            terms.batch = batch.in_order([sample for own in dealt for sample in own])
            split = tuple(map(len, dealt))
            relative_size = fmean([sizes[sample] for sample in dealt[taker]] or sizes) / (fmean(sizes) or 1) or 1
        if terms.splitting.level == Level.WHOLE:
            largest = max(range(len(split)), key=split.__getitem__)
            if self._whole_taker is None or among:  # Always the same one, which keeps whatever the loss remembers.
                self._whole_taker = largest
            split = all_to(self._whole_taker, batch.samples, len(split))
        peers = self.sync.peers if phase == "training" or among else self.workers
        if peers.size < self.workers.size and taker is not None:
            first = taker - (0 if self.samples_by_replica else peers.rank)
            terms.samples = sum(split[first : first + (1 if self.samples_by_replica else peers.size)]) or 1
        driver = Driver(phase, self.context, terms, split, taker, peers, profile=self.profile, backprop=backprop)
        driver.relative_size = relative_size
        return driver

    def _goes_by_size(self, terms: Terms, split: Split) -> bool:
        """Samples that are collated apart cost by their own lengths. Without a carry, their order is of no account."""
        is_on_trial = any(count and not share for count, share in zip(split, self.balancer.balance.shares, strict=True))
        # Tensors beside the loaded part would keep their order.
        is_all_loaded = not any(has_rows(leaf) for _, leaf in leaves(terms.batch.tree, "", is_loaded))
        is_free = terms.splitting.level == Level.COUNTS and not (self.profile is None or self.profile.carries)
        return (
            terms.batch.collation == "apart" and self.workers.size > 1 and is_all_loaded and is_free and not is_on_trial
        )

    def split(self, samples: int, *, training: bool, among: Group | None = None) -> Split:
        if among is None:
            return self.balancer.balance.split(samples, training)
        return self.balancer.split_within(samples, *((0, 1) if self.samples_by_replica else (among.rank, among.size)))

    def dry_run(self, batch: Batch) -> None:
        """Let the layout measure a batch, agree on what that showed, and set the first shares."""
        state = self._state
        group = self._state.group
        group.exchange("the start of the dry run")
        with self.trying(batch) as terms:
            driver = self._driver("training", terms, None, None)
            driver.peers = self.workers
            mine = self.layout.prepare(driver)
        own_bytes = sum(shard.tensor.nbytes for shard in state.sharded_state.trained() if len(shard.ranks) > 1)
        reports = group.exchange("the end of the dry run", [dataclasses.asdict(mine), batch.samples, own_bytes])
        dry_runs = [report[0] for report in reports]
        self.paces = [dry_run["seconds_per_sample"] for dry_run in dry_runs]
        self.sample_bytes = max(dry_run["bytes_per_sample"] or 0 for dry_run in dry_runs)
        self.balancer.start(self.paces, reports[0][1])
        profile = agreed_profile([Profile(**dry_run["profile"]) for dry_run in dry_runs if dry_run["profile"]])

        link = None
        gradient_bytes = max(report[2] for report in reports)
        if self.sync.sends_gradients and self.workers.size > 1 and gradient_bytes > SMALLEST_BYTES:
            link = probe_all_reduce(self.workers, gradient_bytes)
            self.transfer_seconds = link.seconds(gradient_bytes)
        # With three replicas or more, the cut into buckets sets the order of a sum. Fixed shares promise the same
        # bits in every run, so there nothing measured may shape the buckets.
        is_repeatable = self.topology.shares is not None and self.workers.size > 2
        self.sync.prepare(profile, None if is_repeatable else link)
        state.scale.expect(profile.terms_per_sample)
        self.profile = profile

    def recover(self, causes: set[Cause]) -> None:
        self.reads_late &= NoTerms() not in causes
        self.layout.recover(causes)
        self.splitter.recover(causes)
        free_caches(self.workers.device)

    def change_shares(self, topology: Topology) -> bool:
        """Take up a topology that differs in its fixed shares alone, if no shard has to move for that."""
        are_fixed = topology.shares and self.topology.shares
        if not are_fixed or topology.splits_model or topology.without_shares() != self.topology.without_shares():
            return False
        self.topology = topology
        self.balancer = self._make_balancer()
        self._whole_taker = None
        return True

    def catch_up_spares(self) -> None:
        self.membership.catch_up(self._state.model, self._state.average, self.layout)

    def view(self) -> LayoutView:
        if self.membership.heard_view:
            return self.membership.heard_view
        view = self.layout.view()
        compute = self.balancer.balance.compute_seconds
        by_paces = compute and step_under_data(compute, self.transfer_seconds)
        return view._replace(seconds=view.seconds or by_paces)

    def plan(self) -> Plan:
        topology = self.topology
        view = self.view()
        if self._decisions[0] != view.details or self.membership.is_spare:
            self._decisions = view.details, self.layout.state_dict()  # They can be long, and change with the details.
        return Plan(
            layout=topology.layout.name,
            shares=topology.by_rank(topology.shares or self.balancer.worker_shares(view.work_shares)),
            predicted_seconds=view.seconds,
            devices=tuple(f"{member.device} on {member.host}" for member in self._state.group.members),
            options=str(dataclasses.replace(topology.layout, **view.decided or {})).partition(":")[2],
            sync=str(topology.sync or ""),
            details=view.details,
            decisions=self._decisions[1],
        )

    def _make_balancer(self) -> LoadBalancer:
        return LoadBalancer(self.topology, self._state.group.rank, by_replica=self.samples_by_replica)

    def _sync_options(self) -> SyncOptions:
        settings = self._state.settings
        topology = self.topology
        sync = _chosen_sync(settings, topology)
        has_replicas = len(topology.workers if self._kind.data_parallel else topology.replicas) > 1
        if isinstance(settings.layout, Auto) and not has_replicas and topology.world_size > 1:
            return Exact()  # The planner has found a way without replicas, so a lossy sync has nothing to save.
        is_data = isinstance(topology.layout, Data)
        if isinstance(sync, SparseLoCo) and not is_data:
            sync = dataclasses.replace(sync, sites="none")
        if isinstance(sync, LocalOptions):
            # The ranks of a split replica must land fragments as one, and fixed shares promise the same bits each time.
            usual = 0 if topology.shares else _PATIENCE
            patience = usual if sync.patience is None else sync.patience
            sync = dataclasses.replace(sync, patience=patience if is_data else 0)
        return sync


def _chosen_sync(settings: Settings, topology: Topology) -> SyncOptions:
    """`auto` is exact until it has chosen."""
    return topology.sync or Exact() if isinstance(settings.sync, AutoSync) else settings.sync


def _check(state: TrainingState, topology: Topology) -> None:
    listed = "/".join(map(str, topology.workers))
    sync = _chosen_sync(state.settings, topology)
    if topology.has_spares and sync.steps_apart:
        raise Error(
            f"Under {sync.name} no step waits for all ranks, so ranks={listed} can't keep the others "
            "informed. Leave that option out, and give them a share of 0, or don't start them."
        )
    if 0 not in topology.workers and state.sharded_state.finest_cut() == "none":
        raise Error(
            f"ranks={listed} leaves out the main rank, which saves the optimizer's settings, and this optimizer may "
            "keep state in them. Add rank 0, or start the ranks in another order."
        )
