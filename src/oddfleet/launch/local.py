"""Runs a Python script or module as the ranks of this machine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from oddfleet.config.errors import Error
from oddfleet.config.fleet import BACKENDS, device_named
from oddfleet.launch.bootstrap import python_command
from oddfleet.launch.endpoint import LoopbackStore
from oddfleet.launch.failure import MAILBOX_VARIABLE, Failure, collect, first_cause, from_exit, mailbox_address
from oddfleet.launch.reaper import Reaper, start_reaper
from oddfleet.system.limits import core_count

# Turns `--ranks`, `--devices` and `--backend` into one device for each rank of this machine.

_DEFAULT_CPU_RANKS = 2


def choose_devices(
    ranks: int | None = None,
    devices: str | None = None,
    backend: str | None = None,
    cpu_ranks: int = _DEFAULT_CPU_RANKS,
) -> list[str]:
    """By default every GPU, or `cpu_ranks`. With `ranks` alone, the GPUs come first and CPU ranks make up the rest."""
    check_backend(backend)
    check_ranks(ranks)
    if devices is None:
        gpus = _default_gpus()
        count = ranks or len(gpus) or cpu_ranks
        chosen = [*gpus, *["cpu"] * count][:count]
    else:
        chosen = [device_named(name, "--devices") for name in devices.split(",")]
        if ranks not in (None, len(chosen)):
            raise Error(f"--ranks is {ranks}, but --devices names {len(chosen)}. Name one a rank, or omit --ranks.")
        for name in chosen:
            if name != "cpu":  # Asking imports torch, which takes seconds.
                _check_usable(name)
    if backend == "nccl":
        _check_nccl(chosen)
    return chosen


def check_ranks(ranks: int | None) -> None:
    if ranks is not None and ranks < 1:
        raise Error(f"--ranks must be at least 1, not {ranks}.")


def check_backend(backend: str | None) -> None:
    if backend not in (None, *BACKENDS):
        raise Error(f"There is no backend {backend!r}. Use {' or '.join(BACKENDS)}, or leave the choice to oddfleet.")


def rank_variables(device: str | None, backend: str | None) -> dict[str, str]:
    """The environment variables by which a rank's trainer learns of these choices."""
    variables = {"ODDFLEET_DEVICE": device, "ODDFLEET_BACKEND": backend}
    return {name: value for name, value in variables.items() if value is not None}


def _default_gpus() -> list[str]:
    from oddfleet import accelerator

    usable = []
    for name, problem in accelerator.visible_gpus().items():
        if problem:
            print(f"oddfleet leaves {name} out: {problem}", file=sys.stderr)
        else:
            usable.append(name)
    return usable


def _check_usable(name: str) -> None:
    from oddfleet import accelerator

    if problem := accelerator.problem_with(name):
        raise Error(f"--devices names {name}, but {problem}")


def _check_nccl(devices: Sequence[str]) -> None:
    for rank, name in enumerate(devices):
        if not name.startswith("cuda"):
            raise Error(f"nccl needs a CUDA GPU for every rank, but rank {rank} has none. Use --backend gloo.")
    for name in devices:
        if devices.count(name) > 1:
            raise Error(f"nccl can't put two ranks on {name}. Name each GPU once, or use --backend gloo.")


# Starts one process a rank, and watches them until all have ended, one has failed, or the user has had enough.

_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 5.0  # For a failed rank to flush its files, and for the cause of a secondary failure to show.
_SAVE_SECONDS = 900.0  # For interrupted ranks to save a checkpoint.
_STORE_SECONDS = 2.0  # How long the store stays after the first interrupted rank has left.
_ECHO_SECONDS = 0.2  # Wrappers such as `timeout` pass on a Ctrl-C that the terminal has delivered already.
_STOPPED_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


@dataclass(frozen=True)
class Rank:
    """How to start one rank. `env` comes on top of the launcher's environment and torchrun's numbering."""

    command: Sequence[str]
    env: Mapping[str, str]
    stdout: int | None = None


@dataclass(frozen=True)
class LaunchOutcome:
    """How a launch ended: the exit status for the whole of it, and the first cause if it failed."""

    status: int
    failure: Failure | None = None


@dataclass
class Interruption:
    number: signal.Signals | None = None
    time: float = inf
    repeated: bool = False
    untold: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def record(self, number: int, _frame: object) -> None:
        if self.number is None:
            self.number = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self.time = time.monotonic()
            self.pass_on()  # At once, since the launcher may be seconds deep in importing torch.
        elif number == signal.SIGINT and time.monotonic() > self.time + _ECHO_SECONDS:
            self.repeated = True

    def pass_on(self) -> None:
        while self.number is not None and self.untold:
            self.untold.pop().send_signal(self.number)


@dataclass
class _Launch:
    reaper: Reaper
    processes: list[subprocess.Popen[bytes]]
    failures: dict[int, Failure] = field(default_factory=dict)

    def running(self) -> list[int]:
        return [rank for rank, process in enumerate(self.processes) if process.poll() is None]

    def cause(self) -> Failure | None:
        for rank, process in enumerate(self.processes):
            if rank in self.failures:
                continue
            returncode = process.poll()  # First, since a rank hands over before it exits.
            if told := collect(self.reaper.folder, process.pid):
                self.failures[rank] = replace(told, rank=rank)
            elif returncode:
                self.failures[rank] = from_exit(rank, returncode)
        return first_cause(self.failures.values())


