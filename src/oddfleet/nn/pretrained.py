"""The balance loss of transformers' models, from the statistics of the global batch and with no change to the model.

These models call a function of their own file, `load_balancing_loss_func`, which pools the tokens of all layers:
E · Σ (choices of an expert / tokens) · (its mean probability). While the trainer runs the loss, that name stands for
the same formula with its sums taken over all ranks.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet.accelerator import widest_float
from oddfleet.nn.routing import over_ranks
from oddfleet.rows.modes import uncompiled
from oddfleet.rows.sharing import sharing

_NAME = "load_balancing_loss_func"


class GlobalBalanceLoss:
    """Gives a context for each call of the loss."""

    def __init__(self, model: nn.Module) -> None:
        names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
        files = [vars(sys.modules[name]) for name in names if name in sys.modules]
        self._files = [file for file in files if _NAME in file and _is_pooled(file[_NAME])]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for file in self._files:
                undo.callback(file.__setitem__, _NAME, file[_NAME])
                if torch.compiler.is_compiling():
                    file[_NAME] = functools.partial(_captured_loss, file[_NAME])
                else:
                    file[_NAME] = uncompiled(_global_loss)  # Or Dynamo would trace into the sockets.
            yield


def _captured_loss(own: Callable[..., Any], gate_logits: Any, *args: Any, **kwargs: Any) -> Any:
    """The model's own, of which the capture takes note."""
    if isinstance(gate_logits, tuple):
        sharing("a router's balance loss")
    return own(gate_logits, *args, **kwargs)


def _global_loss(
    gate_logits: Any, num_experts: Any = None, top_k: int = 2, attention_mask: Tensor | None = None
) -> Tensor | int:
    if not isinstance(gate_logits, tuple):
        return 0
    return _loss(over_ranks("a router's balance loss", _sums(gate_logits, top_k, attention_mask)), num_experts)


def _sums(layers: tuple[Tensor, ...], k: int, mask: Tensor | None) -> Tensor:
    """Each expert's choices, then its probabilities, then the tokens."""
    sums = []
    for logits in layers:
        probabilities = logits.softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(k, -1).indices, 1)
        terms = torch.cat([chosen, probabilities, torch.ones_like(chosen[:, :1])], 1).to(widest_float(logits.device))
        sums.append((terms if mask is None else terms * mask.reshape(-1, 1).to(terms)).sum(0))
    return torch.stack(sums).sum(0)


def _loss(sums: Tensor, experts: int) -> Tensor:
    choices, probabilities, tokens = sums.split([experts, experts, 1])
    loss: Tensor = experts * (choices.detach() * probabilities).sum() / tokens[0].detach() ** 2
    return loss.float()


def _is_pooled(function: Callable[..., Any]) -> bool:
    """A few models have another formula under this name. A trial tells."""
    with torch.device("cpu"):
        layers = tuple(torch.arange(48.0).square().sin().view(2, 6, 4))
        mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
        try:
            return torch.allclose(function(layers, 4, 2, mask).float(), _loss(_sums(layers, 2, mask), 4))
        except Exception:
            return False
