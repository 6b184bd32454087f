"""Cutting a replica's rows into microbatches, each with its graph and its program."""

import warnings
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oddfleet.capture.graph import Graph
from oddfleet.capture.trace import capture
from oddfleet.layouts.context import Context
from oddfleet.layouts.data.batch_norm import InPlaceOfBatchNorm, refuse_single_value, unchecked_batch_norm
from oddfleet.layouts.driver import Driver
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.planning import takes_statistics
from oddfleet.layouts.pipeline.program import Captured, Program
from oddfleet.layouts.pipeline.staging import Staging
from oddfleet.rows.batch import Batch
from oddfleet.rows.fingerprint import fingerprint, require_same_batch
from oddfleet.rows.gap import CHECKED_ROWS
from oddfleet.rows.sharing import sharing
from oddfleet.spec.errors import Error
from oddfleet.spec.pipeline import Pipeline
from oddfleet.torch_compat import BatchNorm

_KEPT_PROGRAMS = 64


class Microbatches:
    def __init__(self, options: Pipeline, context: Context, recomputing: Recomputing) -> None:
        self._options, self._context, self._replica, self._recomputing = options, context, context.replica, recomputing
        self._programs: dict[Hashable, Program] = {}
        self._warned = False
        norms = {name: m for name, m in context.objective.model.named_modules() if isinstance(m, BatchNorm)}
        self._cumulative = {name: m for name, m in norms.items() if m.momentum is None and m.track_running_stats}
        self._met_single_value = False
        if norms:
            context.objective.contexts.append(lambda: InPlaceOfBatchNorm(self._batch_norm))

    def adopt(self, staging: Staging) -> None:
        self._staging, self._programs = staging, {}

    def of(self, driver: Driver, room: float) -> list[Captured]:
        """Of this replica's rows. With less `room` than 1 there are more of them."""
        batch, rows, peers = driver.batch, driver.rows, driver.peers
        context, staging, drawn = self._context, self._staging, int(torch.randint(2**62, (), device="cpu"))
        mine = [fingerprint(context.group, batch), context.limit.rows(batch), drawn]
        marks, limits, seeds = zip(*peers.exchange("the start of the passes", mine), strict=True)
        require_same_batch(peers, marks, "to the pipeline")
        count = staging.stages.microbatches
        if count > 1 and not self._options.microbatches:  # They keep the size that fits, and is worth its overhead.
            count = max(round(count * len(rows) / staging.chain.rows), 1)
        count = min(max(round(count / room**0.5), -(-len(rows) // min(limits))), len(rows))

        microbatches: list[Captured] = []
        for some, _, _ in driver.cut(count):
            if microbatches and len(microbatches[-1].rows) == len(some) and not microbatches[-1].graph.of_these_rows:
                microbatches.append(microbatches[-1]._replace(rows=some))
                continue
            self._met_single_value = False
            graph = capture(context.objective, batch, some, seeds[0])
            self._check(graph, count > 1 or peers.size > self._replica.size)
            microbatches.append(Captured(some, graph, self._program(graph)))
        return microbatches

    def for_the_split_check(self, batch: Batch) -> list[Captured]:
        """A few rows, and then two unequal parts of them. None if their losses need not agree."""
        rows = batch.held[:CHECKED_ROWS]
        try:
            graphs = {
                some: capture(self._context.objective, batch, some, 0) for some in (rows, rows[:2], rows[2:]) if some
            }
        except Error:  # In eval mode the loss may be another, or need more rows.
            return []
        if len(graphs) < 3 or any(
            g.couples_rows or takes_statistics(g) or any(n.random for n in g.nodes) for g in graphs.values()
        ):
            return []
        return [Captured(some, graph, self._program(graph)) for some, graph in graphs.items()]

    def _batch_norm(self, x: Tensor, mean: Tensor | None, variance: Tensor | None, **settings: Any) -> Tensor:
        """A microbatch with one value a channel has no statistics of its own, so it takes the running ones."""
        if x.numel() != x.shape[1]:
            return F.batch_norm(x, mean, variance, **settings)
        self._met_single_value = True
        sharing("BatchNorm")  # The graph then says that it takes statistics, as those of more rows do.
        if mean is None or variance is None:
            return unchecked_batch_norm(x, None, None, **settings)
        settings["training"] = False
        # Copies, since other microbatches change them before this one's backward.
        return F.batch_norm(x, mean.clone(), variance.clone(), **settings)

    def _check(self, graph: Graph, in_parts: bool) -> None:
        if self._met_single_value and not in_parts:
            refuse_single_value("a BatchNorm")
        if graph.couples_rows and in_parts:
            raise Error(
                "all_rows needs the batch in one pass, and this pipeline has several microbatches or replicas. Use "
                "microbatches=1 and one replica, or the layout data or sharded."
            )
        if in_parts and (name := next((n for n, norm in self._cumulative.items() if norm.training), None)):
            raise Error(
                f"The BatchNorm {name} has momentum=None, which a pipeline can follow only with the batch in one "
                "pass. Give it a momentum, or use microbatches=1, or the layout data or sharded."
            )
        if in_parts and not self._warned and self._context.group.rank == 0 and takes_statistics(graph):
            self._warned = True
            warnings.warn(
                "The batch runs as several microbatches, and BatchNorm or a balance loss takes its statistics from "
                "each alone. For those of the whole batch, use microbatches=1 and one replica, or the layout sharded.",
                stacklevel=2,
            )

    def _program(self, graph: Graph) -> Program:
        if (program := self._programs.pop(graph.key, None)) is None:
            staging, types = self._staging, {member.device.partition(":")[0] for member in self._replica.members}
            widens = len(types) > 1 and self._context.objective.autocast_dtype is not None
            program = Program(
                graph, staging.of_parameter, staging.stages, self._recomputing, self._replica.device, widens
            )
        self._programs[graph.key] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program
