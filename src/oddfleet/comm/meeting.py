"""`Meeting`: what ranks tell each other through the store, before they have lines."""

import contextlib
import json
import os
import warnings
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from oddfleet.comm.store import Venue, patience_seconds
from oddfleet.spec.errors import MismatchError, PeerError

_ROUND_SECONDS = 30
_LEAVING_SECONDS = 5


class Meeting:
    def __init__(self, venue: Venue, size: int) -> None:
        self.rank, self._size = venue.rank, size
        self.hosts: list[str] = []
        """By rank, for errors, once they are known."""
        # Ranks make their groups in the same order, so the n-th of each belong together.
        store = dist.PrefixStore(f"oddfleet/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", venue.store)
        self.store = dist.PrefixStore(str(store.add(f"groups/{self.rank}", 1)), store)

    def name(self, rank: int) -> str:
        return f"{rank} ({self.hosts[rank]})"

    def join(self, value: object, timeout_seconds: float) -> list[Any]:
        """The first round, for which a rank may be late."""
        patience = patience_seconds(timeout_seconds)
        values, absent = self._round("member", value, patience)
        advice = "Check that it was started, creates the trainer, and can reach the main rank's address and port."
        if absent and patience < timeout_seconds:
            if self.rank == min(set(range(self._size)) - set(absent)):
                warnings.warn(f"Still waiting for rank {', '.join(map(str, absent))}. {advice}", stacklevel=2)
            values, absent = self._round("member", value, timeout_seconds - patience)
        if absent:
            raise PeerError(
                f"Rank {', '.join(map(str, absent))} did not join within {timeout_seconds:g} s. {advice} If it is "
                "just slow, raise `timeout`."
            )
        return values

    def share(self, topic: str, value: object) -> list[Any]:
        """Every rank's `value`, through JSON."""
        values, absent = self._round(topic, value, _ROUND_SECONDS)
        if absent:
            raise PeerError(
                f"Rank {' and '.join(map(self.name, absent))} went away while the ranks connected. Look at its output."
            )
        return values

    def refuse(self, message: str) -> NoReturn:
        """Raise what all ranks have found, once they all have: the store may end with this process."""
        with contextlib.suppress(PeerError):
            self._round("refusal", None, _LEAVING_SECONDS)
        raise MismatchError(message)

    def _round(self, topic: str, value: object, seconds: float) -> tuple[list[Any], list[int]]:
        """All values, or the ranks that are absent."""
        keys = [f"{topic}/{rank}" for rank in range(self._size)]
        try:
            self.store.set(keys[self.rank], json.dumps(value))
            try:
                self.store.wait(keys, timedelta(seconds=seconds))
            except RuntimeError:
                if absent := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
                    return [], absent
            return [json.loads(text) for text in self.store.multi_get(keys)], []
        except dist.DistError as error:
            raise PeerError(
                f"The host of the ranks' store, usually rank 0, went away while they met: {error}"
            ) from None
