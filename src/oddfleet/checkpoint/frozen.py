"""Frozen weights go in a file of their own, which later checkpoints share for as long as the weights stay the same."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from oddfleet.checkpoint.folder import Draft
from oddfleet.checkpoint.state import FrozenFile
from oddfleet.comm.group import Group
from oddfleet.comm.raw import checksum
from oddfleet.pieces.piece import Piece
from oddfleet.spec.manifest import StoredFile


def frozen_checksums(group: Group, pieces: Sequence[Piece]) -> dict[str, list[int]]:
    """Of each piece of each frozen parameter. Nothing cheaper would notice an edit through `.data`."""
    mine = [
        [piece.name, checksum(piece.tensor)]
        for piece in pieces
        if isinstance(piece.tensor, nn.Parameter) and not piece.tensor.requires_grad and piece.ranks[0] == group.rank
    ]
    checksums: dict[str, list[int]] = {}
    for name, value in (entry for listed in group.exchange("the frozen weights", mine) for entry in listed):
        checksums.setdefault(name, []).append(value)
    return checksums


def remember(folder: Path, stored: StoredFile, checksums: dict[str, list[int]]) -> FrozenFile:
    path = folder.absolute() / stored.name
    return FrozenFile(path, stored, path.stat().st_mtime_ns, checksums)


def share(draft: Draft, known: FrozenFile | None, checksums: dict[str, list[int]]) -> bool:
    if known is None or known.checksums != checksums or not known.path.exists():
        return False
    status = known.path.stat()
    untouched = (status.st_size, status.st_mtime_ns) == (known.stored.size_bytes, known.modified_ns)
    return untouched and draft.link(known.path)
