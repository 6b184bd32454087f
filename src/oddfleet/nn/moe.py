"""`MoE`: a router sends each token to k of its experts, and adds up their outputs by its own probabilities.

Shazeer et al., 2017. The capacity is that of GShard (Lepikhin et al., 2020).
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.accelerator import widest_float
from oddfleet.comm.collectives import all_gather, summed
from oddfleet.config.errors import Error
from oddfleet.config.options import check_positive
from oddfleet.data.coupling import is_being_checked, sharing
from oddfleet.data.modes import uncompiled
from oddfleet.torch_compat import BatchNorm

# Running experts on the tokens that chose them: out[t] = Σⱼ weights[t, j] · expert[choices[t, j]](tokens[t]).
#
# A pair is one choice of one token, numbered t · k + j. A choice equal to the number of experts goes to none.

Runs = Mapping[int, Tensor]
"""The pairs of each expert that is to run."""


def runs_of(choices: Tensor, experts: int) -> dict[int, Tensor]:
    """Of the experts that have a pair."""
    flat = choices.flatten()
    loads = torch.bincount(flat, minlength=experts + 1).tolist()
    parts = flat.argsort(stable=True).split(loads)
    return {expert: parts[expert] for expert in range(experts) if loads[expert]}


def mix(out: Tensor, tokens: Tensor, weights: Tensor, runs: Runs, call: Callable[[int, Tensor], Tensor]) -> Tensor:
    """Add these runs' part of the sum to `out`. `call(expert, tokens)` runs one expert."""
    pairs = torch.cat([tokens.new_empty(0, dtype=torch.long), *runs.values()])
    rows = pairs // weights.shape[1]
    sizes = [len(run) for run in runs.values()]
    # Of all ways to gather rows, only this one's gradient is the same from run to run on every device.
    inputs = F.embedding(rows, tokens)
    scales = weights.flatten()[pairs, None]
    if not runs:  # Backward must still reach what came before, where other ranks may wait for this one.
        return out + (inputs.sum() + scales.sum()).to(out.dtype)
    parts = inputs.unsafe_split_with_sizes(sizes)  # So that an expert may change its own part in place.
    for expert, x, scale, places in zip(runs, parts, scales.split(sizes), rows.split(sizes), strict=True):
        out.index_add_(0, places, (call(expert, x) * scale).to(out.dtype))
    return out


