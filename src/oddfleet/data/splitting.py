"""`Splitting`: how far the batches of one loss may be split, so that the result stays that of one process.

    COUNTS   Everything is split. The loss is a sum of terms, and each part is weighted by its count of them.
    TOTALS   Everything is split, and some sums in the loss are taken over the whole batch before it goes on.
    CALLS    Every rank runs the loss on the whole batch, and only its calls of the model are split.
    WHOLE    One rank, or one microbatch, takes the batch.

`profiler/split_check.py` finds the first of these that is safe.
"""

import enum
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet.config.profile import BufferRule
from oddfleet.data.batch import Collation


class Level(enum.IntEnum):
    COUNTS = 0
    TOTALS = 1
    CALLS = 2
    WHOLE = 3


Site = tuple[int, int]
"""A sum or a mean over samples: the expression that takes it, and how many times that has run in this pass."""
SAMPLES: Site = (0, 0)
"""Stands for all terms whose count is the number of samples."""
CallForm = tuple[tuple[str, ...], tuple[str, ...]]
"""The paths of a call's arguments that are cut, and of the other tensors among them."""


@dataclass(frozen=True, eq=False)
class SideEffects:
    """What a loss touches beside the model's buffers and gradients."""

    written: Sequence[Tensor] = ()
    """Parameters, and tensors outside the model."""
    trained: Sequence[Tensor] = ()
    """Tensors outside the model that get a gradient."""
    generators: Sequence[torch.Generator] = ()
    holders: Sequence[object] = ()
    """Those whose attributes it sets: modules, inside the model or not, and the loss itself."""
    counters: Sequence[tuple[object, str]] = ()
    """Attributes that hold a number, which every call changes."""

    def saved(self) -> Callable[[], None]:
        """Gives a function that puts the written tensors, the generators and the counters back as they are now."""
        values = [tensor.detach().clone() for tensor in self.written]
        states = [generator.get_state() for generator in self.generators]
        numbers = self.numbers()

        def restore() -> None:
            for tensor, value in zip(self.written, values, strict=True):
                tensor.data.copy_(value)
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)
            self.set_numbers(numbers)

        return restore

    def outline(self) -> list[Any]:
        shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (self.written, self.trained)]
        return [*shapes, [name for _, name in self.counters]]

    def numbers(self) -> list[float]:
        return [vars(holder)[name] for holder, name in self.counters]

    def set_numbers(self, numbers: Sequence[float]) -> None:
        for (holder, name), number in zip(self.counters, numbers, strict=True):
            vars(holder)[name] = number


@dataclass(frozen=True, eq=False)
class Splitting:
    """Each rank has its own, since sites and modules mean nothing to another. The ranks agree on the `outline`."""

    level: Level = Level.COUNTS
    reason: str = ""
    """Why it is no finer."""
    collation: Collation = "own"
    counts: Mapping[Site, float] = field(default_factory=dict)
    """The count of each term, for each unit of a part's weight. The first is the weight, if the loss returns none."""
    sums: frozenset[Site] = frozenset()
    """Terms that no count divides, so that the parts' must add up."""
    is_sum: bool = False
    """Whether the loss has only such terms."""
    totals: Sequence[Site] = ()
    calls: Mapping[nn.Module, frozenset[CallForm]] = field(default_factory=dict)
    buffer_rules: Mapping[str, BufferRule] = field(default_factory=dict)
    """Of the buffers that a pass changes, BatchNorm's aside."""
    effects: SideEffects = field(default_factory=SideEffects)
    draws: bool = False
    """Whether the loss draws random numbers."""
    takes_statistics: bool = False
    """Whether BatchNorm or a router does, of all samples in a pass."""
    tolerance: float = 0
    """By how much of itself the loss may differ through rounding."""
    needs_true_scale: bool = False
    """Whether a hook in backward would notice if the loss were scaled."""
    is_proven: bool = True
    """If not, only values have been compared, and that is done again now and then."""
    is_watched: bool = True
    """A compiled function can't be."""

    def outline(self) -> list[Any]:
        """What must be alike on all ranks."""
        return [
            [int(self.level), self.collation, len(self.sums), len(self.totals), self.is_sum],
            [f"{ratio:.6g}" for ratio in self.counts.values()],
            [[type(module).__name__, sorted(forms)] for module, forms in self.calls.items()],
            self.effects.outline(),
        ]

    def covers(self, other: "Splitting") -> bool:
        """Whether a pass that was split in this way is also right by the other."""
        sites, other_sites = ((list(each.counts), each.sums, each.totals, each.calls) for each in (self, other))
        return (
            (sites, self.outline()) == (other_sites, other.outline())
            and set(other.effects.trained) <= set(self.effects.trained)
            and other.buffer_rules.items() <= self.buffer_rules.items()
        )


class Attributes:
    """Those of some objects at one moment, with the entries of a module's lists and dicts."""

    def __init__(self, holders: Iterable[object]) -> None:
        self._saved: list[tuple[object, Any, list[Any]]] = []
        for holder in holders:
            attributes = getattr(holder, "__dict__", None)
            inside = vars(holder).values() if isinstance(holder, nn.Module) else ()
            for container in (attributes, *inside):
                if type(container) in (dict, list, set, OrderedDict, defaultdict):
                    self._saved.append((holder, container, _entries(container)))

    def changed_holders(self) -> list[object]:
        return list({id(holder): holder for holder, _, _ in self._changed()}.values())

    def restore(self) -> None:
        for _, container, entries in self._changed():
            container.clear()
            if isinstance(container, list):
                container.extend(entries)
            else:
                container.update(
                    zip(entries[::2], entries[1::2], strict=True) if isinstance(container, dict) else entries
                )

    def _changed(self) -> list[tuple[object, Any, list[Any]]]:
        return [saved for saved in self._saved if list(map(id, _entries(saved[1]))) != list(map(id, saved[2]))]


def _entries(container: Any) -> list[Any]:
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)
