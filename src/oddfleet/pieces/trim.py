"""Giving freed memory back to the system. glibc's malloc keeps the holes that passing tensors leave between others."""

import ctypes
import sys

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_WORTH_IT_BYTES = 1 << 20


def trim_heap(passed_bytes: float = _WORTH_IT_BYTES) -> None:
    """After so many bytes have come and gone. It costs page faults when the memory is used again."""
    if _TRIM and passed_bytes >= _WORTH_IT_BYTES:
        _TRIM(0)
