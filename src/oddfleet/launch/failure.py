"""Why a rank failed: how it tells its launcher, which of many failures came first, and how that reads."""

import json
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import TypeVar

from oddfleet.config.errors import Error, MismatchError, PeerError

MAILBOX_VARIABLE = "ODDFLEET_MAILBOX"
_LOST_PEER = re.compile(
    r"connection (closed|reset|was likely closed)|broken pipe|remote process exited|ncclRemoteError", re.IGNORECASE
)


@dataclass(frozen=True)
class Failure:
    """One process's end. `rank` is None for a process that runs alone."""

    rank: int | None
    status: int
    message: str
    time: float
    traceback: str = ""
    explained: bool = True
    """Whether the message says it all, so that the traceback is only for `--debug`."""
    secondary: bool = False
    """Whether it only follows from another rank's failure."""
    signal: int = 0
    """The one that killed it, if any."""
    misfits: list[int] | None = None
    """The ranks that a `MismatchError` names. None for any other failure."""

    def describe(self, debug: bool = False) -> str:
        headline = f"Error{'' if self.rank is None else f' on rank {self.rank}'}:"
        if not self.explained:
            return f"{headline}\n{self.traceback.rstrip()}"
        return f"{self.traceback if debug else ''}{headline} {self.message}"


def from_exception(error: BaseException) -> Failure:
    """The failure of this process, which `error` is about to end."""
    rank = os.environ.get("RANK", "")
    explained = isinstance(error, Error | SystemExit)
    lost_peer = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)) is not None
    return Failure(
        rank=int(rank) if rank.isdecimal() else None,
        status=2 if isinstance(error, Error) and not isinstance(error, PeerError) else 1,
        message=str(error) if explained else "".join(traceback.format_exception_only(error)).strip(),
        time=time.time(),
        traceback="".join(traceback.format_exception(error)),
        explained=explained,
        secondary=isinstance(error, PeerError) or lost_peer,
        misfits=list(error.ranks) if isinstance(error, MismatchError) else None,
    )


def from_exit(rank: int, returncode: int) -> Failure:
    """The failure of a rank that ended without a word. A negative `returncode` is a signal."""
    if returncode > 0:
        return Failure(rank, returncode, f"It exited with status {returncode}.", time.time())
    names = {member.value: member.name for member in signal.Signals}
    message = f"It was killed by {names.get(-returncode, f'signal {-returncode}')}."
    if -returncode == signal.SIGKILL:
        message += " If nobody sent that, the machine probably ran out of memory."
    # A killed rank is noticed later than what its death does to the others, so it counts as the earliest.
    return Failure(rank, 128 - returncode, message, time=0.0, signal=-returncode)


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    return min(failures, key=lambda failure: (failure.secondary, failure.time), default=None)


def mailbox_address(folder: Path, parent: int | None = None) -> str:
    """What a launcher puts in `MAILBOX_VARIABLE` to be told of the failures of `parent`'s children, or its own."""
    return f"{parent or os.getpid()}:{folder}"


def hand_over(failure: Failure) -> bool:
    """Leaves `failure` for the launcher to show. False if there is none, so that the caller must show it."""
    launcher, _, folder = os.environ.get(MAILBOX_VARIABLE, "").partition(":")
    if launcher != str(os.getppid()):  # A rank's own children inherit the variable.
        return False
    draft = Path(folder, f"{os.getpid()}.draft")
    try:
        draft.write_text(json.dumps(asdict(failure)))
        draft.replace(draft.with_suffix(".json"))
    except OSError:
        return False
    return True


def collect(folder: Path, pid: int) -> Failure | None:
    """What the process `pid` has handed over, if anything."""
    try:
        return Failure(**json.loads((folder / f"{pid}.json").read_text()))
    except FileNotFoundError:
        return None


T = TypeVar("T")

_STATUS = 128 + signal.SIGINT


def exit_on_ctrl_c(work: Callable[[], T]) -> T:
    """Calls `work`, which still gets its KeyboardInterrupt and may set a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        try:
            return work()
        finally:
            # A signal that arrived during a call into C++ is raised only here if that call ended in an error.
            if is_main and signal.getsignal(signal.SIGINT) is _interrupt:
                signal.signal(signal.SIGINT, signal.default_int_handler)
    except BaseException as error:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, KeyboardInterrupt):
                sys.exit(_STATUS)
            cause = cause.__cause__
        raise


def _interrupt(_number: int, frame: FrameType | None) -> None:
    # Importing torch takes seconds, and parts of it swallow a KeyboardInterrupt.
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") == "torch":
            os._exit(_STATUS)
    raise KeyboardInterrupt
