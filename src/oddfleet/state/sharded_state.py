"""`ShardedState`: this rank's shards of a model's parameters, and the one way in which a layout changes them.

A placement speaks of one replica, and numbers its ranks from 0. Unless it is told otherwise, all replicas have it.
"""

import contextlib
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.config.errors import Error
from oddfleet.state import quantized
from oddfleet.state.buffers import move_model
from oddfleet.state.guard import refuse_stale_aliases, require_present
from oddfleet.state.optimizer import (
    CUTS,
    OUTSIDE,
    Granularity,
    OptimizerBinding,
    Sizes,
    common_cut,
    parameters_of,
    stored_bytes,
    trained_names,
)
from oddfleet.state.serialization import decode, encode
from oddfleet.state.shard import Box, Distribution, Places, Shard, box_shape, move, placeholder, whole_box
from oddfleet.state.update import Average
from oddfleet.system.limits import trim_heap

# Moving one parameter's belongings, such as an optimizer's state, along with its shards.


def outline(box: Box, belongings: Any) -> list[Any]:
    """What other ranks must know of one shard's belongings, as JSON. A tensor of the shard's shape is cut like it."""
    tensors: dict[str, Tensor] = {}
    encoded = encode(belongings, "", tensors)
    shapes = {path: None if tensor.shape == box_shape(box) else tensor.shape for path, tensor in tensors.items()}
    return [encoded, {path: [dtype_name(tensors[path].dtype), shape] for path, shape in shapes.items()}]


def relocate(
    group: Group, spread: Distribution, held: Mapping[Box, Any], outlined: list[Any], targets: Places
) -> dict[Box, Any]:
    """The belongings of this rank's boxes of `targets`, from those of the boxes that it `held`. All ranks call it."""
    encoded, kinds = outlined
    had: dict[Box, dict[str, Tensor]] = {box: {} for box in held}
    for box, belongings in held.items():
        encode(belongings, "", had[box])
    got: dict[Box, dict[str, Tensor]] = {box: {} for box, ranks in targets.items() if group.rank in ranks}
    owners, receivers = (tuple(sorted(set().union(*places.values()))) for places in (spread.places, targets))
    for path, (dtype, shape) in kinds.items():
        parts = {box: tensors[path] for box, tensors in had.items()}
        if shape is None:
            moved = move(group, dataclasses.replace(spread, dtype=dtype_named(dtype)), parts, targets)
        else:  # Such as a count of steps, which every shard has for itself.
            whole = whole_box(shape)
            own = list(parts.values())[:1]
            source = Distribution(tuple(shape), dtype_named(dtype), {whole: owners})
            copies = move(group, source, dict.fromkeys([whole] * len(own), *own), {whole: receivers})
            moved = {box: copies[whole].clone() for box in got}
        for box, tensor in moved.items():
            got[box][path] = tensor
    return {box: decode(encoded, tensors) for box, tensors in got.items()}


Placement = Mapping[str, Places]
"""For each parameter, the ranks of a replica that hold each of its boxes. No box is empty."""

Copies = Sequence[Sequence[int]]
"""The ranks of the fleet that make up each replica. A rank that is in none is idle."""

_CPU = torch.device("cpu")


class ValueSource(Protocol):
    """Of the values of parameters that were built on the meta device."""

    names: set[str]

    def fill(self, wanted: Mapping[str, Sequence[Box]]) -> Iterator[tuple[str, Box, Tensor]]: ...


