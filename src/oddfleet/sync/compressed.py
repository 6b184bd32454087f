"""A sync by any reducer. Matrices are reduced in a few buckets while backward still runs; the rest goes exactly.

A reducer gets rank i's mean gradient times W cᵢ / Σc, so that with no loss the mean over ranks is the exact gradient.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import Job, Pause, sum_tensors
from oddfleet.comm.group import Group
from oddfleet.config.fleet import Collective
from oddfleet.config.profile import Profile
from oddfleet.config.syncs import BUCKET_ENDS, Custom, Exact, ReducerOptions
from oddfleet.data.stats import StepStats, total_count
from oddfleet.state.shard import Shard, in_parts
from oddfleet.state.update import norms_of
from oddfleet.sync.base import Sync
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.reducers.base import widened
from oddfleet.sync.reducers.error_feedback import Feedback, on_device
from oddfleet.sync.reducers.registry import make_reducer


class Momentum:
    """Weight decay and momentum on each rank's gradient, before it is compressed, as some papers have them.

    As in `Feedback`, a step's changes count only on `commit`.
    """

    def __init__(self, options: ReducerOptions) -> None:
        self.buffers: Mapping[str, Tensor] = {}
        self.active = bool(options.momentum or options.weight_decay)
        self._options = options
        self._staged: dict[str, Tensor] = {}

    def apply(self, name: str, gradient: Tensor, weight: Tensor) -> Tensor:
        """Edits `gradient`, which has 32 bits at least."""
        beta = self._options.momentum
        kind = self._options.momentum_kind
        if self._options.weight_decay:
            gradient.add_(widened(weight), alpha=self._options.weight_decay)
        if not beta:
            return gradient
        buffer = self._staged[name] = gradient * (1 - beta if kind == "average" else 1)
        if name in self.buffers:
            buffer.add_(self.buffers[name], alpha=beta)
        return gradient.add_(buffer, alpha=beta) if kind == "nesterov" else gradient.copy_(buffer)

    def apply_late(self, name: str, gradient: Tensor) -> Tensor:
        """For a part of the ranks' mean gradient that came after `apply`. Every rank's buffer takes all of it."""
        beta = self._options.momentum
        kind = self._options.momentum_kind
        if not beta:
            return gradient
        addition = gradient * (1 - beta if kind == "average" else 1)
        self._staged[name].add_(addition)
        return gradient.add(addition, alpha=beta) if kind == "nesterov" else addition

    def commit(self, unused: Collection[str]) -> None:
        self.buffers = {**self.buffers, **{name: b for name, b in self._staged.items() if name not in unused}}
        self.discard()

    def discard(self) -> None:
        self._staged = {}


class Attempt:
    """The matrices of one attempt at a step: collected into buckets, which a job reduces in order as they fill."""

    def __init__(
        self,
        group: Group,
        feedback: Feedback,
        momentum: Momentum,
        buckets: list[list[Shard]],
        factor: float,
        seed: int,
        rounds: int,
    ) -> None:
        """For so many `rounds` the buckets travel side by side, round by round. With 0 they take turns."""
        self._rounds = rounds
        self.buckets = buckets
        self.finite = True
        self._group = group
        self._feedback = feedback
        self._momentum = momentum
        self._factor = factor
        self._seed = seed
        self._bucket_of = {shard: number for number, bucket in enumerate(buckets) for shard in bucket}
        self._gradients: dict[Shard, Tensor] = {}
        self._used: set[Shard] = set()
        self._sealed = 0
        self._job: Job[dict[str, Tensor]] | None = None

    def start(self, count: float) -> Job[dict[str, Tensor]]:
        self._job = self._job or Job(self._group, self._reduce(count))
        return self._job

    def take(self, shard: Shard) -> None:
        """A gradient that grows after its bucket was sealed stays where it is, and is summed exactly."""
        self._collect(shard)
        while self._sealed < len(self.buckets) and self._used.issuperset(self.buckets[self._sealed]):
            self._seal_next()
        if self._job:
            self._job.advance()

    def close(self, count: float) -> Job[dict[str, Tensor]]:
        for shard in self._bucket_of:
            self._collect(shard)
        while self._sealed < len(self.buckets):
            self._seal_next()
        job = self.start(count)
        job.advance()
        return job

    def unused(self) -> list[int]:
        return [index for index, shard in enumerate(self._bucket_of) if shard not in self._used]

    def _collect(self, shard: Shard) -> None:
        gradient = shard.tensor.grad
        if gradient is not None and not gradient.is_sparse and self._bucket_of.get(shard, -1) >= self._sealed:
            earlier = self._gradients.get(shard)
            self._gradients[shard] = widened(gradient) if earlier is None else earlier + gradient
            self._used.add(shard)
            shard.tensor.grad = None

    def _seal_next(self) -> None:
        bucket = self.buckets[self._sealed]
        finite = math.isfinite(sum(norms_of([self._gradients[shard] for shard in bucket if shard in self._used])))
        for shard in bucket:
            if not finite or shard not in self._used:
                self._gradients[shard] = widened(torch.zeros_like(shard.tensor))
        self.finite &= finite
        self._sealed += 1

    async def _reduce(self, count: float) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        if not self.buckets:
            return means
        (summed,) = await sum_tensors(self._group, [torch.tensor(count, dtype=torch.float64, device="cpu")])
        total = float(summed) if float(summed) > 0 else math.inf
        self._feedback.begin(self._seed, self._group.size * count / total if total < math.inf else 0)
        scale = self._group.size / (self._factor * total)
        jobs = []
        for number, bucket in enumerate(self.buckets):
            await Pause(functools.partial(self._is_sealed, number))
            inputs = {p.name: self._momentum.apply(p.name, self._gradients.pop(p) * scale, p.tensor) for p in bucket}
            jobs.append(Job(self._group, self._feedback.reduce(inputs)))
            await jobs[-1].until(1 if self._rounds else math.inf)
        for collectives in range(2, self._rounds + 1):
            for job in jobs:
                await job.until(collectives)
        for job in jobs:
            await job.until()
            means |= job.finish()
        return means

    def _is_sealed(self, number: int) -> bool:
        return number < self._sealed


_OVERLAP_BYTES = 4_000_000  # For a smaller model, more messages cost more than they hide.


class CompressedSync(Sync):
    def __init__(self, options: ReducerOptions, group: Group) -> None:
        self.peers = group
        self._exact_steps = options.exact_steps
        # On a long link no bucket waits for another's round trips. But a user's reducer may count on taking turns, and
        # a second power iteration draws random numbers, whose order must be that of one process.
        is_side_by_side = group.far and not isinstance(options, Custom) and options.rounds() <= 2
        self._rounds = options.rounds() if is_side_by_side else 0
        self._feedback = Feedback(options, make_reducer(options), group, of_gradients=True)
        self._momentum = Momentum(options)
        self._exact = ExactSync(Exact(), group)
        self._profile = Profile()
        self._updates = 0
        self._shards: Sequence[Shard] = ()
        self._attempt: Attempt | None = None
        self._unused: set[str] = set()
        self._seconds = 0.0

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        self._profile = profile
        self._exact.prepare(profile, link)

    def begin(self, shards: Sequence[Shard], factor: float, seed: int) -> None:
        self._feedback.discard()
        self._momentum.discard()
        taken = [
            shard
            for shard in self._profile.by_arrival(shards)
            if self._updates >= self._exact_steps and self._feedback.takes(shard.tensor)
        ]
        overlaps = self._feedback.reducer.overlaps and sum(shard.tensor.nbytes for shard in taken) > _OVERLAP_BYTES
        ends = BUCKET_ENDS if overlaps else (1,)
        # Random draws follow the order in a bucket, and a resumed run may have seen gradients arrive in another.
        buckets = [sorted(part, key=lambda p: p.name) for part in in_parts(taken, ends)]
        self._exact.begin(shards, factor, seed, elsewhere=frozenset(taken))
        self._shards = shards
        self._factor = factor
        self._attempt = Attempt(self.peers, self._feedback, self._momentum, buckets, factor, seed, self._rounds)

    def counted(self, count: float) -> None:
        assert self._attempt is not None
        self._attempt.start(count)

    def add(self, shard: Shard, last_pass: bool) -> None:
        assert self._attempt is not None
        self._exact.add(shard, last_pass)
        if last_pass:
            self._attempt.take(shard)

    def finish(self, stats: StepStats) -> list[StepStats]:
        attempt = self._attempt
        self._attempt = None
        assert attempt is not None
        job = attempt.close(stats.count)
        stats.notes = {"finite": attempt.finite, "unused": attempt.unused() if stats.samples else None}
        with self.peers.meanwhile(job.advance):
            rank_stats = self._exact.finish(stats)
        means = job.finish()
        self._seconds = job.busy_seconds

        names = [shard.name for bucket in attempt.buckets for shard in bucket]
        nowhere = set(range(len(names))).intersection(*(t.notes["unused"] for t in rank_stats if t.samples))
        self._unused = {names[index] for index in nowhere}
        # A reducer may hide what is not finite, and the trainer must see it.
        scale = self._factor * total_count(rank_stats) if all(t.notes["finite"] for t in rank_stats) else math.nan
        for shard in self._shards:
            tensor = shard.tensor
            exact = shard.tensor.grad
            if shard.name in means and shard.name not in self._unused:
                estimate = means[shard.name].reshape(tensor.shape)
                if exact is not None and scale:
                    estimate = estimate + self._momentum.apply_late(shard.name, widened(exact.to_dense()) / scale)
                tensor.grad = _like(tensor, _times(estimate, scale))
            elif exact is not None and not exact.is_sparse and self._momentum.active and scale:
                # Both are linear, so for what is sent whole they may as well come after the sum.
                tensor.grad = _like(tensor, self._momentum.apply(shard.name, widened(exact) / scale, tensor) * scale)
        return rank_stats

    def conclude(
        self, rank_stats: list[StepStats], updated: bool, state: Sequence[Shard], unstepped: Collection[str]
    ) -> list[list[StepStats]]:
        if updated:
            self._feedback.commit({*self._unused, *unstepped})
            self._momentum.commit({*self._unused, *unstepped})
            self._updates += 1
        else:
            self._feedback.discard()
        return [rank_stats]

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        return self._feedback.diagnostics(detailed) | {"compress_seconds": self._seconds}

    def state_dict(self) -> dict[str, Any]:
        return {"feedback": self._feedback.state_dict(), "momentum": self._momentum.buffers, "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._feedback.load_state_dict(state.get("feedback", {}))
        self._momentum.buffers = on_device(state.get("momentum", {}), self.peers.device)
        self._updates = state.get("updates", 0)


def _times(tensor: Tensor, scale: float) -> Tensor:
    return tensor if math.isclose(scale, 1, rel_tol=1e-15) else tensor.mul_(scale)


def _like(parameter: Tensor, values: Tensor) -> Tensor:
    """In the parameter's shape, dtype and memory layout, as fused optimizers need."""
    values = values.reshape(parameter.shape)
    alike = values.dtype == parameter.dtype and values.stride() == parameter.stride()
    return values if alike else torch.empty_like(parameter).copy_(values)
