"""A sync by any reducer. Matrices are reduced in a few buckets while backward still runs; the rest goes exactly.

A reducer gets rank i's mean gradient times W cᵢ / Σc, so that with no loss the mean over ranks is the exact gradient.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece, in_parts
from oddfleet.reducers.choose import make_reducer
from oddfleet.reducers.feedback import Feedback, on_device
from oddfleet.reducers.matrices import widened
from oddfleet.spec.fleet import Collective
from oddfleet.spec.profile import Profile
from oddfleet.spec.syncs import Exact, ReducerOptions
from oddfleet.spec.tally import Tally, total_count
from oddfleet.sync.attempt import Attempt
from oddfleet.sync.exact import ExactSync
from oddfleet.sync.momentum import Momentum
from oddfleet.sync.protocol import Sync

_BUCKET_ENDS = (0.5, 0.85, 1)  # The last is small, as nothing is left to hide it behind.
_FAR_BUCKET_ENDS = (0.5, 1)  # Buckets take turns, and each pays a long delay in every round.
_OVERLAP_BYTES = 4_000_000  # For a smaller model, more messages cost more than they hide.


class CompressedSync(Sync):
    def __init__(self, options: ReducerOptions, group: Group) -> None:
        self.peers, self._exact_steps = group, options.exact_steps
        self._feedback = Feedback(options, make_reducer(options), group, of_gradients=True)
        self._momentum = Momentum(options)
        self._exact = ExactSync(Exact(), group)
        self._profile = Profile()
        self._updates = 0
        self._pieces: Sequence[Piece] = ()
        self._attempt: Attempt | None = None
        self._unused: set[str] = set()
        self._seconds = 0.0

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        self._profile = profile
        self._exact.prepare(profile, link)

    def begin(self, pieces: Sequence[Piece], factor: float, seed: int) -> None:
        self._feedback.discard()
        self._momentum.discard()
        taken = [
            piece
            for piece in self._profile.by_arrival(pieces)
            if self._updates >= self._exact_steps and self._feedback.takes(piece.tensor)
        ]
        overlaps = self._feedback.reducer.overlaps and sum(piece.tensor.nbytes for piece in taken) > _OVERLAP_BYTES
        ends = (_FAR_BUCKET_ENDS if self.peers.far else _BUCKET_ENDS) if overlaps else (1,)
        # Random draws follow the order in a bucket, and a resumed run may have seen gradients arrive in another.
        buckets = [sorted(part, key=lambda p: p.name) for part in in_parts(taken, ends)]
        self._exact.begin(pieces, factor, seed, elsewhere=frozenset(taken))
        self._pieces, self._factor = pieces, factor
        self._attempt = Attempt(self.peers, self._feedback, self._momentum, buckets, factor, seed)

    def counted(self, count: float) -> None:
        assert self._attempt is not None
        self._attempt.start(count)

    def add(self, piece: Piece, last_pass: bool) -> None:
        assert self._attempt is not None
        self._exact.add(piece, last_pass)
        if last_pass:
            self._attempt.take(piece)

    def finish(self, tally: Tally) -> list[Tally]:
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        job = attempt.close(tally.count)
        tally.notes = {"finite": attempt.finite, "unused": attempt.unused() if tally.rows else None}
        with self.peers.meanwhile(job.advance):
            tallies = self._exact.finish(tally)
        means, self._seconds = job.finish(), job.busy_seconds

        names = [piece.name for bucket in attempt.buckets for piece in bucket]
        nowhere = set(range(len(names))).intersection(*(t.notes["unused"] for t in tallies if t.rows))
        self._unused = {names[index] for index in nowhere}
        # A reducer may hide what is not finite, and the trainer must see it.
        scale = self._factor * total_count(tallies) if all(t.notes["finite"] for t in tallies) else math.nan
        for piece in self._pieces:
            tensor, exact = piece.tensor, piece.tensor.grad
            if piece.name in means and piece.name not in self._unused:
                estimate = means[piece.name].reshape(tensor.shape)
                if exact is not None and scale:
                    estimate = estimate + self._momentum.apply_late(piece.name, widened(exact.to_dense()) / scale)
                tensor.grad = _like(tensor, _times(estimate, scale))
            elif exact is not None and not exact.is_sparse and self._momentum.active and scale:
                # Both are linear, so for what is sent whole they may as well come after the sum.
                tensor.grad = _like(tensor, self._momentum.apply(piece.name, widened(exact) / scale, tensor) * scale)
        return tallies

    def conclude(
        self, tallies: list[Tally], updated: bool, state: Sequence[Piece], unstepped: Collection[str]
    ) -> list[list[Tally]]:
        if updated:
            self._feedback.commit({*self._unused, *unstepped})
            self._momentum.commit({*self._unused, *unstepped})
            self._updates += 1
        else:
            self._feedback.discard()
        return [tallies]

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
