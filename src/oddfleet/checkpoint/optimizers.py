"""An optimizer's settings and state, keyed by the names of parameters and so free of any layout."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.data.trees import leaves
from oddfleet.state.optimizer import beside
from oddfleet.state.shard import Shard

_OF_THE_RANK = ("foreach", "fused", "capturable", "param_names")
_NESTED = "nested state dict"
_WRAPPED = "wrapped optimizer "
_PARAMETER = "parameter"


def groups_of(optimizer: Optimizer, parameters: Sequence[Shard]) -> list[list[Shard]]:
    shards = {id(shard.tensor): shard for shard in parameters}
    return [[shards[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]


def take_apart(
    optimizer: Optimizer, parameters: Sequence[Shard], names: Sequence[Sequence[str]]
) -> tuple[dict[str, Any], dict[Shard, Any]]:
    """What holds for the whole optimizer, and the state of each shard."""
    groups = groups_of(optimizer, parameters)
    packed = optimizer.state_dict()
    nested = not {"state", "param_groups"} <= packed.keys()
    saved = {id(leaf) for _, leaf in leaves(packed, "")}
    if nested:  # A wrapper's own form, which is stored as it is.
        numbers = itertools.count()
        packed = {
            "state": {},
            "param_groups": [g | {"params": [next(numbers) for _ in g["params"]]} for g in optimizer.param_groups],
            _NESTED: _with_keys(packed, {id(shard.tensor): (_PARAMETER, shard.label) for shard in parameters}),
        }
    numbered = {
        number: shard
        for group, shards in zip(packed["param_groups"], groups, strict=True)
        for number, shard in zip(group["params"], shards, strict=True)
    }
    settings = {
        "kind": type(optimizer).__name__,
        "groups": [{**group, "params": listed} for group, listed in zip(packed["param_groups"], names, strict=True)],
        "state": {key: value for key, value in packed["state"].items() if key not in numbered},
        "rest": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }
    states = {numbered[key]: value for key, value in packed["state"].items() if key in numbered}
    # A wrapper may leave the state of the optimizer inside it out of its own, as those for SAM do.
    for index, inner in enumerate(_wrapped_by(optimizer)):
        for shard in numbered.values():
            state = inner.state.get(shard.tensor, {})
            if any(isinstance(value, Tensor) and id(value) not in saved for value in state.values()):
                states[shard] = {**states.get(shard, {}), f"{_WRAPPED}{index}": state}
    return settings, states


def check_optimizers(
    source: str,
    stored: Sequence[Mapping[str, Any]],
    optimizers: Sequence[Optimizer],
    names: Sequence[Sequence[Sequence[str]]],
) -> None:
    advice = "Build the optimizer as it was. For the weights alone, pass only='weights'."
    kinds = [type(optimizer).__name__ for optimizer in optimizers]
    stored_kinds = [entry["kind"] for entry in stored]
    if kinds != stored_kinds:
        raise Error(f"{source} was saved with {', '.join(stored_kinds)}, not {', '.join(kinds)}. {advice}")
    for entry, groups in zip(stored, names, strict=True):
        then = {(name, number) for number, group in enumerate(entry["groups"]) for name in group["params"]}
        now = {(name, number) for number, group in enumerate(groups) for name in group}
        if then != now or len(entry["groups"]) != len(groups):
            moved = format_names(sorted({name for name, _ in then ^ now})) or "empty ones"
            raise Error(f"{source} was saved with other parameter groups in {entry['kind']}: see {moved}. {advice}")


def put_together(
    optimizer: Optimizer, parameters: Sequence[Shard], settings: Mapping[str, Any], state_of: Callable[[Shard], Any]
) -> None:
    """The reverse of `take_apart`. `state_of` gives None for a shard that had no state."""
    groups = []
    states = {}
    numbered: list[Shard] = []
    for stored, own, shards in zip(
        settings["groups"], optimizer.param_groups, groups_of(optimizer, parameters), strict=True
    ):
        numbers = list(range(len(numbered), len(numbered) + len(shards)))
        groups.append({**stored, **{key: own[key] for key in _OF_THE_RANK if key in own}, "params": numbers})
        numbered += shards
    states = {number: state for number, shard in enumerate(numbered) if (state := state_of(shard)) is not None}
    wrapped = _wrapped_by(optimizer)
    left_out = [
        (inner, numbered[number].tensor, state.pop(f"{_WRAPPED}{index}"))
        for number, state in states.items()
        for index, inner in enumerate(wrapped)
        if f"{_WRAPPED}{index}" in state
    ]
    packed = {**settings["rest"], "state": settings["state"] | states, "param_groups": groups}
    if _NESTED in packed:
        packed = _with_keys(packed[_NESTED], {(_PARAMETER, shard.label): shard.tensor for shard in parameters})
    with _keeping_objects([*wrapped, optimizer]):
        optimizer.load_state_dict(packed)
    for number, state in states.items():
        tensor = numbered[number].tensor
        for key, value in state.items():
            if isinstance(value, Tensor) and key in optimizer.state.get(tensor, ()):
                # torch casts all state to the parameter's dtype, and leaves it in the stored memory layout.
                cast = optimizer.state[tensor][key]
                exact = cast if cast.dtype == value.dtype else value.to(cast.device)
                optimizer.state[tensor][key] = beside(exact, tensor) if exact.dim() else exact
    for inner, tensor, state in left_out:
        on_device = inner.defaults.get("fused") or inner.defaults.get("capturable")
        inner.state[tensor] = {
            key: beside(value, tensor) if isinstance(value, Tensor) and (key != "step" or on_device) else value
            for key, value in state.items()
        }


@contextlib.contextmanager
def _keeping_objects(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """torch's loading makes new groups and a new state. Users, schedulers and wrappers hold on to the old ones."""
    before = [(each, each.param_groups, list(each.param_groups), each.state) for each in optimizers]
    for each in optimizers:
        each.state.clear()
    yield
    for each, listed, groups, state in before:
        for own, loaded in zip(groups, each.param_groups, strict=True):
            own.update(loaded)
        listed[:] = groups
        state.update(each.state)
        if each.param_groups is not listed:  # A wrapper's may be properties, which follow the optimizer inside.
            each.param_groups = listed
        if each.state is not state:
            each.state = state


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Those among its attributes, at any depth, the innermost first."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            inner = value if isinstance(value, list | tuple) else [value]
            found += [each for each in inner if isinstance(each, Optimizer) and each not in found]
    return found[:0:-1]


def _with_keys(tree: Any, keys: Mapping[Any, Any]) -> Any:
    """Some wrappers key their state by the parameters themselves, which `keys` knows by their `id`."""
    if not isinstance(tree, Mapping):
        return tree
    return {
        keys.get(id(key) if isinstance(key, Tensor) else key, key): _with_keys(value, keys)
        for key, value in tree.items()
    }
