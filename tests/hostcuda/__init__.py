"""A stand-in GPU: a real `cuda` device type for a CPU build of torch, and an NCCL with NCCL's rules.

    python -m tests.hostcuda SCRIPT [ARG ...]
    python -m tests.hostcuda -m oddfleet doctor --devices cuda:0,cuda:1,cpu

Every Python process that the program starts inherits it. docs/gpus.md lists what it has and lacks.
It is only as right as our reading of CUDA and NCCL. Make it stricter wherever their docs or source show a rule that it
lacks, and never bend it to pass a test.

    HOSTCUDA_GPUS       How many there are. Default: 4.
    HOSTCUDA_MEMORY     Bytes, by GPU. Default: 8e9.
    HOSTCUDA_CC         Compute capability by GPU, as in 8.9,6.1. Default: 8.9.
    HOSTCUDA_ARCHS      What torch has kernels for. Default: sm_60 to sm_90.
    HOSTCUDA_FLOPS      The speed of products, by rank. Default: they take no time.
    HOSTCUDA_NCCL       Its version, by rank. Default: 2.28.9.
    HOSTCUDA_PATIENCE   Seconds after which a collective that others don't join counts as a deadlock. Default: 60.
    HOSTCUDA_MPS        1 gives an mps device in place of the CUDA ones.

This module doesn't import torch, since the stand-in's library must be loaded first.
"""

import ctypes
import fcntl
import hashlib
import importlib.abc
import importlib.machinery
import os
import shutil
import subprocess
import sys
from pathlib import Path

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[1] / "build" / "hostcuda"


def why_unavailable():
    """None if the stand-in can run here."""
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the stand-in GPU needs g++, on Linux"
    if any((_torch_folder() / "lib").glob("libtorch_[ch][ui][dp]*")):
        return "the stand-in GPU needs a CPU build of torch, and this is a build for GPUs"
    return None


def environment():
    """Under these variables, a new Python process has the stand-in as soon as it imports torch."""
    paths = [str(_HERE / "startup"), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}


def build(kind):
    """The library for "cuda" or "mps". Compiling it takes some ten seconds, once."""
    source, torch = _HERE / "device.cpp", _torch_folder()
    key = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch)).hexdigest()
    target = _BUILDS / f"{kind}-{key[:16]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with (_BUILDS / f"{kind}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            draft = target.with_suffix(".draft")
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-DAS_MPS={int(kind == 'mps')}", f"-I{torch}/include"]
            libraries = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", source, *flags, *libraries, "-o", draft], check=True)
            draft.rename(target)
    return target


class AroundTorch(importlib.abc.MetaPathFinder):
    """Loads the library before torch, which looks for a GPU's hooks only once, and patches torch afterwards."""

    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_with_the_stand_in(module):
            kind = "mps" if os.environ.get("HOSTCUDA_MPS") == "1" else "cuda"
            library = ctypes.CDLL(build(kind), ctypes.RTLD_GLOBAL)
            load(module)
            from tests.hostcuda import collectives, runtime

            runtime.install(library, kind)
            collectives.install(kind)

        spec.loader.exec_module = load_with_the_stand_in
        return spec


def _torch_folder():
    return Path(importlib.machinery.PathFinder.find_spec("torch").origin).parent
