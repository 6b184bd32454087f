"""A linear program, with integer variables or without, written a row at a time and solved by HiGHS."""

import contextlib
import ctypes
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

_GAP = 1e-6
_TIME_LIMIT = 1  # The solver's status.


class Solution(NamedTuple):
    values: NDArray[numpy.float64] | None
    timed_out: bool


class LinearProgram:
    """Minimises over variables that are 0 or more."""

    def __init__(self) -> None:
        self.prices: list[float] = []
        self._binary: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._limits: list[tuple[float, float]] = []

    def variable(self, price: float = 0.0, *, binary: bool = False) -> int:
        self.prices.append(price)
        self._binary.append(binary)
        return len(self.prices) - 1

    def require(self, terms: Iterable[tuple[int, float]], low: float = -math.inf, high: float = math.inf) -> None:
        self._entries += [(len(self._limits), variable, factor) for variable, factor in terms if factor]
        self._limits.append((low, high))

    def solve(self, slack: Mapping[int, float], seconds: float = math.inf) -> Solution:
        """With the slack variables at 0. If that is impossible, with their weighted sum as small as can be."""
        from scipy.optimize import Bounds, LinearConstraint, milp  # Slow to import, and only one rank searches.
        from scipy.sparse import csr_array

        rows, columns, factors = zip(*self._entries, strict=True)
        places = numpy.array([rows, columns], dtype=numpy.int32)
        matrix = csr_array((factors, tuple(places)), shape=(len(self._limits), len(self.prices)))
        constraints = LinearConstraint(matrix, *zip(*self._limits, strict=True))
        options = {"mip_rel_gap": _GAP} | ({"time_limit": max(seconds, 0)} if seconds < math.inf else {})
        prices, upper = numpy.array(self.prices), numpy.where(self._binary, 1, math.inf)

        def attempt(prices: NDArray[numpy.float64], most_slack: float) -> Solution:
            upper[list(slack)] = most_slack
            with _quiet():
                bounds = Bounds(0, upper)
                answer = milp(prices, integrality=self._binary, bounds=bounds, constraints=constraints, options=options)
            return Solution(answer.x, answer.status == _TIME_LIMIT)

        solution = attempt(prices, 0)
        if solution.values is None and not solution.timed_out and slack:
            prices = numpy.zeros_like(prices)
            prices[list(slack)] = list(slack.values())
            return attempt(prices, math.inf)
        return solution


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Some builds of HiGHS print a line of their own when they repair a solution, which would land in users' output."""
    flush, output = ctypes.CDLL(None).fflush, os.dup(1)
    try:
        flush(None)
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(output, 1)
        os.close(output)
