"""`wrap`, and the life of a fleet inside `train`."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from oddfleet.accelerator import device_memory
from oddfleet.config.errors import Error
from oddfleet.data.batches import refuse_distributed
from oddfleet.hf import process
from oddfleet.hf.checkpoints import Checkpointing, SavedOnly
from oddfleet.hf.evaluation import Evaluation
from oddfleet.hf.fleet import FleetTrainer
from oddfleet.hf.loading import Unloaded, unloaded_by_name
from oddfleet.hf.training import FleetOptimizer, keeping_examples

_FROM_THE_ARGUMENTS = {
    "model": "model",
    "optimizer": "optim or optimizers",
    "loss": "compute_loss",
    "scheduler": "lr_scheduler_type",
    "clip_norm": "max_grad_norm",
    "precision": "bf16 or fp16",
}
_OF_THE_LOOP = ("_inner_training_loop", "_run_epoch", "_prepare_for_training", "_prepare_inputs", "_clip_grad_norm")


@functools.cache
def wrap(cls: type) -> Any:
    """A subclass of this subclass of transformers' `Trainer`, which trains on the fleet.

    It takes one more argument, `fleet`: a dict with keywords of `oddfleet.Trainer`, such as `{"layout": "sharded"}`.
    """
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise Error(f"wrap takes a subclass of transformers' Trainer, not {cls!r}. Call it as wrap(MyTrainer)(…).")
    if issubclass(cls, OnAFleet):
        return cls

    @functools.wraps(cls.__init__)
    def initialise(self: Any, *args: Any, fleet: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._fleet_options = _checked(fleet)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, transformers.TrainingArguments):
                process.adopt(argument, args[0] if args else kwargs.get("model"))
        with unloaded_by_name(cls, has_budget="memory" in self._fleet_options) as self._by_name:
            super(wrapped, self).__init__(*args, **kwargs)
        if self._unloaded:
            self._unloaded.guard(self.model)

    # Ours comes last, so that what a subclass overrides runs first, and its `super()` leads here.
    bases = (OnAFleet,) if cls is transformers.Trainer else (cls, OnAFleet)
    wrapped: Any = type(
        cls.__name__, bases, {"__init__": initialise, "__doc__": cls.__doc__, "__module__": "oddfleet.hf"}
    )
    return wrapped


def _checked(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise Error(f"fleet must be a dict, such as {{'layout': 'sharded'}}, not a {type(options).__name__}.")
    known = [name for name in inspect.signature(FleetTrainer).parameters if name not in _FROM_THE_ARGUMENTS]
    for name in options or ():
        if name in _FROM_THE_ARGUMENTS:
            raise Error(f"Remove {name} from fleet. It follows from the trainer's own {_FROM_THE_ARGUMENTS[name]}.")
        if name not in known:
            raise Error(f"fleet has no setting {name!r}. The known ones: {', '.join(known)}.")
    return dict(options or {})


class OnAFleet(Evaluation, Checkpointing):
    _fleet_options: dict[str, Any]
    _by_name: list[Unloaded]
    optimizer: Any

    @property
    def _unloaded(self) -> Unloaded | None:
        """The model, as long as no rank has all of its weights."""
        return next((each for each in self._by_name if not each.is_loaded), None)

    def create_accelerator_and_postprocess(self) -> None:
        process.check_model(self.model)
        super().create_accelerator_and_postprocess()
        self.accelerator.dataloader_config.dispatch_batches = False  # Every rank reads a stream for itself.
        self.accelerator.backward = self._refuse_own_backward

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        for kind in type(self).__mro__:
            own = [name for name in _OF_THE_LOOP if name in vars(kind) and kind is not transformers.Trainer]
            if own and not kind.__module__.startswith("oddfleet."):
                raise Error(
                    f"{kind.__name__} replaces {own[0]}, so oddfleet can't keep its result. Remove that method."
                )
        self._close()
        try:
            with self._resuming(resume_from_checkpoint) as folder:
                return super().train(folder, *args, **kwargs)
        except BaseException as error:
            self._close(error)
            raise

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if self.fleet:
            self.fleet.log({name: x for name, x in logs.items() if name.startswith("eval_") and isinstance(x, float)})

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only if it surely fits, for a subclass that uses it early. Else the plan decides."""
        parameters = list(model.parameters())
        if (
            not (self._unloaded or any(x.is_meta for x in parameters))
            and sum(x.nbytes for x in parameters) < device_memory(device).free_bytes / 2
        ):
            super()._move_model_to_device(model, device)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        if self.is_in_train and kwargs.get("is_training"):
            loader.device = None  # Each rank moves only its own rows.
            base = loader.base_dataloader
            base.collate_fn = functools.partial(keeping_examples, base.collate_fn)
        return loader

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None) -> Any:
        batch_sampler = getattr(train_dataloader, "batch_sampler", None)
        refuse_distributed(getattr(batch_sampler, "sampler", None))
        if self._created_lr_scheduler:  # In an earlier call of `train`.
            self.lr_scheduler = None
        self.create_optimizer()
        self.create_scheduler(num_training_steps=max_steps)
        if self._resumed is None:
            self._load_optimizer_and_scheduler(resume_from_checkpoint)

        args = self.args
        model = self.model_wrapped = self._prepared_model()
        self.fleet = self._open(
            model,
            self.optimizer,
            scheduler=SavedOnly(self.lr_scheduler),
            clip_norm=args.max_grad_norm if args.max_grad_norm > 0 else None,
            precision="fp16" if args.fp16 else None,  # For its loss scale.
        )
        if self._resumed:
            self.fleet.load(self._resumed)
        self._agree_on_the_best()
        self._begin_steps(train_dataloader)
        self.optimizer = FleetOptimizer(self.optimizer, self._update, skips=args.fp16)
        self.accelerator._optimizers.append(self.optimizer)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return model, train_dataloader

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        output = super()._finalize_training(*args, **kwargs)
        if self.fleet and self._take_back(self.fleet):
            self.fleet = None
            self._close()
        return output

    def _prepared_model(self) -> nn.Module:
        """With the autocast and the compilation that the arguments ask for."""
        model: nn.Module = self.model
        if not getattr(model, "_is_accelerate_prepared", False):
            model = self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        elif not self.accelerator._models:  # Or an evaluation would move it to the device.
            self.accelerator._models.append(model)
        return model

    def _open(self, model: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> FleetTrainer:
        if not self._unloaded:
            return FleetTrainer(model, optimizer, **self._fleet_options | options)
        self._unloaded.hand_over()
        with torch.random.fork_rng([]):  # Filling moves the generator on, and loading would not have.
            return FleetTrainer(model, optimizer, **self._fleet_options | options, weights=self._unloaded.name)

    def _take_back(self, fleet: FleetTrainer, *, is_trained: bool = True) -> bool:
        """Close it, unless the model is usable only through it. A base that is as in its files is left to those."""
        unloaded = self._unloaded
        if unloaded and fleet.is_split and (unloaded.is_frozen or not is_trained):
            fleet.close_with([name for name, p in self.model.named_parameters() if not unloaded.holds(p)])
            unloaded.guard(self.model)
        elif not fleet.close_if_whole():
            return False
        elif unloaded:
            unloaded.is_loaded = True
        return True

    def _close(self, error: BaseException | None = None) -> None:
        fleet, self.fleet = self.fleet, None
        if fleet:
            fleet.__exit__(type(error), error, None)
        if isinstance(self.optimizer, AcceleratedOptimizer):
            self.optimizer = self.optimizer.optimizer
