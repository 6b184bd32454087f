"""What a loss function returns, and calling one on some rows."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.rows.batch import Batch
from oddfleet.rows.tree import leaves
from oddfleet.spec.errors import Error
from oddfleet.spec.tally import Tally


class Loss(NamedTuple):
    """The full answer of a loss function, which may also return just `mean` or `(mean, count)`."""

    mean: Tensor
    """The loss, as a mean over its terms."""
    count: Tensor | float | None = None  # type: ignore[assignment]
    """The weight of those terms, such as the number of labelled tokens. None means the number of rows."""
    metrics: Mapping[str, Tensor | float] | None = None
    """Other means over the same terms."""
    carry: Any = None
    """State with rows first, such as an LSTM's, which `Trainer.step` hands back for all rows."""


LossFunction = Callable[[Any, Any], Tensor | tuple[Any, ...]]


class Outcome(NamedTuple):
    """A `Loss` that has been checked, with its defaults filled in."""

    mean: Tensor
    weight: float
    metrics: dict[str, Tensor | float]
    carry: Any


def add_outcome(tally: Tally, outcome: Outcome) -> None:
    if outcome.weight == 0:  # Its mean is often 0 / 0.
        return
    tally.count += outcome.weight
    tally.loss_sum += float(outcome.mean.detach()) * outcome.weight
    for name, value in outcome.metrics.items():
        total, count = tally.metrics.get(name, (0.0, 0.0))
        tally.metrics[name] = [total + float(value) * outcome.weight, count + outcome.weight]


class CurrentLoss:
    """The trainer's own loss, or the one that a call has named. Layouts and the profiler all call this."""

    def __init__(self, default: LossFunction) -> None:
        self.default = default
        self._function = default

    def __call__(self, model: Any, batch: Any) -> Tensor | tuple[Any, ...]:
        return self._function(model, batch)

    @contextlib.contextmanager
    def using(self, function: LossFunction) -> Iterator[None]:
        self._function = function
        try:
            yield
        finally:
            self._function = self.default


def check_loss(loss: object) -> None:
    if loss is not None and not callable(loss):
        raise Error(f"loss must be a function of the model and a batch, not a {type(loss).__name__}.")


@dataclass(frozen=True)
class Objective:
    """The user's model and loss, on a device and in a precision."""

    model: nn.Module
    loss: LossFunction
    device: torch.device
    autocast_dtype: torch.dtype | None
    contexts: list[Callable[[], contextlib.AbstractContextManager[object]]] = field(default_factory=list)
    """Entered around every call of the loss."""
    least_capability: int = 0
    """That of the fleet's oldest GPU, which a captured graph has to suit."""

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.autocast_dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.autocast_dtype)

    def __call__(self, batch: Batch, rows: range) -> Outcome:
        return checked(self.answer(batch.take(rows, self.device)), len(rows))

    def answer(self, rows: Any) -> object:
        """What the loss returns for the user's own tree of some rows."""
        # A loss may take gradients itself, and on a GPU's own thread `all_rows` would not find this one's context.
        with self.autocast(), torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            return self.loss(self.model, rows)


def as_loss(answer: Any) -> Loss:
    if isinstance(answer, Loss):
        return answer
    return Loss(*answer) if isinstance(answer, tuple) and len(answer) == 2 else Loss(answer)


def checked(answer: object, rows: int) -> Outcome:
    mean, count, metrics, carry = as_loss(answer)
    if not (isinstance(mean, Tensor) and mean.numel() == 1 and mean.is_floating_point()):
        raise Error(
            f"The loss returned {_described(mean)}, not a scalar tensor. Return the mean over the rows, or "
            "(mean, count), or oddfleet.Loss(mean, count, metrics, carry)."
        )
    if count is None:
        count = rows
    if not _is_scalar(count) or not (0 <= (weight := _number(count)) < math.inf or math.isnan(weight)):
        raise Error(f"The loss's count is {_described(count)}. Return the number of terms in its mean, 0 or more.")
    if not isinstance(metrics, Mapping | None):
        raise Error(f"The loss's metrics are {_described(metrics)}. Return a dict from names to scalars.")
    for name, value in (metrics or {}).items():
        if not isinstance(name, str) or not _is_scalar(value):
            raise Error(f"The metric {name!r} is {_described(value)}. Return a scalar mean under a string.")
    for path, leaf in leaves(carry, "carry"):
        if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) != rows:
            raise Error(
                f"{path} has the shape {tuple(leaf.shape)} for {rows} rows. Put rows in its first dimension; an "
                "LSTM's state needs .transpose(0, 1)."
            )
    detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in (metrics or {}).items()}
    return Outcome(mean.reshape(()), weight, detached, carry)


def _number(value: Tensor | float) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _is_scalar(value: object) -> bool:
    return (
        value.numel() == 1
        if isinstance(value, Tensor)
        else hasattr(value, "__float__") and not hasattr(value, "__len__")
    )


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return repr(value.item()) if value.numel() == 1 else f"a tensor of shape {tuple(value.shape)}"
    return repr(value) if isinstance(value, int | float | None) else f"a {type(value).__name__}"
