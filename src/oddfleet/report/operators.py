"""`torch.profiler`'s operators and kernels, as trace events on this rank's monotonic clock."""

import contextlib
import json
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from oddfleet import torch_compat

_MARK = "oddfleet's clock"
_PROFILER = threading.Lock()  # A process has one.


class Operators(NamedTuple):
    events: list[dict[str, Any]]
    origin: float
    """The monotonic time from which their `ts` counts microseconds."""
    gpu: dict[str, Any]
    """The properties of this rank's, if it has one."""


def profiler_is_busy() -> bool:
    return _PROFILER.locked() or torch_compat.profiler_is_running()


class Profiler:
    def __init__(self, device: torch.device) -> None:
        """Sets the profiler up, which disturbs the step that follows. It must not be busy."""
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
        self._device, self._profile = device, profile(activities=activities, record_shapes=True)
        self._marks: list[float] = []
        self._profile.prepare_trace()
        _PROFILER.acquire()

    def start(self) -> None:
        self._profile.start_trace()
        for _ in range(5):
            with record_function(_MARK):
                self._marks.append(time.monotonic())

    def step(self, number: int) -> contextlib.AbstractContextManager[Any]:
        """The name by which TensorBoard finds steps."""
        return record_function(f"ProfilerStep#{number}")

    def stop(self) -> Operators:
        try:
            if not self._marks:
                self.start()
            self._profile.stop_trace()
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "operators.json")
                self._profile.export_chrome_trace(str(path))
                trace = json.loads(path.read_text(encoding="utf-8", errors="replace"), strict=False)
        finally:
            _PROFILER.release()
        events = trace["traceEvents"]
        marks = sorted((event for event in events if event.get("name") == _MARK), key=lambda event: event["ts"])
        if len(marks) != len(self._marks):
            raise RuntimeError("another profiler ran in between")
        mark, seconds = min(zip(marks, self._marks, strict=True), key=lambda pair: pair[0]["dur"])
        gpus = [gpu for gpu in trace.get("deviceProperties", []) if gpu.get("id") == self._device.index]
        return Operators(
            [event for event in events if event["ph"] in "Xsf" and event["name"] != _MARK and event["cat"] != "Trace"],
            seconds - (mark["ts"] + mark["dur"] / 2) / 1e6,
            gpus[0] if gpus else {},
        )
