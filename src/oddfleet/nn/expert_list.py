"""The experts of an `MoE`. The experts layout replaces this module's forward, and leaves the router as it is."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet.comm.collectives import summed
from oddfleet.nn.mix import mix, runs_of
from oddfleet.rows.sharing import sharing
from oddfleet.spec.errors import Error
from oddfleet.torch_compat import BatchNorm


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
        if (shared := sharing("an expert's BatchNorm")) is None:
            return runs
        wanted = torch.tensor([expert in runs and not shared.stand_in for expert in range(len(self))])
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
