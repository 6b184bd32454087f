"""What the server of ranks imports once, so that no rank has to."""

import contextlib
import gc
import importlib

from pydantic import TypeAdapter

from oddfleet.config.manifest import Manifest
from oddfleet.layouts.base import NAMES, estimator_class, layout_class

for name in (
    "encodings.idna",
    "torch._dynamo",
    "torch.testing._comparison",
    "scipy.optimize",
    "bitsandbytes",
    "oddfleet.engine.trainer",
    "oddfleet.engine.measured_search",
    "oddfleet.recipes.job.run",
    "oddfleet.report.page.document",
    "tests.ranks",
    "tests.hf_models",
    "tests.mixtures",
    "tests.exactness.suite",
):
    importlib.import_module(name)
for name in NAMES:
    layout_class(name), estimator_class(name)
for name in ("torch.profiler._cupti_monitor", "torch._subclasses.schema_check_mode"):  # Some versions load these late.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
TypeAdapter(Manifest)  # The first one imports most of pydantic.
gc.freeze()  # Or every rank's first collection would walk through all that, and copy its pages.
