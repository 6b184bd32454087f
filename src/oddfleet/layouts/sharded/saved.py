"""Keeping autograd from holding on to gathered weights.

Forward saves weights for backward, often as views, or as autocast's copies. In place of such a tensor, autograd gets a
note of where it lies in which parameter, and backward fetches that again. No memory is ever taken from a tensor that
someone holds, so a weight that escapes in some other way costs memory, and never a wrong result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from oddfleet import torch_compat
from oddfleet.pieces.guard import Absent
from oddfleet.rows.modes import uncompiled
from oddfleet.torch_compat import TorchDispatchMode


@dataclass(frozen=True)
class _Origin:
    name: str
    tensor: Tensor
    """Held, so that no other tensor gets its address."""
    is_dropped: bool
    is_cast: bool


class SavedWeights:
    def __init__(self, whole: Callable[[str], Tensor]) -> None:
        self._whole = whole
        self._origins: dict[int, _Origin] = {}

    def add(self, name: str, tensor: Tensor, *, is_dropped: bool, is_cast: bool = False) -> None:
        """A parameter's whole value. Unless it `is_dropped` before backward, autograd may hold it."""
        self._origins[tensor.untyped_storage().data_ptr()] = _Origin(name, tensor, is_dropped, is_cast)

    def forget(self, names: set[str]) -> None:
        self._origins = {address: origin for address, origin in self._origins.items() if origin.name not in names}

    def hooks(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, _unpack)

    def following_casts(self) -> TorchDispatchMode:
        return _Casts(self)

    def origin(self, tensor: Tensor) -> _Origin | None:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
        return self._origins.get(tensor.untyped_storage().data_ptr()) if is_plain else None

    @uncompiled
    def _pack(self, tensor: Tensor) -> Any:
        if isinstance(tensor, Absent):
            tensor = tensor.present()
        if (origin := self.origin(tensor)) is None:
            return tensor.detach(), torch_compat.version(tensor)
        if not origin.is_dropped or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().detach
        name, cast, dtype = origin.name, origin.tensor.dtype, tensor.dtype
        view = tensor.storage_offset(), tensor.shape, tensor.stride()

        def fetch() -> Tensor:
            whole = self._whole(name).detach().to(cast)
            return whole.new_empty(0, dtype=dtype).set_(whole.untyped_storage(), *view)

        return fetch


@uncompiled
def _unpack(packed: Any) -> Tensor:
    tensor, version = (packed(), None) if callable(packed) else packed
    if version is not None and torch_compat.version(tensor) != version:  # Autograd leaves this check to the hooks.
        raise RuntimeError(
            f"A tensor of shape {tuple(tensor.shape)} that backward needs has been modified by an inplace operation."
        )
    result: Tensor = tensor
    return result


class _Casts(TorchDispatchMode):
    def __init__(self, saved: SavedWeights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved = saved

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch_compat.to_copy().default and (origin := self._saved.origin(args[0])):
            source, whole = args[0], origin.tensor
            is_all = not origin.is_cast and (source.numel(), source.dtype) == (whole.numel(), whole.dtype)
            if is_all and (result.stride(), result.device) == (source.stride(), source.device):
                self._saved.add(origin.name, result, is_dropped=origin.is_dropped, is_cast=True)
        return result
