"""`Routing`: what the routers of a model did with the global batch, as a loss and as metrics.

With E experts, f the fraction of the choices that go to each, and p its mean probability:
balance = E · Σ f · p (Fedus et al., 2021), and z = the mean of logsumexp(logits)² (Zoph et al., 2022).
The first is no mean over rows. So the ranks add up their sums, in one message for all layers, and each computes the
whole loss from the totals.
"""

import contextlib
import functools
from typing import Any, Self

import torch
from torch import Tensor, nn

from oddfleet.accelerator import float64_device, widest_float
from oddfleet.comm.collectives import DifferentiableSum
from oddfleet.nn.fused import fused_count, is_fused
from oddfleet.nn.moe import MoE
from oddfleet.rows.sharing import sharing
from oddfleet.spec.errors import Error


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
        names, values, means = [], [], []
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


def over_ranks(topic: str, sums: Tensor) -> Tensor:
    """Sums over this rank's rows, added up over all ranks' rows, with gradients."""
    if (shared := sharing(topic)) is None or shared.group.size == 1:
        return sums
    own = sums * (not shared.stand_in)
    if torch.is_grad_enabled() and not own.requires_grad:  # Another rank's may, and its backward would wait.
        own.requires_grad_()
    wide = own.to(float64_device(own.device)).double()  # One dtype on all ranks, whatever their devices have.
    total: Tensor = DifferentiableSum.apply(wide, shared.group, topic)  # type: ignore[no-untyped-call]
    return total.to(sums.dtype).to(sums.device)


def _figures(layer: MoE, totals: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loads, the balance loss, the z-loss and the dropped fraction."""
    experts = len(layer.experts)
    counts, probabilities, z, taken = totals.split([experts, experts, 1, 1])
    counts = counts.detach()
    pairs = counts.sum().clamp(min=1)
    loads, tokens = counts / pairs, pairs / layer.k
    dropped = (counts.sum() - taken[0]) / pairs
    return loads, experts * (loads * probabilities).sum() / tokens, z[0] / tokens, dropped


def _count(records: list[Tensor], layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    choices = next(each for each in (*args, *kwargs.values()) if not each.is_floating_point())
    records.append((choices.reshape(-1, 1) == torch.arange(fused_count(layer), device=choices.device)).sum(0))


def _wide(layer: MoE) -> torch.dtype:
    return torch.promote_types(next(layer.router.parameters()).dtype, torch.float32)
