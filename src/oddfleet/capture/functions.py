"""Showing autograd functions to a tracer. A graph of their forwards' operators would have other gradients.

`Function.apply` can't be replaced: users keep references to it, and since torch 2.14 it is all C++. But each call makes
a context in Python and then looks up `forward`. So a new context puts a stand-in there, for that one call.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function
from torch.utils import checkpoint

from oddfleet import torch_compat
from oddfleet.capture.symbol import Symbol
from oddfleet.capture.tracer import Tracer
from oddfleet.spec.errors import NoGraph


class _Probe(Function):
    """Its stand-in answers True."""

    @staticmethod
    def forward(_: Any) -> bool:
        return False


_is_seen: Callable[[], bool] = _Probe.apply


@contextlib.contextmanager
def showing_functions(tracer: Tracer) -> Iterator[None]:
    """The tracer must be on."""
    replaced = contextlib.ExitStack()

    def begin(context: Any) -> None:
        if tracer not in torch_compat.dispatch_modes():  # Another thread, or the tracer trying something out.
            return
        cls, grad_enabled = torch_compat.function_class(context), torch.is_grad_enabled()

        def stand_in(*args: Any) -> Any:
            replaced.close()
            with torch.set_grad_enabled(grad_enabled):
                return _forward(tracer, cls, context, args)

        replaced.enter_context(_replacing(cls, "forward", staticmethod(stand_in)))

    with _replacing(BackwardCFunction, "__init__", begin), replaced:
        if not _is_seen():
            raise NoGraph(
                f"No loss can be captured as a graph under torch {torch.__version__}, which hides its autograd "
                "functions from this version of oddfleet. Upgrade oddfleet, or use the layout data or sharded."
            )
        yield


def _forward(tracer: Tracer, cls: Any, context: Any, args: tuple[Any, ...]) -> Any:
    if cls is _Probe:
        return True
    inputs = args[1:] if args and args[0] is context else args  # One with `setup_context` isn't given the context.
    if cls is checkpoint.CheckpointFunction:
        result = _checkpointed(tracer, inputs[0], inputs[2:])
    elif cls.__module__ == checkpoint.__name__:
        return cls.forward(*args)
    else:  # An `apply` of the class's own has had its turn already.
        result = tracer.function(super(Function, cls).apply, inputs, lambda: cls.forward(*args))
    # Or autograd would tie the symbols to the real parameters among the inputs.
    context.mark_non_differentiable(*(x for x in _each(result) if isinstance(x, Tensor)))
    return result


def _checkpointed(tracer: Tracer, function: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    outer, tracer.reentrant = tracer.reentrant, tracer.reentrant or object()
    try:
        result = function(*inputs)
    finally:
        tracer.reentrant = outer
    # New symbols, since `apply` would detach a result that is one of its inputs.
    symbols = tuple(Symbol.of(tracer.value_of(x), tracer) if isinstance(x, Tensor) else x for x in _each(result))
    return symbols if isinstance(result, tuple) else symbols[0]


def _each(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@contextlib.contextmanager
def _replacing(cls: type, name: str, value: Any) -> Iterator[None]:
    own = vars(cls).get(name)
    setattr(cls, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)
