"""Which nodes of a graph must run on one stage, and which any stage can run for itself."""

from oddfleet.capture.graph import Graph, Node, Storage, Value


class Flow:
    """A node is bound if it follows from a parameter or a random draw, or changes a buffer.

    The others are free: masks, positions, and views of a parameter. They are cheaper to compute again than to send.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._storages: set[Storage] = set()
        while True:  # Writing into a tensor binds those who read it earlier, too.
            known = len(self._storages)
            self.bound = [node for node in graph.nodes if self._binds(node)]
            if len(self._storages) == known:
                break
        self.parameters = {node: _parameters(node) for node in self.bound}
        self.differentiated = self._differentiated()

    def is_sent(self, value: Value) -> bool:
        """Whether a later stage that needs it gets it from an earlier one."""
        return value.storage in self._storages

    def _binds(self, node: Node) -> bool:
        results = [*node.outputs, *node.mutated]
        if not node.mutated and all(_is_of(value, "parameter") for value in results):
            return False
        follows = any(self.is_sent(value) or _is_of(value, "parameter") for value in node.inputs)
        if (
            binds := follows
            or node.random
            or any(self.is_sent(v) or _is_of(v, "buffer") for v in node.mutated)
            or any(map(self.is_sent, node.outputs))
        ):
            self._storages |= {v.storage for v in results if not v.storage.source or _is_of(v, "batch")}
        return binds

    def _differentiated(self) -> set[Value]:
        """The values that the loss's gradient reaches."""
        mean = self.graph.result.mean
        values = {mean} if isinstance(mean, Value) and mean.requires_grad else set[Value]()
        storages = {value.storage for value in values}
        for node in reversed(self.bound):
            reached = not values.isdisjoint(node.outputs) or any(value.storage in storages for value in node.mutated)
            for value in node.inputs if reached and node.grad_enabled else ():
                if value.requires_grad:
                    values.add(value)
                    storages.add(value.storage)
        return values


def _is_of(value: Value, kind: str) -> bool:
    return value.storage.source is not None and value.storage.source.kind == kind


def _parameters(node: Node) -> list[str]:
    sources = [value.storage.source for value in node.inputs]
    return list(dict.fromkeys(source.name for source in sources if source and source.kind == "parameter"))