class ShardedState:
    """Until the first `place`, every rank holds all that has values, where the user put it, and all are one replica."""

    def __init__(
        self,
        group: Group,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        average: Average | None,
        source: ValueSource,
    ) -> None:
        self.parameters = parameters_of(model, optimizers)
        """The model's, and any others of the optimizers. One that this rank doesn't hold whole is a placeholder."""
        self.placement: dict[str, Places] = {}
        self._in_fleet: dict[str, Places] = {}
        """That of all replicas together, in the fleet's ranks."""
        self.unfilled = set(source.names)
        self._group = group
        self._replica = group
        self._model = model
        self._source = source
        self._copies: Copies = [range(group.size)]
        self._optimizers = optimizers
        self._average = average
        self._binding = OptimizerBinding(optimizers, self.parameters)
        self._strides = {name: torch.empty_like(p, device="meta").stride() for name, p in self.parameters.items()}
        self._shards: dict[str, list[Shard]] = {name: [] for name in self.parameters}
        self.lacking: dict[str, nn.Parameter] = {}
        """The parameters that are placeholders on this rank."""
        self._is_pointed = self._is_split_elsewhere = False
        self._load_hook: Any = None
        self._moves_gradients = False
        self._vacated = weakref.WeakKeyDictionary[UntypedStorage, str]()
        """The memory that trained weights have left, for as long as anything holds it."""
        for name, places in self.everywhere().items():
            if name not in self.unfilled:
                self.placement[name] = self._in_fleet[name] = places
                self._shards[name] = [self._shard(name, box, self.parameters[name]) for box in places]
            else:  # State that was made on the meta device, as Adagrad's is, gets made again.
                self._binding.take_states(self.parameters[name])
        self.shards = [shard for shards in self._shards.values() for shard in shards]
        """In the model's order. A shard stays the same object until its parameter is placed differently."""
        self._watch()

    def everywhere(self, ranks: int | None = None) -> dict[str, Places]:
        """The placement in which every rank holds the whole model. By default that of this rank's replica."""
        holders = tuple(range(ranks or self._replica.size))
        return {name: {whole_box(p.shape): holders} for name, p in self.parameters.items()}

    def of(self, name: str) -> list[Shard]:
        return self._shards[name]

    def groups(self) -> list[list[list[str]]]:
        """The parameters in each group of each optimizer, on whichever rank they are."""
        return self._binding.groups()

    def trained_names(self) -> set[str]:
        """The parameters that get a gradient. Users may freeze, thaw and add parameters between steps."""
        return trained_names(self.parameters, self.groups())

    def trained(self) -> list[Shard]:
        """This rank's shards of those."""
        if self._is_pointed:
            if self._binding.has_grown():
                self._binding.point(self._shards)
            for shard in self.shards:
                shard.tensor.requires_grad_(self.parameters[shard.name].requires_grad)
        names = self.trained_names()
        return [shard for shard in self.shards if shard.name in names]

    def of_optimizers(self, shards: list[Shard], places: Sequence[int]) -> list[Shard]:
        """Those of some trained shards that these optimizers update."""
        if len(places) == len(self._optimizers):
            return shards
        groups = self.groups()
        names = {name for place in places for group in groups[place] for name in group}
        return [shard for shard in shards if shard.name in names]

    def stored_bytes(self) -> dict[str, int]:
        """What each whole parameter takes in training, with its gradient, its optimizer state and its average."""
        return stored_bytes(self.parameters, self._optimizers, self.groups(), self._average is not None)

    def sizes(self) -> Sizes:
        return Sizes(self.stored_bytes(), self.trained_names(), self.finest_cut())

    def bytes_to_come(self) -> int:
        """For gradients, and for two moments, as Adam has, where an optimizer has made no state yet."""
        return sum(p.tensor.nbytes * (1 if any(self._binding.states(p.tensor)) else 3) for p in self.trained())

    def finest_cut(self) -> Granularity:
        """The smallest things that all optimizers update independently of each other."""
        return common_cut(self._optimizers, self.parameters, self.groups())

    def drop_gradients(self) -> None:
        for shard in self.shards:
            shard.tensor.grad = None

    def outdate_aliases(self) -> None:
        """Before an update. From then on, it is an error to use a tensor that a weight has left behind."""
        if self._vacated:
            in_use = {shard.tensor.untyped_storage() for shard in self.shards if not shard.tensor.is_sparse}
            refuse_stale_aliases({storage: name for storage, name in self._vacated.items() if storage not in in_use})
            self._vacated.clear()

    def require_cut(self, cut: Granularity, layout: str) -> None:
        if self._replica.size > 1 and quantized.is_int8(self._model):
            raise Error(f"The layout {layout} can't split a model in int8. Load it in nf4, or use the layout data.")
        if self._replica.size > 1 and any(name.startswith(OUTSIDE) for name in self.parameters):
            raise Error(
                f"The optimizer holds tensors that are not parameters of the model, and the layout {layout} places "
                "only those. Make them part of the model, or use the layout data."
            )
        for optimizer, groups in zip(self._optimizers, self.groups(), strict=True) if self._replica.size > 1 else ():
            found = common_cut([optimizer], self.parameters, [groups])
            if CUTS.index(found) < CUTS.index(cut):
                joined = "the elements of a tensor"
                others = "data or pipeline"
                if found == "none":
                    joined = "different tensors"
                    others = "data"
                raise Error(
                    f"A trial did not show that {type(optimizer).__name__} updates {joined} independently, and the "
                    f"layout {layout} puts them on different ranks. Use the layout {others}, or another optimizer."
                )

    def place(
        self, placement: Placement | Sequence[Placement], *, device: torch.device | None = None, apart: bool = False
    ) -> None:
        """Move these parameters, with their optimizer state and average. All ranks call it alike.

        A sequence has a placement for each replica.
        Shards go to `device`, by default this rank's. With `apart`, even a whole shard is a tensor of its own, so
        that the layout is free to put what it likes in the model's parameter.
        """
        device = device or self._group.device
        replica = self._replica
        placements = placement if isinstance(placement, Sequence) else [placement] * len(self._copies)
        placement = self._own(placements, self._copies)
        self._binding.groups()  # Which may refuse, and then nothing has moved.
        travelling = {
            name
            for name, places in placement.items()
            if any(not set(ranks) <= set(self.placement.get(name, {}).get(box, ())) for box, ranks in places.items())
        }
        firsts = {name: shards[0] for name in travelling if (shards := self._shards[name])}
        outlines = {name: outline(shard.box, self._belongings(shard)) for name, shard in firsts.items()}
        for theirs in replica.exchange("the move of shards", outlines):
            outlines |= theirs

        self._in_fleet |= _in_fleet(placements, self._copies)
        for name, places in placement.items():
            parameter = self.parameters[name]
            if name not in self.unfilled and not self._is_placed(name, places, device, apart):
                spread = Distribution(tuple(parameter.shape), parameter.dtype, dict(self.placement[name]))
                held = {shard.box: self._belongings(shard) for shard in self._shards[name]}
                if name in travelling:
                    held = relocate(replica, spread, held, outlines[name], places)
                self._adopt(name, places, {b: held[b] for b in places if replica.rank in places[b]}, device, apart)
            elif any(shard.ranks != self._in_fleet[name][shard.box] for shard in self._shards[name]):
                self._shards[name] = [self._shard(name, shard.box, shard.tensor) for shard in self._shards[name]]
        if new := [name for name in placement if name in self.unfilled]:
            wanted = {name: [box for box, ranks in placement[name].items() if replica.rank in ranks] for name in new}
            values: dict[str, dict[Box, Any]] = {name: {} for name in new}
            for name, box, tensor in self._source.fill(wanted):
                values[name][box] = [tensor.to(device), None, [None] * len(self._optimizers), None]
                trim_heap(self.parameters[name].nbytes)
            for name in new:
                self._adopt(name, placement[name], values.pop(name), device, apart)
            self.unfilled -= set(new)
        self.shards = [shard for shards in self._shards.values() for shard in shards]
        self._watch()

    def park(self) -> None:
        """Give values to a model that no plan has placed yet, a run of whole parameters a rank. All ranks call it."""
        if self.unfilled:
            self.place([self._parked(self.unfilled, len(copy)) for copy in self._copies], device=_CPU)

    def regroup(self, copies: Copies, replica: Group) -> None:
        """Lay the model out for other replicas, whole on each rank if it was, and else parked. All ranks call it."""
        has_idle = sum(map(len, copies)) < self._group.size
        filled = self.parameters.keys() - self.unfilled
        before = tuple(sorted(itertools.chain(*self._copies)))
        self._widen()
        whole = all(list(self.placement[name].values()) == [before] for name in filled)

        @functools.cache
        def inside(size: int) -> dict[str, Places]:
            everywhere = {name: places for name, places in self.everywhere(size).items() if name in filled}
            # Filling may need every rank, and the idle ones won't be there later.
            return (everywhere if whole else self._parked(filled, size)) | self._parked(
                self.unfilled if has_idle else (), size
            )

        placements = [inside(len(copy)) for copy in copies]
        if not whole or has_idle or len(before) < self._group.size:
            device = next(iter(self.parameters.values())).device if whole else _CPU
            self.place(_in_fleet(placements, copies), device=device)
        self._copies = copies
        self._replica = replica
        self.placement = dict(self._own(placements, copies))
        self._watch()

    @contextlib.contextmanager
    def with_idle_ranks(self) -> Iterator[Group]:
        """Gives this rank's replica, or if any rank is idle the whole fleet, which placements then speak of."""
        with contextlib.ExitStack() as undo:
            for name in ("_copies", "_replica", "placement") if self._has_idle else ():
                undo.callback(setattr, self, name, getattr(self, name))
            if self._has_idle:
                self._widen()
            yield self._replica

    def whole(self, name: str, ranks: Sequence[int]) -> Tensor | None:
        """A parameter of this replica on some of its ranks, and None on the others. All of them call it alike."""
        parameter = self.parameters[name]
        box = whole_box(self.parameters[name].shape)
        spread = Distribution(tuple(parameter.shape), parameter.dtype, dict(self.placement[name]))
        held = {shard.box: shard.tensor.detach() for shard in self._shards[name]}
        return move(self._replica, spread, held, {box: tuple(ranks)}).get(box)

    @contextlib.contextmanager
    def moving_gradients(self) -> Iterator[None]:
        """Within this, gradients go along with their shards."""
        self._moves_gradients = True
        try:
            yield
        finally:
            self._moves_gradients = False

    @property
    def is_split(self) -> bool:
        """Whether any rank lacks some of the model. A replica of one rank has all of it."""
        return self._is_pointed or self._has_idle or self._is_split_elsewhere

    def may_hand_back(self, free_bytes: int) -> bool:
        """Whether the model came whole, and this rank's host has room for it."""
        trained = self.trained_names()
        needed_bytes = sum(p.nbytes * (3 if name in trained else 1) for name, p in self.parameters.items())
        return not self._source.names and needed_bytes < free_bytes

    def hand_back(self, free_bytes: int) -> None:
        """Make a split model whole again on every rank's CPU, if all may."""
        if all(self._group.exchange("the end", self.may_hand_back(free_bytes))):
            self.gather(self.parameters)
            move_model(self._model, _CPU)

    def gather(self, names: Collection[str]) -> None:
        """Make these parameters whole on every rank's CPU, before the trainer closes."""
        if self._has_idle:
            self._widen()
        wholes = [self.everywhere(len(copy)) for copy in self._copies]
        self.place([{name: whole[name] for name in whole if name in names} for whole in wholes], device=_CPU)

    def release(self) -> None:
        if self._load_hook and not self._is_pointed:
            self._load_hook.remove()
        if not self.lacking:
            quantized.conceal(self._model)

    @property
    def _has_idle(self) -> bool:
        return sum(map(len, self._copies)) < self._group.size

    def _widen(self) -> None:
        """Speak of all ranks as one replica. Nothing moves."""
        placement = dict(self._in_fleet)
        if self._has_idle:  # Which have not seen where the layout put things.
            listed = {name: list(places.items()) for name, places in placement.items()}
            listed = self._group.exchange("the placement", listed)[self._copies[0][0]]
            placement = {
                name: {tuple(map(tuple, box)): tuple(ranks) for box, ranks in places} for name, places in listed.items()
            }
        self._copies = [range(self._group.size)]
        self._replica = self._group
        self.placement = placement
        self._in_fleet = dict(placement)

    def _own(self, placements: Sequence[Placement], copies: Copies) -> Placement:
        """That of this rank's replica. An idle rank takes the first."""
        return next(
            (each for each, copy in zip(placements, copies, strict=True) if self._group.rank in copy), placements[0]
        )

    def _parked(self, names: Collection[str], ranks: int) -> dict[str, Places]:
        sizes = {name: p.nbytes for name, p in self.parameters.items() if name in names}
        starts = itertools.accumulate(sizes.values(), initial=0)
        total = sum(sizes.values()) + 1
        return {
            name: {whole_box(self.parameters[name].shape): (start * ranks // total,)}
            for name, start in zip(sizes, starts, strict=False)
        }

    def _belongings(self, shard: Shard) -> list[Any]:
        average = self._average.tensors.get((shard.name, shard.box)) if self._average else None
        gradient = None
        if self._moves_gradients and shard.tensor.requires_grad and shard.tensor.grad is not None:
            gradient = shard.tensor.grad.to_dense()
        return [shard.tensor.detach(), average, self._binding.states(shard.tensor), gradient]

    def _is_placed(self, name: str, places: Places, device: torch.device, apart: bool) -> bool:
        if places != self.placement[name]:
            return False
        own = self.parameters[name]
        return own.device == device and all(
            shard.tensor.device == device and (shard.tensor is own) == (not apart and shard.label == name)
            for shard in self._shards[name]
        )

    def _adopt(self, name: str, places: Places, arrived: Mapping[Box, Any], device: torch.device, apart: bool) -> None:
        parameter = self.parameters[name]
        for shard in self._shards[name]:
            self._binding.take_states(shard.tensor)
            # On its way to the rank's device, a weight parts from its aliases in plain PyTorch too.
            if parameter.requires_grad and shard.tensor.device == self._group.device and not shard.tensor.is_sparse:
                self._vacated[shard.tensor.untyped_storage()] = name
            if self._average:
                self._average.tensors.pop((name, shard.box), None)
        parameter.grad = None
        parameter.data = placeholder(parameter.shape, parameter.dtype, self._group.device)
        self.placement[name] = dict(places)
        self._shards[name] = []
        for box, (values, average, states, gradient) in arrived.items():
            tensor = parameter
            if apart or box != whole_box(parameter.shape):
                tensor = nn.Parameter(values.to(device).contiguous(), parameter.requires_grad)
            elif values.stride() == self._strides[name]:
                parameter.data = values.to(device)
            else:
                parameter.data = values.new_empty_strided(values.shape, self._strides[name], device=device).copy_(
                    values
                )
            self._shards[name].append(self._shard(name, box, tensor))
            self._binding.give_states(name, tensor, states)
            tensor.grad = None if gradient is None else gradient.to(device)
            if self._average and average is not None:
                self._average.tensors[name, box] = average.to(device)

    def _shard(self, name: str, box: Box, tensor: Tensor) -> Shard:
        return Shard(name, tuple(self.parameters[name].shape), box, self._in_fleet[name][box], tensor)

    def _watch(self) -> None:
        """Point the optimizers at this rank's shards, if any rank lacks some of the model."""
        own = {id(shard.tensor) for shard in self.shards}
        self.lacking = {name: parameter for name, parameter in self.parameters.items() if id(parameter) not in own}
        is_split = bool(self.lacking) or self.placement != self.everywhere()
        if is_split or self._is_pointed:
            self._binding.point(self._shards, for_good=not is_split)
        self._is_pointed = is_split
        holders = (ranks for places in self._in_fleet.values() for ranks in places.values())
        self._is_split_elsewhere = any(len(ranks) < self._group.size for ranks in holders)
        if is_split and self._load_hook is None:
            self._load_hook = self._model.register_load_state_dict_pre_hook(require_present)


def _in_fleet(placements: Sequence[Placement], copies: Copies) -> dict[str, Places]:
    """Replicas may hold a box on different ranks, but all cut a parameter into the same boxes."""
    pairs = list(zip(placements, copies, strict=True))
    return {
        name: {box: tuple(sorted(copy[rank] for each, copy in pairs for rank in each[name][box])) for box in places}
        for name, places in placements[0].items()
    }
