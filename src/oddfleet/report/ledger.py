"""Where every rank's time goes, as the main rank learns it without a message of its own.

Each rank keeps running totals of its finished steps, which ride on the next step's tally. Under gossip and DiLoCo only
some tallies arrive, and late, but the difference between two totals covers every step between them.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from oddfleet.accelerator import peak_bytes
from oddfleet.spec.results import StepResult
from oddfleet.spec.tally import Tally

_MICRO = 1_000_000
_PEAK_EVERY = 16  # A GPU's allocator takes a while to answer.
_LINES = 100  # An entry covers this part of the steps so far, so that a long run on many ranks stays a small file.


class Totals(NamedTuple):
    """Whole numbers, which are short in JSON. Times are in microseconds."""

    steps: int = 0
    in_steps: int = 0
    syncing: int = 0
    waiting: int = 0
    between: int = 0
    bytes_sent: int = 0
    messages_sent: int = 0
    peak_bytes: int = 0


class Account:
    """One rank's totals."""

    def __init__(self, device: torch.device) -> None:
        self.totals, self._device = Totals(), device
        self._ended_at: float | None = None

    def add(self, result: StepResult) -> float:
        """A step that has just ended. Returns the seconds between it and the one before."""
        now, old, figures = time.monotonic(), self.totals, result.diagnostics
        between = 0.0 if self._ended_at is None else max(now - result.seconds - self._ended_at, 0.0)
        looks = old.steps < _PEAK_EVERY or old.steps % _PEAK_EVERY == 0
        self._ended_at = now
        self.totals = Totals(
            old.steps + 1,
            old.in_steps + round(result.seconds * _MICRO),
            old.syncing + round(figures["sync_seconds"] * _MICRO),
            old.waiting + round(figures["wait_seconds"] * _MICRO),
            old.between + round(between * _MICRO),
            old.bytes_sent + result.bytes_sent,
            old.messages_sent + round(figures["messages_sent"]),
            peak_bytes(self._device) if looks else old.peak_bytes,
        )
        return between


class Ledger:
    """The main rank's copy of all totals, and what of them it has yet to write."""

    def __init__(self, ranks: int) -> None:
        self._written = self._latest = [Totals()] * ranks
        self._common_wait = 0

    def observe(self, tallies: Sequence[Tally]) -> None:
        totals = [Totals(*tally.totals) for tally in tallies]
        if len(totals) == len(self._latest) and all(each.steps for each in totals):
            self._common_wait += min(new.waiting - old.waiting for new, old in zip(totals, self._latest, strict=True))
            self._latest = totals

    def entry(self) -> dict[str, Any] | None:
        """Sums by rank over the steps since the last entry, if one is due."""
        steps = self._latest[0].steps - self._written[0].steps
        if steps < max(self._latest[0].steps // _LINES, 1):
            return None

        def since(name: str) -> list[int]:
            return [getattr(a, name) - getattr(b, name) for a, b in zip(self._latest, self._written, strict=True)]

        times = {
            "seconds": "in_steps",
            "sync_seconds": "syncing",
            "wait_seconds": "waiting",
            "between_seconds": "between",
        }
        entry = {
            "steps": steps,
            **{key: [micros / _MICRO for micros in since(name)] for key, name in times.items()},
            "common_wait_seconds": self._common_wait / _MICRO,
            "bytes_sent": since("bytes_sent"),
            "messages_sent": since("messages_sent"),
            "peak_bytes": [totals.peak_bytes for totals in self._latest],
        }
        self._written, self._common_wait = self._latest, 0
        return entry
