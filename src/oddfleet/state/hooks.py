"""What a script has attached to its gradients and its optimizers, and the tensors that it trains by itself.

In one process each of them sees the whole batch's gradient, once. So hooks are off while the parts run, and are called
when the parts have been added up.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from oddfleet import torch_compat
from oddfleet.comm.collectives import summed
from oddfleet.comm.group import Group
from oddfleet.config.errors import Error
from oddfleet.data.trees import tensors_in
from oddfleet.state.guard import Keeper, absent, aliases_of, gradients_absent
from oddfleet.state.shard import Distribution, inside, move, whole_box
from oddfleet.state.sharded_state import ShardedState
from oddfleet.torch_compat import TorchDispatchMode


def hooked(sharded_state: ShardedState) -> list[str]:
    """The parameters that have hooks on their gradients, last first, as backward reaches them."""
    return [name for name, p in reversed(sharded_state.parameters.items()) if any(torch_compat.gradient_hooks(p))]


def has_aliases(sharded_state: ShardedState) -> bool:
    """Whether the script holds a trained weight by another tensor, as `.data` and `state_dict()` give.

    That tensor wouldn't follow the weight to another rank. What only an old graph of autograd holds doesn't count.
    """
    trained = [parameter for parameter in sharded_state.parameters.values() if parameter.requires_grad]
    return bool(aliases_of({weight.untyped_storage() for weight in trained if torch_compat.has_alias(weight)}))


def needs_the_whole_model(sharded_state: ShardedState, optimizers: Sequence[Optimizer]) -> bool:
    """Whether it has hooks that may read or change any parameter, or weights in int8, which can't move."""
    parameters = sharded_state.parameters.values()
    is_hooked = any(torch_compat.gradient_hooks(p)[1] for p in parameters)
    return is_hooked or any(p.dtype == torch.int8 for p in parameters) or any(map(torch_compat.step_hooks, optimizers))


@torch.no_grad()
def call_gradient_hooks(sharded_state: ShardedState, replica: Group, names: Sequence[str]) -> None:
    """All ranks of a replica call it. A gradient that lies in parts is put together for its hooks."""
    mine = [name for name in names if any(shard.tensor.grad is not None for shard in sharded_state.of(name))]
    with_gradients = set().union(*replica.exchange("the gradients that have hooks", mine))
    for name in filter(with_gradients.__contains__, names):
        parameter = sharded_state.parameters[name]
        shards = sharded_state.of(name)
        places = dict(sharded_state.placement[name])
        if any(shard.tensor is parameter for shard in shards):
            _call_hooks(parameter)
            continue
        if torch_compat.gradient_hooks(parameter)[1] and shards:
            raise Error(
                f"{name} has a hook that runs after its gradient is stored, and no rank holds all of that parameter. "
                "Use register_hook, or the layout data or pipeline."
            )
        box = whole_box(parameter.shape)
        held = {s.box: torch.zeros_like(s.tensor) if s.tensor.grad is None else s.tensor.grad for s in shards}
        holders = tuple(sorted(set().union(*places.values())))
        if len(places) > 1:
            held = move(replica, Distribution(tuple(parameter.shape), parameter.dtype, places), held, {box: holders})
        if shards:
            gradient = _through_hooks(parameter, held[box].to(replica.device))
            for shard in shards:
                shard.tensor.grad = inside(gradient, box, shard.box).to(shard.tensor.device, copy=True)


def _through_hooks(tensor: Tensor, gradient: Tensor) -> Tensor:
    for hook in list((torch_compat.gradient_hooks(tensor)[0] or {}).values()):
        replaced = hook(gradient)
        gradient = gradient if replaced is None else replaced
    return gradient


def _call_hooks(tensor: Tensor, earlier: Tensor | None = None) -> None:
    """`earlier` is a gradient that it had before, which the user hasn't cleared."""
    assert tensor.grad is not None
    gradient = _through_hooks(tensor, tensor.grad)
    tensor.grad = gradient.clone() if earlier is None else earlier + gradient
    for hook in list((torch_compat.gradient_hooks(tensor)[1] or {}).values()):
        hook(tensor)


