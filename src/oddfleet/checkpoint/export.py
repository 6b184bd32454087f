"""Weights that load without oddfleet, from a live model or from a checkpoint."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from oddfleet.checkpoint.folder import explained, open_tensors, read_manifest
from oddfleet.checkpoint.split_export import plan_export
from oddfleet.checkpoint.tensor_file import file_order, write_tensors
from oddfleet.checkpoint.weights import Weights
from oddfleet.comm.group import Group
from oddfleet.pieces.move import by_name, gather, survey
from oddfleet.pieces.tensor_reader import Entry
from oddfleet.spec.errors import Error


def export_model(group: Group, weights: Weights, folder: Path) -> None:
    (_export_split if weights.holdings.is_split else _export_whole)(group, weights, folder)
    group.exchange("the end")


def _export_split(group: Group, weights: Weights, folder: Path) -> None:
    pieces = weights.pieces()
    spreads, held = survey(group, pieces), by_name(pieces)
    export = plan_export(weights, spreads) if group.rank == 0 else None
    names = group.exchange("the tensors to export", export and export.names)[0]
    arriving: Iterator[Any] = (gather(group, spreads[name], held.get(name, {})) for name in names)
    if export is not None:
        with _staged(folder) as stage:
            export.write(stage, arriving)
    for _ in arriving:
        pass


def _export_whole(group: Group, weights: Weights, folder: Path) -> None:
    state = weights.state_dict(copy=False)
    if group.rank == 0:
        model: Any = weights.model
        with _staged(folder) as stage:
            if hasattr(model, "save_pretrained"):
                model.save_pretrained(str(stage), state_dict=state)
            else:
                tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
                entries = file_order(Entry(key, tuple(value.shape), value.dtype) for key, value in tensors.items())
                write_tensors(stage / "model.safetensors", entries, (tensors[entry.name] for entry in entries))


def export_checkpoint(checkpoint: Path, folder: Path, *, average: bool = False) -> list[Path]:
    """Returns the files that it wrote."""
    manifest = read_manifest(checkpoint)
    if (recipe := manifest.recipe) is None:
        raise Error(f"Only its model's own code can export {checkpoint}. Load it in a trainer, and call export there.")
    if average and not manifest.values["ema_updates"]:
        raise Error(f"{checkpoint} holds no average of the weights. Export the weights themselves, or train with ema.")
    reader = open_tensors(checkpoint, manifest)

    def read(entry: Entry) -> Tensor:
        name = recipe.keys[entry.name]
        averaged = average and f"ema/{name}" in reader.entries
        return reader.read(f"ema/{name}" if averaged else f"model/{name}").to(entry.dtype)

    entries = file_order(reader.entries[f"model/{name}"]._replace(name=key) for key, name in recipe.keys.items())
    with _staged(folder) as stage:
        write_tensors(stage / recipe.weights_file, entries, map(read, entries))
        for name, text in recipe.files.items():
            (stage / name).write_text(text, encoding="utf-8")
    return [folder / name for name in (recipe.weights_file, *recipe.files)]


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A place for the files until all are whole, so that a failure spares an earlier export."""
    with explained("weights", folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as stage:
            yield Path(stage)
            for path in sorted(Path(stage).rglob("*")):
                target = folder / path.relative_to(stage)
                if path.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    path.replace(target)
