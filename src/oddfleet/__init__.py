"""Train one PyTorch model on unequal machines, with the same result as on one.

The names in `__all__` are the whole public interface. Those that need torch load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from oddfleet.spec.errors import Error
from oddfleet.spec.version import __version__

__all__ = ["Error", "__version__"]
