"""Splitting only the model's calls, for a loss that couples samples: Dice, mixup, pairs, in-batch negatives.

Every rank runs the loss on the whole batch. Each call of a module that treats rows apart computes this rank's rows, and
gathers the others' outputs. Rows that don't fit at once go through it in chunks that keep no activations, and each runs
again in backward, once its outputs have their gradient. That is gradient caching (Gao et al., 2021).
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.comm.group import Group
from oddfleet.config.errors import Replan, UnsafeSplit
from oddfleet.config.shares import cut, samples_of, split_samples
from oddfleet.data.batch import count_samples, cut_tree, entries_by_sample, has_rows, read_batch
from oddfleet.data.coupling import gather_samples
from oddfleet.data.fingerprint import alike, fingerprint
from oddfleet.data.modes import derive_seed, private_generators, with_forwards
from oddfleet.data.splitting import CallForm, Level
from oddfleet.data.trees import leaves, map_leaves
from oddfleet.layouts.activations import run_unit
from oddfleet.torch_compat import BareDispatchMode

_PLAIN = (Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))


class Call(NamedTuple):
    """The arguments of one call of a module."""

    tree: dict[Any, Any]
    """The positional ones by their numbers."""
    rows: int
    form: CallForm

    @staticmethod
    def of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call | None":
        """None if one of them may hold anything, as a cache of keys and values does."""
        tree: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
        found = dict(leaves(tree, ""))
        rows = count_samples(tree)
        if not rows or not all(isinstance(leaf, _PLAIN) for leaf in found.values()):
            return None
        by_rows = entries_by_sample(tree, "", rows)
        inside = {path for root, entries in by_rows.items() for path, _ in leaves(entries, root)}
        others = [path for path, leaf in found.items() if has_rows(leaf) and path not in inside]
        return Call(tree, rows, (tuple(by_rows), tuple(others)))

    def take(self, rows: range) -> dict[Any, Any]:
        taken: dict[Any, Any] = cut_tree(self.tree, "", self.form[0], rows)
        return taken


def called(forward: Callable[..., Any], tree: dict[Any, Any]) -> Any:
    named = {key: value for key, value in tree.items() if isinstance(key, str)}
    return forward(*(value for key, value in tree.items() if key not in named), **named)


def is_cache(leaf: object) -> bool:
    return type(leaf).__name__.endswith("Cache")


class SplitCalls:
    def __init__(
        self,
        calls: Mapping[nn.Module, frozenset[CallForm]],
        group: Group,
        split: Sequence[int],
        chunks: int,
        around: Callable[[nn.Module, bool], AbstractContextManager[object]],
        tolerance: float,
    ) -> None:
        """Rows are shared as `split` is. `around` makes a context for each chunk, and hears whether it is a dummy."""
        self._calls = calls
        self._group = group
        self._split = split
        self._chunks = chunks
        self._around = around
        self._tolerance = tolerance
        self._made = 0
        self._is_inside = False

    def installed(self) -> AbstractContextManager[None]:
        return with_forwards({module: functools.partial(self._call, module, module.forward) for module in self._calls})

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = None if self._is_inside else Call.of(args, kwargs)
        if call is None or call.form not in self._calls[module]:
            return forward(*args, **kwargs)
        self._made += 1
        own = samples_of(split_samples(call.rows, self._split), self._group.rank)
        chunks = [rows for rows in cut(own, self._chunks) if rows] or [range(1)]
        outputs = []
        for rows in chunks:
            seed = derive_seed(torch.initial_seed(), self._made, rows.start)
            unit = functools.partial(self._chunk, module, forward, call.take(rows), not own, seed)
            outputs.append(run_unit("keep" if self._chunks == 1 else "recompute", (), unit, self._device_mark()))
        self._require_same_rows(call)
        by_path = [dict(leaves(output, "")) for output in outputs]

        def joined(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return None if is_cache(leaf) else leaf
            mine = torch.cat([found[path] for found in by_path])[: len(own)]
            return gather_samples(self._group, mine) if self._group.size > 1 else mine

        return map_leaves(joined, outputs[0])

    def _chunk(
        self, module: nn.Module, forward: Callable[..., Any], tree: Any, is_dummy: bool, seed: int, _: Tensor
    ) -> Any:
        self._is_inside = True
        try:
            with private_generators(seed, self._group.device), self._around(module, is_dummy):
                return called(forward, tree)
        finally:
            self._is_inside = False

    def _device_mark(self) -> Tensor:
        """A checkpoint restores autocast for the device of its inputs."""
        return torch.empty(0, device=self._group.device)

    def _require_same_rows(self, call: Call) -> None:
        """The other ranks have just computed their rows of the same call."""
        marks = self._group.exchange("the rows of a call", fingerprint(self._group, read_batch(call.tree)))
        if not all(alike(marks[0], other, self._tolerance) for other in marks):
            raise Replan(UnsafeSplit(Level.WHOLE, "the loss gives the model other inputs on each rank"))


class DrawOnHost(BareDispatchMode):
    """Unlike devices draw other numbers from one seed, and all ranks must mix the batch alike."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if not name.startswith("rand") or name.endswith("_") or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        like = args[0] if args and isinstance(args[0], Tensor) else None
        device = kwargs.get("device") or (like.device if like is not None else "cpu")
        if like is not None:
            args = (torch.empty(like.shape, dtype=like.dtype, device="cpu"), *args[1:])
        return func(*args, **kwargs | {"device": torch.device("cpu")}).to(device)