class ExpertList(nn.ModuleList):
    """A layer's experts, called as transformers' fused ones are: with tokens, their choices and their weights."""

    def __init__(self, experts: Iterable[nn.Module], out_width: int) -> None:
        super().__init__(experts)
        self.out_width = out_width

    def __getitem__(self, index: Any) -> Any:
        return nn.ModuleList(list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        out = tokens.new_zeros(tokens.shape[0], self.out_width)
        if torch.compiler.is_compiling():
            return self._masked(out, tokens, choices, weights)
        runs = runs_of(choices, len(self))
        if any(isinstance(module, BatchNorm) for module in self.modules()):
            runs = self._with_those_of_others(runs, choices.new_empty(0))
        return mix(out, tokens, weights, runs, lambda expert, x: self.checked(expert, x, self[expert](x)))

    def checked(self, expert: int, x: Tensor, y: object) -> Tensor:
        if not isinstance(y, Tensor) or y.shape != (x.shape[0], self.out_width):
            got = f"the shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise Error(
                f"Expert {expert} of an MoE returned {got} for tokens {tuple(x.shape)}. It must return a tensor "
                f"[tokens, {self.out_width}]; for another width, pass out_width to the MoE."
            )
        return y

    def _with_those_of_others(self, runs: dict[int, Tensor], nothing: Tensor) -> dict[int, Tensor]:
        """BatchNorm's statistics are global, so an expert that runs on one rank must run on all."""
        shared = sharing("an expert's BatchNorm")
        if shared is None:
            return runs
        wanted = torch.tensor([expert in runs and not shared.is_dummy for expert in range(len(self))])
        busy = summed(shared.group, "the experts in use", wanted.long()).tolist()
        return {expert: runs.get(expert, nothing) for expert in range(len(self)) if busy[expert]}

    def _masked(self, out: Tensor, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """For a captured graph, in which no size may follow the data: every expert runs on all tokens."""
        if any(isinstance(module, BatchNorm) and module.training for module in self.modules()):
            raise Error("A captured graph would show an expert's BatchNorm all tokens. Use layout='data'.")
        for expert, module in enumerate(self):
            mine = choices == expert
            y = self.checked(expert, tokens, module(tokens.clone()))
            y = _Chosen.apply(y, mine.any(1, keepdim=True))  # type: ignore[no-untyped-call]
            out = out + (y * (weights * mine).sum(1, keepdim=True)).to(out.dtype)
        return out


class _Chosen(torch.autograd.Function):
    """An expert's outputs, and zeros for tokens that didn't choose it. If none did, it gets no gradient, not zeros."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, chosen: Tensor) -> Tensor:
        ctx.save_for_backward(chosen)
        return y.where(chosen, 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        (chosen,) = ctx.saved_tensors
        return gradient.where(chosen, 0) if chosen.any() else None, None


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
        self.k = k
        self.capacity = capacity
        self.balance = balance
        self.z_loss = z_loss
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
        experts = len(self.experts)
        tokens = x.reshape(-1, self._width)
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
    shared = sharing("a router's capacity")
    if is_being_checked():
        return chosen.any(2)
    if shared is None:
        before = torch.zeros_like(counts)
    else:
        by_rank = torch.stack(all_gather(shared.group, "a router's capacity", counts * (not shared.is_dummy)))
        before = by_rank[: shared.group.rank].sum(0)
        total = by_rank.sum(0)
        if shared.is_dummy:
            return torch.zeros_like(chosen[:, :, 0])
    places = chosen.cumsum(0) - 1 + before + total.cumsum(0) - total
    room = capacity * total.sum().to(widest_float(total.device)) / chosen.shape[2]
    return (chosen & (places < room * (1 - 1e-12))).any(2)  # Or 1.1 · 10 would round up to 12.


# The fused experts of transformers' models: one module whose parameters stack a layer's experts.
#
# Its classes describe themselves to transformers' own kernels by a few attributes, and the same ones serve here.

_NAMES = {f"{name}_proj{suffix}" for name in ("gate_up", "up", "down") for suffix in ("", "_bias")}


def is_fused(module: nn.Module) -> bool:
    """Whether it is one of the plain kind: two projections an expert, with a gate or an activation between."""
    if not hasattr(module, "is_transposed") or getattr(module, "has_post_expert_norm", False):
        return False
    parameters = dict(module.named_parameters())
    sizes = {parameter.shape[:1] for parameter in parameters.values()}
    return "down_proj" in parameters and parameters.keys() <= _NAMES and sizes == {(fused_count(module),)}


def fused_count(module: nn.Module) -> int:
    return int(getattr(module, "num_experts", 0))


def run_fused(module: Any, rows: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """One expert, from its `rows` [1, ...] of the module's parameters."""

    def operands(name: str) -> tuple[Tensor, Tensor | None]:
        weight = rows[name].squeeze(0)
        bias = rows.get(f"{name}_bias")
        return weight.T if module.is_transposed else weight, None if bias is None else bias.squeeze(0)

    if "gate_up_proj" not in rows:
        return F.linear(module.act_fn(F.linear(x, *operands("up_proj"))), *operands("down_proj"))
    weight, bias = operands("gate_up_proj")
    own_gate = getattr(module, "_apply_gate", None)
    if own_gate is not None and own_gate.__name__ != "_default_apply_gate":
        return F.linear(own_gate(F.linear(x, weight, bias)), *operands("down_proj"))
    if bias is None and len(x) > x.shape[1]:  # Backward copies whichever is cut in two, so cut the smaller.
        gate, up = (F.linear(x, half) for half in weight.chunk(2))
    else:
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
    return F.linear(module.act_fn(gate) * up, *operands("down_proj"))
