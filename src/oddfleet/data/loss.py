"""What a loss function returns, and calling one on some samples."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from oddfleet.config.errors import Error
from oddfleet.data.batch import Batch
from oddfleet.data.stats import StepStats
from oddfleet.data.trees import leaves


class Loss(NamedTuple):
    """The full answer of a loss function, which may also return just `mean` or `(mean, count)`."""

    mean: Tensor
    """The loss, as a mean over its terms."""
    count: Tensor | float | None = None  # type: ignore[assignment]
    """The weight of those terms, such as the number of labelled tokens. None means the number of samples."""
    metrics: Mapping[str, Tensor | float] | None = None
    """Other means over the same terms."""
    carry: Any = None
    """State with samples first, such as an LSTM's, which `Trainer.step` hands back for all samples."""


LossFunction = Callable[[Any, Any], Tensor | tuple[Any, ...]]


class Outcome(NamedTuple):
    """A `Loss` that has been checked, with its defaults filled in."""

    mean: Tensor
    weight: float
    metrics: dict[str, Tensor | float]
    carry: Any
    unread_weight: Tensor | None = None
    """In place of `weight`, a count that is still on a GPU."""


def on_the_host(outcomes: Sequence[Outcome], *, non_blocking: bool = False) -> list[Outcome]:
    """With all their scalars brought from a GPU in one copy. If `non_blocking`, they are valid once that has run."""
    scalars = (x for each in outcomes for x in (each.mean, each.unread_weight, *each.metrics.values()))
    on_gpu = [x for x in scalars if isinstance(x, Tensor) and x.is_cuda]
    if not on_gpu:
        return list(outcomes)
    values = torch.stack([x.detach().reshape(()).to(on_gpu[0].device, torch.float64) for x in on_gpu])
    copies = values.to("cpu", non_blocking=non_blocking).unbind()
    copy_of: dict[int, Any] = dict(zip(map(id, on_gpu), copies, strict=True))
    return [
        each._replace(
            mean=copy_of.get(id(each.mean), each.mean),
            metrics={name: copy_of.get(id(value), value) for name, value in each.metrics.items()},
            unread_weight=copy_of.get(id(each.unread_weight), each.unread_weight),
        )
        for each in outcomes
    ]


def with_weight_read(outcome: Outcome) -> Outcome:
    if outcome.unread_weight is None:
        return outcome
    return outcome._replace(weight=_checked_count(outcome.unread_weight), unread_weight=None)


def add_outcome(stats: StepStats, outcome: Outcome) -> None:
    if outcome.weight == 0:  # Its mean is often 0 / 0.
        return
    stats.count += outcome.weight
    stats.loss_sum += float(outcome.mean.detach()) * outcome.weight
    for name, value in outcome.metrics.items():
        total, count = stats.metrics.get(name, (0.0, 0.0))
        stats.metrics[name] = [total + float(value) * outcome.weight, count + outcome.weight]


class CurrentLoss:
    """The trainer's own loss, or the one that a call has named. Layouts and the profiler all call this."""

    def __init__(self, default: LossFunction) -> None:
        self.default = default
        self.function = default

    def __call__(self, model: Any, batch: Any) -> Tensor | tuple[Any, ...]:
        return self.function(model, batch)

    @contextlib.contextmanager
    def using(self, function: LossFunction) -> Iterator[None]:
        self.function = function
        try:
            yield
        finally:
            self.function = self.default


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

    def __call__(self, batch: Batch, samples: range, *, reads_late: bool = False) -> Outcome:
        return checked(self.answer(batch.take(samples, self.device), samples), len(samples), reads_late=reads_late)

    def answer(self, tree: Any, samples: range) -> object:
        """What the loss returns for the user's own tree of some samples, weighted as the terms in force say."""
        # A loss may take gradients itself, and on a GPU's own thread `all_rows` would not find this one's context.
        with self.autocast(), torch.autograd.set_multithreading_enabled(False), contextlib.ExitStack() as stack:
            for context in self.contexts:
                stack.enter_context(context())
            call = functools.partial(self.loss, self.model, tree)
            terms = _terms.get()
            return terms(call, samples) if terms else call()


