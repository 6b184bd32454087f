"""Makes Ctrl-C end a process quietly and surely, with status 130."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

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
