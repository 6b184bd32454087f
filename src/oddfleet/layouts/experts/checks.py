"""What would make a step differ from one process's, if experts are apart. It is refused before the update."""

from collections.abc import Iterable, Sequence
from typing import NoReturn

from oddfleet.layouts.experts.layers import Layer
from oddfleet.pieces.holdings import Holdings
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


def refuse_use(name: str) -> NoReturn:
    raise Error(
        f"The loss uses the expert's parameter {name} outside its layer, and this rank doesn't hold it. For a penalty "
        "on weights use the optimizer's weight decay, or else use layout='data'."
    )
