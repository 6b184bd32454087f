"""What an export of a model consists of. A checkpoint notes it too, so that it can be exported without the model."""

import contextlib
import copy
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from oddfleet import torch_compat
from oddfleet.checkpoint.state import Weights
from oddfleet.config.manifest import Recipe
from oddfleet.state.materialize.initial import is_pretrained

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_KEPT_BY_PEFT = {"original_module", "modules_to_save"}
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def make_recipe(weights: Weights) -> Recipe | None:
    """None where only the model itself knows how it is exported."""
    model: Any = weights.model
    keys = stored_keys(weights)
    if not is_peft(model) and not is_pretrained(model):
        return Recipe(MODEL_FILE, keys, {})
    try:
        if is_peft(model):
            return _of_peft(weights, keys)
        saves_itself = hasattr(model, "peft_config") or getattr(model, "hf_quantizer", None)
        return None if saves_itself else Recipe(MODEL_FILE, _untied(model, keys), _config_files(model))
    except Exception:  # A checkpoint matters more than its recipe.
        return None


def is_peft(model: nn.Module) -> bool:
    return any(cls.__name__ == "PeftModel" and cls.__module__.startswith("peft.") for cls in type(model).__mro__)


def plain_key(key: str) -> str:
    """As it is without torch.compile, whose wrappers show in the keys of the blocks inside."""
    return _COMPILED.sub("", key)


def stored_keys(weights: Weights) -> dict[str, str]:
    """For each key of the state dict, the tensor's name in a checkpoint."""
    return {plain_key(key): weights.stored_name(name) for key, name in weights.keys()[0].items()}


@contextlib.contextmanager
def without_wrappers(model: nn.Module) -> Iterator[None]:
    """Those of torch.compile, while a library looks at the model."""
    with contextlib.ExitStack() as undo:
        for parent in list(model.modules()):
            for name, child in list(torch_compat.child_table(parent).items()):
                if child is not None and torch_compat.COMPILED_CHILD in torch_compat.child_table(child):
                    undo.callback(torch_compat.child_table(parent).__setitem__, name, child)
                    torch_compat.child_table(parent)[name] = torch_compat.child_table(child)[
                        torch_compat.COMPILED_CHILD
                    ]
        yield


def statistics_among(keys: Mapping[str, str]) -> dict[str, str]:
    """BatchNorm's, which move even where its weights are frozen, and which peft leaves out of an adapter."""
    return {key: name for key, name in keys.items() if key.endswith(_STATISTICS) and not _is_kept_by_peft(key)}


def beyond_the_adapter(weights: Weights) -> dict[str, str]:
    """The keys of a peft model's base that may differ from the files which that base was loaded from."""
    model: Any = weights.model
    keys = stored_keys(weights)
    changed = weights.changed()
    with without_wrappers(model):
        heads = tuple(_new_heads(model))
    return statistics_among(keys) | {
        key: name
        for key, name in keys.items()
        if name in changed or key.startswith(heads)
        if not _is_kept_by_peft(key) and not set(key.split(".")) & set(model.peft_config)
    }


def _is_kept_by_peft(key: str) -> bool:
    return not _KEPT_BY_PEFT.isdisjoint(key.split("."))


def _new_heads(model: Any) -> Iterator[str]:
    """The key prefixes of what `from_pretrained` may have drawn at random, as the base's files are for another task."""
    host = next((module for module in model.modules() if is_pretrained(module)), None)
    if host is None or type(host).__name__ in (host.config.architectures or [type(host).__name__]):
        return
    tied = {id(parameter) for parameter in host.base_model.parameters()}
    for name, module in model.named_modules():
        own = {id(parameter) for parameter in module.parameters(recurse=False)}
        if own - tied or (own and "pooler" in name.split(".")):
            yield f"{name}."


def _untied(model: Any, keys: dict[str, str]) -> dict[str, str]:
    """Without those that transformers' `from_pretrained` ties again, which it does unless it finds both."""
    tied = {key for key, source in model.all_tied_weights_keys.items() if keys.get(key) == keys.get(source)}
    left_out = tied.union(model._keys_to_ignore_on_save or ())
    return {key: name for key, name in keys.items() if key not in left_out}


def _config_files(model: Any) -> dict[str, str]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    return _files([config, model.generation_config] if model.can_generate() else [config])


def _of_peft(weights: Weights, keys: dict[str, str]) -> Recipe:
    from peft import get_peft_model_state_dict

    model: Any = weights.model
    (adapter,) = model.active_adapters
    with without_wrappers(model):
        state = model.state_dict(keep_vars=True)
        exported = get_peft_model_state_dict(model, state_dict=state, adapter_name=adapter)
    names = {id(state[key]): name for key, name in keys.items()}
    adapter_keys = {key: names[id(tensor)] for key, tensor in exported.items()}

    base = model.get_base_model()
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    if config.task_type is None:  # How AutoPeftModel finds the class.
        config.auto_mapping = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    source = config.base_model_name_or_path
    if source and Path(source).is_dir():
        config.base_model_name_or_path = os.path.abspath(source)  # noqa: PTH100  A link keeps its name.
    can_stand_alone = is_pretrained(base) and not getattr(base, "hf_quantizer", None)
    return Recipe(
        ADAPTER_FILE,
        adapter_keys | beyond_the_adapter(weights),
        _files([config]),
        base_files=_config_files(base) if can_stand_alone else {},
        needs_base=can_stand_alone and _has_other_labels(base, source),
    )


def _has_other_labels(base: Any, source: str | None) -> bool:
    """The Auto classes build an adapter's base from its stored config, into which a head for them would not fit."""
    if not source:
        return False
    try:
        original = type(base.config).from_pretrained(source, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(original.id2label != base.config.id2label)


def _files(configs: Iterable[Any]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        for config in configs:
            config.save_pretrained(folder)
        return {path.name: path.read_text(encoding="utf-8") for path in sorted(Path(folder).iterdir())}
