"""An optimizer's settings and state, keyed by the names of parameters and so free of any layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oddfleet.pieces.piece import Piece
from oddfleet.pieces.pointing import beside
from oddfleet.spec.errors import Error
from oddfleet.spec.text import format_names

_OF_THE_RANK = ("foreach", "fused", "capturable", "param_names")


def groups_of(optimizer: Optimizer, parameters: Sequence[Piece]) -> list[list[Piece]]:
    pieces = {id(piece.tensor): piece for piece in parameters}
    return [[pieces[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]


def take_apart(
    optimizer: Optimizer, parameters: Sequence[Piece], names: Sequence[Sequence[str]]
) -> tuple[dict[str, Any], dict[Piece, Any]]:
    """What holds for the whole optimizer, and the state of each piece."""
    groups, packed = groups_of(optimizer, parameters), optimizer.state_dict()
    numbered = {
        number: piece
        for group, pieces in zip(packed["param_groups"], groups, strict=True)
        for number, piece in zip(group["params"], pieces, strict=True)
    }
    settings = {
        "kind": type(optimizer).__name__,
        "groups": [{**group, "params": listed} for group, listed in zip(packed["param_groups"], names, strict=True)],
        "state": {key: value for key, value in packed["state"].items() if key not in numbered},
        "rest": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }
    return settings, {numbered[key]: value for key, value in packed["state"].items() if key in numbered}


def check_optimizers(
    source: str,
    stored: Sequence[Mapping[str, Any]],
    optimizers: Sequence[Optimizer],
    names: Sequence[Sequence[Sequence[str]]],
) -> None:
    advice = "Build the optimizer as it was. For the weights alone, export the checkpoint and load those."
    kinds, stored_kinds = [type(optimizer).__name__ for optimizer in optimizers], [entry["kind"] for entry in stored]
    if kinds != stored_kinds:
        raise Error(f"{source} was saved with {', '.join(stored_kinds)}, not {', '.join(kinds)}. {advice}")
    for entry, groups in zip(stored, names, strict=True):
        then = {(name, number) for number, group in enumerate(entry["groups"]) for name in group["params"]}
        now = {(name, number) for number, group in enumerate(groups) for name in group}
        if then != now or len(entry["groups"]) != len(groups):
            moved = format_names(sorted({name for name, _ in then ^ now})) or "empty ones"
            raise Error(f"{source} was saved with other parameter groups in {entry['kind']}: see {moved}. {advice}")


def put_together(
    optimizer: Optimizer, parameters: Sequence[Piece], settings: Mapping[str, Any], state_of: Callable[[Piece], Any]
) -> None:
    """The reverse of `take_apart`. `state_of` gives None for a piece that had no state."""
    groups, states = [], {}
    numbered: list[Piece] = []
    for stored, own, pieces in zip(
        settings["groups"], optimizer.param_groups, groups_of(optimizer, parameters), strict=True
    ):
        numbers = list(range(len(numbered), len(numbered) + len(pieces)))
        groups.append({**stored, **{key: own[key] for key in _OF_THE_RANK if key in own}, "params": numbers})
        numbered += pieces
    states = {number: state for number, piece in enumerate(numbered) if (state := state_of(piece)) is not None}
    own_groups = list(optimizer.param_groups)
    optimizer.load_state_dict({**settings["rest"], "state": settings["state"] | states, "param_groups": groups})
    # Users and schedulers may hold on to the groups, to edit them.
    for own, loaded in zip(own_groups, optimizer.param_groups, strict=True):
        own.update(loaded)
    optimizer.param_groups = own_groups
    for number, state in states.items():
        tensor = numbered[number].tensor
        for key, value in state.items():
            if isinstance(value, Tensor):
                # torch casts all state to the parameter's dtype, and leaves it in the stored memory layout.
                cast = optimizer.state[tensor][key]
                exact = cast if cast.dtype == value.dtype else value.to(cast.device)
                optimizer.state[tensor][key] = beside(exact, tensor) if exact.dim() else exact
