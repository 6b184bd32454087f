"""Keeps a script from changing the files of its real runs.

What it writes to an old file through `open`, `torch.save` or safetensors goes to a stand-in, and it reads that back.
Any other way in which Python changes or removes an old file is refused.
"""

import builtins
import contextlib
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from oddfleet.spec.errors import Error

_CACHES = {".cache", "__pycache__"}
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_WRITES = os.O_WRONLY | os.O_RDWR


def stand_in(path: str | os.PathLike[str], folder: Path) -> Path:
    """Where in a run's folder something goes that is meant for `path`."""
    return folder / "files" / os.path.realpath(path).lstrip(os.sep)


def shelter_files(folder: Path, began: float) -> None:
    """For the rest of this process. Files are old if they last changed before `began`."""
    real_open, real_save, real_save_file = io.open, torch.save, safetensors.torch.save_file

    def diverted(file: Any, mode: str) -> Any:
        if not isinstance(file, str | os.PathLike) or not _is_old(file, began):
            return file
        other = stand_in(os.fsdecode(file), folder)
        if set(mode) & set("wa+") and not other.exists():
            other.parent.mkdir(parents=True, exist_ok=True)
            with real_open(other, "ab") as copy, real_open(file, "rb") as original:
                shutil.copyfileobj(io.BytesIO() if "w" in mode else original, copy)
        return other if other.exists() else file

    def sheltered_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(diverted(file, mode), mode, *args, **kwargs)

    def sheltered_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        real_save(obj, diverted(f, "w"), *args, **kwargs)

    def sheltered_save_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        real_save_file(tensors, diverted(filename, "w"), *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = sheltered_open
    vars(torch)["save"], vars(safetensors.torch)["save_file"] = sheltered_save, sheltered_save_file
    sys.addaudithook(_refuser(began))


def _refuser(began: float) -> Callable[[str, tuple[Any, ...]], None]:
    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            paths = arguments[:2]
        elif event in ("os.truncate", "shutil.rmtree") or (event == "open" and arguments[2] & _WRITES):
            paths = arguments[:1]
        else:  # A name in another folder is rmtree's, which has been judged whole.
            paths = arguments[:1] if event == "os.remove" and arguments[1] == -1 else ()
        for path in (os.fsdecode(path) for path in paths if not isinstance(path, int)):
            inside = () if event == "open" else (Path(at, name) for at, _, names in os.walk(path) for name in names)
            if _is_old(path, began) or any(_is_old(file, began) for file in inside):
                raise Error(
                    f"The script was about to replace or remove {path}, and verify keeps what earlier runs saved. "
                    "Give the script another place to write to."
                )

    return refuse


def _is_old(path: str | os.PathLike[str], began: float) -> bool:
    with contextlib.suppress(OSError, ValueError):
        found, whole = os.stat(path), Path(os.fsdecode(path)).absolute()  # noqa: PTH116
        is_spared = str(whole).startswith(_SYSTEM) or not _CACHES.isdisjoint(whole.parts)
        return stat.S_ISREG(found.st_mode) and found.st_size > 0 and found.st_mtime < began and not is_spared
    return False
