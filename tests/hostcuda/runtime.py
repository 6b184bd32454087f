"""`torch.cuda` for the stand-in. `torch.mps` needs next to nothing, as a CPU build has all of its bindings."""

import contextlib
import ctypes
import os
import time
import warnings
from types import SimpleNamespace

import torch

_CYCLES_PER_SECOND = 2e9
library = None
"""The functions at the end of device.cpp."""


def setting(name, index, otherwise):
    """An entry of a list such as "8.9,6.1", or its last."""
    entries = os.environ.get(name, otherwise).split(",")
    return entries[min(index, len(entries) - 1)]


def host_syncs():
    """How often the host has waited for the stream."""
    return int(library.hostcuda_syncs())


def stream_end():
    """When all that is queued now will be done, on the monotonic clock."""
    return max(time.monotonic(), library.hostcuda_busy_until())


def sleep_until(moment):
    time.sleep(max(0, moment - time.monotonic()))


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._times, self._moment = enable_timing, None

    def record(self, stream=None):
        self._moment = stream_end()

    def query(self):
        if self._moment is not None and time.monotonic() < self._moment:
            return False
        library.hostcuda_finish_copies()
        return True

    def synchronize(self):
        while not self.query():
            sleep_until(self._moment)

    def elapsed_time(self, end):
        if not (self._times and end._times):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._moment is None or end._moment is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._moment - self._moment)


class Stream:
    def synchronize(self):
        library.hostcuda_synchronize()

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return library.hostcuda_get_device() if index is None else index


def _count():
    return int(os.environ.get("HOSTCUDA_GPUS", 4))


def _set_device(device):
    if not 0 <= _index(device) < _count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.hostcuda_set_device(_index(device))


class _OnDevice(contextlib.AbstractContextManager):
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        self._outer = _index()
        _set_device(self._device)

    def __exit__(self, *_):
        _set_device(self._outer)


def _properties(device=None):
    index = _index(device)
    major, minor = map(int, setting("HOSTCUDA_CC", index, "8.9").split("."))
    return SimpleNamespace(
        name=f"Stand-in GPU {major}.{minor}",
        uuid=f"GPU-{index}",
        total_memory=int(library.hostcuda_capacity(index)),
        major=major,
        minor=minor,
        multi_processor_count=1,
        memory_clock_rate=1,
        memory_bus_width=1,
    )


def _memory(device=None):
    total = _properties(device).total_memory
    return total - int(library.hostcuda_allocated(_index(device))), total


def _cuda_names():
    generator = torch.Generator("cuda:99")  # The default one.
    alike = [
        ("_lazy_init init empty_cache", lambda: None),
        ("is_available is_initialized", lambda: True),
        ("is_current_stream_capturing _is_in_bad_fork", lambda: False),
        ("memory_allocated memory_reserved", lambda device=None: int(library.hostcuda_allocated(_index(device)))),
        ("max_memory_allocated max_memory_reserved", lambda device=None: int(library.hostcuda_peak(_index(device)))),
        ("manual_seed manual_seed_all", generator.manual_seed),
    ]
    return {name: value for names, value in alike for name in names.split()} | {
        "_initialized": True,
        "device_count": _count,
        "device": _OnDevice,
        "set_device": _set_device,
        "current_device": _index,
        "get_device_properties": _properties,
        "get_arch_list": lambda: os.environ.get("HOSTCUDA_ARCHS", "sm_60,sm_70,sm_75,sm_80,sm_86,sm_90").split(","),
        "Event": Event,
        "current_stream": lambda device=None: Stream(),
        "synchronize": lambda device=None: library.hostcuda_synchronize(),
        "_sleep": lambda cycles: library.hostcuda_occupy(ctypes.c_double(cycles / _CYCLES_PER_SECOND)),
        "mem_get_info": _memory,
        "reset_peak_memory_stats": lambda device=None: library.hostcuda_reset_peak(_index(device)),
        "set_per_process_memory_fraction": lambda part, device=None: library.hostcuda_set_fraction(
            ctypes.c_double(part)
        ),
        "default_generators": (generator,) * 16,
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "set_rng_state": lambda state, device="cuda": generator.set_state(state),
    }


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, news, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * news.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _histogram(values, *arguments):
    """CUDA's takes integers too."""
    return torch.histc(values.cpu().double(), *arguments).to(values)


def _attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, dropout_p, is_causal, **options)[
        0
    ]


def install(loaded, kind):
    global library
    library = loaded
    for name in ("busy_until", "syncs", "capacity", "allocated", "peak"):
        getattr(library, f"hostcuda_{name}").restype = ctypes.c_double
    library.hostcuda_register()
    # For these, torch asks for a kernel that only the GPU has.
    library.kernels = torch.library.Library("aten", "IMPL")
    name, kernel = (
        ("scaled_dot_product_attention", _attention) if kind == "mps" else ("_thnn_fused_lstm_cell", _lstm_cell)
    )
    with warnings.catch_warnings(action="ignore"):
        for key in (kind.upper(), f"Autograd{kind.upper()}"):
            library.kernels.impl(name, kernel, key)
        if kind == "cuda":
            library.kernels.impl("histc", _histogram, "CUDA")
    if kind == "mps":
        torch._C._has_mps = True
    else:
        vars(torch.cuda).update(_cuda_names())
        torch._C._cuda_getCurrentRawStream = lambda device: 0  # bitsandbytes asks for it on import.
        torch.backends.cuda.is_built = lambda: True
        torch.backends.cudnn.enabled = False

    copy = torch.Tensor.__deepcopy__

    def deep_copy(tensor, memo):
        """A CPU build can't make a GPU's storage by itself."""
        if tensor.device.type != kind or type(tensor) is not torch.Tensor:
            return copy(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    torch.Tensor.__deepcopy__ = deep_copy
