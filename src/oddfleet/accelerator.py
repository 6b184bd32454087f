"""All that differs between CUDA, Apple's MPS and the CPU. To torch, and so here, a ROCm GPU is a CUDA device.

|                     | CUDA                     | MPS                      | CPU           |
|---------------------|--------------------------|--------------------------|---------------|
| Runs a kernel       | after the host queues it | after the host queues it | at once       |
| Its time is read    | from events, later       | by waiting for it        | from the host |
| Its memory          | is its own               | is part of the host's    | is the host's |
| Has float64         | yes                      | no                       | yes           |
| Gloo takes a tensor | yes                      | no                       | yes           |
"""

import contextlib
import platform
import re
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.cuda.nccl
from torch import Tensor

from oddfleet import torch_compat
from oddfleet.config.errors import Error
from oddfleet.system.limits import Memory, host_memory

CPU = torch.device("cpu")
MPS = torch.device("mps", 0)

_AMPERE = 80  # The first compute capability with bf16 and with grouped products.
_OLDEST_UNDER_CUDA_13 = 75
# Only torch's own allocator raises OutOfMemoryError. The CPU's, MPS's and those of CUDA's libraries say it in words.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|Invalid buffer size|ALLOC(ATION)?_?FAILED", re.IGNORECASE
)


# Which devices there are


def visible_gpus() -> dict[str, str | None]:
    """Each CUDA device that torch sees, such as `cuda:0`, with the reason why it can't be used, or None."""
    return {f"cuda:{index}": _gpu_problem(index) for index in range(torch.cuda.device_count())}


def usable_gpus() -> list[str]:
    return [name for name, problem in visible_gpus().items() if problem is None]


def problem_with(name: str) -> str | None:
    """Why this machine can't compute on `cpu`, `mps` or `cuda:N`, and what to do. None if it can."""
    if name == "cpu":
        return None
    if name == "mps":
        if torch.backends.mps.is_available():
            return None
        return "torch sees no Apple GPU here. That takes a Mac with Apple silicon, and a Python built for it."
    gpus = visible_gpus()
    if name in gpus:
        return gpus[name]
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA or ROCm build, or name another device."
    return (
        f"torch sees {', '.join(gpus) or 'no GPU'} here. Name another device, or check the driver and "
        "CUDA_VISIBLE_DEVICES."
    )


def _gpu_problem(index: int) -> str | None:
    """Judged from the GPU's properties, since trying a kernel would take memory on a GPU that may be another rank's."""
    try:
        gpu = torch.cuda.get_device_properties(index)
        targets = torch.cuda.get_arch_list()
    except RuntimeError as error:
        return f"CUDA doesn't start: {str(error).splitlines()[0]} Update the driver, or install a torch that suits it."
    if torch.version.hip:
        architecture = gpu.gcnArchName.partition(":")[0]
        # A generic target, such as gfx11-generic, serves a whole family, whose members only the driver knows.
        has_kernels = any(target.partition(":")[0] == architecture or "generic" in target for target in targets)
        fix = "Install a ROCm build that lists it, or set HSA_OVERRIDE_GFX_VERSION to a close relative"
    else:
        capability = 10 * gpu.major + gpu.minor
        architecture = f"sm_{capability}"
        has_kernels = any(_runs_on(target, capability) for target in targets)
        build = "CUDA 12.6" if capability < _OLDEST_UNDER_CUDA_13 else "the newest CUDA"
        fix = f"Install torch's build for {build} on this machine"
    if has_kernels or not targets:
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {gpu.name} ({architecture}), only for "
        f"{', '.join(targets)}. {fix}, or leave that GPU out with --devices."
    )


