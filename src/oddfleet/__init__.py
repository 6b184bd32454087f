"""Train one PyTorch model on unequal machines, with the same result as on one.

The names in `__all__` are the whole public interface. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oddfleet.config.errors import Error
from oddfleet.config.local_syncs import Choco, DeepSqueeze, DiLoCo, Gossip, Moniqua, PowerGossip, SparseLoCo
from oddfleet.config.options import SPMD, Auto, Data, Decay, Experts, Mean, Pipeline, Sharded
from oddfleet.config.plan import Plan
from oddfleet.config.results import BackwardResult, Evaluation, StepResult
from oddfleet.config.syncs import (
    QSGD,
    SVD,
    Atomo,
    AutoSync,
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
from oddfleet.config.version import __version__

__all__ = [
    "QSGD",
    "SPMD",
    "SVD",
    "Atomo",
    "Auto",
    "AutoSync",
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
    "SparseLoCo",
    "StepResult",
    "TopK",
    "Trainer",
    "__version__",
    "all_rows",
    "run_on_ray",
]

if TYPE_CHECKING:
    from oddfleet.data.coupling import all_rows
    from oddfleet.data.loss import Loss
    from oddfleet.engine.trainer import Trainer
    from oddfleet.launch.cluster.function import run_on_ray
    from oddfleet.sync.reducers.base import Reducer, Reduction
else:
    _MODULES = {
        "Loss": "data.loss",
        "Reducer": "sync.reducers.base",
        "Reduction": "sync.reducers.base",
        "Trainer": "engine.trainer",
        "all_rows": "data.coupling",
        "run_on_ray": "launch.cluster.function",
    }

    def __getattr__(name: str) -> object:
        if name in ("hf", "nn"):
            return import_module(f"oddfleet.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'oddfleet' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"oddfleet.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
