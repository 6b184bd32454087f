"""Each tensor's figures, which a sync's `inspect_every` asks for."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence

import torch

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.pieces.holdings import Holdings
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.update import Update, norms_of
from oddfleet.reducers.matrices import widened
from oddfleet.spec.errors import Error
from oddfleet.spec.gossip_graph import read_pair
from oddfleet.spec.syncs import SyncOptions
from oddfleet.spec.text import format_names


class Inspection:
    def __init__(self, group: Group, replica: Group, options: SyncOptions, holdings: Holdings, update: Update) -> None:
        self._group, self._replica, self._holdings, self._update = group, replica, holdings, update
        self._every = options.inspect_every
        self._watched, known = options.spectra.split("/") if options.spectra else [], holdings.parameters
        if unknown := [name for name in self._watched if name not in known]:
            raise Error(f"The option spectra names '{unknown[0]}', and the parameters are {format_names(known, 8)}.")
        self._pair = read_pair(options.between, group.size, "between") if self._watched else (0, 0)

    def is_due(self, batches: int) -> bool:
        return self._every is not None and batches % self._every == 0

    def figures(self, trained: Sequence[Piece], grad_norms: Mapping[Piece, float]) -> dict[str, float]:
        """All ranks ask at the same steps."""
        groups = [group for optimizer in self._update.optimizers for group in optimizer.param_groups]
        rates = {id(p): group["lr"] for group in groups if group.get("lr") is not None for p in group["params"]}
        counted = [piece for piece in trained if self._update.counts(piece) and id(piece.tensor) in rates]
        norms = dict(zip(counted, norms_of([piece.tensor.detach() for piece in counted]), strict=True))
        figures = {f"grad_norm/{name}": norm for name, norm in self._whole(grad_norms).items()}
        own_rates = {piece.name: float(rates[id(piece.tensor)]) for piece in counted}
        by_name = ChainMap(*self._replica.exchange("the learning rates", own_rates))
        figures |= {f"effective_lr/{name}": by_name[name] / n**2 for name, n in self._whole(norms).items() if n}
        for name in self._watched:
            own = self._holdings.whole(name, range(self._replica.size))
            assert own is not None
            weights = all_gather(self._group, name, own if self._group.rank in self._pair else own.new_empty(0))
            difference = torch.atleast_1d(widened(weights[self._pair[0]]) - widened(weights[self._pair[1]]))
            values = torch.linalg.svdvals(difference.reshape(len(difference), -1)).tolist()
            figures |= {f"singular_value/{name}/{index}": value for index, value in enumerate(values)}
        return figures

    def _whole(self, norms: Mapping[Piece, float]) -> dict[str, float]:
        """Of this replica's parameters, from those of their pieces."""
        whole: dict[str, float] = {}
        for listed in self._replica.exchange("each tensor's norm", [[p.name, norm] for p, norm in norms.items()]):
            for name, norm in listed:
                whole[name] = math.hypot(whole.get(name, 0), norm)
        return whole
