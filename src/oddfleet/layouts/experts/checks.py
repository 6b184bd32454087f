"""What would make a step differ from one process's, if experts are apart. It is refused before the update."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NoReturn

from torch import nn

from oddfleet.layouts.experts.layers import Layer
from oddfleet.pieces.guard import Keeper
from oddfleet.pieces.holdings import Holdings
from oddfleet.spec.causes import NeedsExpertWeights, Phase, Replan
from oddfleet.spec.errors import Error


class Checks:
    def __init__(self, layers: Sequence[Layer], holdings: Holdings) -> None:
        own = {part.name for layer in layers for part in layer.parts}
        inside = {id(parameter) for layer in layers for parameter in layer.module.parameters()}
        self._shared = {n: p for n, p in holdings.parameters.items() if id(p) in inside and n not in own}
        self._buffers = {name for layer in layers for name, _ in layer.module.named_buffers(prefix=layer.name)}

    def after_passes(self, changed_buffers: Iterable[str]) -> None:
        if changed := self._buffers.intersection(changed_buffers):
            raise Error(
                f"The expert's buffer {min(changed)} changes in a pass, and the experts layout serves an expert's "
                "tokens in parts, on any rank. Use layout='data'."
            )
        for name, parameter in self._shared.items():
            if parameter.requires_grad:
                raise Error(
                    f"An expert shares the trained parameter {name} with another part of the model, so it has no one "
                    "rank to live on. Freeze it, or use layout='data'."
                )


class NotHere(Keeper):
    """A rank's layers never touch the experts that it lacks, but the user's own code may."""

    def __init__(self, phase: Phase) -> None:
        self._phase = phase

    def whole(self, name: str) -> NoReturn:
        if self._phase == "prediction":
            raise Replan(NeedsExpertWeights())
        raise Error(
            f"The loss uses the expert's parameter {name} outside its layer, and this rank doesn't hold it. For a "
            "penalty on weights use the optimizer's weight decay, or else use layout='data'."
        )


def lacking(holdings: Holdings) -> dict[str, nn.Parameter]:
    held = {id(piece.tensor) for piece in holdings.pieces}
    return {name: parameter for name, parameter in holdings.parameters.items() if id(parameter) not in held}


@contextlib.contextmanager
def gathered(holdings: Holdings, names: list[str], ranks: int) -> Iterator[None]:
    """Give these parameters their values on every rank of a replica, for a while."""
    hollows = {name: parameter.data for name, parameter in lacking(holdings).items()}
    try:
        for name in names:
            whole = holdings.whole(name, range(ranks))
            if name in hollows and whole is not None:
                holdings.parameters[name].data = whole.to(hollows[name].device)
        yield
    finally:
        for name, hollow in hollows.items():
            holdings.parameters[name].data = hollow
