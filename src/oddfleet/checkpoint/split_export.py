"""Exporting a model that is split over ranks, so that the main rank holds only a few of its tensors at a time."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oddfleet.checkpoint.recipe import untied
from oddfleet.checkpoint.tensor_file import write_tensors
from oddfleet.checkpoint.weights import Weights
from oddfleet.pieces.fill.blanks import is_pretrained
from oddfleet.pieces.move import Spread
from oddfleet.pieces.tensor_reader import Entry

_WEIGHTS_FILE = "model.safetensors"


class Export(NamedTuple):
    names: list[str]
    """Of the pieces to gather, in the order in which `write` takes them."""
    write: Callable[[Path, Iterator[Tensor]], None]


class _Run(NamedTuple):
    """Keys that are gathered together, and what the file gets for them."""

    keys: list[str]
    entries: list[Entry]
    convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]] | None = None


def plan_export(weights: Weights, spreads: Mapping[str, Spread]) -> Export:
    model: Any = weights.model
    keys, others = weights.keys()
    if not hasattr(model, "save_pretrained"):
        runs = [_Run([key], [Entry(key, spreads[name].shape, spreads[name].dtype)]) for key, name in keys.items()]
        return _streamed(keys, runs, {key: value for key, value in others.items() if isinstance(value, Tensor)})
    if hasattr(model, "peft_config"):
        return _by_itself(weights, _adapter_keys(weights, keys), others)
    if not is_pretrained(model) or others:
        return _by_itself(weights, keys, others)
    kept = {key: name for key, name in untied(model, keys).items() if key not in (model._keys_to_ignore_on_save or ())}
    shapes = {key: torch.empty(spreads[n].shape, dtype=spreads[n].dtype, device="meta") for key, n in kept.items()}
    streamed = _streamed(keys, _in_the_hubs_layout(model, shapes), {})

    def write(folder: Path, tensors: Iterator[Tensor]) -> None:
        model.save_pretrained(str(folder), state_dict={})
        (folder / _WEIGHTS_FILE).unlink(missing_ok=True)
        streamed.write(folder, tensors)

    return Export(streamed.names, write)


def _streamed(keys: Mapping[str, str], runs: Sequence[_Run], others: Mapping[str, Tensor]) -> Export:
    extra = [_Run([], [_entry(key, others)], lambda _: others) for key in others]
    runs = sorted([*runs, *extra], key=lambda run: -run.entries[0].dtype.itemsize)  # So that all are aligned.

    def converted(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
        for run in runs:
            if run.convert is None:
                yield next(tensors)
            else:
                made = dict(run.convert({key: next(tensors) for key in run.keys}))
                yield from (made.pop(entry.name) for entry in run.entries)

    def write(folder: Path, tensors: Iterator[Tensor]) -> None:
        write_tensors(folder / _WEIGHTS_FILE, [entry for run in runs for entry in run.entries], converted(tensors))

    return Export([keys[key] for run in runs for key in run.keys], write)


def _in_the_hubs_layout(model: Any, shapes: Mapping[str, Tensor]) -> list[_Run]:
    """transformers renames some tensors for its files. Those that it splits or joins are taken a block at a time."""
    from transformers.core_model_loading import revert_weight_conversion

    def convert(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converted: dict[str, Tensor] = revert_weight_conversion(model, dict(tensors))
        return converted

    stored = convert(shapes)
    renamed = {id(tensor): key for key, tensor in stored.items()}
    runs, blocks = [], dict[tuple[str, torch.dtype], dict[str, Tensor]]()
    for key, tensor in shapes.items():
        if id(tensor) in renamed:
            runs.append(_Run([key], [_entry(renamed[id(tensor)], stored)]))
        else:
            block = re.match(r".*?\.\d+\.|", key)
            blocks.setdefault((block[0] if block else "", tensor.dtype), {})[key] = tensor
    for tensors in blocks.values():
        made = convert(tensors)
        runs.append(_Run(list(tensors), [_entry(key, made) for key in made], convert))
    return runs


def _adapter_keys(weights: Weights, keys: Mapping[str, str]) -> dict[str, str]:
    """Those that peft saves, which it picks by their names, and whatever else is trained."""
    from peft import get_peft_model_state_dict

    model: Any = weights.model
    state, names = model.state_dict(), weights.holdings.trained_names()
    sources = {tensor.untyped_storage().data_ptr(): keys.get(key, "") for key, tensor in state.items()}
    for adapter in model.peft_config:
        saved = get_peft_model_state_dict(model, state_dict=state, adapter_name=adapter)
        names |= {sources.get(tensor.untyped_storage().data_ptr(), "") for tensor in saved.values()}
    return {key: name for key, name in keys.items() if name in names or set(key.split(".")) & set(model.peft_config)}


def _by_itself(weights: Weights, keys: Mapping[str, str], others: Mapping[str, Any]) -> Export:
    """The model's `save_pretrained` gets these at once, and finds them in its parameters too."""
    model: Any = weights.model
    names = list(dict.fromkeys(keys.values()))

    def write(folder: Path, tensors: Iterator[Tensor]) -> None:
        wholes = dict(zip(names, tensors, strict=True))
        with contextlib.ExitStack() as undo:
            for name, parameter in weights.holdings.parameters.items():
                if name in wholes:
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = wholes[name].to(parameter.device)
            model.save_pretrained(
                str(folder), state_dict={key: wholes[name] for key, name in keys.items()} | {**others}
            )

    return Export(names, write)


def _entry(key: str, tensors: Mapping[str, Tensor]) -> Entry:
    return Entry(key, tuple(tensors[key].shape), tensors[key].dtype)
