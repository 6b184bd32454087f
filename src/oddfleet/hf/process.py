"""Making transformers and Accelerate see one plain process on each rank, and refusing what contradicts that.

Left alone they would read torchrun's variables, open a process group of their own, wrap the model in DDP, and give each
rank an equal slice of the data. They keep the rank's number, so that only the main rank logs and saves.
"""

import functools
import inspect
import os
from typing import Any
from unittest import mock

import transformers
from accelerate import PartialState
from torch import nn

from oddfleet.comm.connect import choose_device, own_rank, world_size
from oddfleet.config.errors import Error

_OF_A_LAUNCHER = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_TESTED = "transformers 5.27 and TRL 1.21"
_HOOKS = {
    "_get_dataloader": "dataset description batch_size",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_finalize_training": "",
    "_move_model_to_device": "model device",
    "training_step": "model inputs num_items_in_batch",
    "_clip_grad_norm": "model",
    "_get_grad_norm": "model grad_norm",
    "evaluation_loop": "dataloader description prediction_loss_only ignore_keys",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_best_model": "",
}
"""The methods of transformers' `Trainer` that are overridden, with the parameters that they begin with."""


@functools.cache
def run_as_one_process() -> None:
    """From now on, for all `TrainingArguments`."""
    _require_hooks()
    arguments = transformers.TrainingArguments
    setup = arguments._setup_devices.func

    def setup_devices(args: Any) -> Any:
        args.ddp_backend = None
        with mock.patch.dict(os.environ):
            for name in _OF_A_LAUNCHER:
                os.environ.pop(name, None)
            setup(args)
        state = args.distributed_state
        state.process_index = own_rank()
        state.local_process_index = int(os.environ.get("LOCAL_RANK", state.process_index))
        # The fleet must come to the same device, wherever the model is by then.
        os.environ.setdefault("ODDFLEET_DEVICE", "cpu" if args.use_cpu else str(choose_device()))
        state.device = choose_device()
        args._n_gpu = int(state.device.type == "cuda")  # With more, the model would be wrapped in DataParallel.
        return state.device

    arguments._setup_devices = functools.cached_property(setup_devices)
    arguments._setup_devices.__set_name__(arguments, "_setup_devices")

    prepare = transformers.Trainer._prepare_for_training

    @functools.wraps(prepare)
    def prepare_alone(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if world_size() > 1:
            name = type(trainer).__name__
            raise Error(f"Each rank would train this {name} for itself. Use oddfleet.hf.wrap({name}) in its place.")
        return prepare(trainer, *args, **kwargs)

    transformers.Trainer._prepare_for_training = prepare_alone


def adopt(args: Any, model: object) -> None:
    """Refuse arguments that contradict oddfleet. Those that were made before the import are set up anew."""
    for name in ("deepspeed", "fsdp", "parallelism_config"):
        if getattr(args, name, None):
            raise Error(
                f"Remove {name} from the arguments: oddfleet splits the model itself, as fleet={{'layout': …}} says."
            )
    if args.auto_find_batch_size:
        raise Error("Remove auto_find_batch_size. oddfleet fits the batch that you name to each device's memory.")
    if args.optim in ("lomo", "adalomo") or "layerwise" in args.optim:
        raise Error(
            f"The optimizer {args.optim.value} steps during backward, before the ranks' sum. Choose another optim."
        )
    if isinstance(model, str) and hasattr(args, "model_init_kwargs"):  # TRL would spread it over all visible GPUs.
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}
    if PartialState._shared_state.get("num_processes", 1) > 1 or args.world_size > 1:
        vars(args).pop("_setup_devices", None)
        _ = args.device


def check_model(model: nn.Module) -> None:
    places = set(getattr(model, "hf_device_map", {}).values())
    if len(places) > 1:
        raise Error(f"Remove device_map, which has spread the model over {len(places)} devices. oddfleet places it.")
    if isinstance(model, nn.parallel.DistributedDataParallel) or any("FSDP" in x.__name__ for x in type(model).__mro__):
        raise Error("The model is prepared for DDP or FSDP. Remove accelerator.prepare, and pass the plain model.")


def _require_hooks() -> None:
    changed = [name for name, parameters in _HOOKS.items() if not _begins_with(name, parameters.split())]
    if not isinstance(vars(transformers.TrainingArguments).get("_setup_devices"), functools.cached_property):
        changed.append("_setup_devices")
    if changed:
        raise Error(
            f"transformers {transformers.__version__} has changed or lacks {', '.join(changed)}, which oddfleet.hf "
            f"overrides. It is tested with {_TESTED}. Install those."
        )


def _begins_with(name: str, parameters: list[str]) -> bool:
    method = getattr(transformers.Trainer, name, None)
    return method is not None and list(inspect.signature(method).parameters)[1 : 1 + len(parameters)] == parameters
