"""What `sync="auto"` chooses from: the lossy methods that are worth using, from the mildest on.

Their costs are those of docs/benchmarks.md: the rise of a small language model's held-out loss over exact training's.
"""

import dataclasses
from typing import Literal, NamedTuple

from oddfleet.config.fleet import sites_by_label
from oddfleet.config.local_syncs import SparseLoCo
from oddfleet.config.options import order_text
from oddfleet.config.syncs import Exact, Half, SyncOptions
from oddfleet.layouts.cost_model import Network

HIDDEN = 1.04
"""Traffic counts as hidden if no stronger method would be so many times as fast."""


class Method(NamedTuple):
    sync: SyncOptions
    bits: Literal[8, 4] | None
    """Of a pipeline's cuts."""
    loss_rise: float
    """On two ranks."""

    def on(self, network: Network) -> "Method":
        """With the sites that the plan counts on written out, so that the run and any resumed one have the same."""
        if not isinstance(self.sync, SparseLoCo) or len(network.sites) < 3:
            return self
        sites = self.sync.replicas_among(sites_by_label(network.sites))
        text = order_text([sites]) if len(sites) < len(network.sites) else "none"
        return self._replace(sync=dataclasses.replace(self.sync, sites=text))

    def __str__(self) -> str:
        return f"a pipeline with bits={self.bits}" if self.bits else str(self.sync)


METHODS = (
    Method(Half(), None, 0.001),
    Method(Exact(), 8, 0.004),  # Within noise of the next, and every step still sees the whole batch.
    Method(SparseLoCo(), None, 0.003),
    Method(Exact(), 4, 0.013),
    Method(SparseLoCo(saving=1000), None, 0.025),
)
MORE_REPLICAS = "More replicas lose more: with four, sparseloco's was 2.6% higher."


def slow_cuts(network: Network) -> Literal["ranks", "hosts", "sites"]:
    """The widest places that the fleet has several of. Inside them a pipeline stays exact."""
    hosts = len(set(network.hosts))
    if 1 < len(set(network.sites)) < hosts:
        return "sites"
    return "hosts" if 1 < hosts < len(network.hosts) else "ranks"
