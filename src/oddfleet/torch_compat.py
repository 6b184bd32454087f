"""Every private name of torch that oddfleet uses. Any of them may change in a new release, and then only this changes.

Classes are imported here. All else is looked up when it is used, so that a missing name breaks only its own feature.
"""

import contextlib
import functools
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.nn.modules.dropout import _DropoutNd as Dropout
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

__all__ = [
    "BatchNorm",
    "Convolution",
    "DataDependentOutputException",
    "Dropout",
    "DynamicOutputShapeException",
    "FakeTensorMode",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
]

Context = contextlib.AbstractContextManager[Any]
_FUNCTIONS = {
    "after_backward": "torch.autograd.Variable._execution_engine.queue_callback",
    "all_gather_options": "torch._C._distributed_c10d.AllgatherOptions",
    "autograd_nodes_so_far": "torch.autograd._get_sequence_nr",
    "beneath_autograd": "torch._C._AutoDispatchBelowADInplaceOrView",
    "dispatch_modes": "torch.utils._python_dispatch._get_current_dispatch_mode_stack",
    "foreach_copy_": "torch._foreach_copy_",
    "foreach_lerp_": "torch._foreach_lerp_",
    "foreach_mul_": "torch._foreach_mul_",
    "profiler_is_running": "torch._C._autograd._profiler_enabled",
    "set_grad_enabled": "torch._C._set_grad_enabled",
    "storage_users": "torch._C._storage_Use_Count",
    "swap_contents": "torch._C._swap_tensor_impl",
    "without_autocast": "torch._C._DisableAutocast",
    "without_dispatch": "torch._C._DisableTorchDispatch",
    "without_dispatch_modes": "torch.utils._python_dispatch._disable_current_modes",
    "without_subclasses": "torch._C.DisableTorchFunctionSubclass",
    "without_torch_function": "torch._C.DisableTorchFunction",
}


def __getattr__(name: str) -> Any:
    """Those functions under their names here."""
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    globals()[name] = pkgutil.resolve_name(_FUNCTIONS[name])
    return globals()[name]


class BareDispatchMode(TorchDispatchMode):
    """For use while Dynamo is off. torch's wrapper that keeps Dynamo out would double the time of an operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_alias(tensor: Tensor) -> bool:
    """Whether another tensor, such as its `.data`, has the same memory."""
    return bool(__getattr__("storage_users")(tensor.untyped_storage()._cdata) > 2)  # Itself, and that wrapper.


# Modules
COMPILED_CHILD = "_orig_mod"
"""Under this name torch.compile's wrapper holds the module."""


def uncompiled_module(module: nn.Module) -> nn.Module:
    return getattr(module, COMPILED_CHILD, module)


COMPILED_CALL = "_compiled_call_impl"
"""What `module.compile()` puts in place of the module's call, hooks and all."""


def is_compiled_frame(frame: FrameType) -> bool:
    """Whether it is that of torch.compile's wrapper around a function."""
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


@functools.cache
def _global_step_hooks() -> list[dict[int, Callable[..., Any]]]:
    names = ("torch.optim.optimizer._global_optimizer_pre_hooks", "torch.optim.optimizer._global_optimizer_post_hooks")
    return list(map(pkgutil.resolve_name, names))


