"""What goes into a checkpoint: the training state as pieces, under their stored names, and JSON."""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from oddfleet.checkpoint.optimizers import take_apart
from oddfleet.checkpoint.state import CheckpointState
from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.values import encode
from oddfleet.rows.generators import generator_states
from oddfleet.spec.errors import Error


class Contents:
    """This rank's part. A box is listed by its first holder, and by any of `readers` that has a replica of it."""

    def __init__(self, group: Group, readers: Collection[int]) -> None:
        self._group, self._readers = group, readers
        self.pieces: list[Piece] = []
        self.follows: dict[str, str] = {}

    def collect(self, state: CheckpointState, extra: Any) -> dict[str, Any]:
        """Returns the manifest's values, which are complete on the main rank."""
        group, model = self._group, state.pieces()
        replica = self._weights(state)
        settings, by_piece = [], []
        for index, (optimizer, names) in enumerate(zip(state.optimizers, state.groups(), strict=True)):
            whole, states = take_apart(optimizer, model, names)
            settings.append(whole)
            listed = {piece: value for piece, value in states.items() if group.rank in self._holders(piece)}
            by_piece.append({p.name: self._encode(s, f"optimizer/{index}/{p.name}", p) for p, s in listed.items()})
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

    def _weights(self, state: CheckpointState) -> dict[str, Any]:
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
                self.pieces.append(Piece.whole(path, tensor, self._holders(of) if of else [self._group.rank]))
        return encoded

    def _cut_like(self, piece: Piece, name: str, tensor: Tensor) -> None:
        if self._group.rank in (holders := self._holders(piece)):
            self.pieces.append(Piece(name, piece.shape, piece.box, holders, tensor))
            self.follows[name] = piece.name

    def _holders(self, piece: Piece) -> tuple[int, ...]:
        first, *others = piece.ranks
        return (first, *(rank for rank in others if rank in self._readers and isinstance(piece.tensor, nn.Parameter)))