class OutsideGradients:
    """Of tensors that the loss trains and no optimizer of the trainer holds, from a step's start to its update.

    The user steps and clears those, so each gets the whole batch's gradient added to what it had, on every rank.
    """

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._earlier: list[Tensor | None] = []

    def include(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if not any(tensor is known for known in self.tensors):
                self.tensors.append(tensor)
                self._earlier.append(tensor.grad)
                tensor.grad = None

    @torch.no_grad()
    def conclude(self, peers: Group, divisor: float) -> None:
        """All peers call it. A step that is skipped, with a divisor of 0, adds nothing."""
        reports = peers.exchange("the gradients outside the model", [x.grad is not None for x in self.tensors])
        for tensor, earlier, *used in zip(self.tensors, self._earlier, *reports, strict=True):
            own = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
            tensor.grad = earlier
            if any(used) and divisor:
                tensor.grad = summed(peers, "a gradient outside the model", own) / divisor
                _call_hooks(tensor, earlier)
        self.__init__()  # type: ignore[misc]

    def roll_back(self) -> None:
        for tensor, earlier in zip(self.tensors, self._earlier, strict=True):
            tensor.grad = earlier
        self.__init__()  # type: ignore[misc]


@contextlib.contextmanager
def guarding_step_hooks(sharded_state: ShardedState, optimizer: Optimizer) -> Iterator[None]:
    """Where an optimizer holds only this rank's shards, its hooks may treat each element or row apart, no more."""
    tables = [(hooks, dict(hooks)) for hooks in torch_compat.step_hooks(optimizer) if sharded_state.is_split]
    lacking = sharded_state.lacking
    has_whole_rows = bool(tables) and all(
        shard.tensor.shape[1:] == sharded_state.parameters[shard.name].shape[1:] for shard in sharded_state.shards
    )

    def watched(hook: Callable[..., Any], *args: Any) -> Any:
        tensors = [x for shard in sharded_state.shards for x in (shard.tensor, shard.tensor.grad) if x is not None]
        with (
            _Elementwise(tensors, has_whole_rows),
            gradients_absent(lacking, _Refusing()),
            absent(lacking, _Refusing()),
        ):
            return hook(*args)

    for hooks, entries in tables:
        hooks.update({key: functools.partial(watched, hook) for key, hook in entries.items()})
    try:
        yield
    finally:
        for hooks, entries in tables:
            hooks.update({key: hook for key, hook in entries.items() if key in hooks})


def _refusal(what: str) -> Error:
    return Error(
        f"A hook of the optimizer {what}, and under this layout a rank has only a part of the parameters and their "
        "gradients. Use the trainer's clip_norm, or trainer.gathered() between steps, or the layout data."
    )


class _Refusing(Keeper):
    def whole(self, name: str) -> Tensor:
        raise _refusal(f"uses {name}")


_ALONG_DIMENSIONS = ("linalg_vector_norm", "sum", "mean", "amax")


class _Elementwise(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor], has_whole_rows: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._has_whole_rows = has_whole_rows
        self._storages = {tensor.untyped_storage() for tensor in tensors if not tensor.is_sparse}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(not x.is_sparse and x.untyped_storage() in self._storages for x in tensors_in(args)):
            name = func.overloadpacket.__name__
            is_many = name.startswith("_foreach") and not any(word in name for word in ("norm", "max"))
            is_plain = torch.Tag.pointwise in func.tags or name in ("detach", "copy_", "zero_", "_to_copy")
            dims = next((x for x in args if isinstance(x, list)), []) if name in _ALONG_DIMENSIONS else []
            is_by_rows = self._has_whole_rows and dims and all(dim % args[0].dim() for dim in dims)
            if not (is_plain or is_many or is_by_rows):
                raise _refusal(f"calls {name}")
            self._storages |= {x.untyped_storage() for x in tensors_in(result) if not x.is_sparse}
        return result
