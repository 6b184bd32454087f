"""`Symbol`: the tensor without data that the user's code holds while it is captured."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from oddfleet import torch_compat
from oddfleet.capture.graph import Value
from oddfleet.torch_compat import tree_map_only

NO_ADDRESS = "it hands a tensor's address to a kernel from outside torch, such as Triton's"


class Maker(Protocol):
    def contents(self, value: Value) -> Tensor:
        """The real tensor, on the CPU. It raises for one that depends on a parameter."""

    def hook(self, value: Value, hook: Callable[[Tensor], Any]) -> None: ...


class Symbol(Tensor):
    value: Value
    maker: Maker
    __torch_function__ = torch_compat.no_torch_function()

    @staticmethod
    def of(value: Value, maker: Maker) -> "Symbol":
        shape, strides, dtype, device, _ = value.kind
        symbol: Symbol = torch_compat.without_data(Symbol, shape, strides, dtype, device)
        symbol.value, symbol.maker = value, maker
        return symbol

    def real_tensor(self) -> Tensor:
        return self.maker.contents(self.value).to(self.value.kind.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """After its capture. The model may have kept it, as a cached mask or table."""
        args, kwargs = tree_map_only(Symbol, Symbol.real_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def requires_grad(self) -> bool:
        return self.value.requires_grad

    @requires_grad.setter
    def requires_grad(self, _: bool) -> None:
        """A graph's gradients reach all parameters anyway, and the loss can't take others."""

    def requires_grad_(self, mode: bool = True) -> "Symbol":
        return self

    def retain_grad(self) -> None:
        return

    def register_hook(self, hook: Callable[[Tensor], Any]) -> Any:
        self.maker.hook(self.value, hook)

    def data_ptr(self) -> int:
        raise RuntimeError(NO_ADDRESS)

    const_data_ptr = data_ptr

    def tolist(self) -> Any:
        return self.maker.contents(self.value).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        real = self.maker.contents(self.value)
        with torch_compat.without_dispatch_modes():
            return real.numpy(force=True)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(..., size={self.value.shape}, dtype={self.value.dtype})"
