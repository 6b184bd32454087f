"""Train one PyTorch model on unequal machines, with the same result as on one.

The names in `__all__` are the whole public interface. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oddfleet.spec.errors import Error
from oddfleet.spec.experts import Experts
from oddfleet.spec.local_syncs import Choco, DeepSqueeze, DiLoCo, Gossip, Moniqua, PowerGossip
from oddfleet.spec.options import Auto, Data, Decay, Mean
from oddfleet.spec.pipeline import Pipeline
from oddfleet.spec.plan import Plan
from oddfleet.spec.results import BackwardResult, Evaluation, StepResult
from oddfleet.spec.sharded import Sharded
from oddfleet.spec.spmd import SPMD
from oddfleet.spec.syncs import (
    QSGD,
    SVD,
    Atomo,
    Custom,
    Exact,
    GlobalTopK,
    Half,
    HalfRank,
    HintQuant,
    IntSGD,
    Natural,
    PowerSGD,
    RandomBlock,
    RandomK,
    RandomRank,
    Sign,
    SignNorm,
    Signum,
    TopK,
)
from oddfleet.spec.version import __version__

__all__ = [
    "QSGD",
    "SPMD",
    "SVD",
    "Atomo",
    "Auto",
    "BackwardResult",
    "Choco",
    "Custom",
    "Data",
    "Decay",
    "DeepSqueeze",
    "DiLoCo",
    "Error",
    "Evaluation",
    "Exact",
    "Experts",
    "GlobalTopK",
    "Gossip",
    "Half",
    "HalfRank",
    "HintQuant",
    "IntSGD",
    "Loss",
    "Mean",
    "Moniqua",
    "Natural",
    "Pipeline",
    "Plan",
    "PowerGossip",
    "PowerSGD",
    "RandomBlock",
    "RandomK",
    "RandomRank",
    "Reducer",
    "Reduction",
    "Sharded",
    "Sign",
    "SignNorm",
    "Signum",
    "StepResult",
    "TopK",
    "Trainer",
    "__version__",
    "all_rows",
    "run_on_ray",
]

if TYPE_CHECKING:
    from oddfleet.engine.trainer import Trainer
    from oddfleet.launch.cluster.function import run_on_ray
    from oddfleet.reducers.protocol import Reducer, Reduction
    from oddfleet.rows.coupling import all_rows
    from oddfleet.rows.loss import Loss
else:
    _MODULES = {
        "Loss": "rows.loss",
        "Reducer": "reducers.protocol",
        "Reduction": "reducers.protocol",
        "Trainer": "engine.trainer",
        "all_rows": "rows.coupling",
        "run_on_ray": "launch.cluster.function",
    }

    def __getattr__(name: str) -> object:
        if name == "nn":
            return import_module("oddfleet.nn")
        if name not in _MODULES:
            raise AttributeError(f"module 'oddfleet' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"oddfleet.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
