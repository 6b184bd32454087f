"""Loading: one rank that has the checkpoint checks all of it, and then deals it out a tensor at a time."""

import dataclasses
import functools
import warnings
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from oddfleet.checkpoint import save
from oddfleet.checkpoint.catalogue import open_newest
from oddfleet.checkpoint.optimizers import check_optimizers, put_together
from oddfleet.checkpoint.recipe import plain_key
from oddfleet.checkpoint.state import CheckpointState, FrozenFile, History, check_fit, fill
from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.config.errors import Error
from oddfleet.config.manifest import Manifest
from oddfleet.data.modes import restore_generators
from oddfleet.state.serialization import TensorEntry, TensorReader, decode
from oddfleet.state.shard import Box, Distribution, Shard, by_name, scatter, survey_shards, whole_box
from oddfleet.system.limits import trim_heap


def load_checkpoint(group: Group, state: CheckpointState, folder: Path, history: History) -> Any:
    """Returns the checkpoint's `extra`. One that is refused changes nothing."""
    source, manifest, reader = open_newest(group, folder, history)
    entries, follows, values = _share_contents(group, source, manifest, reader)
    _check(f"The checkpoint {folder}", state, entries, values)
    group.exchange("the check of the contents")

    for optimizer in state.optimizers:
        optimizer.state.clear()  # So that the old state and the new aren't held together.
    for shard in state.weights.sharded_state.shards:
        shard.tensor.grad = None
    same_ranks = len(values["ranks"]) == group.size
    layout = decode(values["layout"], {})
    if state.follow and same_ranks and values["sync"] == state.sync_name:
        state = state.follow(layout["name"])
    same_shards = same_ranks and layout["name"] == state.placement_name
    same_sync = same_shards and values["sync"] == state.sync_name
    if same_shards and state.repeats_plan and layout["state"]:
        state.layout.load_state_dict(layout["state"])
    state.weights.sharded_state.park()
    model = state.shards()
    spreads = survey_shards(group, model)
    held = by_name(model)
    whole = dict[str, Tensor]()
    cut: dict[tuple[str, Box], dict[str, Tensor]] = {}
    with state.weights.loading(resuming=True):
        for entry in entries:
            name, shape, dtype = entry
            receivers = _receivers(name, group.size, same_ranks, same_sync)
            if not receivers:
                continue
            tensor = None  # The last one goes first.
            trim_heap(entry.size_bytes)
            tensor = reader.read(name) if reader else None
            if name.startswith("model/"):
                fill(group, held.get(follows[name], {}), tensor, source, spreads[follows[name]])
            elif name in follows:
                spread = dataclasses.replace(spreads[follows[name]], dtype=dtype)
                for box, part in scatter(group, tensor, source, spread).items():
                    cut.setdefault((follows[name], box), {})[name] = part
            else:
                spread = Distribution(shape, dtype, {whole_box(shape): receivers})
                for part in scatter(group, tensor, source, spread).values():
                    whole[name] = part

    stored = values["ranks"][group.rank if same_ranks else 0]
    own = decode(stored if same_sync else stored | {"sync": {}, "replica": {}}, whole)
    if stored["sync"] and not same_sync and group.rank == 0:
        warnings.warn(
            f"The checkpoint holds the state of {values['sync']} on {len(values['ranks'])} ranks, which doesn't carry "
            f"over to {state.sync_name} on {group.size}{' under another layout' * (same_ranks and not same_shards)}. "
            "The sync starts afresh, from the replicas' average model.",
            stacklevel=4,
        )
    _restore_shards(state, values, whole, cut, own["replica"])
    _restore_values(group, state, values, whole, own)
    history.frozen_file = _frozen_file(group, state, folder, manifest, reader)
    history.saved_at = max(history.saved_at, values["saved_at"])
    state.weights.note_trained(name for states in values["optimizer_states"] for name in states)
    return decode(values["extra"], whole)


def load_weights(group: Group, state: CheckpointState, folder: Path, history: History) -> Any:
    """Only the parameters and buffers, cast to the model's dtypes. Returns the checkpoint's `extra`."""
    source, manifest, reader = open_newest(group, folder, history)
    entries, _, values = _share_contents(group, source, manifest, reader)
    weights = state.weights
    stored = {plain_key(e.name.removeprefix("model/")): e for e in entries if e.name.startswith("model/")}
    own = {shard.name: shard.tensor for shard in weights.shards()} | weights.sharded_state.parameters
    shapes = {plain_key(name): tuple(tensor.shape) for name, tensor in own.items()}
    check_fit(f"The checkpoint {folder}", {name: entry.shape for name, entry in stored.items()}, shapes)
    group.exchange("the check of the contents")

    weights.sharded_state.park()
    shards = weights.shards()
    held = by_name(shards)
    with weights.loading():
        for name, spread in survey_shards(group, shards).items():
            tensor = reader.read(stored[plain_key(name)].name).to(spread.dtype) if reader else None
            fill(group, held.get(name, {}), tensor, source, spread)
    whole = {}
    for name, shape, dtype in entries:
        if name.partition("/")[0] in ("extra", "module_state"):
            everywhere = Distribution(shape, dtype, {whole_box(shape): tuple(range(group.size))})
            whole[name] = scatter(group, reader.read(name) if reader else None, source, everywhere)[whole_box(shape)]
    if module_state := decode(values["module_state"], whole):
        weights.model.load_state_dict(module_state, strict=False)
    state.sync.load_state_dict({})
    return decode(values["extra"], whole)


