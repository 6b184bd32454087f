"""`MoE`: a router sends each token to k of its experts, and adds up their outputs by its own probabilities.

Shazeer et al., 2017. The capacity is that of GShard (Lepikhin et al., 2020).
"""

import warnings
from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import widest_float
from oddfleet.comm.collectives import all_gather
from oddfleet.nn.expert_list import ExpertList
from oddfleet.rows.modes import uncompiled
from oddfleet.rows.sharing import sharing
from oddfleet.spec.errors import Error
from oddfleet.spec.options import check_positive


class MoE(nn.Module):
    """A mixture of experts. Run the model inside `Routing`, and add its `loss` to yours.

    Args:
        experts: Any modules that map tokens [n, width] to [n, out_width], each token by itself.
        width: The last dimension of the input.
        k: The experts that a token goes to. If it is several, their weights are scaled to sum to 1.
        capacity: In training an expert takes at most capacity · k · tokens / experts of the global batch, rounded
            up: first choices first, then in the order of the rows. Default: no token is dropped.
        balance: The weight of the balance loss in `Routing.loss`.
        z_loss: The weight of the router's z-loss there.
        out_width: The last dimension of the output. Default: `width`.
    """

    def __init__(
        self,
        experts: Iterable[nn.Module],
        width: int,
        k: int = 2,
        *,
        capacity: float | None = None,
        balance: float = 0.01,
        z_loss: float = 0.0,
        out_width: int | None = None,
    ) -> None:
        super().__init__()
        modules = list(experts) if isinstance(experts, Iterable) else []
        if not modules or not all(isinstance(module, nn.Module) for module in modules):
            raise Error("MoE got no experts. Pass a list of modules, such as [make_expert() for _ in range(8)].")
        for name, size in {"width": width, "k": k, "out_width": out_width}.items():
            check_positive(f"MoE's {name}", size, whole=True)
        if k > len(modules):
            raise Error(f"MoE's k is {k}, above its number of experts, {len(modules)}. Lower k, or add experts.")
        check_positive("MoE's capacity", capacity)
        for name, weight in {"balance": balance, "z_loss": z_loss}.items():
            if not (isinstance(weight, Real) and float(weight) >= 0):
                raise Error(f"MoE's {name} is the weight of a loss, and must be 0 or more, not {weight!r}.")
        self.k, self.capacity, self.balance, self.z_loss = k, capacity, balance, z_loss
        self.router = nn.Linear(width, len(modules), bias=False)
        self.experts = ExpertList(modules, out_width or width)
        self._width = width
        self._records: list[Tensor] | None = None  # Inside `Routing`: the sums of each call.

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """`x` is [..., width]. Tokens where `mask` [...] is false, such as padding, give zeros and count nowhere."""
        if torch.compiler.is_dynamo_compiling():  # Its sizes follow the data, and it may talk to other ranks.
            return uncompiled(self._forward)(x, mask)
        return self._forward(x, mask)

    def extra_repr(self) -> str:
        return f"k={self.k}, capacity={self.capacity}, balance={self.balance}, z_loss={self.z_loss}"

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if x.shape[-1:] != (self._width,) or (mask is not None and mask.shape != x.shape[:-1]):
            given = f"{tuple(x.shape)}" + ("" if mask is None else f" and {tuple(mask.shape)}")
            raise Error(f"This MoE takes x [..., {self._width}] and, if any, a mask [...], not {given}.")
        experts, tokens = len(self.experts), x.reshape(-1, self._width)
        live = torch.ones_like(tokens[:, :1], dtype=torch.bool) if mask is None else mask.reshape(-1, 1).bool()
        if mask is not None:
            tokens = tokens.where(live, 0)
        logits = self.router(tokens)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        probabilities = logits.softmax(1)
        weights, choices = probabilities.topk(self.k, 1)
        if self.k > 1:  # A single weight would become 1, and the router would get no gradient from it.
            weights = weights / weights.sum(1, keepdim=True)
        chosen = (choices[:, :, None] == torch.arange(experts, device=x.device)) & live[:, :, None]  # [tokens, k, E]
        taken = _within(chosen, self.capacity) if self.capacity and self.training else live.expand_as(choices)

        # Whether or not anyone listens, since a checkpoint's second forward must save what its first did.
        z = (logits.logsumexp(1, keepdim=True).square() * live).sum(0)
        sums = [chosen.sum((0, 1)), (probabilities * live).sum(0), z, taken.sum()[None]]
        self._record(
            torch.cat([each.to(widest_float(x.device)) for each in sums]), wanted=self.training and logits.requires_grad
        )
        out: Tensor = self.experts(tokens, choices.where(taken, experts), weights)
        return out.reshape(*x.shape[:-1], out.shape[-1])

    def _record(self, sums: Tensor, wanted: bool) -> None:
        if self._records is not None:
            self._records.append(sums)
        elif wanted and (self.balance or self.z_loss) and not torch_compat.in_backward():
            warnings.warn(
                "An MoE is trained without its balance loss, so a few experts may end up with all tokens. Run the "
                "model inside `with oddfleet.nn.Routing(model) as routing:`, and add routing.loss to your loss. To do "
                "without, pass balance=0 and no z_loss.",
                stacklevel=2,
            )


def _within(chosen: Tensor, capacity: float) -> Tensor:
    """Which choices [tokens, k] find room. All first choices of the global batch queue before the second ones."""
    counts = total = chosen.sum(0)  # [k, experts]
    if (shared := sharing("a router's capacity")) is None:
        before = torch.zeros_like(counts)
    else:
        by_rank = torch.stack(all_gather(shared.group, "a router's capacity", counts * (not shared.stand_in)))
        before, total = by_rank[: shared.group.rank].sum(0), by_rank.sum(0)
        if shared.stand_in:
            return torch.zeros_like(chosen[:, :, 0])
    places = chosen.cumsum(0) - 1 + before + total.cumsum(0) - total
    room = capacity * total.sum().to(widest_float(total.device)) / chosen.shape[2]
    return (chosen & (places < room * (1 - 1e-12))).any(2)  # Or 1.1 · 10 would round up to 12.
