"""From the gradients of shards to an update: scale, measure, clip, and step the optimizers and schedulers."""

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.options import Decay, Mean
from oddfleet.config.syncs import SyncOptions
from oddfleet.state.shard import Box, Shard

_CHUNK = 4096
_AWAITS_EVALUATION = "awaits_evaluation"  # An attribute of the scheduler, so that its state_dict has it.
_SETTINGS = ("lr", "weight_decay", "momentum", "betas", "eps", "maximize")


class Norms(NamedTuple):
    """Of a rank's gradients, before they are divided."""

    gradients: list[Tensor]
    by_shard: dict[Shard, float]
    """Of those that this rank counts for its replica, and of any that is not finite."""

    def report(self) -> list[float]:
        """For the other ranks of its replica."""
        return [math.hypot(*self.by_shard.values()), len(self.gradients)]


class Clipped(NamedTuple):
    is_finite: bool
    grad_norm: float
    grad_norms: dict[Shard, float]
    """Of the shards that this rank counts for its replica."""


class Updater:
    def __init__(
        self, group: Group, optimizer: Any, scheduler: Any, clip_norm: float | None, clip_value: float | None
    ) -> None:
        self.optimizers: list[Optimizer] = _listed(optimizer)
        self.schedulers: list[Any] = _listed(scheduler)
        self._rank = group.rank
        self._replica = group
        self._replica_ranks: Sequence[int] = range(group.size)
        self._clipping_alike: tuple[Group, Sequence[int]] | None = None
        self._clip_norm = clip_norm
        self._clip_value = clip_value
        _check_optimizers(self.optimizers)
        _check_schedulers(self.schedulers, self.optimizers)

    def regroup(self, replica: Group, ranks: Sequence[int], unlike: tuple[Group, Sequence[int]] | None) -> None:
        """This rank is now of that replica, which has those ranks of the fleet.

        `unlike` is all replicas, and the first one's ranks among them, if they have one gradient but round differently.
        They then clip by the first's norm.
        """
        self._replica = replica
        self._replica_ranks = ranks
        self._clipping_alike = unlike if self._clip_norm is not None else None

    def select(self, optimizer: Any) -> list[int]:
        """The places of these optimizers among the trainer's. None means all."""
        if optimizer is None:
            return list(range(len(self.optimizers)))
        places = {id(own): place for place, own in enumerate(self.optimizers)}
        chosen = _listed(optimizer)
        if not chosen or any(id(each) not in places for each in chosen):
            raise Error("optimizer must be one of this trainer's optimizers, or a list of some. Pass all to Trainer.")
        return sorted({places[id(each)] for each in chosen})

    def check_fit(self, sync: SyncOptions) -> None:
        """Refuse settings with which that sync diverges. A scheduler's full rate counts, also while it warms up."""
        for group in (group for optimizer in self.optimizers for group in optimizer.param_groups):
            rates = [rate for key in ("lr", "initial_lr", "max_lr") if isinstance(rate := group.get(key), float | int)]
            momentum = group.get("momentum") or (group.get("betas") or [0])[0]
            sync.check_optimizer(max(rates, default=0), momentum, is_adaptive="eps" in group or "betas" in group)

    def norms(self, shards: Sequence[Shard]) -> Norms:
        seen: set[int] = set()
        held = {shard: _values(shard.tensor, seen) for shard in shards if shard.tensor.grad is not None}
        gradients = list(held.values())
        every = zip(held, norms_of(gradients), strict=True)
        return Norms(gradients, {shard: norm for shard, norm in every if self.counts(shard) or not math.isfinite(norm)})

    def clip(
        self, own: Norms, reports: Sequence[Sequence[float]] | None, divisor: float, loss: float, weight: float
    ) -> Clipped:
        """Divide the gradients by `divisor`, clip them, and multiply by `weight`, if they and the loss are finite.

        Without the `reports` of the replica's ranks, those are all here to exchange them.
        """
        if reports is None:
            among, first_replica = self._clipping_alike or (self._replica, range(self._replica.size))
            heard = among.exchange("the norm of the gradient", own.report())
            reports = [heard[rank] for rank in first_replica]
        factor = 1 / divisor if divisor else math.nan
        gradients = own.gradients
        norms = {shard: norm * factor for shard, norm in own.by_shard.items()}
        norm = factor * math.hypot(*(part for part, _ in reports))
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return Clipped(False, norm, norms)
        if weight and not any(count for _, count in reports):
            raise Error(
                "The loss depends on no parameter that the optimizer trains. Compute it from the model that the loss "
                "is passed, without detach() or no_grad()."
            )
        if self._clip_norm is not None:
            factor *= min(1.0, self._clip_norm / (norm + 1e-6))  # As torch.nn.utils.clip_grad_norm_ has it.
        if gradients and not math.isclose(factor * weight, 1, rel_tol=1e-15):
            torch_compat.foreach_mul_(gradients, factor * weight)
        if gradients and self._clip_value is not None:
            torch_compat.foreach_clamp_(gradients, self._clip_value * weight)
        return Clipped(True, norm, norms)

    def counts(self, shard: Shard) -> bool:
        """Whether this is the first rank of its replica to hold the shard."""
        return self._rank == next(rank for rank in shard.ranks if rank in self._replica_ranks)

    def divide(self, shards: Sequence[Shard], divisor: float) -> None:
        """Ahead of `clip`, for hooks that must see the gradient as it is."""
        seen: set[int] = set()
        if gradients := [_values(shard.tensor, seen) for shard in shards if shard.tensor.grad is not None]:
            torch_compat.foreach_mul_(gradients, 1 / divisor)

    def settings(self) -> dict[str, str]:
        """Those that a script may change between steps."""
        return {
            f"{key} of group {number} of optimizer {index}": f"{value:.7g}" if isinstance(value, float) else str(value)
            for index, optimizer in enumerate(self.optimizers)
            for number, group in enumerate(optimizer.param_groups)
            for key in _SETTINGS
            if isinstance(value := group.get(key), float | int | tuple)
        }

    def step_schedulers(self, chosen: Sequence[int]) -> None:
        """One that names no optimizer steps every time."""
        stepped = [self.optimizers[place] for place in chosen]
        for scheduler in self.schedulers:
            if getattr(scheduler, "optimizer", stepped[0]) not in stepped:
                continue
            if isinstance(scheduler, ReduceLROnPlateau):
                vars(scheduler)[_AWAITS_EVALUATION] = True
            else:
                scheduler.step()

    def step_plateau_schedulers(self, loss: float) -> None:
        """A second evaluation of the same weights, as on test data, doesn't count."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau) and vars(scheduler).get(_AWAITS_EVALUATION):
                vars(scheduler)[_AWAITS_EVALUATION] = False
                scheduler.step(loss)


def _values(parameter: Tensor, seen: set[int]) -> Tensor:
    """What may be scaled in place. Autograd may have given two parameters the same memory."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.values()
    if parameter.grad.data_ptr() in seen:
        parameter.grad = parameter.grad.clone()
    seen.add(parameter.grad.data_ptr())
    return parameter.grad


