"""Everything that a checkpoint holds, as one value."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.comm.raw import as_bytes, checksum
from oddfleet.config.errors import Error
from oddfleet.config.manifest import StoredFile
from oddfleet.config.units import format_names
from oddfleet.state.buffers import buffer_shards
from oddfleet.state.materialize.sources import edited_since_loading
from oddfleet.state.quantized import is_part, with_true_offsets
from oddfleet.state.serialization import decode, encode
from oddfleet.state.shard import Box, Distribution, Shard, by_name, gather, scatter, survey_shards
from oddfleet.state.sharded_state import ShardedState
from oddfleet.state.update import Average
from oddfleet.sync.base import Sync


class Weights:
    """The model's state dict, gathered from its shards and dealt out to them."""

    def __init__(self, group: Group, model: nn.Module, sharded_state: ShardedState) -> None:
        self.model: nn.Module = torch_compat.uncompiled_module(model)
        self._group = group
        self.sharded_state = sharded_state
        self.device = group.device
        self._wrapped = model
        self._prefix = "" if self.model is model else f"{torch_compat.COMPILED_CHILD}."
        self._trained: set[str] = set()
        # Only an adapter's export asks what has changed, and only the main rank writes it.
        watches = hasattr(self.model, "peft_config") and group.rank == 0
        self._first_buffers = self._buffer_checksums() if watches else {}
        self._first_frozen = self._frozen_sums() if watches else {}
        if watches:
            self.note_trained(edited_since_loading(model, sharded_state.unfilled))

    def note_trained(self, names: Iterable[str]) -> None:
        """Of parameters, which may be frozen later."""
        self._trained.update(map(self.stored_name, names))

    @contextlib.contextmanager
    def loading(self, *, resuming: bool = False) -> Iterator[None]:
        """On all ranks, around a load. A frozen weight to which it gives other values counts as trained."""
        if not hasattr(self.model, "peft_config"):
            yield
            return
        trained = self.sharded_state.trained_names()
        frozen = [shard for shard in self.sharded_state.shards if shard.name not in trained]
        if resuming:  # Another device may have rounded differently as it quantised the same base.
            frozen = [shard for shard in frozen if shard.tensor.is_floating_point() and not is_part(shard.name)]
        before = [checksum(shard.tensor) for shard in frozen]
        yield
        moved = [shard.name for shard, old in zip(frozen, before, strict=True) if checksum(shard.tensor) != old]
        for names in self._group.exchange("the frozen weights that a load has changed", moved):
            self.note_trained(names)

    def changed(self) -> frozenset[str]:
        """The stored names of the parameters that are or were trained, and of an adapter's buffers that have moved."""
        self.note_trained(self.sharded_state.trained_names())
        sums = self._frozen_sums() if self._first_frozen else {}
        self._trained |= {name for name in sums if sums[name] != self._first_frozen.get(name, sums[name])}
        now = self._buffer_checksums() if self._first_buffers else {}
        return frozenset(self._trained | {name for name in now if now[name] != self._first_buffers.get(name)})

    def _frozen_sums(self) -> dict[str, int]:
        """Of the weights that this rank holds whole, and so may be edited by hand. A GPU sums its own bytes."""
        trained = self.sharded_state.trained_names()
        return {
            self.stored_name(shard.name): sum(int(part.sum()) for part in as_bytes(shard.tensor).split(1 << 22))
            for shard in self.sharded_state.shards
            if shard.name not in trained and shard.label == shard.name and shard.tensor.is_floating_point()
        }

    def _buffer_checksums(self) -> dict[str, int]:
        return {self.stored_name(shard.name): checksum(shard.tensor) for shard in buffer_shards(self._wrapped, 1)}

    def shards(self) -> list[Shard]:
        return [*self.sharded_state.shards, *buffer_shards(self._wrapped, self._group.size)]

    def stored_name(self, name: str) -> str:
        """A shard's name in a checkpoint, which is the same with and without torch.compile."""
        return name.removeprefix(self._prefix)

    def keys(self) -> tuple[dict[str, str], dict[str, Any]]:
        """The state dict: the name of the shard behind each key (tied keys share one), and whatever has none."""
        names = {id(shard.tensor): shard.name for shard in self.shards()}
        names |= {id(parameter): name for name, parameter in self.sharded_state.parameters.items()}
        state = self.model.state_dict(keep_vars=True)
        # bitsandbytes lists copies of some parts of a 4-bit weight.
        state |= {self.stored_name(name): p for name, p in self.sharded_state.parameters.items() if is_part(name)}
        keys = {key: names[id(value)] for key, value in state.items() if id(value) in names}
        return keys, {key: value for key, value in state.items() if key not in keys}

    def own_state_dict(self) -> dict[str, Any]:
        """A copy of this rank's replica, on the CPU."""
        copies = {p.name: p.tensor.detach().to("cpu", copy=True) for p in buffer_shards(self._wrapped, 1)}
        with self.sharded_state.with_idle_ranks() as replica:
            for name in self.sharded_state.parameters:
                whole = self.sharded_state.whole(name, range(replica.size))
                assert whole is not None
                copies[name] = whole.to("cpu", copy=True)
        keys, others = self.keys()
        return with_true_offsets({key: copies[name] for key, name in keys.items()} | others)

    def state_dict(self) -> dict[str, Any]:
        """A copy on the main rank's CPU, and empty elsewhere."""
        shards = self.shards()
        held = by_name(shards)
        whole = {}
        for name, spread in survey_shards(self._group, shards).items():
            tensor = gather(self._group, spread, held.get(name, {}))
            if tensor is not None:
                whole[name] = tensor.to("cpu", copy=True)
        if self._group.rank:
            return {}
        keys, others = self.keys()
        return with_true_offsets({key: whole[name] for key, name in keys.items()} | others)

    def load_state_dict(self, state: Any) -> None:
        """From the main rank's `state`. Nothing changes unless all of it fits."""
        spreads = survey_shards(self._group, self.shards())
        keys, others = self.keys()
        tensors: dict[str, Tensor] = {}
        module_state = None
        if self._group.rank == 0:
            if not isinstance(state, Mapping):
                raise Error(f"load_state_dict takes a state dict on the main rank, not a {type(state).__name__}.")
            wanted = {key: spreads[name].shape for key, name in keys.items()}
            # Files leave out all but one key of a tied weight.
            present = {keys[key] for key in state if key in keys}
            wanted = {key: shape for key, shape in wanted.items() if key in state or keys[key] not in present}
            given = {key: tuple(getattr(value, "shape", ())) for key, value in state.items() if key not in others}
            check_fit("The state dict", given, wanted)
            module_state = encode({key: state[key] for key in others if key in state}, "the state dict", tensors)
            state = {keys[key]: torch.as_tensor(value) for key, value in state.items() if key in keys}
        module_state, names = self._group.exchange("the check of the state dict", [module_state, list(tensors)])[0]
        if module_state:
            tensors = {name: all_gather(self._group, name, tensors.get(name, torch.empty(0)))[0] for name in names}
            self.model.load_state_dict(decode(module_state, tensors), strict=False)
        held = by_name(self.shards())
        with self.loading():
            for name in dict.fromkeys(keys.values()):
                whole = state[name].detach().to(spreads[name].dtype) if self._group.rank == 0 else None
                fill(self._group, held.get(name, {}), whole, 0, spreads[name])


