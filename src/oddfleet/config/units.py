"""Quantities and tables as people write and read them: `24GB`, `1 Gbit/s`, `30 ms`, `82 TFLOP/s`."""

import math
import re
from collections.abc import Iterable, Sequence

# Quantities as people write them: `24GB`, `24 GiB`, `1 Gbit/s`, `30 ms`, `82 TFLOP/s`.
#
# Each function takes text with a unit. It raises a ValueError that says what to write, for the caller to say where.

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(.*?)\s*", re.IGNORECASE)
_PREFIX = r"(?i:(?:([kmgtp])(i?))?)"
_PER_SECOND = r"(?i:\s*/\s*s(?:ec)?)"
# A lone b or B tells bits from bytes only by its case, so it counts only where the writer has minded case.
_BITS = rf"{_PREFIX}(?:(?i:bits?(?:{_PER_SECOND}|ps)?|be)|bps|(?<![kmgtpi])b{_PER_SECOND})"
_BYTES = rf"{_PREFIX}(?:(?i:bytes?){_PER_SECOND}|Bps|B{_PER_SECOND})"
_SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}


def read_bytes(text: object) -> float:
    return _scaled(text, rf"{_PREFIX}(?i:b|bytes?)?", 'a size, such as "24GB" or "24 GiB"')


def read_bandwidth(text: object) -> float:
    """In bytes a second."""
    wanted = 'a rate in bits or bytes a second, such as "1 Gbit/s" or "125 MB/s"'
    if re.fullmatch(_BITS, _split(text, wanted)[1]):
        return _scaled(text, _BITS, wanted) / 8
    return _scaled(text, _BYTES, wanted)


def read_flops(text: object) -> float:
    return _scaled(text, rf"{_PREFIX}(?i:flops?{_PER_SECOND}?)", 'a speed, such as "82 TFLOP/s"')


def read_seconds(text: object) -> float:
    wanted = 'a time, such as "30 ms" or "50 us"'
    number, unit = _split(text, wanted)
    if unit.lower() not in _SECONDS:
        raise ValueError(f"Write {wanted}.")
    return number * _SECONDS[unit.lower()]


def _scaled(text: object, pattern: str, wanted: str) -> float:
    number, unit = _split(text, wanted)
    match = re.fullmatch(pattern, unit)
    if not match:
        raise ValueError(f"Write {wanted}.")
    prefix, binary = match.groups()
    value: float = number * (1024 if binary else 1000) ** " kmgtp".index((prefix or " ").lower())
    if not 1 <= value < math.inf:
        raise ValueError(f"It must be above 0, and finite. Write {wanted}.")
    return value


def _split(text: object, wanted: str) -> tuple[float, str]:
    if not isinstance(text, str):
        raise ValueError(f"Write {wanted}, with its unit and in quotes.")
    if re.search(r"\d,\d", text):
        raise ValueError(f"Write {wanted}, with a point for decimals and no comma between thousands.")
    match = _QUANTITY.fullmatch(text)
    if not match or math.isinf(float(match[1])):
        raise ValueError(f"Write {wanted}.")
    return float(match[1]), match[2]


def _with_unit(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} P{unit}"


def format_bytes(count: float) -> str:
    return _with_unit(count, "B")


def format_bandwidth(bytes_per_second: float) -> str:
    return _with_unit(8 * bytes_per_second, "bit/s")


def format_flops(flops_per_second: float) -> str:
    return _with_unit(flops_per_second, "FLOP/s")


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


def format_names(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many are left out."""
    listed = list(names)
    shown = ", ".join(listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
