"""Moving one parameter's belongings, such as an optimizer's state, along with its pieces."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from oddfleet.comm.group import Group
from oddfleet.comm.raw import dtype_name, dtype_named
from oddfleet.pieces.move import Places, Spread, move
from oddfleet.pieces.piece import Box, box_shape, whole_box
from oddfleet.pieces.values import decode, encode


def outline(box: Box, belongings: Any) -> list[Any]:
    """What other ranks must know of one piece's belongings, as JSON. A tensor of the piece's shape is cut like it."""
    tensors: dict[str, Tensor] = {}
    encoded = encode(belongings, "", tensors)
    shapes = {path: None if tensor.shape == box_shape(box) else tensor.shape for path, tensor in tensors.items()}
    return [encoded, {path: [dtype_name(tensors[path].dtype), shape] for path, shape in shapes.items()}]


def relocate(
    group: Group, spread: Spread, held: Mapping[Box, Any], outlined: list[Any], targets: Places
) -> dict[Box, Any]:
    """The belongings of this rank's boxes of `targets`, from those of the boxes that it `held`. All ranks call it."""
    encoded, kinds = outlined
    had: dict[Box, dict[str, Tensor]] = {box: {} for box in held}
    for box, belongings in held.items():
        encode(belongings, "", had[box])
    got: dict[Box, dict[str, Tensor]] = {box: {} for box, ranks in targets.items() if group.rank in ranks}
    owners, receivers = (tuple(sorted(set().union(*places.values()))) for places in (spread.places, targets))
    for path, (dtype, shape) in kinds.items():
        parts = {box: tensors[path] for box, tensors in had.items()}
        if shape is None:
            moved = move(group, dataclasses.replace(spread, dtype=dtype_named(dtype)), parts, targets)
        else:  # Such as a count of steps, which every piece has for itself.
            whole, own = whole_box(shape), list(parts.values())[:1]
            source = Spread(tuple(shape), dtype_named(dtype), {whole: owners})
            copies = move(group, source, dict.fromkeys([whole] * len(own), *own), {whole: receivers})
            moved = {box: copies[whole].clone() for box in got}
        for box, tensor in moved.items():
            got[box][path] = tensor
    return {box: decode(encoded, tensors) for box, tensors in got.items()}
