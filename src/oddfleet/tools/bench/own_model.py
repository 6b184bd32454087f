"""`--model FILE.py:FUNCTION`: a function of the user's that returns a model, a loss and a batch."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from oddfleet.config.errors import Error
from oddfleet.data.loss import LossFunction
from oddfleet.data.trees import leaves


class OwnModel(NamedTuple):
    model: nn.Module
    loss: LossFunction
    batch: Any


def names_own_model(name: str) -> bool:
    return name.endswith(".py") or name.rpartition(":")[0].endswith(".py")


def make_own_model(name: str) -> OwnModel:
    """Each call makes them anew, and alike."""
    function = _function_named(name)
    torch.manual_seed(0)
    made = function()
    is_three = isinstance(made, tuple | list) and len(made) == 3
    if not (is_three and isinstance(made[0], nn.Module) and callable(made[1])):
        kinds = ", ".join(type(each).__name__ for each in (made if isinstance(made, tuple | list) else [made]))
        raise Error(f"{name} returned {kinds}. Return a model, a function loss(model, batch), and a batch.")
    own = OwnModel(*made)
    if any(getattr(leaf, "is_meta", False) for _, leaf in leaves(own.batch, "")):
        raise Error(f"The batch of {name} is on the meta device. Build only the model there.")
    return own


@functools.cache
def _function_named(name: str) -> Callable[[], Any]:
    file, _, function = name.rpartition(":") if not name.endswith(".py") else (name, "", "")
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise Error(f"There is no file {file}. Name a Python file and its function, as in --model net.py:build.")
    spec = importlib.util.spec_from_file_location(f"oddfleet_model_{path.stem}", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # For its neighbours, as when it runs as a script.
    spec.loader.exec_module(module)
    found: Callable[[], Any] | None = getattr(module, function, None)
    if not callable(found):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == spec.name]
        raise Error(
            f"{file} has no function '{function}'. Name one after a colon, as in --model {file}:{[*own, 'build'][0]}. "
            "It takes no arguments, and returns a model, a loss and a batch."
        )
    return found
