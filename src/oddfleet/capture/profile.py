"""What a graph tells of a loss, in place of a rehearsal."""

from typing import Any

import torch

from oddfleet.capture.graph import Graph, is_value, needed
from oddfleet.capture.replay import Replay
from oddfleet.rows.batch import Batch
from oddfleet.spec.profile import Profile


def profile_of(graph: Graph, batch: Batch, rows: range) -> Profile:
    """`graph` is that of these rows."""
    used = [v.source.name for v in graph.sources if v.source and v.source.kind == "parameter"]
    tables = [node.args for node in graph.nodes if node.op is torch.ops.aten.embedding.default]
    sparse = [args[0].source.name for args in tables if args[4:] == (True,) and args[0].source]
    return Profile(
        gradient_order=used[::-1],
        sparse=sparse,
        terms_per_row=_count(graph, batch, rows) / len(rows),
        couples_rows=graph.couples_rows,
        shares_statistics=graph.shares_statistics,
        carries=graph.result.carry is not None,
    )


def _count(graph: Graph, batch: Batch, rows: range) -> float:
    """As far as it is known without the weights. Whether it is a proper count shows when the loss runs."""
    count: Any = graph.result.count
    if is_value(count) and not count.storage.weighted and count.numel == 1:
        tensors = graph.bind(batch, rows, count.kind.device)
        Replay(needed(graph.nodes, [count]), [count], count.kind.device)(tensors, {})
        return float(tensors[count.index])
    return count if isinstance(count, int | float) else len(rows)
