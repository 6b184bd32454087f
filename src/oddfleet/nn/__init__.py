"""Layers to build models with. They are ordinary modules, which work in one process and under every layout."""

from oddfleet.nn.moe import MoE
from oddfleet.nn.routing import Routing

__all__ = ["MoE", "Routing"]
