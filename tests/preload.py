"""What the server of ranks imports once, so that no rank has to."""

import gc
import importlib

from oddfleet.spec.parse import LAYOUTS

for name in (
    "torch._dynamo",
    "scipy.optimize",
    "oddfleet.trainer",
    "tests.ranks",
    "tests.hf_models",
    "tests.mixtures",
    "tests.exactness.suite",
):
    importlib.import_module(name)
for options in LAYOUTS[1:]:
    importlib.import_module(f"oddfleet.layouts.{options.name}.layout")
gc.freeze()  # Or every rank's first collection would walk through all that, and copy its pages.