def _share_contents(
    group: Group, source: int, manifest: Manifest | None, reader: TensorReader | None
) -> tuple[list[TensorEntry], dict[str, str], dict[str, Any]]:
    """The tensors' entries, and the manifest's `follows` and `values`, from the rank that has them."""
    offer = None
    if manifest and reader:
        listing = [[name, shape, dtype_name(dtype)] for name, shape, dtype in reader.entries.values()]
        offer = [listing, manifest.follows, manifest.values]
    listing, follows, values = group.exchange("the contents", offer)[source]
    return [TensorEntry(name, tuple(shape), dtype_named(dtype)) for name, shape, dtype in listing], follows, values


def _receivers(name: str, ranks: int, same_ranks: bool, same_sync: bool) -> tuple[int, ...]:
    if not name.startswith("rank/"):
        return tuple(range(ranks))
    _, owner, part, *_ = name.split("/")
    if part in ("sync", "replica") and not same_sync:
        return ()
    return (int(owner),) if same_ranks else tuple(range(ranks)) * (owner == "0")


def _check(source: str, state: CheckpointState, entries: list[TensorEntry], values: dict[str, Any]) -> None:
    def described(tensor: TensorEntry | Tensor) -> str:
        return f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"

    own = {shard.name: shard.tensor for shard in state.weights.shards()} | state.weights.sharded_state.parameters
    stored = {
        entry.name.removeprefix("model/"): described(entry) for entry in entries if entry.name.startswith("model/")
    }
    check_fit(source, stored, {state.weights.stored_name(name): described(tensor) for name, tensor in own.items()})
    check_optimizers(source, values["optimizers"], state.optimizers, state.groups())
    kinds = [type(each).__name__ for each in state.schedulers]
    stored_kinds = [s["kind"] for s in values["schedulers"]]
    if kinds and kinds != stored_kinds:
        raise Error(
            f"{source} was saved with {', '.join(stored_kinds) or 'no scheduler'}, not {', '.join(kinds)}. Build the "
            "scheduler as it was, or leave it out of the trainer and step it yourself."
        )


def _restore_shards(
    state: CheckpointState,
    values: dict[str, Any],
    whole: dict[str, Tensor],
    cut: Mapping[tuple[str, Box], dict[str, Tensor]],
    replica: Mapping[str, Any],
) -> None:
    """What this rank's `replica` holds takes the place of what all ranks share."""
    model = state.shards()
    copies = _Copies(whole)

    def state_of(index: int, shard: Shard) -> Any:
        if f"optimizer {index}" in replica:
            return replica[f"optimizer {index}"].get(shard.label)
        tensors = ChainMap(cut.get((shard.name, shard.box), {}), copies)
        return decode(values["optimizer_states"][index].get(shard.name), tensors)

    for index, optimizer in enumerate(state.optimizers):
        put_together(optimizer, model, decode(values["optimizers"][index], whole), functools.partial(state_of, index))
    averages = {}
    for live, shard in zip(state.weights.shards(), model, strict=True):
        weight = replica.get(f"model/{shard.label}")
        if weight is not None:
            live.tensor.detach().copy_(weight)
        shared = cut.get((shard.name, shard.box), {}).get(f"ema/{shard.name}")
        average = replica.get(f"ema/{shard.label}", shared)
        if average is not None:
            averages[live.name, live.box] = average.to(live.tensor.device)
    if state.average:
        state.average.updates = values["ema_updates"]
        state.average.tensors = averages


class _Copies(dict[str, Tensor]):
    """Each shard of a parameter needs a step count of its own."""

    def __getitem__(self, name: str) -> Tensor:
        return super().__getitem__(name).clone()


def _restore_values(
    group: Group, state: CheckpointState, values: dict[str, Any], whole: dict[str, Tensor], own: Mapping[str, Any]
) -> None:
    if module_state := decode(values["module_state"], whole):
        state.weights.model.load_state_dict(module_state, strict=False)
    for scheduler, stored in zip(state.schedulers, values["schedulers"], strict=False):
        scheduler.load_state_dict(decode(stored["state"], whole))
    for name, part in {"progress": state.progress, **state.shared}.items():
        part.load_state_dict(decode(values[name], whole))
    for name, part in state.own.items():
        part.load_state_dict(own[name])
    state.sync.load_state_dict(own["sync"])
    restore_generators(own["generators"], group.device)


def _frozen_file(
    group: Group, state: CheckpointState, folder: Path, manifest: Manifest | None, reader: TensorReader | None
) -> FrozenFile | None:
    checksums = save.frozen_checksums(group, state.shards())
    if manifest and reader:
        for stored in manifest.files[1:]:
            if {name for name, path in reader.paths.items() if path.name == stored.name} == {
                f"model/{n}" for n in checksums
            }:
                return save.remember(folder, stored, checksums)
    return None
