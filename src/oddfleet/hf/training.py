"""The step of transformers' loop, in oddfleet's terms.

The loop calls `training_step` for each batch of an accumulation, and then `optimizer.step()`. Here the first only
collects, until the last batch runs them all. They are shared out in one of two ways:

- Each batch by its rows. That is finest, and lets a small device take fewer rows at a time.
- Whole batches, where there are more of them than each has rows: eight batches of one row can't be shared otherwise.
"""

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from oddfleet.comm.connect import world_size
from oddfleet.config.errors import Error
from oddfleet.config.results import StepResult
from oddfleet.data.batch import Microbatches
from oddfleet.data.loss import Loss
from oddfleet.hf.figures import Figures, as_metrics, from_metrics, known_counts, note, noting, only_logged
from oddfleet.hf.fleet import FleetTrainer
from oddfleet.torch_compat import BatchNorm


class Collated(dict[str, Any]):
    """A batch, with the examples that it was made of."""

    examples: list[Any]


def keeping_examples(collate: Callable[[list[Any]], Any], examples: list[Any]) -> Any:
    data = _on_copies(collate, examples)
    if not isinstance(data, Mapping):
        return data
    collated = Collated(data)
    collated.examples = examples
    return collated


def _on_copies(collate: Callable[[list[Any]], Any], examples: list[Any]) -> Any:
    """A collator may take fields out of its examples."""
    data = collate([copy.copy(example) for example in examples])
    return dict(data) if isinstance(data, Mapping) else data


class FleetOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """What the loop and the callbacks see. Its step is the fleet's update."""

    def __init__(self, optimizer: torch.optim.Optimizer, update: Callable[[], StepResult], *, skips: bool) -> None:
        """With `skips`, as under fp16, the scheduler waits for an update that was skipped."""
        super().__init__(optimizer, device_placement=False)
        self._update = update
        self._skips = skips

    def step(self, closure: None = None) -> None:
        self._is_overflow = self._update().skipped and self._skips


