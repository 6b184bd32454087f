"""`Routing`: what the routers of a model did with the global batch, as a loss and as metrics.

With E experts, f the fraction of the choices that go to each, and p its mean probability:
balance = E · Σ f · p (Fedus et al., 2021), and z = the mean of logsumexp(logits)² (Zoph et al., 2022).
The first is no mean over rows. So the ranks add up their sums, in one message for all layers, and each computes the
whole loss from the totals.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from oddfleet.accelerator import widest_float
from oddfleet.config.errors import Error
from oddfleet.data.coupling import over_ranks, sharing
from oddfleet.data.modes import uncompiled
from oddfleet.nn.moe import MoE, fused_count, is_fused


class Routing:
    """Watches a model's routers during a forward pass, inside a loss.

        with oddfleet.nn.Routing(model) as routing:
            logits = model(x)
        return oddfleet.Loss(F.cross_entropy(logits, y) + routing.loss, metrics=routing.metrics)

    Of transformers' fused experts it reports the loads. Those models add their own balance loss.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = model.named_modules() if isinstance(model, nn.Module) else ()
        self._layers = {name: module for name, module in modules if isinstance(module, MoE) or is_fused(module)}
        if not self._layers:
            raise Error(
                f"Routing found no experts in this {type(model).__name__}. Give it the model that holds the "
                "oddfleet.nn.MoE layers."
            )
        self._records: dict[str, list[Tensor]] = {name: [] for name in self._layers}
        self._watching = contextlib.ExitStack()
        self._with_gradients = False

    def __enter__(self) -> Self:
        self._with_gradients = torch.is_grad_enabled()
        vars(self).pop("_totals", None)
        if any(isinstance(layer, MoE) and layer._records is not None for layer in self._layers.values()):
            raise Error("Routing was entered inside another Routing of the same layers. Use one for the whole pass.")
        for name, layer in self._layers.items():
            records = self._records[name] = []
            if isinstance(layer, MoE):
                layer._records = records
                self._watching.callback(setattr, layer, "_records", None)
            else:
                hook = layer.register_forward_pre_hook(functools.partial(_count, records), with_kwargs=True)
                self._watching.callback(hook.remove)
        return self

    def __exit__(self, *_: object) -> None:
        self._watching.close()

    @property
    def loss(self) -> Tensor:
        """The sum over the layers of their balance losses and z-losses, each times the layer's weight for it."""
        terms = []
        for name, layer in self._layers.items():
            if isinstance(layer, MoE):
                self._check_gradient(name, layer)
                _, balance, z, _ = _figures(layer, self._totals[name])
                terms.append((layer.balance * balance + layer.z_loss * z).to(_wide(layer)))
        return torch.stack(terms).sum() if terms else torch.zeros(())

    @property
    def metrics(self) -> dict[str, Any]:
        """`load/LAYER/EXPERT`: its fraction of the layer's choices, before any are dropped. Of `MoE` layers also
        `dropped`, the fraction that found no room, and the unweighted `balance` and `router_z`: means over layers."""
        names = []
        values = []
        means = []
        for name, layer in self._layers.items():
            totals = self._totals[name].detach()
            if isinstance(layer, MoE):
                loads, *others = _figures(layer, totals)
                means.append(torch.stack(others))
            else:
                loads = totals / totals.sum().clamp(min=1)
            names += [f"load/{name or 'moe'}/{expert}" for expert in range(len(loads))]
            values.append(loads)
        if means:
            names += ["balance", "router_z", "dropped"]
            values.append(torch.stack(means).mean(0))
        joined = torch.cat(values)
        return dict(zip(names, joined.unbind() if torch.compiler.is_compiling() else joined.tolist(), strict=True))

    @functools.cached_property
    def _totals(self) -> dict[str, Tensor]:
        sums = []
        for name, layer in self._layers.items():
            size = 2 * len(layer.experts) + 2 if isinstance(layer, MoE) else fused_count(layer)
            device = next(layer.parameters()).device
            zeros = torch.zeros(size, dtype=widest_float(device), device=device)
            sums.append(sum(self._records[name], zeros))
        totals = over_ranks("a router's balance loss", torch.cat(sums))
        return dict(zip(self._layers, totals.split([len(each) for each in sums]), strict=True))

    def _check_gradient(self, name: str, layer: MoE) -> None:
        trained = self._with_gradients and layer.training and any(p.requires_grad for p in layer.router.parameters())
        lost = self._records[name] and not any(sums.requires_grad for sums in self._records[name])
        if trained and lost and (layer.balance or layer.z_loss) and not torch.compiler.is_compiling():
            raise Error(
                f"The MoE {name} ran without gradients, so its balance loss would have no effect. If it is inside a "
                "checkpoint, pass use_reentrant=False; if it isn't to be trained, freeze its router."
            )


def _figures(layer: MoE, totals: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loads, the balance loss, the z-loss and the dropped fraction."""
    experts = len(layer.experts)
    counts, probabilities, z, taken = totals.split([experts, experts, 1, 1])
    counts = counts.detach()
    pairs = counts.sum().clamp(min=1)
    loads = counts / pairs
    tokens = pairs / layer.k
    dropped = (counts.sum() - taken[0]) / pairs
    return loads, experts * (loads * probabilities).sum() / tokens, z[0] / tokens, dropped


def _count(records: list[Tensor], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    choices = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point())
    records.append((choices.reshape(-1, 1) == torch.arange(fused_count(layer), device=choices.device)).sum(0))


def _wide(layer: MoE) -> torch.dtype:
    return torch.promote_types(next(layer.router.parameters()).dtype, torch.float32)


_NAME = "load_balancing_loss_func"


class GlobalBalanceLoss:
    """The balance loss of transformers' models, from the statistics of the global batch and with no change to the
    model.

    These models call a function of their own file, `load_balancing_loss_func`, which pools the tokens of all layers: E
    · Σ (choices of an expert / tokens) · (its mean probability). While the trainer runs the loss, that name stands for
    the same formula with its sums taken over all ranks. Gives a context for each call of the loss.
    """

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
