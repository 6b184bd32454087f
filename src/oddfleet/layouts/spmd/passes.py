"""A replica's rows as passes that fit its memory. Each is captured, and run by its program on all of its ranks."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch.nn.modules.batchnorm import _BatchNorm

from oddfleet.capture.graph import Graph
from oddfleet.capture.trace import capture
from oddfleet.comm.group import Group
from oddfleet.layouts.activations import resident
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, unchecked_batch_norm, uses_batch
from oddfleet.layouts.data.passes import Pass, StatisticsWarning, passes_of, require_one_pass
from oddfleet.layouts.protocol import Context
from oddfleet.layouts.spmd.program import Program
from oddfleet.layouts.spmd.programs import Programs
from oddfleet.rows.batch import Batch
from oddfleet.rows.generators import derive_seed
from oddfleet.rows.loss import Outcome, checked
from oddfleet.spec.errors import Error
from oddfleet.spec.shares import Split, rows_of

_MOST_COUNTS = 1024


class Ready(NamedTuple):
    this: Pass
    program: Program
    forward: Callable[[], Outcome]


class Passes:
    def __init__(self, context: Context, programs: Programs) -> None:
        self.seed = 0
        """For what the loss draws in Python. It is the same on all ranks, and moves on with each step."""
        self.count = 1
        """Of the passes of the latest step."""
        self._context, self._programs, self._replica = context, programs, context.replica
        self._taker = context.group.rank // context.replica.size
        self._norms = [module for module in context.objective.model.modules() if isinstance(module, _BatchNorm)]
        self._counts: dict[Hashable, int] = {}
        self._evaluated, self._warn = 0, StatisticsWarning(context.group)

    def rows(self, split: Split) -> range:
        return rows_of(split, self._taker)

    def norms_span(self, peers: Group) -> bool:
        """Whether BatchNorm takes in the rows of other replicas."""
        return peers.size > self._replica.size and any(map(uses_batch, self._norms))

    def capture(self, batch: Batch, rows: range) -> Graph:
        seed = derive_seed(self.seed, self._evaluated, self._taker, rows.start)
        few = len(rows) < 2 and self.norms_span(self._context.group)  # Other replicas bring more.
        with InPlaceOfBatchNorm(unchecked_batch_norm) if few else contextlib.nullcontext():
            return capture(self._context.objective, batch, rows or batch.held[:1], seed)

    def run(
        self,
        kind: str,
        batch: Batch,
        split: Split,
        peers: Group,
        share_out: Callable[[int], Split | None],
        work: Callable[[Ready], None],
    ) -> None:
        """`share_out` splits a pass's rows among the replica's ranks, or leaves that to the plan."""
        norms_span = self.norms_span(peers)
        count, around = self._count(kind, batch, len(self.rows(split))), self._programs.around
        if norms_span:
            count = max(peers.exchange("the start of the passes", count))
        if kind == "training":
            self.count, self.seed, self._evaluated = count, derive_seed(self.seed), 0
        else:
            self._evaluated += 1
        for this in passes_of(batch, self.rows(split), count):
            around.peers, around.stand_in = peers if norms_span else self._replica, this.stand_in
            with self._context.limit.trying(batch, len(this.rows), kind):
                graph = self.capture(batch, this.rows)
                self._check_apart(graph, count, peers)
                program = self._programs.get(graph, len(this.rows), share_out(len(this.rows)), norms_span)
                around.meet = self._programs.check_alike(program.graph)
                work(Ready(this, program, functools.partial(self._forward, graph, program, batch, this.rows)))
            around.meet()

    def forget(self) -> None:
        """After a rank's limit has changed."""
        self._counts.clear()

    def _count(self, kind: str, batch: Batch, rows: int) -> int:
        """Ranks agree once for each size of batch, so that later steps can begin without waiting for the slowest."""
        limit = self._context.limit
        if (key := (kind, rows, limit.growth(batch))) not in self._counts:
            if len(self._counts) > _MOST_COUNTS:
                self.forget()
            planned = self._programs.decisions and self._programs.decisions.most_rows
            most = min(limit.rows(batch, kind), max(int((planned or rows) / (key[2] if planned else 1)), 1))
            mine = math.ceil(rows / most)
            self._counts[key] = max(self._replica.exchange("the number of passes", mine))
        return self._counts[key]

    def _forward(self, graph: Graph, program: Program, batch: Batch, rows: range) -> Outcome:
        bound = graph.bind(batch, rows, self._replica.device)
        sources = [
            self._programs.shard(tensor.parameter) if tensor.parameter else bound[tensor.value.index]
            for tensor in program.graph.sources
        ]
        with resident(piece.tensor for piece in self._context.holdings.pieces):
            return checked(program(graph.result, sources), len(rows))

    def _check_apart(self, graph: Graph, count: int, peers: Group) -> None:
        """A graph holds one pass of one replica, and sees no other rows."""
        if peers.size > self._replica.size and (graph.couples_rows or graph.shares_statistics):
            raise Error(
                f"The loss {'calls all_rows' if graph.couples_rows else 'takes statistics of the whole batch'}, and "
                "under spmd a replica sees only its own rows. Use replicas=1, or the layout data or sharded."
            )
        if graph.couples_rows:
            require_one_pass(count)
        if graph.shares_statistics or any(map(uses_batch, self._norms)):
            self._warn("BatchNorm or a balance loss", count)