_terms: ContextVar[Callable[[Callable[[], Any], range], Any] | None] = ContextVar("terms", default=None)


@contextlib.contextmanager
def weighted_by(terms: Callable[[Callable[[], Any], range], Any] | None) -> Iterator[None]:
    """Let the `Terms` of a batch make every call of the loss, whichever layout or dry run asks for it."""
    token = _terms.set(terms)
    try:
        yield
    finally:
        _terms.reset(token)


def as_loss(answer: Any) -> Loss:
    if isinstance(answer, Loss):
        return answer
    return Loss(*answer) if isinstance(answer, tuple) and len(answer) == 2 else Loss(answer)


def checked(answer: object, samples: int, *, reads_late: bool = False) -> Outcome:
    """If it `reads_late`, a count on a GPU stays there."""
    mean, count, metrics, carry = as_loss(answer)
    if not (isinstance(mean, Tensor) and mean.numel() == 1 and mean.is_floating_point()):
        raise Error(
            f"The loss returned {_described(mean)}, not a scalar tensor. Return the mean over the rows, or "
            "(mean, count), or oddfleet.Loss(mean, count, metrics, carry)."
        )
    if count is None:
        count = samples
    stays = reads_late and isinstance(count, Tensor) and count.is_cuda and _is_scalar(count)
    weight = math.nan if stays else _checked_count(count)
    if not isinstance(metrics, Mapping | None):
        raise Error(f"The loss's metrics are {_described(metrics)}. Return a dict from names to scalars.")
    for name, value in (metrics or {}).items():
        if not isinstance(name, str) or not _is_scalar(value):
            raise Error(f"The metric {name!r} is {_described(value)}. Return a scalar mean under a string.")
    for path, leaf in leaves(carry, "carry"):
        if isinstance(leaf, Tensor) and leaf.dim() and len(leaf) != samples:
            raise Error(
                f"{path} has the shape {tuple(leaf.shape)} for {samples} rows. Put rows in its first dimension; an "
                "LSTM's state needs .transpose(0, 1)."
            )
    detached = {name: value.detach() if isinstance(value, Tensor) else value for name, value in (metrics or {}).items()}
    return Outcome(mean.reshape(()), weight, detached, carry, count.detach().reshape(()) if stays else None)  # type: ignore[union-attr]


def _checked_count(count: Any) -> float:
    if not _is_scalar(count) or not (0 <= (weight := _number(count)) < math.inf or math.isnan(weight)):
        raise Error(f"The loss's count is {_described(count)}. Return the number of terms in its mean, 0 or more.")
    return weight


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


def backward(mean: Tensor, weight: float | Tensor) -> None:
    """Add `weight` times the gradient of `mean`.

    A part with no weight still runs, since other ranks may wait for it, or depend on its samples through BatchNorm.
    Its mean is often 0 / 0, and that must not reach them.
    """
    if not mean.requires_grad:
        return
    if not isinstance(weight, Tensor) and weight == 0:
        for node in graph_nodes(mean):
            node.register_hook(_finite)
    propagate([mean], [(torch.full_like(mean, 1) * weight).to(mean.dtype)])


