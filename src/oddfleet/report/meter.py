"""What one step costs this rank: time by phase, bytes and messages."""

import time
from typing import NamedTuple

from oddfleet.accelerator import CPU
from oddfleet.comm.group import Group
from oddfleet.timer import PhaseTimer


class Counters(NamedTuple):
    seconds: float
    waited_seconds: float
    bytes_sent: int
    messages_sent: int

    def minus(self, other: "Counters") -> "Counters":
        return Counters._make(mine - theirs for mine, theirs in zip(self, other, strict=True))


class Meter:
    """It runs from its making, but for the pauses between the calls that make up a step."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._start = self._counters()
        self._paused_at: Counters | None = None
        # By the host's clock, so that reading waits for no GPU. Waiting for other ranks is a phase of its own.
        self.phases = PhaseTimer(CPU, lambda: group.waited_seconds)
        self.forward_seconds = 0.0
        """The part of the phase "passes" that the device spent in forward passes."""

    def pause(self) -> None:
        self._paused_at = self._counters()

    def resume(self) -> None:
        if self._paused_at:
            self._start = self._counters().minus(self._paused_at.minus(self._start))
        self._paused_at = None

    def spent(self) -> Counters:
        return self._counters().minus(self._start)

    def diagnostics(self) -> dict[str, float]:
        spent = self.spent()
        phases = self.phases.read()
        return {
            "forward_seconds": self.forward_seconds,
            "backward_seconds": phases["passes"] - self.forward_seconds,
            "sync_seconds": phases["sync"],
            "optimizer_seconds": phases["optimizer"],
            "wait_seconds": spent.waited_seconds,
            "messages_sent": spent.messages_sent,
        }

    def _counters(self) -> Counters:
        group = self._group
        return Counters(time.monotonic(), group.waited_seconds, group.bytes_sent, group.messages_sent)
