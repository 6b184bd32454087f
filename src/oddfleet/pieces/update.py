"""From the gradients of pieces to an update: scale, measure, clip, and step the optimizers and schedulers."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet.pieces.piece import Piece
from oddfleet.spec.errors import Error


class Update:
    def __init__(
        self, model: nn.Module, optimizer: Any, scheduler: Any, clip_norm: float | None, clip_value: float | None
    ) -> None:
        self.optimizers: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[Any] = _listed(scheduler)
        self._clip_norm, self._clip_value = clip_norm, clip_value
        _check_optimizers(self.optimizers)
        _check_schedulers(self.schedulers, self.optimizers)
        self.trained([Piece.whole(name, parameter, ()) for name, parameter in model.named_parameters()])

    def trained(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The pieces that get a gradient in this step. Users may freeze, thaw and add parameters at any time."""
        optimized = {id(p): p for o in self.optimizers for group in o.param_groups for p in group["params"]}
        found = [piece for piece in pieces if optimized.pop(id(piece.tensor), None) is not None]
        if optimized:
            shape = tuple(next(iter(optimized.values())).shape)
            raise Error(
                f"The optimizer holds {len(optimized)} tensors that are not parameters of this model, the first of "
                f"shape {shape}. Build it from this model's parameters, or make them part of the model."
            )
        return [piece for piece in found if piece.tensor.requires_grad]

    def apply(self, pieces: Sequence[Piece], divisor: float, loss: float) -> tuple[float, bool]:
        """Update by the gradients over `divisor`, if they and the loss are finite. Returns their norm, and if so."""
        factor = 1 / divisor if divisor else math.nan
        gradients = [_values(piece.tensor) for piece in pieces if piece.tensor.grad is not None]
        norm = _norm(gradients) * factor
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return norm, False
        if not gradients:
            raise Error(
                "The loss depends on no parameter that the optimizer trains. Compute it from the model that the loss "
                "is passed, without detach() or no_grad()."
            )
        if self._clip_norm is not None:
            factor *= min(1.0, self._clip_norm / (norm + 1e-6))  # As torch.nn.utils.clip_grad_norm_ has it.
        if not math.isclose(factor, 1, rel_tol=1e-15):
            torch._foreach_mul_(gradients, factor)
        if self._clip_value is not None:
            torch._foreach_clamp_min_(gradients, -self._clip_value)
            torch._foreach_clamp_max_(gradients, self._clip_value)
        for stepper in [*self.optimizers, *self.schedulers]:
            stepper.step()
        return norm, True


def move_optimizer_state(optimizer: Optimizer) -> None:
    """Put the state that an optimizer already has on the devices of its parameters."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor):
            state.update({k: v.to(parameter.device) for k, v in state.items() if isinstance(v, Tensor) and v.dim()})


def _values(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.values()
    return parameter.grad


def _norm(gradients: list[Tensor]) -> float:
    halves = [gradient for gradient in gradients if gradient.element_size() < 4]
    others = [gradient for gradient in gradients if gradient.element_size() >= 4]
    norms = [
        *(torch._foreach_norm(halves, 2, dtype=torch.float32) if halves else ()),
        *(torch._foreach_norm(others, 2) if others else ()),
    ]
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _needed_arguments(stepper: Any) -> list[str]:
    return [
        name
        for name, parameter in inspect.signature(stepper.step).parameters.items()
        # A scheduler wraps its optimizer's step in a function that claims the signature of the unbound one.
        if name != "self"
        and parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _check_optimizers(optimizers: Sequence[Any]) -> None:
    for optimizer in optimizers or [None]:
        if not hasattr(optimizer, "param_groups") or not hasattr(optimizer, "step"):
            raise Error(f"optimizer must be a torch optimizer or a list of them, not {type(optimizer).__name__}.")
        if needed := _needed_arguments(optimizer):
            raise Error(
                f"The step of {type(optimizer).__name__} needs the argument '{needed[0]}', which the trainer can't "
                "give. Use an optimizer whose step takes none."
            )


def _check_schedulers(schedulers: Sequence[Any], optimizers: Sequence[Any]) -> None:
    for scheduler in schedulers:
        kind = type(scheduler).__name__
        if not hasattr(scheduler, "step"):
            raise Error(f"scheduler must be a torch scheduler or a list of them, not {kind}.")
        if needed := _needed_arguments(scheduler):
            raise Error(
                f"The step of the scheduler {kind} needs the argument '{needed[0]}'. Leave it out of the trainer, "
                "and call its step yourself on every rank."
            )
        if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise Error(f"The scheduler {kind} belongs to another optimizer. Build it on the trainer's.")
