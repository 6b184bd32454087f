"""Error feedback, around any reducer: compress M = g + e, and keep e = M − sent. Seide et al. 2014.

Whatever a step changes is staged, and counts only on `commit`. So one that is skipped or retried leaves no trace.
"""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from oddfleet.comm.coroutines import open_process_group
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.config.syncs import Custom, ReducerOptions
from oddfleet.data.trees import leaves, map_leaves
from oddfleet.sync.reducers.base import Reduced, Reducer, Reduction, as_matrix, compare_ranks, compressible
from oddfleet.sync.reducers.registry import make_reducer

_CHECKED_REDUCTIONS = 2  # Of a user's reducer. A check costs a message for each of its own.


class Feedback:
    def __init__(self, options: ReducerOptions, reducer: Reducer, group: Group, *, of_gradients: bool = False) -> None:
        defaults = options.gradient_defaults() if of_gradients else {}
        self.reducer = make_reducer(dataclasses.replace(options, **defaults)) if defaults else reducer
        self._group = group
        self._decay = options.error_decay
        self._on = reducer.error_feedback if options.error_feedback is None else options.error_feedback
        self._custom = isinstance(options, Custom)
        self._residuals: dict[str, Tensor] = {}
        self._state: dict[str, Any] = {}
        self._number = 0
        self._step: Reduction | None = None
        self._staged: dict[str, Tensor] = {}
        self._norms: dict[str, Tensor] = {}
        open_process_group(group)

    def takes(self, tensor: Tensor) -> bool:
        return compressible(tensor) and self.reducer.compresses(len(tensor), tensor[0].numel())

    def begin(self, seed: int, weight: float) -> None:
        self.discard()
        self._step = Reduction(self._group, seed, self._number, weight, copy.deepcopy(self._state), self._is_on_trial())

    async def reduce(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The estimate of each tensor's mean over the ranks, as a matrix. The tensors are used up."""
        assert self._step is not None
        matrices = {name: as_matrix(tensor) for name, tensor in tensors.items()}
        for name in matrices.keys() & self._residuals.keys():
            matrices[name].add_(self._residuals[name], alpha=self._decay)
        reduced = await self.reducer.reduce(dict(matrices), self._step)
        if self._custom:
            reduced = await self._vetted(reduced, matrices, self._step)
        means = {}
        for name, matrix in matrices.items():
            means[name], sent = reduced[name]
            size = torch.linalg.vector_norm(matrix)
            self._norms[name] = torch.stack([size, torch.linalg.vector_norm(matrix.sub_(sent))])
            if self._on:
                self._staged[name] = matrix
        return means

    def commit(self, unused: Collection[str] = ()) -> None:
        """The estimates of `unused` tensors were thrown away, so their residuals stay."""
        if self._step is not None:
            self._residuals |= {name: residual for name, residual in self._staged.items() if name not in unused}
            self._state = self._step.state
            self._number = self._number + 1
            self._staged = {}

    def discard(self) -> None:
        self._step = None
        self._staged = {}
        self._norms = {}

    def diagnostics(self, detailed: bool) -> dict[str, float]:
        """Of the latest reduction. The compression error is ‖M − sent‖ / ‖M‖ on this rank."""
        if self._step is None or not self._norms:
            return {}
        norms = dict(zip(self._norms, torch.stack(list(self._norms.values())).tolist(), strict=True))
        size, error = (math.hypot(*column) for column in zip(*norms.values(), strict=True))
        figures = {"compression_error": error / (size or 1), "residual_norm": error if self._on else 0.0}
        if detailed:
            figures |= {f"compression_error/{name}": error / (size or 1) for name, (size, error) in norms.items()}
        return figures | self._step.diagnostics

    def state_dict(self) -> dict[str, Any]:
        return {"residuals": self._residuals, "reducer": self._state, "number": self._number}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An empty one starts afresh."""
        state = on_device(state, self._group.device)
        self._residuals = state.get("residuals", {})
        self._state = state.get("reducer", {})
        self._number = state.get("number", 0)

    def _is_on_trial(self) -> bool:
        return self._custom and self._number < _CHECKED_REDUCTIONS

    async def _vetted(self, reduced: Any, matrices: Mapping[str, Tensor], step: Reduction) -> Reduced:
        """What a user's reducer gave, checked, and sharing no memory with anything that is edited from here on."""
        who = type(self.reducer).__name__
        pairs = {name: self._pair(reduced, name, matrix) for name, matrix in matrices.items()}
        inputs = {matrix.untyped_storage().data_ptr() for matrix in matrices.values()}
        kept = [leaf for _, leaf in leaves(step.state, "") if isinstance(leaf, Tensor) and not leaf.is_sparse]
        if any(leaf.untyped_storage().data_ptr() in inputs for leaf in kept):
            step.state.update(copy.deepcopy(step.state))
        for name, value in step.diagnostics.items():
            try:
                step.diagnostics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise Error(f"The diagnostic {name} of {who} is a {type(value).__name__}. Give one number.") from None
        if self._is_on_trial():
            size = math.hypot(*(float(torch.linalg.vector_norm(mean)) for mean, _ in pairs.values()))
            sizes = await compare_ranks(self._group, "the end of reduce", size)
            if max(sizes) - min(sizes) > 1e-3 * max(sizes):
                raise Error(
                    f"{who}.reduce gave the ranks different means, so their models would drift apart. Return "
                    "(mean, sent) in that order, and build the mean from collectives and step.shared_generator alone."
                )
        return pairs

    def _pair(self, reduced: Any, name: str, matrix: Tensor) -> tuple[Tensor, Tensor]:
        pair = reduced.get(name) if isinstance(reduced, Mapping) else None
        if not isinstance(pair, tuple) or [getattr(part, "shape", None) for part in pair] != [matrix.shape] * 2:
            raise Error(
                f"{type(self.reducer).__name__}.reduce gave no (mean, sent) of shape {tuple(matrix.shape)} for {name}. "
                "Return a dict with such a pair for each matrix."
            )
        return torch.empty_like(matrix).copy_(pair[0]), pair[1].to(matrix)


def on_device(state: Any, device: torch.device) -> Any:
    return map_leaves(lambda _, leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf, state)
