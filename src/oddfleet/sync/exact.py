"""The `exact` sync: g = Σ gᵣ over the replicas, in flat buckets that travel while backward still runs.

Each gradient is copied once, from autograd into its bucket, and the optimizer reads it there. Buckets leave in one
fixed order, each as soon as it and those before it are full. What can't go that way, a sparse gradient or one that
grows again after its bucket has left, is a stray, and follows at the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.comm import collectives
from oddfleet.comm.group import BACKGROUND, Group
from oddfleet.config.fleet import Collective
from oddfleet.config.profile import Profile
from oddfleet.config.syncs import Exact
from oddfleet.data.stats import StepStats
from oddfleet.state.shard import Shard
from oddfleet.sync.base import Sync

_UNMEASURED_BUCKET_BYTES = {"gloo": 1_000_000, "nccl": 16_000_000}
_SMALL_BYTES = 64_000


class ExactSync(Sync):
    sends_gradients = True

    def __init__(self, options: Exact, group: Group) -> None:
        self._options = options
        self.peers = group
        self._profile = Profile()
        self._link: Collective | None = None
        self._shards: list[Shard] = []
        self._elsewhere: frozenset[Shard] = frozenset()
        self._indices: dict[Shard, int] = {}
        self._buckets: list[collectives.Bucket] = []
        self._bucket_of: dict[int, int] = {}
        self._filled: set[int] = set()
        self._uncopied: dict[int, Tensor] = {}
        """Small gradients, which go into their buckets in one call."""
        self._awaited: list[set[int]] = []
        self._transfers: list[Any] = []
        group.sum_by_sites(BACKGROUND)

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        self._profile = profile
        self._link = link

    def begin(
        self, shards: Sequence[Shard], factor: float, seed: int, elsewhere: frozenset[Shard] = frozenset()
    ) -> None:
        """Another sync takes the gradients of the shards that go `elsewhere`. Whatever it leaves is a stray."""
        if list(shards) != self._shards or elsewhere != self._elsewhere:
            self._arrange(list(shards), elsewhere)
        self._filled = set()
        self._uncopied = {}
        self._transfers = []
        self._awaited = [set(bucket.views) for bucket in self._buckets]

    def add(self, shard: Shard, last_pass: bool) -> None:
        index = self._indices[shard]
        gradient = shard.tensor.grad
        number = self._bucket_of.get(index, -1)
        if gradient is None or gradient.is_sparse or number < len(self._transfers):
            return
        view = self._buckets[number].views[index]
        if index in self._filled:
            self._copy_small_ones()
            view.add_(gradient.detach())
        elif last_pass and view.nbytes < _SMALL_BYTES:
            self._uncopied[index] = gradient
        else:
            self.peers.advance()
            view.copy_(gradient.detach())
        self._filled.add(index)
        shard.tensor.grad = None
        if last_pass:
            self._awaited[number].discard(index)
            # The last bucket waits for `finish`, so that no rank can complete a step that another may yet retry.
            while len(self._transfers) < len(self._buckets) - 1 and not self._awaited[len(self._transfers)]:
                self._send_next()

    def finish(self, stats: StepStats) -> list[StepStats]:
        strays = {index: p.tensor.grad.is_sparse for index, p in enumerate(self._shards) if p.tensor.grad is not None}
        while len(self._transfers) < len(self._buckets):
            self._send_next()
        unfilled = sorted(self._bucket_of.keys() - self._filled) if stats.samples else None
        report = {"stats": vars(stats), "unfilled": unfilled, "strays": list(strays.items())}
        reports = self.peers.exchange("the end of the passes", report)
        for transfer in self._transfers:
            self.peers.wait(transfer)
        self._transfers = []

        unused = set(self._bucket_of).intersection(*(r["unfilled"] for r in reports if r["unfilled"] is not None))
        all_strays: dict[int, bool] = {}
        for index, sparse in (stray for report in reports for stray in report["strays"]):
            all_strays[index] = all_strays.get(index, True) and sparse
        sums = {index: self._sum_stray(self._shards[index], all_strays[index]) for index in sorted(all_strays)}
        for bucket in self._buckets:
            for index, view in bucket.views.items():
                if index not in unused:
                    sums[index] = view.add_(sums[index]) if index in sums else view
        for index, total in sums.items():
            self._shards[index].tensor.grad = total
        return [StepStats(**report["stats"]) for report in reports]

    def _arrange(self, shards: list[Shard], elsewhere: frozenset[Shard]) -> None:
        facts = {shard.name: _memory_layout(shard.tensor) for shard in shards}
        collectives.require_same(
            self.peers, "the parameters that they train", facts, "Freeze and thaw the same ones on all."
        )
        self._shards, self._buckets = [], []  # The old buckets go first, and a failure below leaves no half state.
        self._indices = {shard: index for index, shard in enumerate(shards)}
        shared = self._profile.by_arrival(
            [shard for shard in shards if len(shard.ranks) > 1 and shard not in elsewhere]
        )
        bucket_bytes = self._bucket_bytes(sum(shard.tensor.nbytes for shard in shared))
        self._buckets = collectives.make_buckets({self._indices[shard]: shard.tensor for shard in shared}, bucket_bytes)
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket.views}
        self._shards = shards
        self._elsewhere = elsewhere

    def _bucket_bytes(self, total_bytes: int) -> float:
        if self._options.bucket_mb is not None:
            return self._options.bucket_mb * 1e6
        if self._link is None:
            return _UNMEASURED_BUCKET_BYTES[self.peers.backend]
        return collectives.best_bucket_bytes(total_bytes, self._link)

    @torch.no_grad()
    def _copy_small_ones(self) -> None:
        if self._uncopied:
            views = [self._buckets[self._bucket_of[index]].views[index] for index in self._uncopied]
            torch_compat.foreach_copy_(views, list(self._uncopied.values()))
            self._uncopied = {}

    def _send_next(self) -> None:
        self._copy_small_ones()
        bucket = self._buckets[len(self._transfers)]
        for index in bucket.views.keys() - self._filled:
            bucket.views[index].zero_()
        self._transfers.append(collectives.start_sum(self.peers, bucket.flat))

    def _sum_stray(self, shard: Shard, sparse: bool) -> Tensor:
        gradient = shard.tensor.grad
        if gradient is not None and len(shard.ranks) == 1:
            return gradient
        if not sparse:
            dense = torch.zeros_like(shard.tensor) if gradient is None else gradient.to_dense()
            return collectives.summed(self.peers, f"the gradient of {shard.name}", dense)
        none = shard.tensor.new_empty(0)
        own = gradient.coalesce() if gradient is not None else None
        indices = collectives.all_gather(self.peers, f"rows of {shard.name}", none if own is None else own.indices())
        values = collectives.all_gather(
            self.peers, f"the gradient of {shard.name}", none if own is None else own.values()
        )
        used = [rank for rank, part in enumerate(indices) if part.dim() == 2]
        joined = torch.cat([indices[rank] for rank in used], dim=1), torch.cat([values[rank] for rank in used])
        return torch.sparse_coo_tensor(*joined, shard.tensor.shape, check_invariants=False)


def _memory_layout(tensor: Tensor) -> str:
    return "trained" if tensor.is_contiguous() else f"trained, with strides {tensor.stride()}"
