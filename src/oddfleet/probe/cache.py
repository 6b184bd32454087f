"""What earlier runs measured or planned on this fleet: small JSON files on the main rank's disk.

The cache only saves time, so nothing that goes wrong with it fails a run: the entry is then missing.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from oddfleet.comm.group import Group
from oddfleet.spec import stored
from oddfleet.spec.cache import cache_section, is_entry
from oddfleet.spec.version import __version__

_LIFE_SECONDS = 7 * 24 * 3600
_SWITCH = "ODDFLEET_PLAN_CACHE"
_FAILURES = (OSError, RuntimeError, TypeError, ValueError)  # A user with no home folder gets a RuntimeError.


class Cache:
    """Every rank makes each call, inside a call of the group. Keys and values are JSON values."""

    def __init__(self, group: Group) -> None:
        self._group = group

    @functools.cached_property
    def fleet_key(self) -> str:
        """Part of every key. Speeds can change while it stays, so check an entry against a quick measurement."""
        group = self._group
        ranks = group.exchange("the key of the cache", _circumstances())
        return _digest([__version__, group.backend, group.members, ranks])

    def get(self, kind: str, key: object = None) -> Any:
        """The main rank's entry, on all ranks, or None."""
        name, value = self._name(kind, key), None
        with contextlib.suppress(*_FAILURES):
            if (folder := self._folder()) and not _has_expired(folder / name):
                value = json.loads((folder / name).read_bytes())
        return self._group.exchange(f"the cached {kind}", value)[0]

    def put(self, kind: str, key: object, value: object) -> None:
        name = self._name(kind, key)
        with contextlib.suppress(*_FAILURES):
            if folder := self._folder():
                stored.write_whole(folder / name, json.dumps(value))
                (folder / name).chmod(0o600)
                for path in folder.iterdir():
                    if is_entry(path) and _has_expired(path):
                        path.unlink()

    def _name(self, kind: str, key: object) -> str:
        return f"{kind}-{_digest([self.fleet_key, key])}.json"

    def _folder(self) -> Path | None:
        is_off = os.environ.get(_SWITCH, "").lower() in ("0", "off", "no", "false")
        return None if is_off or self._group.rank != 0 else cache_section("planning-v1")


def _has_expired(path: Path) -> bool:
    return abs(time.time() - path.stat().st_mtime) > _LIFE_SECONDS


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _circumstances() -> list[object]:
    """What shapes this rank's speed and its links, as far as that can be seen without timing anything."""
    routes = sorted(item for item in os.environ.items() if re.fullmatch(r"MASTER_ADDR|(GLOO|NCCL)_\w+", item[0]))
    return [str(torch.__version__), torch.get_num_threads(), _digest(routes), _seat(), _traffic_shaping()]


def _seat() -> list[object]:
    """This rank's cores and nice value and, if it is pinned, the nice values of what keeps those very cores busy."""
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # macOS has no affinity.
        me = psutil.Process()
        cores = me.cpu_affinity()
        if len(cores) == psutil.cpu_count():
            return [cores, me.nice()]
        others = [each.info for each in psutil.process_iter(["pid", "status", "cpu_affinity", "nice"])]
        busy = [each for each in others if each["status"] == psutil.STATUS_RUNNING and each["pid"] != me.pid]
        return [cores, me.nice(), sorted(each["nice"] or 0 for each in busy if each["cpu_affinity"] == cores)]
    return []


def _traffic_shaping() -> list[str]:
    """The limits that Linux puts on this host's links, which is how an emulated fleet gets its slow ones."""
    with contextlib.suppress(*_FAILURES, subprocess.SubprocessError):
        if tc := shutil.which("tc") or shutil.which("tc", path="/usr/sbin:/sbin"):
            listing = subprocess.run([tc, "qdisc", "show"], capture_output=True, text=True, timeout=2, check=False)
            return re.findall(r"\b(?:rate|delay|loss) \S+", listing.stdout)
    return []
