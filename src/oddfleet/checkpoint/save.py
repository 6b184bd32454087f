"""Saving: the main rank gathers one whole tensor at a time and writes it, so only it needs a disk."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from oddfleet.checkpoint import frozen
from oddfleet.checkpoint.folder import Draft, explained
from oddfleet.checkpoint.optimizers import take_apart
from oddfleet.checkpoint.state import TrainingState
from oddfleet.checkpoint.tensor_file import file_order
from oddfleet.comm.group import Group
from oddfleet.pieces.move import Spread, by_name, gather, survey
from oddfleet.pieces.piece import Box, Piece
from oddfleet.pieces.tensor_reader import Entry
from oddfleet.pieces.values import encode
from oddfleet.rows.generators import generator_states
from oddfleet.spec.errors import Error
from oddfleet.spec.manifest import Manifest, Recipe, StoredFile


def save_checkpoint(group: Group, state: TrainingState, folder: Path, extra: Any, recipe: Recipe | None) -> None:
    contents = _Contents(group)
    values = contents.collect(state, extra)
    spreads, held = survey(group, contents.pieces), by_name(contents.pieces)
    checksums = frozen.frozen_checksums(group, state.pieces())
    frozen_names = {f"model/{name}" for name in checksums}

    with explained("checkpoint", folder):
        draft = Draft(folder) if group.rank == 0 else None
        try:
            known = state.frozen_file
            shared = group.exchange("sharing", draft is not None and frozen.share(draft, known, checksums))[0]
            parts = {"state": {name: spread for name, spread in spreads.items() if name not in frozen_names}}
            if frozen_names and not shared:
                parts["frozen"] = {name: spread for name, spread in spreads.items() if name in frozen_names}
            files = [file for kind, part in parts.items() if (file := _write(group, draft, kind, part, held))]
            if draft is not None:
                files += [known.stored] if known and shared else []
                draft.commit(
                    Manifest(state.progress.run, state.progress.steps, files, contents.follows, values, recipe)
                )
                state.frozen_file = frozen.remember(folder, files[-1], checksums) if frozen_names else None
        finally:
            if draft is not None:
                with contextlib.suppress(OSError):
                    draft.sweep()
    group.exchange("the end")


def _write(
    group: Group,
    draft: Draft | None,
    kind: str,
    spreads: Mapping[str, Spread],
    held: Mapping[str, Mapping[Box, Tensor]],
) -> StoredFile | None:
    entries = file_order(Entry(name, spread.shape, spread.dtype) for name, spread in spreads.items())

    def arriving() -> Iterator[Any]:
        for entry in entries:
            yield gather(group, spreads[entry.name], held.get(entry.name, {}))

    if draft is not None:
        return draft.write(kind, entries, arriving())
    for _ in arriving():
        pass
    return None


class _Contents:
    """Turns the training state into pieces, under their names in the checkpoint, and JSON."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.pieces: list[Piece] = []
        self.follows: dict[str, str] = {}

    def collect(self, state: TrainingState, extra: Any) -> dict[str, Any]:
        """Returns the manifest's values, which are complete on the main rank."""
        group, model = self._group, state.pieces()
        replica = self._weights(state)
        settings, by_piece = [], []
        for index, (optimizer, names) in enumerate(zip(state.optimizers, state.groups(), strict=True)):
            whole, states = take_apart(optimizer, model, names)
            settings.append(whole)
            first = {piece: value for piece, value in states.items() if piece.ranks[0] == group.rank}
            by_piece.append({p.name: self._encode(s, f"optimizer/{index}/{p.name}", p) for p, s in first.items()})
            if state.sync.local and group.rank:
                replica[f"optimizer {index}"] = {piece.label: value for piece, value in states.items()}
        own = {
            "generators": generator_states(group.device),
            **{name: part.state_dict() for name, part in state.own.items()},
            "sync": state.sync.state_dict(),
            "replica": replica,
        }
        mine = {"rank": self._encode(own, f"rank/{group.rank}"), "states": by_piece, "follows": self.follows}
        reports = group.exchange("each rank's state", mine)
        self.follows = {name: followed for report in reports for name, followed in report["follows"].items()}
        if group.rank:
            return {}

        for scheduler in state.schedulers:
            if not hasattr(scheduler, "state_dict"):
                raise Error(f"The scheduler {type(scheduler).__name__} can't be saved. Give it a state_dict method.")
        common = {
            "extra": extra,
            "module_state": state.weights.keys()[1],
            "optimizers": settings,
            "schedulers": [{"kind": type(each).__name__, "state": each.state_dict()} for each in state.schedulers],
            "ema_updates": state.average.updates if state.average else 0,
            "sync": state.sync_name,
            "layout": {"name": state.placement_name, "state": state.layout.state_dict()},
            **{name: part.state_dict() for name, part in {"progress": state.progress, **state.shared}.items()},
        }
        return {
            **{name: self._encode(value, name) for name, value in common.items()},
            "ranks": [report["rank"] for report in reports],
            "optimizer_states": [
                {name: value for report in reports for name, value in report["states"][index].items()}
                for index in range(len(state.optimizers))
            ],
        }

    def _weights(self, state: TrainingState) -> dict[str, Any]:
        """Add the agreed model and its running average. Returns this replica's own, where they differ from those."""
        entries = []
        for live, piece in zip(state.weights.pieces(), state.pieces(), strict=True):
            entries.append((f"model/{piece.name}", live, piece))
            if state.average and (average := state.average.tensors.get((live.name, live.box))) is not None:
                tensor = nn.Parameter(average) if isinstance(live.tensor, nn.Parameter) else average.detach()
                entries.append((f"ema/{piece.name}", dataclasses.replace(live, tensor=tensor), piece))
        own, replica = [live.tensor.detach() for _, live, _ in entries], {}
        with state.sync.agreed([live for _, live, _ in entries]):
            for (name, live, piece), tensor in zip(entries, own, strict=True):
                self._cut_like(piece, name, live.tensor.detach())
                if live.tensor.data_ptr() != tensor.data_ptr():
                    replica[name.removesuffix(piece.name) + piece.label] = tensor
        return replica

    def _encode(self, value: Any, name: str, of: Piece | None = None) -> Any:
        """A tensor with the shape of the piece that it is `of` is cut like it. Any other is whole."""
        tensors: dict[str, Tensor] = {}
        encoded = encode(value, name, tensors)
        for path, tensor in tensors.items():
            if of is not None and tensor.shape == of.tensor.shape:
                self._cut_like(of, path, tensor)
            else:
                self.pieces.append(Piece.whole(path, tensor, of.ranks if of else [self._group.rank]))
        return encoded

    def _cut_like(self, piece: Piece, name: str, tensor: Tensor) -> None:
        self.pieces.append(dataclasses.replace(piece, name=name, tensor=tensor))
        self.follows[name] = piece.name
