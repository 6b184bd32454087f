"""The actor on each node. The driver says again and again what should be running, and hears how it is going."""

import os
import secrets
import selectors
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from oddfleet.config.errors import Error
from oddfleet.launch import bootstrap
from oddfleet.launch.endpoint import store_variables
from oddfleet.launch.fork_server import ForkServer
from oddfleet.launch.rounds import Machine, Report, Round
from oddfleet.system.cache import code_folder, make_private, record_sent_code

# What a node needs to run the user's program: its code, and a working folder that outlasts the job.
#
# Ray's own `working_dir` is deleted with the job, and would take the checkpoints along.

_CONFIG_SUFFIXES = (".toml", ".yaml", ".yml")
_MOST_BYTES = 50_000_000


@dataclass(frozen=True)
class Parcel:
    program: list[str]
    """`[SCRIPT, ARG…]` or `["-m", MODULE, ARG…]`."""
    working_folder: str
    code_folder: str
    code: dict[str, bytes]
    attachments: dict[str, bytes]
    """An argument that is one of these keys becomes the path of a file with that content."""


def pack(program: Sequence[str], attachments: Mapping[str, bytes] | None = None, *, with_code: bool = True) -> Parcel:
    """With the code beside the script, or in the working folder if there is no script.

    A config among it comes along only if an argument names it, since others may hold passwords and keys. So may
    code, of which oddfleet's own commands seldom need any.
    """
    script = None if program[0] == "-m" else Path(program[0]).resolve()
    root = script.parent if script else Path.cwd()
    code = {}
    size = 0
    paths = {*_code_in(root), *_named_configs(program[1:], root), *([script] if script else [])} if with_code else set()
    for path in paths:
        size = size + path.stat().st_size
        if size > _MOST_BYTES:
            raise Error(f"{root} holds over {_MOST_BYTES // 10**6} MB of code. Give the program a folder of its own.")
        code[str(path.relative_to(root))] = path.read_bytes()
    line = [script.name, *program[1:]] if script else list(program)
    return Parcel(line, str(Path.cwd()), str(root), code, dict(attachments or {}))


def unpack(parcel: Parcel, scratch: Path) -> tuple[list[str], Path, Path]:
    """Returns this node's command line, working folder and folder of code."""
    folder = Path(parcel.working_folder)
    code = Path(parcel.code_folder)
    if not os.access(folder, os.W_OK):
        folder = _stand_in(folder)
    if not all(_holds(code / name, content) for name, content in parcel.code.items()):
        code = _stand_in(code)
        record_sent_code(code, parcel.code)
        for name, content in parcel.code.items():
            (code / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = code / f".{secrets.token_hex(8)}"  # Nodes may share a home.
            draft.touch(mode=0o600)
            draft.write_bytes(content)
            draft.replace(code / name)
    for name, content in parcel.attachments.items():
        (scratch / name).write_bytes(content)
    first, *rest = parcel.program
    arguments = [str(scratch / word) if word in parcel.attachments else word for word in rest]
    return [first if first == "-m" else str(code / first), *arguments], folder, code


def _code_in(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Below the first level, only folders with Python files count, so that none of data is searched for long."""
    if not os.access(folder, os.R_OK | os.X_OK) or (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return
    paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if depth < 2 or any(path.suffix == ".py" for path in paths):
        yield from (path for path in paths if path.suffix == ".py" and _is_readable(path))
        for path in paths:
            if path.is_dir() and not path.is_symlink():
                yield from _code_in(path, depth + 1)


def _named_configs(arguments: Sequence[str], root: Path) -> Iterator[Path]:
    """As in `--config a.yaml` and `--config=a.yaml`, from the working folder or from the script's."""
    for argument in arguments:
        for name in {argument, argument.partition("=")[2]}:
            for base in (Path.cwd(), root) if name.lower().endswith(_CONFIG_SUFFIXES) else ():
                path = (base / name).parent.resolve() / Path(name).name  # A link is sent under its own name.
                if path.is_relative_to(root) and _is_readable(path):
                    yield path


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def _holds(path: Path, content: bytes) -> bool:
    return _is_readable(path) and path.read_bytes() == content


def _stand_in(folder: Path) -> Path:
    return make_private(make_private(code_folder()) / f"{folder.name}-{zlib.crc32(os.fsencode(folder)):08x}")


RESULT = "oddfleet-result"
"""The attachment in which the main rank leaves what the driver is to return."""
_PIPE_BYTES = 1 << 20  # No pipe holds more.


@dataclass(frozen=True)
class Order:
    """Without a round, the node is to be idle."""

    round: Round | None = None
    index: int = 0
    stop: str = ""
    """A reason for the ranks to save and exit."""


@dataclass(frozen=True)
class Answer:
    round: Round | None
    report: Report
    gpus: tuple[str, ...]
    output: tuple[bytes, bytes]
    """Standard output and error, since the last answer."""
    result: bytes = b""


class _Output:
    """A pipe whose content waits in memory for the driver. With a file, a full disk would fail the script's `print`."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        os.set_blocking(reading, False)
        self.file = os.fdopen(writing, "wb")
        self._reader = os.fdopen(reading, "rb", buffering=0)
        self._chunks: list[bytes] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._collect, daemon=True).start()

    def take(self) -> bytes:
        """All that has been written since the last call."""
        with self._lock:
            chunks = self._chunks
            self._chunks = []
            return b"".join([*chunks, self._reader.read(_PIPE_BYTES) or b""])

    def _collect(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._reader, selectors.EVENT_READ)
        while True:
            selector.select()
            with self._lock:
                chunk = self._reader.read(_PIPE_BYTES)
                if chunk == b"":
                    return
                self._chunks.append(chunk or b"")  # None if `take` came first.


class NodeActor:
    def __init__(self, parcel: Parcel, cores: int, gpus: int, backend: str | None) -> None:
        """Ray has reserved so many `gpus`. It counts those of any make, also where torch has no kernels for them."""
        self._scratch = tempfile.TemporaryDirectory(prefix="oddfleet-")
        program, folder, code = unpack(parcel, Path(self._scratch.name))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(code)]))
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's value is for the whole actor.
        # Not Ray's own logs, which drop repeated lines, and the last ones of a job.
        self._stdout = _Output()
        self._stderr = _Output()
        self._forks = ForkServer(bootstrap.__name__, folder=folder, stdout=self._stdout.file, stderr=self._stderr.file)
        self._machine = Machine(self._forks, program, cores, backend)
        self._round: Round | None = None
        # Both imports of torch end here, since the node would seem lost during a later one.
        from oddfleet.accelerator import usable_gpus

        # Ray hides no GPU from an actor that has reserved none.
        self._gpus = tuple(usable_gpus()[:gpus]) if gpus else ()
        self._forks.reap()

    def host_store(self, address: str) -> int:
        return self._machine.host_store(address)

    def follow(self, order: Order) -> Answer:
        if order.round != self._round:
            if self._round:
                self._machine.end()
            if order.round:
                self._machine.start(order.round, order.index, store_variables(order.round.address, order.round.port))
            self._round = order.round
        if order.stop:
            self._machine.stop(order.stop)
        report = self._machine.report()
        path = Path(self._scratch.name, RESULT)
        result = b""
        if not report.running and path.exists():
            result = path.read_bytes()
            path.unlink()
        return Answer(self._round, report, self._gpus, (self._stdout.take(), self._stderr.take()), result)

    def close(self) -> Answer:
        answer = self.follow(Order())
        self._forks.close()
        self._scratch.cleanup()
        return answer
