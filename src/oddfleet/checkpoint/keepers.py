"""Which ranks keep a copy of a checkpoint: the main rank, and one that doesn't share its disk.

Host names and paths can't tell who shares a disk. So the main rank leaves a mark in its folder, and the others look.
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from oddfleet.checkpoint.folder import Draft
from oddfleet.checkpoint.state import History
from oddfleet.comm.group import Group
from oddfleet.spec.disk import explained
from oddfleet.spec.errors import Error

_SHARED = "shared"


class Keepers(NamedTuple):
    ranks: tuple[int, ...]
    draft: Draft | None
    """This rank's, if it is one of them."""
    obstacle: str = ""
    """Why there is one copy, where there should be two."""


def choose_keepers(group: Group, folder: Path, run: str, history: History, *, overwrite: bool) -> Keepers:
    make_draft = functools.partial(Draft, folder, run, history, overwrite=overwrite)
    draft, name = None, f".mark-{secrets.token_hex(6)}"
    with contextlib.ExitStack() as stack:
        if group.rank == 0:
            with explained("checkpoint", folder):
                draft = make_draft()
                draft.begin()
                (folder / name).touch()
            stack.callback((folder / name).unlink, missing_ok=True)
        mark = folder / group.exchange("the mark", name)[0]
        apart = [rank for rank, sees in enumerate(group.exchange("the disks", os.path.lexists(mark))) if not sees]
        obstacle = ""
        for rank in sorted(apart, key=lambda rank: _kinship(group, rank)):
            own = _try_drafting(mark, make_draft) if group.rank == rank else None
            refusal = group.exchange("the second copy", own if isinstance(own, str) else "")[rank]
            if not refusal:
                return Keepers((0, rank), own if isinstance(own, Draft) else draft)
            if refusal != _SHARED:
                obstacle = f"On rank {group.name(rank)}: {refusal}"
        return Keepers((0,), draft, obstacle)


def _kinship(group: Group, rank: int) -> int:
    """How much suggests that this rank is on the main rank's machine."""
    main, other = group.members[0], group.members[rank]
    return (main.host == other.host) + (main.address == other.address)


def _try_drafting(mark: Path, make_draft: Callable[[], Draft]) -> Draft | str:
    """Or why not. A network disk may answer a look from its cache, but not the creation of a file."""
    try:
        with explained("checkpoint", mark.parent):
            draft = make_draft()  # First, since a folder that it refuses gets no mark either.
            try:
                mark.touch(exist_ok=False)
            except FileExistsError:
                return _SHARED
            mark.unlink()
            draft.begin()
            return draft
    except Error as error:
        return str(error)