def fill(group: Group, held: Mapping[Box, Tensor], whole: Tensor | None, rank: int, spread: Distribution) -> None:
    """Overwrite the shards of a tensor with the whole one that `rank` has."""
    for box, tensor in scatter(group, whole, rank, spread).items():
        if 0 not in held[box].stride() or not torch.equal(held[box].cpu(), tensor.cpu()):  # An expanded constant.
            held[box].copy_(tensor)


def check_fit(source: str, given: Mapping[str, object], wanted: Mapping[str, object]) -> None:
    problems = [
        f"it lacks {format_names(missing)}" if (missing := [name for name in wanted if name not in given]) else "",
        f"the model lacks {format_names(extra)}" if (extra := [name for name in given if name not in wanted]) else "",
        *[
            f"{n} is {given[n]} there and {wanted[n]} in the model"
            for n in given
            if wanted.get(n, given[n]) != given[n]
        ][:1],
    ]
    if any(problems):
        raise Error(f"{source} is of another model: {'; '.join(filter(None, problems))}. Build the model as it was.")


Checked = set[tuple[object, ...]]
"""Tensor files that matched their checksums, each in the state that it was then in."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class _Plain:
    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Progress(_Plain):
    """How far a run has come."""

    run: str
    seed: int
    """Of the private generators, which are seeded afresh for every call."""
    steps: int = 0
    batches: int = 0
    """Skipped steps too."""
    predictions: int = 0


@dataclass
class Traffic(_Plain):
    """What this rank has sent in all steps."""

    total_bytes_sent: int = 0
    total_messages_sent: int = 0

    def add(self, bytes_sent: int, messages_sent: float) -> None:
        self.total_bytes_sent += bytes_sent
        self.total_messages_sent += int(messages_sent)


@dataclass(frozen=True)
class FrozenFile:
    """The frozen weights as they were last written or read, for the next checkpoint to share."""

    path: Path
    stored: StoredFile
    modified_ns: int
    checksums: dict[str, list[int]]


@dataclass
class History:
    """What a rank remembers of the checkpoints that it has saved, found or loaded."""

    saved_at: float = 0
    frozen_file: FrozenFile | None = None
    checked: Checked = field(default_factory=set)
    passed_over: set[Path] = field(default_factory=set)
    """Damaged ones that a warning has named. A save moves such a one aside, so that the run can go on."""
    only_run: str | None = None
    """If the run is known before anything is loaded, other runs' checkpoints are ignored."""


@dataclass
class CheckpointState:
    weights: Weights
    optimizers: Sequence[Optimizer]
    schedulers: Sequence[Any]
    average: Average | None
    progress: Progress
    shared: Mapping[str, Stateful]
    """The same on all ranks."""
    own: Mapping[str, Stateful]
    """Each rank's own. On another fleet, all get the main rank's."""
    sync_name: str
    sync: Sync
    placement_name: str
    layout: Stateful
    repeats_plan: bool
    """Whether a resumed run keeps what the layout had measured, as fixed shares and a sync's state need."""
    follow: Callable[[str], "CheckpointState"] | None = None
    """If the layout is still open, and the sync has state: takes that of a placement's name, and gives the state."""

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer."""
        stored = self.weights.stored_name
        return [[list(map(stored, names)) for names in groups] for groups in self.weights.sharded_state.groups()]

    def shards(self) -> list[Shard]:
        return [dataclasses.replace(p, name=self.weights.stored_name(p.name)) for p in self.weights.shards()]
