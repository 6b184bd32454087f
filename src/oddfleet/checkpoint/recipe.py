"""What a checkpoint notes about its model, so that it can be exported where the model's code is not at hand."""

import copy
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from oddfleet.checkpoint.weights import Weights
from oddfleet.spec.manifest import Recipe


def make_recipe(weights: Weights) -> Recipe | None:
    """None where only the model itself knows how it is exported."""
    keys = {key: weights.stored_name(name) for key, name in weights.keys()[0].items()}
    libraries = {cls.__module__.partition(".")[0] for cls in type(weights.model).__mro__}
    if not hasattr(weights.model, "save_pretrained") or not libraries & {"peft", "transformers"}:
        return Recipe("model.safetensors", keys, {})
    try:
        return _of_peft(weights.model, keys) if "peft" in libraries else _of_transformers(weights.model, keys)
    except Exception:  # A checkpoint matters more than its recipe.
        return None


def untied(model: Any, keys: dict[str, str]) -> dict[str, str]:
    """Without those that transformers' `from_pretrained` ties again, which it does unless it finds both."""
    tied = {key for key, source in model.all_tied_weights_keys.items() if keys.get(key) == keys.get(source)}
    return {key: name for key, name in keys.items() if key not in tied}


def _of_transformers(model: Any, keys: dict[str, str]) -> Recipe:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    configs = [config, model.generation_config] if model.can_generate() else [config]
    return Recipe("model.safetensors", untied(model, keys), _files(configs))


def _of_peft(model: Any, keys: dict[str, str]) -> Recipe:
    from peft import get_peft_model_state_dict

    state = model.state_dict()
    names = {(tensor.data_ptr(), tensor.shape): keys[key] for key, tensor in state.items()}
    (adapter,) = model.active_adapters
    exported = get_peft_model_state_dict(model, state_dict=state, adapter_name=adapter)
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    exported_names = {key: names[tensor.data_ptr(), tensor.shape] for key, tensor in exported.items()}
    return Recipe("adapter_model.safetensors", exported_names, _files([config]))


def _files(configs: Iterable[Any]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            config.save_pretrained(folder)
        return {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(folder).iterdir())}