def step_hooks(optimizer: Any) -> list[dict[int, Callable[..., Any]]]:
    """The dicts of those that run before and after an optimizer's step, the global ones too."""
    own = [vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post")]
    return [hooks for hooks in (*own, *_global_step_hooks()) if hooks]


# Tensors and autograd


def version(tensor: Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> tuple[Any, Any]:
    """The dicts of those that may replace its gradient, and of those that run once it is stored. Either may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


@contextlib.contextmanager
def without_gradient_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    taken = [(hooks, dict(hooks)) for tensor in tensors for hooks in gradient_hooks(tensor) if hooks]
    for hooks, _ in taken:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in taken:
            hooks.update(entries)


def generator_id(generator: Any) -> int:
    """An operator gets another object for the same generator each time."""
    return int(generator._cdata)


def pass_as_parameter(tensor: Tensor) -> None:
    """Make `isinstance(tensor, nn.Parameter)` true."""
    vars(tensor)["_is_param"] = True


def sparse_values(tensor: Tensor) -> Tensor:
    """Also of one that isn't coalesced."""
    return tensor._values()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether the forward of one is running, as under a reentrant checkpoint. Or else, inference mode is on."""
    return not torch._C._is_fwd_grad_enabled()


def saved_by(node: Any) -> Iterator[Any]:
    """What a node of autograd keeps for backward, not unpacked, since that would recompute a checkpoint."""
    for name in dir(node):
        saved = getattr(node, name) if name.startswith("_raw_saved_") else ()
        for entry in saved if isinstance(saved, tuple) else (saved,):
            yield getattr(entry, "data", None)


def saved_tensors_hooks_in_force() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def function_class(context: Any) -> Any:
    """The autograd function to which a `ctx` belongs."""
    return context._forward_cls


def foreach_norm(tensors: list[Tensor], dtype: torch.dtype | None) -> tuple[Tensor, ...]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


# Operators and dispatch


def is_operator(function: object) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def schema(operator: Any) -> Any:
    return operator._schema


def overload_name(operator: Any) -> str:
    return str(operator._overloadname)


def to_copy() -> Any:
    return torch.ops.aten._to_copy


def flop_counter() -> FlopCounterMode:
    """torch's, with the products that it doesn't know: fused experts, 4-bit layers and the CPU's attention."""

    def product(left: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
        return 2 * math.prod(left) * out_shape[-1]

    def attention(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
        return 4 * math.prod(query) * key[-2]

    formulas = {
        torch.ops.aten._grouped_mm: product,
        getattr(torch.ops.transformers, "grouped_mm_fallback", None): product,
        getattr(torch.ops.bitsandbytes, "gemm_4bit", None): product,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
    }
    return FlopCounterMode(display=False, custom_mapping={op: formula for op, formula in formulas.items() if op})


GROUPED_MM_NAMES = ((torch, "_grouped_mm"), (nn.functional, "grouped_mm"))


@contextlib.contextmanager
def without_function_mode(mode: object) -> Iterator[None]:
    """Take a `TorchFunctionMode` off for a while, unless another lies on top of it."""
    depth = torch._C._len_torch_function_stack()
    is_on_top = depth and torch._C._get_function_stack_at(depth - 1) is mode
    if is_on_top:
        torch._C._pop_torch_function_stack()
    try:
        yield
    finally:
        if is_on_top:
            torch._C._push_on_torch_function_stack(mode)


def with_torch_function() -> contextlib.AbstractContextManager[object]:
    """Undoes `without_torch_function` for a while."""
    return torch._C._EnableTorchFunction()  # type: ignore[attr-defined, no-any-return, unused-ignore]


def no_torch_function() -> Any:
    """The value of `__torch_function__` for a subclass that has none."""
    return torch._C._disabled_torch_function_impl


def without_data(cls: type[Tensor], shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
    # Its address would be 0, and a Triton or C++ kernel that was given that would destroy the CUDA context.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def dispatch_keys() -> tuple[Any, Any]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def with_dispatch_keys(keys: tuple[Any, Any]) -> Context:
    return torch._C._ForceDispatchKeyGuard(*keys)


# The compiler and the profiler


def import_dynamo() -> None:
    """Every optimizer does so at its first step, which takes a second."""
    import_module("torch._dynamo")


def pretend_compiling(flag: bool) -> bool:
    """Set what `torch.compiler.is_compiling` answers. Returns what it did before."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = flag
    return before


def pretend_exporting(flag: bool) -> bool:
    """The same for `torch.compiler.is_exporting`."""
    before = torch.compiler._is_exporting_flag
    torch.compiler._is_exporting_flag = flag
    return before


# Devices and backends


def cpu_has_avx512_bf16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())


def mkldnn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def gloo_options(address: str, timeout: timedelta, threads: int) -> Any:
    """Each thread runs one collective at a time."""
    gloo = torch.distributed.ProcessGroupGloo
    options = gloo._Options()  # type: ignore[attr-defined]
    options._devices = [gloo.create_device(hostname=address)]
    options._timeout = timeout
    options._threads = threads
    return options


def nccl_options(timeout: timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


@contextlib.contextmanager
def nccl_group(backend: Any) -> Iterator[None]:
    """NCCL runs the calls inside as one."""
    backend._group_start()
    try:
        yield
    finally:
        backend._group_end()


def fsdp_parameter_group() -> type:
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    return FSDPParamGroup


def skip_warm_up(stage: Any) -> None:
    """Of a `PipelineStage`, which only NCCL needs. In torch 2.11's, a rank sends to itself."""
    stage._get_init_p2p_neighbors_ops = list
