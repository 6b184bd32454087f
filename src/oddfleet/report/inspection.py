"""Each tensor's figures, which a sync's `inspect_every` asks for."""

from collections.abc import Mapping, Sequence

import torch
from torch.optim import Optimizer

from oddfleet.comm.collectives import all_gather
from oddfleet.comm.group import Group
from oddfleet.pieces.piece import Piece
from oddfleet.pieces.update import norms_of
from oddfleet.reducers.matrices import widened
from oddfleet.spec.errors import Error
from oddfleet.spec.syncs import SyncOptions
from oddfleet.spec.text import format_names
from oddfleet.spec.topology import read_pair


class Inspection:
    def __init__(self, group: Group, options: SyncOptions, parameters: Sequence[Piece]) -> None:
        self._group, self._every = group, options.inspect_every
        names, known = options.spectra.split("/") if options.spectra else [], {p.name: p for p in parameters}
        if unknown := [name for name in names if name not in known]:
            raise Error(f"The option spectra names '{unknown[0]}', and the parameters are {format_names(known, 8)}.")
        self._watched = [known[name] for name in names]
        self._pair = read_pair(options.between, group.size, "between") if names else (0, 0)

    def is_due(self, batches: int) -> bool:
        return self._every is not None and batches % self._every == 0

    def figures(
        self, trained: Sequence[Piece], grad_norms: Mapping[str, float], optimizers: Sequence[Optimizer]
    ) -> dict[str, float]:
        """All ranks ask at the same steps."""
        figures = {f"grad_norm/{name}": norm for name, norm in grad_norms.items()}
        rates = {id(p): g["lr"] for each in optimizers for g in each.param_groups if "lr" in g for p in g["params"]}
        for piece, norm in zip(trained, norms_of([piece.tensor.detach() for piece in trained]), strict=True):
            if norm and rates.get(id(piece.tensor)) is not None:
                figures[f"effective_lr/{piece.name}"] = float(rates[id(piece.tensor)]) / norm**2
        for piece in self._watched:
            own = piece.tensor if self._group.rank in self._pair else piece.tensor.new_empty(0)
            weights = all_gather(self._group, f"the spectrum of {piece.name}", own)
            difference = torch.atleast_1d(widened(weights[self._pair[0]]) - widened(weights[self._pair[1]]))
            values = torch.linalg.svdvals(difference.reshape(len(difference), -1)).tolist()
            figures |= {f"singular_value/{piece.name}/{index}": value for index, value in enumerate(values)}
        return figures