def propagate(tensors: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """On this thread, on a GPU too: hooks talk to other ranks, and what is recomputed reads this thread's context."""
    with torch.autograd.set_multithreading_enabled(False):
        torch.autograd.backward(tensors, gradients)


def graph_nodes(tensor: Tensor) -> Iterator[Node]:
    waiting = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                waiting.append(parent)


def _finite(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    return tuple(g if g is None or g.is_sparse else g.nan_to_num(0, torch.inf, -torch.inf) for g in gradients)


HALF_TOLERANCE = 2e-2


def tolerance_of(objective: Objective) -> float:
    """By how much of itself a loss may differ through rounding."""
    dtypes = {objective.autocast_dtype, *(parameter.dtype for parameter in objective.model.parameters())}
    if dtypes & {torch.float16, torch.bfloat16}:
        return HALF_TOLERANCE
    return 2e-3 if objective.device.type == "cuda" else 2e-5  # A GPU may round to TF32, by the shape of a product.


IGNORED = -100
_RULES: list[Callable[[Tensor], Tensor]] = [
    lambda labels: labels,
    lambda labels: labels[..., 1:],
    lambda labels: F.pad(labels[..., 1:], (0, 1), value=IGNORED),
]


class DefaultLoss:
    """The loss of transformers' models, `model(**batch).loss`, with the count of the labels that enter it.

    Which labels enter depends on the model: most causal models drop the first of a sample, Bart's keeps it, a
    regression has none. So the first call watches the model's own cross-entropy, and later calls repeat what it saw. A
    fused loss, such as Liger's, calls none, but the model still shifts or flattens the labels for it, and that is
    watched too.
    """

    def __init__(self) -> None:
        self._rules: dict[frozenset[str], Callable[[Tensor], Tensor]] = {}

    def __call__(self, model: nn.Module, batch: Any) -> Loss:
        if not isinstance(batch, Mapping):
            raise Error(
                f"With no loss given, the batch must be a mapping for model(**batch), not a {type(batch).__name__}. "
                "Pass loss=lambda model, batch: ... to the trainer."
            )
        shifted = batch.get("shift_labels")
        if isinstance(shifted, Tensor):  # transformers then takes these as they are.
            return Loss(_loss_of(model(**batch)), (shifted != IGNORED).sum())
        labels = batch.get("labels")
        if labels is not None and (rule := self._rules.get(frozenset(batch))):
            return Loss(_loss_of(model(**batch)), (rule(labels) != IGNORED).sum())
        with _Watch(labels) as watch:
            mean = _loss_of(model(**batch))
        if len(watch.seen) == 1:
            targets, ignored = watch.seen[0]
            if isinstance(labels, Tensor) and ignored == IGNORED:
                fitting = [rule for rule in _RULES if torch.equal(rule(labels).flatten(), targets.flatten())]
                if len(fitting) == 1:
                    self._rules[frozenset(batch)] = fitting[0]
            return Loss(mean, (targets != ignored).sum())
        if isinstance(labels, Tensor) and (rule := watch.rule_of_a_fused_loss()):
            if (labels != IGNORED).any():  # Else every rule fits.
                self._rules[frozenset(batch)] = rule
            return Loss(mean, (rule(labels) != IGNORED).sum())
        return Loss(mean)


class _Watch(TorchFunctionMode):
    """Notes the class targets of every cross-entropy, which of them it ignores, and what is made from the labels."""

    def __init__(self, labels: object) -> None:
        super().__init__()
        self.seen: list[tuple[Tensor, int]] = []
        are_tokens = isinstance(labels, Tensor) and labels.dim() > 1 and labels.dtype == torch.int64
        self._from_labels: list[Any] = [labels] if are_tokens else []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            targets = args[1] if len(args) > 1 else kwargs["target"]
            if not targets.is_floating_point():
                self.seen.append((targets, kwargs.get("ignore_index", IGNORED)))
        elif func is F.ctc_loss:  # Its labels are tokens too, but its mean is over samples.
            self._from_labels = []
        result = func(*args, **kwargs)
        if args and any(args[0] is each for each in self._from_labels):
            self._from_labels += [result] * (isinstance(result, Tensor) and result.dtype == torch.int64)
        return result

    def rule_of_a_fused_loss(self) -> Callable[[Tensor], Tensor] | None:
        """The rule by which the labels were shifted, or else flattened into one list of terms."""
        if not self._from_labels:
            return None
        labels, *made = self._from_labels
        unshifted, *shifts = _RULES
        for rule, candidates in [*((shift, made) for shift in shifts), (unshifted, [t for t in made if t.dim() == 1])]:
            terms = rule(labels).flatten()
            if any(each.numel() == len(terms) and torch.equal(each.flatten(), terms) for each in candidates):
                return rule
        return None


def _loss_of(output: Any) -> Tensor:
    loss: Tensor | None = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise Error("model(**batch) returned no loss. Put labels in the batch, or pass a loss to the trainer.")
    return loss