def _runs_on(target: str, capability: int) -> bool:
    """Machine code (`sm_86`) runs on later GPUs of its generation, and PTX (`compute_86`) on all later ones."""
    kind, _, number = target.partition("_")
    built_for = int(number.rstrip("af"))
    return built_for <= capability and (kind == "compute" or built_for // 10 == capability // 10)


def use(name: str) -> torch.device:
    """Make `cpu`, `mps` or `cuda:N` this thread's device."""
    if problem := problem_with(name):
        raise Error(f"{name} can't be used: {problem}")
    device = MPS if name == "mps" else torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


# What a device is


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return model or platform.processor() or platform.machine()


def gpu_identity(device: torch.device) -> str:
    """Alike for all ranks that share a GPU, whatever they call it. Empty for a device in the host's memory."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def capability(device: torch.device) -> int:
    """A CUDA device's compute capability, such as 86. 0 for others."""
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def collective_library() -> str:
    """The NCCL of this build of torch, such as `NCCL 2.28.9`. It talks only to its very like."""
    try:
        version = ".".join(map(str, torch.cuda.nccl.version()))
    except AttributeError:  # A build without that binding is known to agree only with itself.
        version = f"of torch {torch.__version__}"
    return f"{'RCCL' if torch.version.hip else 'NCCL'} {version}"


def has_native_bf16(device: torch.device) -> bool:
    """Others emulate it, which is slower than float32."""
    if device.type == "cuda":
        return bool(torch.version.hip) or capability(device) >= _AMPERE
    if device.type == "mps":
        return True
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch_compat.cpu_has_avx512_bf16()
    return torch_compat.mkldnn_has_bf16()


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def float64_device(device: torch.device) -> torch.device:
    """Where to do that device's sums in float64."""
    return CPU if device.type == "mps" else device


def gloo_takes(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda")


def copied_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would wait for all that a GPU has queued, so it goes through pinned memory."""
    in_background = copies_in_background(device)
    if in_background and tensor.device == CPU and tensor.layout == torch.strided and not tensor.requires_grad:
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor) if type(tensor) is torch.Tensor else tensor
    return tensor.to(device, copy=True, non_blocking=in_background)


def is_idle(device: torch.device) -> bool:
    """Whether it has done all that was queued."""
    return device.type != "cuda" or torch.cuda.current_stream(device).query()


def copies_in_background(device: torch.device) -> bool:
    """Whether pinned memory and `non_blocking` copies are safe and of use."""
    return device.type == "cuda"


@contextlib.contextmanager
def posing_as(least_capability: int) -> Iterator[None]:
    """Inside, libraries choose the operators that a GPU of this capability can run, whatever this rank's device.

    They ask for the capability, and look for the grouped product by its name. 0 changes nothing.
    """
    with contextlib.ExitStack() as undo:
        if least_capability:
            undo.callback(setattr, torch.cuda, "get_device_capability", torch.cuda.get_device_capability)
            torch.cuda.get_device_capability = lambda device=None: divmod(least_capability, 10)
        if 0 < least_capability < _AMPERE:
            for module, name in torch_compat.GROUPED_MM_NAMES:
                undo.callback(setattr, module, name, getattr(module, name))
                delattr(module, name)
        yield


# Memory


def device_memory(device: torch.device) -> Memory:
    """What torch has cached for this process counts as free."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Memory(total, free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device))
    host = host_memory()
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return Memory(total, max(0, min(total - used, host.free_bytes + cached)))
    return host


def allocator_bytes(device: torch.device) -> tuple[int, int] | None:
    """Those in tensors, and those that torch has taken from the device. None on the CPU, where nothing counts them."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    return None


def peak_allocator_bytes(device: torch.device) -> tuple[int, int] | None:
    """MPS keeps no peak, but gives little back, so what it has taken stands for that."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory(), torch.mps.driver_allocated_memory()
    return None


def peak_bytes(device: torch.device) -> int:
    """On a GPU, of its tensors. On the CPU, the resident memory of the whole process, libraries included."""
    if peaks := peak_allocator_bytes(device):
        return peaks[0]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def limit_memory(device: torch.device, most_bytes: int) -> None:
    """Have a GPU's allocator fail beyond so many bytes."""
    fraction = min(1.0, most_bytes / device_memory(device).total_bytes)
    if device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(fraction, device)
    elif device.type == "mps":
        torch.mps.set_per_process_memory_fraction(fraction)


def empty_cache(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


# Random numbers


def generator_state(device: torch.device) -> dict[str, Tensor]:
    """Of a GPU's own generator, under its type. Empty on the CPU."""
    return {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}


def set_generator_state(device: torch.device, states: dict[str, Tensor]) -> None:
    """Another kind of GPU's state is of no use, and is passed over."""
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def seed_generator(device: torch.device, seed: int) -> None:
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


# Time


class Moment(NamedTuple):
    """When a device has done all that was queued on it."""

    on_host: float
    """The host's monotonic clock. With an event, it only tells when that was queued."""
    event: torch.cuda.Event | None = None

    def is_past(self) -> bool:
        return self.event is None or self.event.query()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for the device to get here."""
        if self.event is None or earlier.event is None:
            return self.on_host - earlier.on_host
        for event in (self.event, earlier.event):  # The user may have changed streams in between.
            if not event.query():
                event.synchronize()
        return float(earlier.event.elapsed_time(self.event)) / 1000


def mark(device: torch.device) -> Moment:
    """Under CUDA this doesn't wait."""
    with contextlib.suppress(RuntimeError):  # After an error on the GPU, which this must not replace.
        if device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(device))
            return Moment(time.monotonic(), event)
        synchronize(device)
    return Moment(time.monotonic())


def synchronize(device: torch.device) -> None:
    """Wait for the kernels queued so far, but not for transfers on other streams."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif device.type == "mps":
        torch.mps.synchronize()
