"""Giving a machine that lacks a run's data the files of the first that has them. It keeps them in its cache."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import torch

from oddfleet.comm.collectives import send
from oddfleet.comm.group import Group
from oddfleet.comm.raw import from_bytes, host_bytes
from oddfleet.config.errors import Error
from oddfleet.config.stored import cache_folder
from oddfleet.config.units import format_bytes
from oddfleet.recipes.job.config import Config
from oddfleet.recipes.job.request import lacking_data, no_such_data
from oddfleet.recipes.job.resume import files_checksum
from oddfleet.recipes.readers.cache import cached, is_cached
from oddfleet.recipes.readers.files import list_files

_KIND = "data"
_CHUNK_BYTES = 1 << 24


def with_shared_data(group: Group, config: Config) -> Config:
    """With the path of this machine's copy for each that it lacks. All ranks call it."""
    lacking = group.exchange("the data that is lacking", lacking_data(config))
    for name in sorted({name for names in lacking for name in names}):
        owners = [rank for rank, names in enumerate(lacking) if name not in names]
        if not owners:
            raise no_such_data(config, name)
        copy = _share(group, getattr(config, name), owners)
        if copy:
            config = dataclasses.replace(config, **{name: str(copy)})  # type: ignore[arg-type]
    return config


def _share(group: Group, path: str | None, owners: list[int]) -> Path | None:
    source = owners[0]
    root = Path(path or "")
    offer = None
    if group.rank == source and path:
        files = [(file.relative_to(root.parent).as_posix(), file.stat().st_size) for file in list_files(root)]
        offer = root.name, files, files_checksum(path)
    key = group.exchange("the data's files", offer)[source]
    if key is None:  # That machine was given no such setting, which the comparison of settings will say.
        return None
    name, files, _ = key
    if any(Path(file).is_absolute() or ".." in Path(file).parts for file in [name, *(file for file, _ in files)]):
        raise Error(f"The files of {name} have names that lead out of their folder. Give each machine its own copy.")

    me = group.members[group.rank]
    wants = group.rank not in owners and not is_cached(_KIND, key)
    caches = group.exchange("the copies of the data", wants and [me.host, me.address, str(cache_folder())])
    takers = [rank for rank, cache in enumerate(caches) if cache and cache not in caches[:rank]]
    if takers:
        logging.getLogger(__name__).info("Sending %s, %s", name, format_bytes(sum(size for _, size in files)))

        def transfer(folder: Path) -> None:
            for file, size_bytes in files:
                _send_file(group, folder / file, size_bytes, source, takers)

        if group.rank in takers:
            cached(_KIND, key, lambda draft: transfer(draft / _KIND))
        else:
            transfer(root.parent)
    group.exchange("the end of the data")
    return None if group.rank in owners else cached(_KIND, key, lambda _: None)[0] / _KIND / name


def _send_file(group: Group, path: Path, size_bytes: int, source: int, takers: list[int]) -> None:
    is_taker = group.rank in takers
    if is_taker:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    takes_part = is_taker or group.rank == source
    with path.open("wb" if is_taker else "rb") if takes_part else contextlib.nullcontext() as file:
        for start in range(0, size_bytes, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size_bytes - start)
            if file is None:
                send(group, None, source, takers)
            elif is_taker:
                send(group, chunk := torch.empty(length, dtype=torch.uint8, device="cpu"), source, takers)
                file.write(host_bytes(chunk))
            else:
                send(group, from_bytes(file.read(length), torch.uint8, (length,)), source, takers)
