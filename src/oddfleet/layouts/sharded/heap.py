"""Giving freed memory back to the system. glibc's malloc keeps the holes that passing tensors leave between others."""

import ctypes
import sys

import psutil

_SLACK_BYTES = 32 << 20


class Heap:
    """Trimming costs page faults, so it happens only when the process has outgrown all that it was seen to need."""

    def __init__(self) -> None:
        self.is_watched = False
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        self._process, self._needed_bytes = psutil.Process(), 0

    def tidy(self) -> None:
        if self.is_watched and self._trim and self._process.memory_info().rss > self._needed_bytes + _SLACK_BYTES:
            self._trim(0)
            self._needed_bytes = max(self._needed_bytes, self._process.memory_info().rss)
