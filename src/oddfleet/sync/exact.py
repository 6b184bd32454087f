"""The `exact` sync: g = Σ gᵣ over the replicas, in flat buckets that travel while backward still runs.

Each gradient is copied once, from autograd into its bucket, and the optimizer reads it there. Buckets leave in one
fixed order, each as soon as it and those before it are full. What can't go that way, a sparse gradient or one that
grows again after its bucket has left, is a stray, and follows at the end.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.buckets import Bucket, best_bucket_bytes, make_buckets
from oddfleet.comm.collectives import all_gather, require_same, start_sum, summed
from oddfleet.comm.group import BACKGROUND, Group
from oddfleet.pieces.piece import Piece
from oddfleet.spec.fleet import Collective
from oddfleet.spec.profile import Profile
from oddfleet.spec.syncs import Exact
from oddfleet.spec.tally import Tally
from oddfleet.sync.protocol import Sync

_UNMEASURED_BUCKET_BYTES = {"gloo": 1_000_000, "nccl": 16_000_000}


class ExactSync(Sync):
    sends_gradients = True

    def __init__(self, options: Exact, group: Group) -> None:
        self._options, self.peers = options, group
        self._profile = Profile()
        self._link: Collective | None = None
        self._pieces: list[Piece] = []
        self._elsewhere: frozenset[Piece] = frozenset()
        self._indices: dict[Piece, int] = {}
        self._buckets: list[Bucket] = []
        self._bucket_of: dict[int, int] = {}
        self._filled: set[int] = set()
        self._awaited: list[set[int]] = []
        self._transfers: list[Any] = []
        group.sum_by_sites(BACKGROUND)

    def prepare(self, profile: Profile, link: Collective | None) -> None:
        self._profile, self._link = profile, link

    def begin(
        self, pieces: Sequence[Piece], factor: float, seed: int, elsewhere: frozenset[Piece] = frozenset()
    ) -> None:
        """Another sync takes the gradients of the pieces that go `elsewhere`. Whatever it leaves is a stray."""
        if list(pieces) != self._pieces or elsewhere != self._elsewhere:
            self._arrange(list(pieces), elsewhere)
        self._filled, self._transfers = set(), []
        self._awaited = [set(bucket.views) for bucket in self._buckets]

    def add(self, piece: Piece, last_pass: bool) -> None:
        self.peers.advance()
        index, gradient = self._indices[piece], piece.tensor.grad
        number = self._bucket_of.get(index, -1)
        if gradient is None or gradient.is_sparse or number < len(self._transfers):
            return
        view = self._buckets[number].views[index]
        (view.add_ if index in self._filled else view.copy_)(gradient.detach())
        self._filled.add(index)
        piece.tensor.grad = None
        if last_pass:
            self._awaited[number].discard(index)
            # The last bucket waits for `finish`, so that no rank can complete a step that another may yet retry.
            while len(self._transfers) < len(self._buckets) - 1 and not self._awaited[len(self._transfers)]:
                self._send_next()

    def finish(self, tally: Tally) -> list[Tally]:
        strays = {index: p.tensor.grad.is_sparse for index, p in enumerate(self._pieces) if p.tensor.grad is not None}
        while len(self._transfers) < len(self._buckets):
            self._send_next()
        unfilled = sorted(self._bucket_of.keys() - self._filled) if tally.rows else None
        report = {"tally": vars(tally), "unfilled": unfilled, "strays": list(strays.items())}
        reports = self.peers.exchange("the end of the passes", report)
        for transfer in self._transfers:
            self.peers.wait(transfer)
        self._transfers = []

        unused = set(self._bucket_of).intersection(*(r["unfilled"] for r in reports if r["unfilled"] is not None))
        all_strays: dict[int, bool] = {}
        for index, sparse in (stray for report in reports for stray in report["strays"]):
            all_strays[index] = all_strays.get(index, True) and sparse
        sums = {index: self._sum_stray(self._pieces[index], all_strays[index]) for index in sorted(all_strays)}
        for bucket in self._buckets:
            for index, view in bucket.views.items():
                if index not in unused:
                    sums[index] = view.add_(sums[index]) if index in sums else view
        for index, total in sums.items():
            self._pieces[index].tensor.grad = total
        return [Tally(**report["tally"]) for report in reports]

    def _arrange(self, pieces: list[Piece], elsewhere: frozenset[Piece]) -> None:
        facts = {piece.name: _memory_layout(piece.tensor) for piece in pieces}
        require_same(self.peers, "the parameters that they train", facts, "Freeze and thaw the same ones on all.")
        self._pieces, self._buckets = [], []  # The old buckets go first, and a failure below leaves no half state.
        self._indices = {piece: index for index, piece in enumerate(pieces)}
        shared = self._profile.by_arrival(
            [piece for piece in pieces if len(piece.ranks) > 1 and piece not in elsewhere]
        )
        bucket_bytes = self._bucket_bytes(sum(piece.tensor.nbytes for piece in shared))
        self._buckets = make_buckets({self._indices[piece]: piece.tensor for piece in shared}, bucket_bytes)
        self._bucket_of = {index: number for number, bucket in enumerate(self._buckets) for index in bucket.views}
        self._pieces, self._elsewhere = pieces, elsewhere

    def _bucket_bytes(self, total_bytes: int) -> float:
        if self._options.bucket_mb is not None:
            return self._options.bucket_mb * 1e6
        if self._link is None:
            return _UNMEASURED_BUCKET_BYTES[self.peers.backend]
        return best_bucket_bytes(total_bytes, self._link)

    def _send_next(self) -> None:
        bucket = self._buckets[len(self._transfers)]
        for index in bucket.views.keys() - self._filled:
            bucket.views[index].zero_()
        self._transfers.append(start_sum(self.peers, bucket.flat))

    def _sum_stray(self, piece: Piece, sparse: bool) -> Tensor:
        gradient = piece.tensor.grad
        if gradient is not None and len(piece.ranks) == 1:
            return gradient
        if not sparse:
            dense = torch.zeros_like(piece.tensor) if gradient is None else gradient.to_dense()
            return summed(self.peers, f"the gradient of {piece.name}", dense)
        none = piece.tensor.new_empty(0)
        own = gradient.coalesce() if gradient is not None else None
        indices = all_gather(self.peers, f"rows of {piece.name}", none if own is None else own.indices())
        values = all_gather(self.peers, f"the gradient of {piece.name}", none if own is None else own.values())
        used = [rank for rank, part in enumerate(indices) if part.dim() == 2]
        joined = torch.cat([indices[rank] for rank in used], dim=1), torch.cat([values[rank] for rank in used])
        return torch.sparse_coo_tensor(*joined, piece.tensor.shape, check_invariants=False)


def _memory_layout(tensor: Tensor) -> str:
    return "trained" if tensor.is_contiguous() else f"trained, with strides {tensor.stride()}"
