"""Which ranks go on which of a cluster's nodes."""

from collections.abc import Sequence
from typing import NamedTuple


class Capacity(NamedTuple):
    cores: int
    gpus: tuple[str, ...]
    """Those that the node's torch can use, by name."""


def place(nodes: Sequence[Capacity], ranks: int | None) -> list[list[str]]:
    """Each node's devices: by default every GPU, or its CPU if it has none.

    Of a given number of `ranks`, the GPUs get the first, and each further one goes where it has the most cores. A node
    gets a second only once all have one.
    """
    if ranks is None:
        return [list(node.gpus) or ["cpu"] for node in nodes]
    gpus = [(place, gpu) for place, node in enumerate(nodes) for gpu in node.gpus][:ranks]
    devices = [[device for owner, device in gpus if owner == place] for place in range(len(nodes))]
    for _ in range(ranks - len(gpus) if nodes else 0):
        _, own = max(zip(nodes, devices, strict=True), key=lambda n: (not n[1], n[0].cores / (len(n[1]) + 1)))
        own.append("cpu")
    return devices
