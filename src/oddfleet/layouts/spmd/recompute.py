"""Recomputing stretches of a lowered program in backward.

No stretch holds a collective: ranks with empty shards save nothing, so they would not repeat it when the others do.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Mapping, Sequence

from torch import fx, nn

from oddfleet.layouts.activations import run_unit
from oddfleet.layouts.spmd.steps import Step
from oddfleet.spec.options import Activations


def recomputing(
    graph: fx.Graph, steps: Mapping[str, nn.Module], units: Mapping[fx.Node, Hashable], activations: Activations
) -> fx.GraphModule:
    """Each run of nodes with the same unit becomes a module of its own, which keeps only its inputs."""
    outer, modules = fx.Graph(), dict(steps)
    copies: dict[fx.Node, fx.Node] = {}
    for unit, run in itertools.groupby(list(graph.nodes), units.get):
        nodes = list(run)
        if unit is None:
            for node in nodes:
                copies[node] = outer.node_copy(node, copies.__getitem__)
            continue
        inner, inputs, outputs = _extracted(nodes)
        stretch = fx.GraphModule(dict(steps), inner, "Stretch")
        modules[name := f"recomputed_{len(modules)}"] = Step(functools.partial(run_unit, activations, (), stretch))
        results = outer.call_module(name, tuple(copies[node] for node in inputs))
        copies |= {node: outer.call_function(operator.getitem, (results, place)) for place, node in enumerate(outputs)}
    return fx.GraphModule(modules, outer, "Program")


def _extracted(nodes: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    inner, inside = fx.Graph(), set(nodes)
    inputs = list(dict.fromkeys(given for node in nodes for given in node.all_input_nodes if given not in inside))
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    inner.output(tuple(copies[node] for node in outputs))
    return inner, inputs, outputs
