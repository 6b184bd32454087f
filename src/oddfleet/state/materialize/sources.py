"""Which stored tensors make each tensor of a model.

A key may be any name of a tied weight. Inside a model of transformers it may also lack peft's additions, lack or have
the base model's prefix, or be of an older layout, which that library's own tables rename, fuse or split.
"""

import copy
import functools
import glob
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.config.errors import Error
from oddfleet.data.modes import derive_seed
from oddfleet.state import quantized
from oddfleet.state.materialize.initial import Kept, TensorSlot, adapted_layer, is_pretrained, kept_tensors
from oddfleet.state.serialization import TensorReader
from oddfleet.state.shard import Box, inside, whole_box

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|base_layer|original_module|modules_to_save\.[^.]+)\.")
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class WeightSource(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Box], Tensor]
    key: str = ""
    """In the files, unless it is made of several."""


def find_sources(tensors: Sequence[Kept], reader: TensorReader) -> dict[Kept, WeightSource]:
    stored = _stored(reader)
    hosted: dict[Any, dict[str, Kept]] = {}
    sources: dict[Kept, WeightSource] = {}
    for kept in tensors:
        for slot in kept.slots:
            if key := next(
                (key for key in (slot.name, slot.name.replace(f"{torch_compat.COMPILED_CHILD}.", "")) if key in stored),
                None,
            ):
                sources.setdefault(kept, stored[key])
            inner = _within_host(slot)
            if inner:
                hosted.setdefault(inner[0], {}).setdefault(inner[1], kept)
    for host, named in hosted.items():
        converted = _converted(host, named, reader, stored)
        for kept in dict.fromkeys(named.values()):
            keys = [inner[1] for slot in kept.slots if (inner := _within_host(slot)) and inner[1] in converted]
            if keys and (kept not in sources or sources[kept].shape != kept.tensor.shape or kept.name in converted):
                sources[kept] = converted[keys[0]]
    return sources


def find_packed(tensors: Sequence[Kept], sources: dict[Kept, WeightSource], reader: TensorReader) -> dict[str, str]:
    """Find the sources of 4-bit layers' parts. A matrix that is stored plain is quantised as it is read.

    Returns the dtype from which each weight that is stored packed was made.
    """

    @functools.lru_cache(maxsize=1)  # A layer's parts are asked for one after the other.
    def parts_of(layer: Any, matrix: WeightSource) -> dict[str, Tensor]:
        values = matrix.read(whole_box(matrix.shape))
        return quantized.quantize(layer, values.T if _is_transposed(layer) else values)

    def read(layer: Any, matrix: WeightSource, key: str, box: Box) -> Tensor:
        whole = parts_of(layer, matrix)[key]
        return inside(whole, whole_box(whole.shape), box).clone()

    weights = {kept.owner: sources[kept] for kept in tensors if quantized.is_packed(kept.tensor) and kept in sources}
    dtypes = {}
    for kept in (kept for kept in tensors if kept.owner in weights and kept.blank and kept.slots[0].key != "bias"):
        layer: Any = kept.owner
        matrix = weights[layer]
        key = kept.slots[0].key
        settings_key = quantized.settings_key(matrix.key.removesuffix("weight"), layer)
        if settings_key in reader.entries:
            settings = quantized.read_settings(reader.read(settings_key))
            if key == "weight":
                dtypes[kept.name] = settings["dtype"]
            elif key == "weight.nested_offset" and "nested_offset" in settings:
                sources[kept] = WeightSource((), functools.partial(_constant, settings["nested_offset"]))
        elif matrix.shape[:: -1 if _is_transposed(layer) else 1] == (layer.out_features, layer.in_features):
            sources[kept] = WeightSource(tuple(kept.tensor.shape), functools.partial(read, layer, matrix, key))
    return dtypes


def _is_transposed(layer: Any) -> bool:
    """Whether transformers has put it in place of GPT-2's kind of linear layer."""
    return getattr(layer, "source_cls", nn.Linear).__name__ == "Conv1D"


def _constant(value: float, _: Box) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def find_untied(tensors: Sequence[Kept], reader: TensorReader) -> list[str]:
    """The places that a config ties to a weight, though the files hold other values for them.

    `from_pretrained` believes the files then, and so must we, or the stored head would be lost.
    """
    untied = []
    for kept in tensors:
        places = {inner[1]: slot for slot in kept.slots if (inner := _within_host(slot))}
        if not kept.blank or kept.kind != "parameter" or len(places) < 2:
            continue
        host: Any = next(module for module in next(iter(places.values())).path if is_pretrained(module))
        stored = _converted(host, dict.fromkeys(places, kept), reader, _stored(reader))
        for target, source in host.all_tied_weights_keys.items():
            if {target, source} <= places.keys() & stored.keys():
                one, other = (stored[key].read(whole_box(stored[key].shape)) for key in (target, source))
                if not torch.equal(one.to(kept.tensor.dtype), other.to(kept.tensor.dtype)):
                    untied.append(places[target].name)
    return untied


