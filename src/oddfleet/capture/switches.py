"""What is switched in torch while a tracer is on, so that it sees all that matters and nothing twice."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from oddfleet import torch_compat
from oddfleet.capture.functions import showing_functions
from oddfleet.capture.tracer import Tracer


@contextlib.contextmanager
def tracing(tracer: Tracer, model: nn.Module, autocast_device: torch.device | None) -> Iterator[None]:
    names = {module: name for name, module in model.named_modules()}
    exporting: list[bool] = []

    def enter(module: nn.Module, _: Any) -> None:
        tracer.modules.append(names.get(module, tracer.modules[-1]))
        # transformers' layers leave out their Triton kernels only for an export. Its whole models would then build
        # attention masks that they can do without, so to them it is none.
        is_a_layer = type(module).__module__.startswith("transformers") and not hasattr(module, "save_pretrained")
        exporting.append(torch_compat.pretend_exporting(is_a_layer))

    def leave(*_: Any) -> None:
        tracer.modules.pop()
        torch_compat.pretend_exporting(exporting.pop())

    with contextlib.ExitStack() as stack:
        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(enter))
        stack.enter_context(nn.modules.module.register_module_forward_hook(leave, always_call=True))
        # Libraries then leave out their looks at the data, and torch.compile and fused inference step aside.
        stack.callback(torch_compat.pretend_compiling, torch_compat.pretend_compiling(True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if autocast_device is not None:
            stack.enter_context(_NoteAutocast(tracer, autocast_device.type))
        stack.enter_context(torch_compat.beneath_autograd())
        stack.enter_context(tracer)
        stack.enter_context(showing_functions(tracer))
        yield


class _NoteAutocast(TorchFunctionMode):
    """Its casts differ between devices, so a node only notes whether it was on, and each device makes its own."""

    def __init__(self, tracer: Tracer, device_type: str) -> None:
        super().__init__()
        self._tracer, self._device_type = tracer, device_type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        enabled = torch.is_autocast_enabled(self._device_type)
        self._tracer.autocast = torch.get_autocast_dtype(self._device_type) if enabled else None
        with torch_compat.without_autocast():
            return func(*args, **(kwargs or {}))
