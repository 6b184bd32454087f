"""The graphs along which ranks gossip."""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from oddfleet.spec.errors import Error

Edge = tuple[int, int]


@dataclass(frozen=True)
class GossipGraph:
    ranks: int
    edges: tuple[Edge, ...]
    """In order, each with its lower rank first."""

    def neighbours(self, rank: int) -> list[int]:
        return sorted(a + b - rank for a, b in self.edges if rank in (a, b))

    def weights(self, rank: int) -> dict[int, float]:
        """Metropolis's. Both ends of an edge have the same, so mixing keeps the mean."""
        mine = self.neighbours(rank)
        return {peer: 1 / (1 + max(len(mine), len(self.neighbours(peer)))) for peer in mine}

    def hops(self, start: int) -> dict[int, int]:
        hops, waiting = {start: 0}, [start]
        for rank in waiting:
            for peer in self.neighbours(rank):
                if peer not in hops:
                    hops[peer] = hops[rank] + 1
                    waiting.append(peer)
        return hops

    def diameter(self) -> int:
        return max(max(self.hops(rank).values()) for rank in range(self.ranks))


def make_gossip_graph(text: str, ranks: int) -> GossipGraph:
    edges = {(min(edge), max(edge)) for edge in _edges(text, ranks) if edge[0] != edge[1]}
    topology = GossipGraph(ranks, tuple(sorted(edges)))
    if apart := sorted(set(range(ranks)) - topology.hops(0).keys()):
        raise Error(f"The topology {text} is disconnected: no path leads from rank 0 to rank {apart[0]}. Add an edge.")
    return topology


def read_pair(text: str, ranks: int, option: str) -> Edge:
    found = re.fullmatch(r"\s*(\d+)-(\d+)\s*", text)
    if not found or int(found[1]) == int(found[2]) or max(int(found[1]), int(found[2])) >= ranks:
        raise Error(f"'{text}' in the option {option} is no pair of the {ranks} ranks. Write one as 0-1.")
    return int(found[1]), int(found[2])


def _edges(text: str, ranks: int) -> Collection[Edge]:
    if text == "ring":
        return [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    if text == "complete":
        return list(itertools.combinations(range(ranks), 2))
    if text == "torus":
        height = max(side for side in range(1, math.isqrt(ranks) + 1) if ranks % side == 0)
        return _torus(height, ranks // height, ranks)
    if sides := re.fullmatch(r"(\d+)x(\d+)", text):
        return _torus(int(sides[1]), int(sides[2]), ranks)
    if text[:1].isdigit():
        return [read_pair(pair, ranks, "topology") for pair in text.split("/")]
    raise Error(f"Unknown topology '{text}'. Give ring, complete, torus, sides such as 2x3, or edges such as 0-1/1-2.")


def _torus(height: int, width: int, ranks: int) -> list[Edge]:
    if height * width != ranks or min(height, width) < 2:
        raise Error(
            f"A torus of {height}x{width} doesn't fit {ranks} ranks: its sides must be 2 or more, and multiply to "
            "that number. Use other sides, or a ring."
        )
    right = [(rank, rank - rank % width + (rank + 1) % width) for rank in range(ranks)]
    return right + [(rank, (rank + width) % ranks) for rank in range(ranks)]
