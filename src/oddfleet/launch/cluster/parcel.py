"""What a node needs to run the user's program: its code, and a working folder that outlasts the job.

Ray's own `working_dir` is deleted with the job, and would take the checkpoints along.
"""

import os
import secrets
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from oddfleet.spec.cache import code_folder, make_private, record_sent_code
from oddfleet.spec.errors import Error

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


def pack(program: Sequence[str], attachments: Mapping[str, bytes] | None = None) -> Parcel:
    """With the code beside the script, or in the working folder if there is no script.

    A config among it comes along only if an argument names it, since others may hold passwords and keys.
    """
    script = None if program[0] == "-m" else Path(program[0]).resolve()
    root, code, size = script.parent if script else Path.cwd(), {}, 0
    for path in {*_code_in(root), *_named_configs(program[1:], root), *([script] if script else [])}:
        if (size := size + path.stat().st_size) > _MOST_BYTES:
            raise Error(f"{root} holds over {_MOST_BYTES // 10**6} MB of code. Give the program a folder of its own.")
        code[str(path.relative_to(root))] = path.read_bytes()
    line = [script.name, *program[1:]] if script else list(program)
    return Parcel(line, str(Path.cwd()), str(root), code, dict(attachments or {}))


def unpack(parcel: Parcel, scratch: Path) -> tuple[list[str], Path, Path]:
    """Returns this node's command line, working folder and folder of code."""
    folder, code = Path(parcel.working_folder), Path(parcel.code_folder)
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
