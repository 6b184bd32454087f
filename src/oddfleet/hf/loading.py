"""A model that a TRL script gives by name, built without its weights, so that each rank reads only its own part.

Until a fleet has it, its weights are guarded placeholders on the CPU, where peft draws its adapters as it always does.
If the script touches one, the model is loaded as it would have been without oddfleet.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers import AutoHfQuantizer

from oddfleet import torch_compat
from oddfleet.data.modes import with_forwards
from oddfleet.state import quantized
from oddfleet.state.guard import Keeper, absent
from oddfleet.state.materialize.initial import kept_tensors
from oddfleet.state.shard import placeholder

_CPU = torch.device("cpu")
_UNDERSTOOD = {"dtype", "attn_implementation", "quantization_config"}


class Unloaded(Keeper):
    def __init__(self, model: nn.Module, name: str, load: Callable[[], nn.Module]) -> None:
        """`model` is on the meta device, and `load` gives it with its values."""
        self.name = name
        self.is_loaded = False
        self._load = load
        self._kept = [kept for kept in kept_tensors(model) if kept.blank]
        self._guards = contextlib.ExitStack()
        self.guard(model)

    @property
    def is_frozen(self) -> bool:
        """Whether the files still hold its values, after training too."""
        return not any(kept.tensor.requires_grad for kept in self._kept)

    def holds(self, parameter: Tensor) -> bool:
        return any(parameter is kept.tensor for kept in self._kept)

    def guard(self, model: nn.Module) -> None:
        """Make its tensors placeholders. `model` may be peft's, around the one that it was made with."""
        self._guards.close()
        self._become(_CPU)
        self._guards.enter_context(absent({kept.name: kept.tensor for kept in self._kept}, self))
        if hasattr(model, "peft_config"):
            save = functools.partial(self._save_adapter, model)
            self._guards.enter_context(with_forwards({model: save}, "save_pretrained"))

    def hand_over(self) -> None:
        """To a fleet, which fills it."""
        self._guards.close()
        self._become(torch.device("meta"))

    def whole(self, name: str) -> Tensor:
        self._guards.close()
        with torch.random.fork_rng([]):
            loaded = self._load().cpu()
        quantized.expose(loaded)
        values = {kept.name: kept.tensor for kept in kept_tensors(loaded)}
        for kept in self._kept:
            kept.tensor.data = values[kept.name].data
        self.is_loaded = True
        return next(kept.tensor for kept in self._kept if kept.name == name)

    def before_assignment(self, name: str) -> None:
        self.whole(name)

    def _become(self, device: torch.device) -> None:
        for kept in self._kept:
            slot = kept.slots[0]
            kept.tensor = slot.table.get(slot.key, kept.tensor)  # A buffer that has moved is another object.
            blank = placeholder(kept.tensor.shape, kept.tensor.dtype, device)
            torch_compat.swap_contents(kept.tensor, blank.requires_grad_(kept.tensor.requires_grad))

    def _save_adapter(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """peft would ask the base for its tensors, and then leave them out."""
        own = {id(kept.tensor) for kept in self._kept}
        adapter = {name: p.detach() for name, p in model.named_parameters() if id(p) not in own}
        return type(model).save_pretrained(model, *args, **kwargs | {"state_dict": kwargs.get("state_dict") or adapter})


@contextlib.contextmanager
def unloaded_by_name(cls: type, *, has_budget: bool) -> Iterator[list[Unloaded]]:
    """Around the making of a trainer. Afterwards the list holds its model, if that is still to be filled."""
    found: list[Unloaded] = []
    module: Any = sys.modules.get("trl.trainer.sft_trainer")
    if not (module and issubclass(cls, module.SFTTrainer) and hasattr(module, "create_model_from_path")):
        yield found
        return
    load = module.create_model_from_path

    def create(name: str, **options: Any) -> Any:
        ordinary = functools.partial(load, name, **options)
        model = _skeleton(name, {key: value for key, value in options.items() if value}, has_budget)
        if model is None:
            return ordinary()
        found.append(Unloaded(model, name, ordinary))
        return model

    with mock.patch.object(module, "create_model_from_path", create):
        yield found


def _skeleton(name: str, options: dict[str, Any], has_budget: bool) -> Any:
    """None where the script is better served by the whole model, or asks for what only `from_pretrained` knows."""
    if options.keys() - _UNDERSTOOD:
        return None
    config = transformers.AutoConfig.from_pretrained(name)
    settings = copy.deepcopy(options.get("quantization_config"))
    if stored := getattr(config, "quantization_config", None):
        if not stored.get("quant_method", "").endswith(("fp4", "fp8")):  # TRL turns those into plain weights.
            quantized.check_config(name, config)
        settings = AutoHfQuantizer.merge_quantization_configs(stored, settings)
    settings = transformers.BitsAndBytesConfig.from_dict(settings) if isinstance(settings, dict) else settings
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or not (getattr(settings, "load_in_4bit", False) or (has_budget and settings is None)):
        return None
    dtype = options.get("dtype", "float32")
    dtype = config.dtype if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype, attn_implementation=options.get("attn_implementation"))
    if settings:
        quantized.convert_skeleton(model, settings)
    with contextlib.suppress(OSError):  # Not every model has one.
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)
    return model.eval()