class Training(transformers.Trainer):  # type: ignore[misc]
    fleet: FleetTrainer | None = None
    """The `oddfleet.Trainer` at work, from the start of `train`. It stays open if the model fits no single rank."""

    def _begin_steps(self, loader: Any) -> None:
        self._waiting: list[Any] = []
        self._has_shown_the_plan = False
        self._grad_norm = torch.zeros((), dtype=torch.float64)
        self._collate = getattr(getattr(loader, "collate_fn", None), "args", [None])[0]
        own_steps = [kind for kind in type(self).__mro__ if "training_step" in vars(kind)]
        self._is_as_collated = all(
            kind.__module__.split(".")[0] in ("oddfleet", "transformers", "trl") for kind in own_steps
        )
        """A `training_step` of the user's may change the batch, and its examples are then out of date."""
        has_router = any(hasattr(getattr(x, "config", None), "output_router_logits") for x in self.model.modules())
        self._takes_statistics = has_router or any(isinstance(module, BatchNorm) for module in self.model.modules())
        """Ranks would take them together, of different batches."""

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Returns 0, but for the last batch of an update: that has the sum of their losses."""
        if self.fleet is None:
            raise Error("training_step was called outside train. For a loop of your own, use oddfleet.Trainer.")
        is_readable = not self._is_as_collated and self.fleet.has_the_model
        if is_readable and any(parameter.grad is not None for parameter in model.parameters()):
            self._refuse_own_backward()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        self._waiting.append(inputs)
        total = 0.0
        if self.accelerator.sync_gradients:
            batches, self._waiting = self._waiting, []
            count = None if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).cpu()
            total = (self._share_batches if self._goes_by_batches(batches) else self._share_rows)(batches, count)
        return torch.tensor(total, device=self.args.device)

    def _refuse_own_backward(self, *_: object, **__: object) -> NoReturn:
        raise Error(
            f"{type(self).__name__} calls backward itself, so oddfleet can't keep its result. Move what its "
            "training_step computes into compute_loss, and let it call super().training_step."
        )

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """The update clips, and fills this in before it is logged."""
        return self._grad_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        return self._grad_norm

    def _update(self) -> StepResult:
        assert self.fleet
        result = self.fleet.update()
        self._grad_norm.fill_(result.grad_norm)
        if not self._has_shown_the_plan and self.fleet.is_main and world_size() > 1:
            print(f"\n{self.fleet.plan}", file=sys.stderr)  # On a line after the progress bar's.
        self._has_shown_the_plan = True
        return result

    def _goes_by_batches(self, batches: list[Any]) -> bool:
        rows = self._train_batch_size
        is_complete: bool = len(batches) == self.current_gradient_accumulation_steps
        return is_complete and rows < min(len(batches), 2 * world_size()) and not self._takes_statistics

    def _share_batches(self, batches: list[Any], count: Tensor | None) -> float:
        assert self.fleet
        entries = Microbatches((as_dict(inputs), count) for inputs in batches)
        result = self.fleet.add(entries, self._loss_of_batches, last=True)
        for figures in result.carry or ():
            note(self, "train", figures)
        return result.loss

    def _share_rows(self, batches: list[Any], count: Tensor | None) -> float:
        assert self.fleet
        total = 0.0
        for place, inputs in enumerate(batches, start=1):
            batch = as_dict(inputs)
            if isinstance(inputs, Collated) and self._is_as_collated and self._collate:
                batch = self.fleet.given(batch, inputs.examples, functools.partial(_on_copies, self._collate))
            is_last = place == len(batches)
            counts = known_counts(self)
            if counts and (terms := int(counts(inputs).of_the_loss)):
                part = (
                    terms / float(count)
                    if self._is_scaled(count) and count
                    else 1 / self.current_gradient_accumulation_steps
                )
                weighted = {"inputs": batch, "part": torch.tensor(part, dtype=torch.float64)}
                result = self.fleet.add(weighted, self._loss_with_counts, last=is_last)
                note(self, "train", from_metrics(result.metrics, inputs))
            else:
                result = self.fleet.add({"inputs": batch, "count": count}, self._loss_of_rows, last=is_last)
                note(self, "train", result.carry or {})
            total += result.loss
        return total

    # The losses. They are methods, so that the split check sees what `compute_loss` does to the trainer.

    def _loss_of_batches(self, model: nn.Module, entries: list[tuple[Any, Tensor | None]]) -> Loss:
        """A step takes the mean over the batches, where their sum is wanted."""
        losses, figures = zip(*(self._scaled_loss(model, *entry) for entry in entries), strict=True)
        mean = torch.stack(losses).mean() * self.current_gradient_accumulation_steps
        return Loss(mean, carry=list(figures) if any(figures) else None)

    def _loss_of_rows(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        """The check holds the figures to those of the whole batch. If they are no means, it splits only the calls."""
        loss, figures = self._scaled_loss(model, batch["inputs"], batch["count"])
        return Loss(loss, carry=figures or None)

    def _loss_with_counts(self, model: nn.Module, batch: dict[str, Any]) -> Loss:
        inputs = self._prepare_inputs(batch["inputs"])
        counts = known_counts(self)
        assert counts
        with noting(self) as figures, only_logged(self.accelerator), self.compute_loss_context_manager():
            mean = self.compute_loss(model, inputs)
        counted = counts(inputs)
        return Loss(mean * batch["part"], counted.of_the_loss, as_metrics(figures, counted))

    def _scaled_loss(self, model: nn.Module, inputs: Any, count: Tensor | None) -> tuple[Tensor, Figures]:
        """What transformers would call `backward` on."""
        with noting(self) as figures, self.compute_loss_context_manager():
            loss = self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=count)
        return loss if self._is_scaled(count) else loss / self.current_gradient_accumulation_steps, figures

    def _is_scaled(self, count: Tensor | None) -> bool:
        """Whether `compute_loss` divides by the count of the whole accumulation."""
        declared: bool | None = getattr(self, "loss_is_scaled_for_ga", None)
        if declared is not None:
            return declared
        return (self.model_accepts_loss_kwargs and count is not None) or self.compute_loss_func is not None


def as_dict(inputs: Any) -> Any:
    return dict(inputs) if isinstance(inputs, Mapping) else inputs
