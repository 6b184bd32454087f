"""An NCCL communicator, which all lanes among the same GPUs share, since each takes hundreds of MB of every GPU.

NCCL's kernels wait for each other on the GPU, so all ranks must launch all their collectives in one order, across
communicators too. Whatever is launched at a moment that depends on timing or on a rank's rows goes over Gloo.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oddfleet import accelerator, torch_compat

COMMUNICATOR_BYTES = 300_000_000
"""About what one takes of a GPU, outside torch's allocator."""

# torch reads these when it makes a communicator. torchrun sets the first to 1, under which a failure ends the process.
_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
_POLL_SECONDS = (0.00002, 0.002)


class Communicator:
    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
        """It begins to connect, which all its ranks must, and is usable once `connected` has a result."""
        self.device = device
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")  # Or a first collective would block the host to connect.
        options = torch_compat.nccl_options(timeout)
        with _environment(_SETTINGS):
            self.backend: Any = dist.ProcessGroupNCCL(store, rank, size, options)
        self.connected = Future[None]()
        # Connecting blocks beyond any timeout if a rank is missing. NCCL's own non-blocking mode slows every later
        # call, and has had hangs of its own, so a thread does the waiting.
        threading.Thread(target=self._connect, args=(size,), daemon=True).start()

    def _connect(self, size: int) -> None:
        try:
            accelerator.use(str(self.device))
            self.backend.eager_connect_single_device(self.device)
            # Each pair connects for sends on its first one, and blocks the host for that too.
            sent, into = (torch.zeros(size, device=self.device) for _ in range(2))
            Launched(self.backend.alltoall_base(into, sent, [1] * size, [1] * size, dist.AllToAllOptions())).wait()
        except Exception as error:
            self.connected.set_exception(error)
        else:
            self.connected.set_result(None)


class Launched(dist.Work):
    """NCCL's work, waited for as Gloo's is. Its own `wait` returns at once, or with a timeout aborts everything."""

    def __init__(self, work: dist.Work) -> None:
        super().__init__()
        self._work = work

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def wait(self, timeout: timedelta = timedelta.max) -> bool:
        start = time.monotonic()
        shortest, longest = _POLL_SECONDS
        while not self._work.is_completed():
            waited = time.monotonic() - start
            if waited > timeout.total_seconds():
                return False
            time.sleep(min(max(waited / 20, shortest), longest))  # Adds a twentieth at most, and frees the core.
        return self._work.wait()


def abort_together(communicators: Sequence[Communicator]) -> None:
    """One after the other, NCCL's aborts can wait for each other."""
    connected = [each.backend for each in communicators if each.connected.done()]
    for late in (each for each in communicators if each.backend not in connected):
        late.connected.add_done_callback(lambda _, backend=late.backend: backend.abort())  # type: ignore[misc]
    if connected:
        with torch_compat.nccl_group(connected[0]):
            for backend in connected:
                backend.abort()


@contextlib.contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """The user's own process groups keep their settings."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)
