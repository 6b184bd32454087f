"""Weights that load without oddfleet, from a live model or from a checkpoint.

Both follow the model's recipe, and differ only in where the tensors come from. The writer holds a few at a time, so
that a model which is split over ranks is never whole on one.
"""

import contextlib
import dataclasses
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from oddfleet.checkpoint import recipe as recipes
from oddfleet.checkpoint.catalogue import open_tensors, read_manifest
from oddfleet.checkpoint.recipe import ADAPTER_CONFIG, ADAPTER_FILE, MODEL_FILE, is_peft, plain_key
from oddfleet.checkpoint.state import Weights
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.manifest import Recipe
from oddfleet.state.materialize.initial import is_pretrained
from oddfleet.state.quantized import with_true_offsets
from oddfleet.state.serialization import TensorEntry, decode, write_tensors
from oddfleet.state.shard import by_name, gather, survey_shards
from oddfleet.system.disk import exporting

_BASE = "base"
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|(?<![^.])(base_layer|original_module|token_adapter)\.")

Shapes = Mapping[str, Tensor]
"""The model's tensors on the meta device, by their names in a checkpoint."""


class _Export(NamedTuple):
    files: list[str]
    """As far as they are known beforehand."""
    tensors: list[str]
    """Those that `write` takes, in order."""
    write: Callable[[Path, Path, Iterator[Tensor]], None]
    """Into a stage, for a folder."""


class _Block(NamedTuple):
    """Keys that are fetched together, and what the file gets for them."""

    keys: list[str]
    entries: list[TensorEntry]
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None


def export_model(
    group: Group, weights: Weights, run: str, folder: Path, *, overwrite: bool = False, assets: Path | None = None
) -> None:
    """The main rank writes, and the others send it their shards."""
    shards = [dataclasses.replace(shard, name=weights.stored_name(shard.name)) for shard in weights.shards()]
    spreads = survey_shards(group, shards)
    held = by_name(shards)
    export = None
    if group.rank == 0:
        shapes = {name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in spreads.items()}
        export = _of_live_model(weights, shapes, folder)
    names = group.exchange("the tensors to export", export and export.tensors)[0]
    arriving: Iterator[Any] = (gather(group, spreads[name], held.get(name, {})) for name in names)
    if export:
        _write(export, arriving, run, folder, overwrite, assets)
    for _ in arriving:
        pass
    group.exchange("the end")


def export_checkpoint(
    checkpoint: Path,
    folder: Path,
    *,
    average: bool = False,
    merge: bool = False,
    overwrite: bool = False,
    assets: Path | None = None,
) -> list[str]:
    """Returns the names of the files."""
    manifest = read_manifest(checkpoint)
    recipe = manifest.recipe
    if recipe is None:
        raise Error(f"Only its model's own code can export {checkpoint}. Load it in a trainer, and call export there.")
    if average and not manifest.values["ema_updates"]:
        raise Error(f"{checkpoint} holds no average of the weights. Export the weights themselves, or train with ema.")
    if merge and recipe.weights_file != ADAPTER_FILE:
        raise Error(f"{checkpoint} holds a whole model, and no adapter to merge. Leave --merge out.")
    reader = open_tensors(checkpoint, manifest)
    shapes = {
        name.removeprefix("model/"): torch.empty(shape, dtype=dtype, device="meta")
        for name, shape, dtype in reader.entries.values()
        if name.startswith("model/")
    }

    def read(name: str) -> Tensor:
        is_averaged = average and f"ema/{name}" in reader.entries
        return reader.read(f"ema/{name}" if is_averaged else f"model/{name}").to(shapes[name].dtype)

    if merge:
        export = _merged(recipe, shapes)
    else:
        tensors = {name: reader.read(name) for name in reader.entries if name.startswith("module_state/")}
        others = decode(manifest.values["module_state"], tensors)
        export = _following(recipe, shapes, others, _skeleton(recipe.files), folder)
    return _write(export, map(read, export.tensors), manifest.run, folder, overwrite, assets)


def _write(
    export: _Export, tensors: Iterator[Tensor], run: str, folder: Path, overwrite: bool, assets: Path | None
) -> list[str]:
    if assets and not assets.is_dir():
        raise Error(f"There is no folder {assets}. As assets, name one with the files to put beside the weights.")
    beside = {str(path.relative_to(assets)): path for path in assets.rglob("*") if path.is_file()} if assets else {}
    with exporting(folder, run, [*export.files, *beside], overwrite=overwrite) as (stage, target):
        for name, path in beside.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, stage / name)
        export.write(stage, target, tensors)
        return sorted(path.name for path in stage.iterdir())


def _of_live_model(weights: Weights, shapes: Shapes, folder: Path) -> _Export:
    model: Any = weights.model
    recipe = None if _saves_itself(model) else recipes.make_recipe(weights)
    if recipe is None:
        return _by_itself(weights)
    return _following(recipe, shapes, weights.keys()[1], model if is_pretrained(model) else None, folder)