def edited_since_loading(model: nn.Module, blanks: Collection[str]) -> list[str]:
    """The frozen weights of an adapter's base that differ from its files, as after merging an earlier adapter.

    Without files on this machine there is nothing to compare, and nor is there for a weight that was quantised.
    """
    configs = getattr(torch_compat.uncompiled_module(model), "peft_config", {}).values()
    source = next((config.base_model_name_or_path for config in configs), None)
    # PiSSA and its like take the adapter out of the layers' weights, and do so again when it is loaded.
    keeps_layers = all(getattr(config, "init_lora_weights", True) in _HARMLESS_STARTS for config in configs)
    frozen = [
        kept
        for kept in kept_tensors(model)
        if kept.kind == "parameter" and kept.name not in blanks and not kept.tensor.requires_grad
        if kept.tensor.is_floating_point() and not quantized.is_packed(kept.tensor) and not quantized.is_part(kept.name)
        if keeps_layers or not kept.name.endswith(".base_layer.weight")
    ]
    try:
        stored = find_sources(frozen, TensorReader(_paths(source, download=False))) if source and frozen else {}
    except (Error, OSError):
        return []
    return [kept.name for kept in frozen if kept in stored and _differs(kept.tensor, stored[kept])]


def _differs(weight: Tensor, source: WeightSource) -> bool:
    """By more than a cast on the way. One of another shape is peft's business."""
    if source.shape != weight.shape:
        return False
    stored = source.read(whole_box(source.shape))
    values = weight.detach().cpu()
    casts = (weight.dtype, torch.bfloat16, torch.float16)
    return not any(torch.equal(stored.to(dtype).to(weight.dtype), values) for dtype in casts)


def untie(slot: TensorSlot, optimizers: Sequence[Optimizer]) -> None:
    """Gives that place a parameter of its own, which trains as the tied one does."""
    tied = slot.table[slot.key]
    own = slot.table[slot.key] = nn.Parameter(torch.empty_like(tied), tied.requires_grad)
    if inner := _within_host(slot):
        del inner[0].all_tied_weights_keys[inner[1]]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if any(parameter is tied for parameter in group["params"]):
            group["params"].append(own)
            if "param_names" in group:
                group["param_names"].append(slot.name)


def _stored(reader: TensorReader) -> dict[str, WeightSource]:
    return {
        key: WeightSource(entry.shape, functools.partial(reader.read, key), key)
        for key, entry in reader.entries.items()
    }


def is_new_head(kept: Kept) -> bool:
    """Whether pretrained weights may well lack it, as it belongs to the head for a task."""
    inner = _within_host(kept.slots[0])
    if not inner:
        return False
    host, name = inner
    if "pooler" in name.split("."):
        return True
    return not {host.base_model, host.get_output_embeddings()} & set(kept.slots[0].path)


def _within_host(slot: TensorSlot) -> tuple[Any, str] | None:
    """The outermost model of transformers around a tensor, and the name that it gave the tensor."""
    depth = next((depth for depth, module in enumerate(slot.path) if is_pretrained(module)), None)
    if depth is None or adapted_layer(slot) is not None:
        return None
    return slot.path[depth], _WRAPPERS.sub("", ".".join(slot.name.split(".")[depth:]))


