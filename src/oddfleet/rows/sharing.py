"""`sharing`, through which a layer takes statistics of the global batch, as BatchNorm does."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from oddfleet.comm.group import Group


class Sharing(NamedTuple):
    group: Group
    """The ranks whose rows make up this pass. They run it in lockstep."""
    stand_in: bool
    """Whether this rank's rows are only there to take part, and must not count."""


_share: ContextVar[Callable[[str], Sharing | None] | None] = ContextVar("share", default=None)


def sharing(topic: str) -> Sharing | None:
    """None where the pass has all rows for itself. `topic`, such as "the balance loss", is for messages."""
    share = _share.get()
    return share(topic) if share else None


@contextlib.contextmanager
def shared_by(share: Callable[[str], Sharing | None]) -> Iterator[None]:
    """Give `sharing` its meaning for a pass."""
    token = _share.set(share)
    try:
        yield
    finally:
        _share.reset(token)