def supervise(ranks: Sequence[Rank], reaper: Reaper, store: LoopbackStore | None = None) -> LaunchOutcome:
    """Runs `ranks`. Some may still be running when this returns: the reaper ends them."""
    with catching_signals(reaper) as interruption:
        # Unless told otherwise, torch prints a C++ stack on each rank that loses its store.
        shared = {"TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ, **(store.variables() if store else {})}
        shared[MAILBOX_VARIABLE] = mailbox_address(reaper.folder)
        processes = [
            reaper.start(rank.command, {**shared, **_numbering(index, len(ranks)), **rank.env}, rank.stdout)
            for index, rank in enumerate(ranks)
        ]
        interruption.untold = list(processes)
        interruption.pass_on()
        if store:
            store.serve()
        launch = _Launch(reaper, processes)
        while interruption.number is None:
            ended = not launch.running()
            if cause := launch.cause():
                return _stopped(launch, cause) or _settle(launch)
            if ended:
                return LaunchOutcome(0)
            time.sleep(_POLL_SECONDS)
        return _wind_down(launch, interruption, store)


def announce(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal is gone after a hang-up.
        print(text, file=sys.stderr, flush=True)


def _numbering(rank: int, size: int) -> dict[str, str]:
    variables = {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    for prefix in ("", "LOCAL_", "ROLE_"):
        variables |= {f"{prefix}RANK": rank, f"{prefix}WORLD_SIZE": size}
    return {name: str(value) for name, value in variables.items()}


def _stopped(launch: _Launch, cause: Failure) -> LaunchOutcome | None:
    """If all ranks leave in good order for a signal that only one of them got, nothing has failed."""
    if cause.rank is None or launch.processes[cause.rank].returncode not in _STOPPED_STATUSES:
        return None
    deadline = time.monotonic() + _SETTLE_SECONDS
    while launch.running() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return (
        LaunchOutcome(cause.status) if all(process.returncode == cause.status for process in launch.processes) else None
    )


def _settle(launch: _Launch) -> LaunchOutcome:
    deadline = time.monotonic() + _SETTLE_SECONDS
    while True:
        running = launch.running()
        cause = launch.cause()
        assert cause is not None
        if not running or time.monotonic() > deadline or not (cause.secondary or cause.rank in running):
            break
        time.sleep(_POLL_SECONDS)
    finished = [rank for rank, process in enumerate(launch.processes) if process.returncode == 0]
    if cause.secondary and finished:
        hint = f"Rank {finished[0]} had finished by then. Make every call on every rank."
        cause = replace(cause, message=f"{cause.message}\n{hint}", traceback=f"{cause.traceback}{hint}\n")
    return LaunchOutcome(cause.status, cause)


def _wind_down(launch: _Launch, interruption: Interruption, store: LoopbackStore | None) -> LaunchOutcome:
    """Waits, for the ranks may be saving. Only a failure of their own is worth showing."""
    assert interruption.number is not None
    status = 128 + interruption.number
    deadline = interruption.time + _SAVE_SECONDS
    notice_time = time.monotonic() + 1
    first_exit_time = inf
    while True:
        running = launch.running()
        now = time.monotonic()
        launch.cause()
        own = (failure for failure in launch.failures.values() if not failure.secondary and failure.status != status)
        if cause := first_cause(own):
            return LaunchOutcome(cause.status, cause)
        if not running or interruption.repeated or now > deadline:
            break
        if now > notice_time:
            notice_time = inf
            announce("Waiting for the ranks to stop. Ctrl-C kills them.")
        if len(running) < len(launch.processes):
            first_exit_time = min(first_exit_time, now)
        if store and now > first_exit_time + _STORE_SECONDS:
            store.close()  # A rank that waits there for one that has left sees no signal until the wait fails.
        time.sleep(_POLL_SECONDS)
    for process in launch.processes:
        process.kill()
    return LaunchOutcome(status)


@contextlib.contextmanager
def catching_signals(reaper: Reaper | None = None) -> Iterator[Interruption]:
    """With a `reaper`, Ctrl-Z suspends its ranks too."""

    def suspend(_number: int, _frame: object) -> None:
        assert reaper is not None
        reaper.signal_all(signal.SIGTSTP)
        os.kill(os.getpid(), signal.SIGSTOP)
        reaper.signal_all(signal.SIGCONT)

    interruption = Interruption()
    handlers: dict[signal.Signals, Callable[[int, object], None]] = {signal.SIGTSTP: suspend} if reaper else {}
    handlers |= {signal.SIGINT: interruption.record, signal.SIGTERM: interruption.record}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        handlers[signal.SIGHUP] = interruption.record
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield interruption


def run_local(
    program: Sequence[str], devices: Sequence[str], *, backend: str | None = None, env: Mapping[str, str] | None = None
) -> LaunchOutcome:
    """Runs `program`, which is `[SCRIPT, ARG…]` or `["-m", MODULE, ARG…]`, with one rank on each of `devices`.

    The ranks write to this process's output, and get `env` on top of its environment. An uncaught exception is not
    printed but returned. No process is left when this returns.
    """
    ranks = []
    for device, threads in zip(devices, share_cores(devices, core_count()), strict=True):
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(threads)}
        ranks.append(Rank(python_command(program), {**variables, **rank_variables(device, backend), **(env or {})}))
    with LoopbackStore() as store, start_reaper() as reaper:
        return supervise(ranks, reaper, store)


def share_cores(devices: Sequence[str], cores: int) -> list[int]:
    """Each rank's threads. Beside CPU ranks, which need all the cores they can get, a GPU's rank has one."""
    cpu_ranks = devices.count("cpu")
    if not cpu_ranks:
        return [max(1, cores // len(devices))] * len(devices)
    each = max(1, (cores - (len(devices) - cpu_ranks)) // cpu_ranks)
    return [each if device == "cpu" else 1 for device in devices]
