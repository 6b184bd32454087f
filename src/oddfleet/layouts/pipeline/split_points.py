"""A graph as a chain of levels, between any two of which it can be cut.

Each first use of parameters opens a level. So a cut is a statement about parameters, which holds for any graph of the
same model: with other shapes, in eval mode, or down another branch. A node goes to the earliest level that has its
inputs and parameters, and then to the next if that leaves less to send.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from oddfleet.graph.ir import Graph, Node, Storage, Value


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


def rank_parameters(flow: Flow, names: Iterable[str]) -> dict[str, int]:
    """Each parameter's level. A module that this graph doesn't use follows the one before it in the model."""
    used: dict[str, int] = {}
    for position, node in enumerate(flow.bound):
        for name in flow.parameters[node]:
            used.setdefault(name, position)
    places = {}
    latest = -1
    for name in names:
        latest = used.get(name, latest)
        places[name] = (latest, "" if name in used else name.rpartition(".")[0])
    levels = {place: level for level, place in enumerate(sorted(set(places.values())))}
    return {name: levels[place] for name, place in places.items()}


class SplitPoints:
    def __init__(self, flow: Flow, of_parameter: Mapping[str, int]) -> None:
        self.flow = flow
        self.count = max(of_parameter.values(), default=0) + 1
        self.nodes: list[list[Node]] = [[] for _ in range(self.count)]
        """The bound ones, in the graph's order."""
        self._made: defaultdict[Value, int] = defaultdict(int)
        self._last_read = dict.fromkeys(filter(flow.is_sent, flow.graph.results), self.count)
        self._place_early(of_parameter)
        positions = {node: position for position, node in enumerate(flow.bound)}
        for level in range(self.count - 1):
            self.nodes[level + 1] = sorted(self.nodes[level + 1] + self._narrow(level), key=positions.__getitem__)

        self.crossing: list[list[Value]] = [[] for _ in range(self.count)]
        """What each level, or an earlier one, makes for later ones. The last has the loss's results."""
        for value in sorted(self._last_read, key=lambda value: value.index):
            for level in range(self._made[value], self._last_read[value]):
                self.crossing[level].append(value)
        self._last_written = {
            v.storage: level for level, nodes in enumerate(self.nodes) for n in nodes for v in n.mutated
        }

    def can_cut_after(self, level: int) -> bool:
        """Not if two views of one tensor would cross, and be written to later: they would arrive as two tensors."""
        views = Counter(value.storage for value in self.crossing[level])
        return not any(count > 1 and self._last_written.get(storage, 0) > level for storage, count in views.items())

    def _place_early(self, of_parameter: Mapping[str, int]) -> None:
        written: defaultdict[Storage, int] = defaultdict(int)
        read: defaultdict[Storage, int] = defaultdict(int)
        level = 0
        for node in self.flow.bound:
            sent = [value for value in node.inputs if self.flow.is_sent(value)]
            after = [of_parameter[name] for name in self.flow.parameters[node]]
            after += [max(self._made[value], written[value.storage]) for value in sent]
            after += [read[value.storage] for value in node.mutated if self.flow.is_sent(value)]
            level = max(after, default=0 if node.outputs else level)
            self.nodes[level].append(node)
            self._made |= dict.fromkeys(node.outputs, level)
            written |= {value.storage: level for value in node.mutated}
            for value in sent:
                read[value.storage] = max(read[value.storage], level)
                self._last_read[value] = max(self._last_read.get(value, 0), level)

    def _narrow(self, level: int) -> list[Node]:
        """Take from each run of nodes without parameters the tail that leaves the fewest elements to cross."""
        moved: list[Node] = []
        staying = _Staying()
        run: list[Node] = []

        def close_run() -> None:
            count = self._best_tail(level, run)
            for node in run[:count]:
                self._made |= dict.fromkeys(node.outputs, level + 1)
                self._last_read |= {v: max(self._last_read[v], level + 1) for v in node.inputs if self.flow.is_sent(v)}
            moved.extend(run[:count])
            for node in run[count:]:
                staying.add(node)
            run.clear()

        for node in reversed(self.nodes[level]):
            if self.flow.parameters[node] or staying.needs(node):
                close_run()
                staying.add(node)
            else:
                run.append(node)
        close_run()
        self.nodes[level] = [node for node in self.nodes[level] if node not in moved]
        return moved

    def _best_tail(self, level: int, run: list[Node]) -> int:
        crosses: dict[Value, bool] = {}
        change = least = best = 0
        for count, node in enumerate(run, start=1):
            changes = [(value, False) for value in node.outputs] + [(value, True) for value in node.inputs]
            for value, now in changes:
                if self.flow.is_sent(value):
                    change += (now - crosses.get(value, self._last_read.get(value, 0) > level)) * value.numel
                    crosses[value] = now
            if change < least:
                least = change
                best = count
        return best


class _Staying:
    """Nodes that stay in their level, and so hold back earlier ones."""

    def __init__(self) -> None:
        self._inputs: set[Value] = set()
        self._read: set[Storage] = set()
        self._written: set[Storage] = set()

    def add(self, node: Node) -> None:
        self._inputs.update(node.inputs)
        self._read.update(value.storage for value in node.inputs)
        self._written.update(value.storage for value in node.mutated)

    def needs(self, node: Node) -> bool:
        return (
            not self._inputs.isdisjoint(node.outputs)
            or any(value.storage in self._read for value in node.mutated)
            or any(value.storage in self._written for value in node.inputs)
        )
