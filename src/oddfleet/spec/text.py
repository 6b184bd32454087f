"""Quantities and tables as people read them."""

from collections.abc import Iterable, Sequence


def _scaled(value: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G", "T"):
        if abs(value) < 999.5:
            return f"{value:.3g} {prefix}{unit}"
        value /= 1000
    return f"{value:.3g} P{unit}"


def format_bytes(count: float) -> str:
    return _scaled(count, "B")


def format_bandwidth(bytes_per_second: float) -> str:
    return _scaled(8 * bytes_per_second, "bit/s")


def format_flops(flops_per_second: float) -> str:
    return _scaled(flops_per_second, "FLOP/s")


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