def norms_of(tensors: list[Tensor]) -> list[float]:
    """With one host synchronisation, and in 32 bits at least."""
    tensors = [_condensed(tensor) for tensor in tensors]
    norms: dict[int, Tensor] = {}
    for narrow in (False, True):
        if alike := {index: tensor for index, tensor in enumerate(tensors) if (tensor.element_size() < 4) == narrow}:
            found = torch_compat.foreach_norm(list(alike.values()), torch.float32 if narrow else None)
            norms |= zip(alike, found, strict=True)
    return torch.stack([norms[index] for index in range(len(tensors))]).tolist() if tensors else []


def _condensed(tensor: Tensor) -> Tensor:
    """A smaller tensor with the same norm. The CPU sums squares one by one, which is 0.3% off for 40 million."""
    if tensor.device.type != "cpu" or tensor.numel() < 64 * _CHUNK or tensor.element_size() > 4:
        return tensor
    flat = tensor.reshape(-1)
    whole = len(flat) - len(flat) % _CHUNK
    chunks = torch.linalg.vector_norm(flat[:whole].view(-1, _CHUNK), dim=1, dtype=torch.float32)
    return torch.cat([chunks, flat[whole:].float()])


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
        follows_the_loss = isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode == "min"
        if not follows_the_loss and (needed := _needed_arguments(scheduler)):
            raise Error(
                f"The step of the scheduler {kind} needs the argument '{needed[0]}', and the trainer has only a loss "
                "to lower. Leave it out of the trainer, and call its step yourself on every rank."
            )
        if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise Error(f"The scheduler {kind} belongs to another optimizer. Build it on the trainer's.")