def _saves_itself(model: Any) -> bool:
    """Whether its `save_pretrained` does more than a recipe says."""
    if not hasattr(model, "save_pretrained"):
        return False
    if model.save_pretrained.__module__ not in ("transformers.modeling_utils", "peft.peft_model"):
        return True
    if is_peft(model):
        return list(model.peft_config) != ["default"]  # The others each get a folder.
    return not is_pretrained(model) or bool(getattr(model, "hf_quantizer", None) or model._auto_class)


def _following(recipe: Recipe, shapes: Shapes, others: Mapping[str, Any], model: Any, folder: Path) -> _Export:
    """`others` are the state dict's entries that are no parameter or buffer. `model` is of transformers, or None."""
    keys = {plain_key(key): name for key, name in recipe.keys.items()}
    if recipe.weights_file != ADAPTER_FILE:
        tensors = {plain_key(key): value for key, value in others.items() if isinstance(value, Tensor)}
        return _streamed(recipe.weights_file, keys, recipe.files, shapes, model, tensors)
    # An export that replaces the adapter's base must bring its own.
    source = json.loads(recipe.files[ADAPTER_CONFIG]).get("base_model_name_or_path")
    is_replaced = bool(source) and Path(source).resolve().is_relative_to(folder.resolve())
    return _adapter(recipe, shapes, _skeleton(recipe.base_files) if recipe.needs_base or is_replaced else None)


