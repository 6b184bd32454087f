"""Eval mode for a while."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn


@contextlib.contextmanager
def eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put these modules in eval mode, and afterwards every module back as it was."""
    modes = {inner: inner.training for module in modules for inner in module.modules()}
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for module, training in modes.items():  # Parents come first, so that each child has the last word.
            if module.training != training:
                module.train(training)