# The factor by which each part's sum of losses is back-propagated, before the global count is known.
#
# Every part uses the same factor, and one division afterwards takes it out again. It is near 1 / count, so that
# gradients have their usual size on the way, times a loss scale under fp16.

_PRECISIONS = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GROWTH_STEPS = 2000  # As torch.amp.GradScaler has it, with the first scale below.
_FIRST_SCALE = 2.0**16


def autocast_dtype(precision: object) -> torch.dtype | None:
    if not isinstance(precision, str | None) or precision not in _PRECISIONS:
        raise Error(f"Unknown precision {precision!r}. The known ones: None (the model's own), 'bf16', 'fp16'.")
    return _PRECISIONS[precision]


@dataclass
class GradientScale:
    dynamic: bool
    loss_scale: float = _FIRST_SCALE
    good_steps: int = 0
    terms_per_row: float | None = None
    """A power of two, so that its value has no effect on rounding. Checkpoints store the fields by name."""

    def expect(self, terms_per_sample: float) -> None:
        if self.terms_per_row is None and 0 < terms_per_sample < math.inf:
            self.terms_per_row = 2.0 ** round(math.log2(terms_per_sample))

    def factor(self, samples: int) -> float:
        """For a sum of losses: about 1 / the count, which is known only later, times the loss scale of fp16."""
        return (self.loss_scale if self.dynamic else 1) / (samples * (self.terms_per_row or 1))

    def record(self, finite: bool) -> None:
        if not self.dynamic:
            return
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.loss_scale = max(self.loss_scale / 2, 1 / _FIRST_SCALE)
        elif self.good_steps == _GROWTH_STEPS:
            self.loss_scale = self.loss_scale * 2
            self.good_steps = 0

    def diagnostics(self) -> dict[str, float]:
        return {"loss_scale": self.loss_scale} if self.dynamic else {}

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "dynamic"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Average:
    """A running average of shards. As in `torch.optim.swa_utils`, it starts from the weights after the first update."""

    def __init__(self, options: Decay | Mean) -> None:
        self._options = options
        self.updates = 0
        self.tensors: dict[tuple[str, Box], Tensor] = {}
        """In 32 bits at least. Frozen weights and integers have none, and follow the model."""

    @torch.no_grad()
    def update(self, shards: Sequence[Shard]) -> None:
        if isinstance(self._options, Decay):
            weight = 1 - self._options.rate
        else:
            weight = 1 / (self.updates % (self._options.restart or self.updates + 1) + 1)
        self.updates += 1
        averages = []
        values = []
        for shard in shards:
            key = (shard.name, shard.box)
            tensor = shard.tensor
            frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
            if key in self.tensors:
                self.tensors[key] = self.tensors[key].to(tensor.device)  # A buffer may have moved since a load.
                averages.append(self.tensors[key])
                values.append(tensor.to(self.tensors[key].dtype))
            elif not frozen and (tensor.is_floating_point() or tensor.is_complex()):
                self.tensors[key] = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        if averages:
            torch_compat.foreach_lerp_(averages, values, weight)

    @contextlib.contextmanager
    def in_place_of(self, shards: Sequence[Shard]) -> Iterator[None]:
        """Let the model compute with the average."""
        swapped = [(shard, shard.tensor.data) for shard in shards if (shard.name, shard.box) in self.tensors]
        try:
            for shard, own in swapped:
                shard.tensor.data = self.tensors[shard.name, shard.box].to(own)
            yield
        finally:
            for shard, own in swapped:
                shard.tensor.data = own
