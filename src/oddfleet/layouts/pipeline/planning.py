"""Planning a pipeline from the first batch: capture, measure, and choose."""

from oddfleet.capture.graph import Graph
from oddfleet.capture.trace import capture
from oddfleet.layouts.context import Context
from oddfleet.layouts.pipeline.chunk import Recomputing
from oddfleet.layouts.pipeline.costing import make_chain
from oddfleet.layouts.pipeline.flow import Flow
from oddfleet.layouts.pipeline.levels import Levels, rank_parameters
from oddfleet.layouts.pipeline.staging import Staging
from oddfleet.layouts.pipeline.timing import Sample
from oddfleet.layouts.pipeline.wishes import check_stage_count, levels_of_cuts, read_cuts, read_order
from oddfleet.rows.batch import Batch
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.stages import Stages, choose_stages, microbatch_counts

_FEWEST_ROWS_FOR_STATISTICS = 8
_MICROBATCHES_A_STAGE = 4  # Where nothing is measured.
_SAMPLES = (16, 4)  # The parts of a replica's rows that are timed.
_MOST_TIMED_ELEMENTS = 50_000_000  # In a sample's largest tensor, so that it fits beside anything.


def plan_stages(options: Pipeline, context: Context, recomputing: Recomputing, batch: Batch, rows: int) -> Staging:
    """For replicas with `rows` rows of batches like this. All ranks get the same plan."""
    group, order = context.group, read_order(options, context)
    names = read_cuts(options, context.objective.model, len(order))
    limit = min(group.exchange("the most rows in a pass", context.limit.rows(batch)))
    few, many = (min(max(2, rows // parts), max(limit, 2), len(batch.held)) for parts in _SAMPLES)
    flow = Flow(capture(context.objective, batch, batch.held[:few], 0))
    of_parameter = group.exchange("the levels", rank_parameters(flow, context.holdings.parameters))[0]
    samples = [Sample(Levels(flow, of_parameter), batch, batch.held[:few])]
    largest = max((value.numel for node in flow.bound for value in node.outputs), default=1)
    many = min(many, few * _MOST_TIMED_ELEMENTS // max(largest, 1))
    if many > few and not context.shares and context.replica.size > 1:
        larger = Flow(capture(context.objective, batch, batch.held[:many], 0))
        samples.append(Sample(Levels(larger, of_parameter), batch, batch.held[:many]))
    check_stage_count(samples[0].levels, len(order))
    cuts = levels_of_cuts(names, samples[0].levels, of_parameter)

    chain = make_chain(context, samples, rows, of_parameter, recomputing)
    counts = _counts(options, context, flow.graph, rows, -(-rows // limit), len(order))
    counts = group.exchange("the numbers of microbatches", counts)[0]
    wanted = Stages(options.schedule, order, cuts, warmup=options.warmup)
    any_order, any_cuts = not (options.order or context.shares or names), not names
    stages, _ = choose_stages(chain, wanted, any_order, any_cuts, counts)
    return Staging(of_parameter, chain, stages, counts, any_order, any_cuts)


def takes_statistics(graph: Graph) -> bool:
    """Whether a microbatch's rows affect each other, through BatchNorm or a balance loss."""
    norms = (node for node in graph.nodes if getattr(node.op, "__name__", "") == "batch_norm.default")
    return graph.shares_statistics or any(node.args[5] for node in norms)


def _counts(options: Pipeline, context: Context, graph: Graph, rows: int, fewest: int, stages: int) -> list[int]:
    if options.microbatches or graph.couples_rows:
        return [max(options.microbatches or 1, fewest)]
    most = rows // _FEWEST_ROWS_FOR_STATISTICS if takes_statistics(graph) else rows
    if context.shares and stages > 1:
        fewest = max(fewest, min(_MICROBATCHES_A_STAGE * stages, most))
    return microbatch_counts(fewest, most, stages)
