"""Work that all ranks do in a thread while training goes on, over connections of its own."""

import atexit
import ctypes
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from oddfleet.comm.group import Group
from oddfleet.spec.errors import Error, PeerError

_EXIT_STATUS = 2


class _Job(threading.Thread):
    """No daemon, so the process waits for it."""

    def __init__(self, folder: Path, work: Callable[[], None]) -> None:
        super().__init__(name="oddfleet checkpoint", daemon=False)
        self.folder, self._work = folder.resolve(), work
        self.done = threading.Event()  # After a Ctrl-C in `join`, a thread may pass for ended.

    def run(self) -> None:
        try:
            self._work()
        finally:
            del self._work
            self.done.set()


def wait_for_folder(folder: Path) -> None:
    """Until no job of this process, whichever trainer's, works in this folder, inside it or around it."""
    folder = folder.resolve()
    for job in threading.enumerate():
        if isinstance(job, _Job) and (job.folder.is_relative_to(folder) or folder.is_relative_to(job.folder)):
            job.done.wait()


class Background:
    """Jobs run in turn, and none after one that failed."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._twin: Group | None = None
        self._last: _Job | None = None
        self._failure: Error | None = None

    @property
    def pending(self) -> bool:
        """Whether a job has been started since the last `wait`. That is alike on all ranks."""
        return self._last is not None

    def connect(self) -> None:
        """Before the first job after a `wait`. It ends in an exchange, so a failure up to here is known to all."""
        if not all(self._group.exchange("the background's connections", self._twin is not None)):
            self.disconnect()
            twin = self._group.twin()
            # Its lanes open here, since they meet at the store, whose client can't wait in two threads at once.
            with twin.call("save"):
                self._twin = twin
            self._group.exchange("the background's lanes")

    def start(self, call: str, folder: Path, work: Callable[[Group], None]) -> None:
        twin, previous = self._twin, self._last
        assert twin is not None

        def run() -> None:
            try:
                if previous:
                    previous.done.wait()
                if self._failure is None:
                    with twin.call(call):
                        work(twin)
            except Exception as error:
                kind = PeerError if isinstance(error, PeerError) else Error
                cause = error if isinstance(error, Error) else repr(error)
                self._failure = kind(f"{call}({str(folder)!r}) failed in the background. {cause}")
                self._failure.__cause__ = error

        job = _Job(folder, run)
        job.start()
        self._last = job
        if previous is None:
            atexit.register(self._report_at_exit)

    def wait(self) -> None:
        """Until all jobs have ended. Raises the failure of one, once."""
        if self._last is None:
            return
        self._last.done.wait()
        atexit.unregister(self._report_at_exit)
        failure, self._last, self._failure = self._failure, None, None
        if failure:
            self.disconnect()
            raise failure

    def disconnect(self) -> None:
        if self._twin:
            self._twin.close()
        self._twin = None

    def _report_at_exit(self) -> None:
        if self._failure is None:
            return
        print(f"oddfleet: {self._failure}", file=sys.stderr)
        if not isinstance(self._failure, PeerError):
            # Python's exit handlers can't change the status. One of C's can, and runs after Python has cleaned up.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_EXIT_STATUS), None)