def _adapter(recipe: Recipe, shapes: Shapes, base: Any) -> _Export:
    """With a `base`, that goes into a folder inside the export, and the adapter names it."""
    stored = {plain_key(name): name for name in shapes}
    keys = {plain_key(key): name for key, name in recipe.keys.items()} | recipes.statistics_among(stored)
    adapter = _streamed(ADAPTER_FILE, keys, recipe.files, shapes)
    if base is None:
        return adapter
    wanted = base.state_dict().keys()
    unwrapped = {_PEFT_WRAPPERS.sub("", key): name for key, name in stored.items()}
    base_keys = {key: name for key, name in unwrapped.items() if key in wanted}
    whole = _streamed(MODEL_FILE, base_keys, recipe.base_files, shapes, base)

    def write(stage: Path, target: Path, tensors: Iterator[Tensor]) -> None:
        adapter.write(stage, target, tensors)
        (stage / _BASE).mkdir()
        whole.write(stage / _BASE, target / _BASE, tensors)
        config = json.loads(recipe.files[ADAPTER_CONFIG])
        config |= {"base_model_name_or_path": str(target.absolute() / _BASE), "revision": None}
        if "init_lora_weights" in config:  # PiSSA and its like would change this base a second time.
            config["init_lora_weights"] = True
        (stage / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")

    files = [*adapter.files, *(f"{_BASE}/{name}" for name in whole.files)]
    return _Export(files, adapter.tensors + whole.tensors, write)


def _merged(recipe: Recipe, shapes: Shapes) -> _Export:
    """peft merges the adapter into the checkpoint's own frozen weights, which must fit in memory."""
    try:
        import peft
        import transformers
    except ImportError as error:
        raise Error(f"--merge needs peft and transformers ({error}). Install oddfleet[hf].") from error
    if not recipe.base_files:
        source = json.loads(recipe.files[ADAPTER_CONFIG]).get("base_model_name_or_path")
        with contextlib.suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(source or "", trust_remote_code=False)
            recipe = dataclasses.replace(recipe, base_files={"config.json": config.to_json_string()})
    base = _skeleton(recipe.base_files)
    if base is None:
        raise Error("--merge needs a base model that transformers can build. Export the adapter, and merge it in peft.")
    adapter = _adapter(recipe, shapes, base)

    def write(stage: Path, target: Path, tensors: Iterator[Tensor]) -> None:
        with tempfile.TemporaryDirectory(dir=stage) as scratch:
            adapter.write(Path(scratch), Path(scratch), tensors)
            model = type(base).from_pretrained(Path(scratch, _BASE), dtype="auto")
            adapted = peft.PeftModel.from_pretrained(model, scratch, torch_device="cpu")
            _untie_if_adapted(model)
            adapted.merge_and_unload().save_pretrained(stage)

    return _Export([MODEL_FILE, *recipe.base_files], adapter.tensors, write)


def _untie_if_adapted(model: Any) -> None:
    """Merging into a weight that the embedding and the output share would change both."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()] if model.all_tied_weights_keys else []
    if any(hasattr(layer, "base_layer") for layer in layers):
        output = getattr(layers[1], "base_layer", layers[1])
        output.weight = torch.nn.Parameter(output.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _skeleton(files: Mapping[str, str]) -> Any:
    """The model that these files configure, on the meta device. None unless transformers is here, and has its class."""
    if "config.json" not in files:
        return None
    try:
        import transformers

        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(files["config.json"], encoding="utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0])
    except (ImportError, AttributeError, OSError, ValueError):
        return None
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        return None
    with torch.device("meta"):
        return kind(config)


def _streamed(
    weights_file: str,
    keys: Mapping[str, str],
    texts: Mapping[str, str],
    shapes: Shapes,
    model: Any = None,
    others: Mapping[str, Tensor] | None = None,
) -> _Export:
    by_key = {key: torch.empty_like(shapes[name]) for key, name in keys.items()}
    blocks = [_Block([key], [_entry(key, by_key)]) for key in keys] if model is None else _as_saved(model, by_key)
    given = others or {}
    blocks += [_Block([], [_entry(key, given)], lambda _: given) for key in given]
    blocks.sort(key=lambda block: -block.entries[0].dtype.itemsize)  # So that all are aligned.

    def write(stage: Path, target: Path, tensors: Iterator[Tensor]) -> None:
        entries = [entry for block in blocks for entry in block.entries]
        write_tensors(stage / weights_file, entries, _converted(blocks, tensors))
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")

    return _Export([weights_file, *texts], [keys[key] for block in blocks for key in block.keys], write)


def _converted(blocks: Sequence[_Block], tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    for block in blocks:
        if block.convert is None:
            yield next(tensors)
        else:
            made = dict(block.convert({key: next(tensors) for key in block.keys}))
            yield from (made.pop(entry.name) for entry in block.entries)


def _as_saved(model: Any, shapes: Mapping[str, Tensor]) -> list[_Block]:
    """`save_pretrained` renames some tensors. Those that it splits or joins are taken a layer at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        with recipes.without_wrappers(model):
            converted: dict[str, Tensor] = revert_weight_conversion(model, dict(tensors))
        return converted

    stored = convert(shapes)
    renamed = {id(tensor): key for key, tensor in stored.items()}
    blocks = []
    layers = dict[tuple[str, torch.dtype], dict[str, Tensor]]()
    for key, tensor in shapes.items():
        if id(tensor) in renamed:
            blocks.append(_Block([key], [_entry(renamed[id(tensor)], stored)]))
        else:
            layer = re.match(r".*?\.\d+\.|", key)
            layers.setdefault((layer[0] if layer else "", tensor.dtype), {})[key] = tensor
    for tensors in layers.values():
        made = convert(tensors)
        blocks.append(_Block(list(tensors), [_entry(key, made) for key in made], convert))
    return blocks


def _by_itself(weights: Weights) -> _Export:
    """The model's `save_pretrained` gets its tensors at once, and finds them in its parameters too."""
    model: Any = weights.model
    keys = recipes.stored_keys(weights)
    beyond = dict[str, str]()
    if is_peft(model):
        beyond = recipes.beyond_the_adapter(weights)
    if hasattr(model, "peft_config") and weights.sharded_state.is_split:  # The frozen base may fit on no rank.
        wanted = {*beyond.values(), *_saved_by_peft(weights, keys)}
        keys = {
            key: name for key, name in keys.items() if name in wanted or set(key.split(".")) & set(model.peft_config)
        }
    others = {plain_key(key): value for key, value in weights.keys()[1].items()}
    names = list(dict.fromkeys(keys.values()))

    def write(stage: Path, target: Path, tensors: Iterator[Tensor]) -> None:
        wholes = dict(zip(names, tensors, strict=True))
        with recipes.without_wrappers(model), contextlib.ExitStack() as undo:
            for name, parameter in weights.sharded_state.parameters.items():
                whole = wholes.get(weights.stored_name(name))
                if whole is not None and weights.sharded_state.is_split:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = whole.to(parameter.device)
            state = with_true_offsets({key: wholes[name] for key, name in keys.items()} | others)
            state = {key: value for key, value in state.items() if not key.endswith(".weight.nested_offset")}
            model.save_pretrained(str(stage), state_dict=state)
        for path in stage.rglob(ADAPTER_FILE) if beyond else ():
            more = {key: wholes[name].to("cpu", copy=True).contiguous() for key, name in beyond.items()}
            safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | more, path, {"format": "pt"})

    return _Export([], names, write)


def _saved_by_peft(weights: Weights, keys: Mapping[str, str]) -> set[str]:
    from peft import get_peft_model_state_dict

    model: Any = weights.model
    names = set(weights.changed())
    with recipes.without_wrappers(model):
        state = model.state_dict(keep_vars=True)
        sources = {id(state[key]): name for key, name in keys.items()}
        for adapter in model.peft_config:
            saved = get_peft_model_state_dict(model, state_dict=state, adapter_name=adapter)
            names |= {sources.get(id(tensor), "") for tensor in saved.values()}
    return names


def _entry(key: str, tensors: Mapping[str, Tensor]) -> TensorEntry:
    return TensorEntry(key, tuple(tensors[key].shape), tensors[key].dtype)