def _converted(
    host: Any, named: dict[str, Kept], reader: TensorReader, stored: dict[str, WeightSource]
) -> dict[str, WeightSource]:
    from transformers import conversion_mapping, core_model_loading

    transforms = conversion_mapping.get_model_conversion_mapping(host)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    rename = core_model_loading.rename_source_key
    sources: dict[str, WeightSource] = {}
    parts: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=core_model_loading.dot_natural_key):
        name, pattern = rename(key, renamings, converters, host.base_model_prefix, named)
        if name not in named:
            name, pattern = rename(key, [], [], host.base_model_prefix, named)
        if name in named and pattern is None:
            sources[name] = stored[key]
        elif name in named:
            parts.setdefault(name, []).append((key, pattern))

    def convert(first: str, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(next(each for each in converters if parts[first][0][1] in each.source_patterns))
        for key, pattern in parts[first]:
            converter.add_tensor(first, key, pattern, functools.partial(load, key))
        try:
            made = converter.convert(first, model=host, config=host.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise Error(f"The weights for {first} don't fit together ({error}). Give those of this model.") from error
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    def read(first: str, name: str, box: Box) -> Tensor:
        whole = convert(first, reader.read)[name]
        return inside(whole, whole_box(whole.shape), box).clone(memory_format=torch.contiguous_format)

    for first in parts:
        for name, value in convert(first, lambda key: torch.empty(stored[key].shape, device="meta")).items():
            sources[name] = WeightSource(tuple(value.shape), functools.partial(read, first, name))
    return sources


_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_ADVICE = "Give a safetensors file, a folder of them, or a model's name on the Hugging Face hub."
_SAMPLE = 64


def open_files(group: Group, weights: object) -> tuple[TensorReader | None, list[int]]:
    """The files, if this rank has them, and the ranks that do. Copies that differ from the first count as none."""
    if weights is not None and not isinstance(weights, str | os.PathLike):
        raise Error(f"weights must be a path or a name, not a {type(weights).__name__}. {_ADVICE}")
    problems: list[str | None] = []
    for downloader in (None, 0):
        reader = problem = None
        try:
            reader = None if weights is None else TensorReader(_paths(weights, download=group.rank == downloader))
        except (Error, OSError) as error:
            problem = str(error)
        marks, problems = zip(*group.exchange("the weights' files", [reader and _mark(reader), problem]), strict=True)  # type: ignore[assignment]
        if first := next(filter(None, marks), None):
            readers = [rank for rank, mark in enumerate(marks) if mark == first]
            return reader if group.rank in readers else None, readers
    raise Error(next(filter(None, problems)))


def _mark(reader: TensorReader) -> int:
    """Tells files apart by their tensors' names and shapes, and by the first values of each."""
    samples = []
    for name, shape, dtype in sorted(reader.entries.values()):
        corner = tuple((0, _SAMPLE if dim == len(shape) else 1) for dim in range(1, len(shape) + 1))
        samples.append((name, shape, str(dtype), checksum(reader.read(name, corner))))
    return 1 + derive_seed(samples)


def _paths(weights: str | os.PathLike[str], *, download: bool) -> list[Path]:
    path = Path(weights).expanduser()
    if path.is_file():
        return _indexed(path) if path.suffix == ".json" else [path]
    if path.is_dir():
        return _in_folder(path)
    if not isinstance(weights, str) or not _HUB_NAME.fullmatch(weights) or path.suffix in (".safetensors", ".json"):
        raise Error(f"No rank has the weights {weights}. {_ADVICE}")
    try:
        from huggingface_hub import snapshot_download

        def fetch(*names: str) -> Path:
            patterns = [glob.escape(name) for name in names]
            return Path(snapshot_download(weights, allow_patterns=patterns, local_files_only=not download))

        # Each file says which to fetch next, so shards may have any names, and no other weights are downloaded.
        folder = fetch("config.json", _SINGLE, _INDEX)
        if named := _named_in_config(folder):
            fetch(named)
        main = _main_file(folder)
        if main and main.suffix == ".json":
            fetch(*_listed(main))
    except Exception as error:  # The library raises many kinds, from HTTP too, with no common base.
        raise Error(f"The weights {weights} are on no rank's disk, and not to be had from the hub: {error}") from error
    return _in_folder(folder)


def _named_in_config(folder: Path) -> str | None:
    """A model of transformers may name its file of weights, or their index."""
    try:
        name = json.loads((folder / "config.json").read_bytes())["transformers_weights"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return name if isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts else None


def _main_file(folder: Path) -> Path | None:
    """The one that `from_pretrained` would open."""
    named = _named_in_config(folder)
    names = [named] if named else [_SINGLE, _INDEX]
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _in_folder(folder: Path) -> list[Path]:
    if main := _main_file(folder) or min(folder.glob("*.safetensors.index.json"), default=None):
        return _indexed(main) if main.suffix == ".json" else [main]
    if paths := sorted(folder.glob("*.safetensors")):
        return paths
    raise Error(f"{folder} holds no safetensors files, and oddfleet reads no other kind. {_ADVICE}")


def _listed(index: Path) -> list[str]:
    try:
        return sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Error(f"{index} is no index of safetensors files ({error!r}). {_ADVICE}") from None


def _indexed(index: Path) -> list[Path]:
    paths = [index.parent / name for name in _listed(index)]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise Error(f"{missing} is missing, though {index.name} lists it. Copy or download the weights again.")
    return paths
