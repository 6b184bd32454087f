"""Cuts a model between its repeated blocks, for PyTorch's pipelines, as its author would by hand.

Every stage runs the model's own forward, so it works out masks and positions for itself. The modules of earlier stages
only hand back what they would have returned, and the stage leaves after its last block.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet.bench.entrants.peer import fill
from oddfleet.bench.workload import logits_of, place_buffers
from oddfleet.spec.errors import Error
from oddfleet.torch_compat import tree_map_only


class _Leave(Exception):
    def __init__(self, output: Any) -> None:
        self.output = output


class Stage(nn.Module):
    """Stage `index` of `count`, with as many blocks as the others. It takes `model` apart for its modules."""

    def __init__(
        self,
        model: nn.Module,
        index: int,
        count: int,
        inputs: Tensor,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """`inputs` is a microbatch, on the stage's device."""
        super().__init__()
        blocks = _chain(model, count)
        start, end = (len(blocks) * each // count for each in (index, index + 1))
        self._first, self._inputs, self._autocast = index == 0, inputs, autocast
        self._run, self._arriving = partial(logits_of, model), list[Tensor]()

        place_buffers(model, inputs.device)
        around = list(_around(model, blocks))
        before, rest_of_output = self._rehearse(around, blocks[0])
        after = [module for module in around if module not in before]
        self.own = nn.ModuleList(
            [*(before if self._first else []), *blocks[start:end], *(after if index == count - 1 else [])]
        )
        fill(self.own, inputs.device)
        if not self._first:
            for module, output in before.items():
                module.forward = partial(_hand_back, output)
        for block in blocks[:start]:
            block.forward = partial(self._hand_on, rest_of_output)
        if index < count - 1:
            blocks[end - 1].register_forward_hook(_leave)
        self.input_bytes = self.output_bytes = 0
        """Of a microbatch, at the cuts."""

        kept = set(self.parameters())
        for parameter in model.parameters():
            if parameter not in kept and not parameter.is_meta:
                parameter.data = parameter.new_empty(()).expand_as(parameter)

    def forward(self, x: Tensor) -> Tensor:
        self._arriving[:], self.input_bytes = [x], 0 if self._first else x.nbytes
        try:
            with self._autocast():
                return self._run(x if self._first else self._inputs)
        except _Leave as leave:
            output: Tensor = leave.output if isinstance(leave.output, Tensor) else leave.output[0]
            self.output_bytes = output.nbytes
            return output.contiguous()
        finally:
            self._arriving.clear()

    def _hand_on(self, rest: tuple[None, ...] | None, *_: Any, **__: Any) -> Any:
        return self._arriving[0] if rest is None else (self._arriving[0], *rest)

    def _rehearse(
        self, around: list[nn.Module], first_block: nn.Module
    ) -> tuple[dict[nn.Module, Any], tuple[None, ...] | None]:
        """What each module that runs before the blocks returns, and whether a block returns more than a tensor."""
        outputs: dict[nn.Module, Any] = {}

        def record(module: nn.Module, _: Any, output: Any) -> None:
            outputs[module] = tree_map_only(Tensor, torch.zeros_like, output)

        device, modules = self._inputs.device, [*around, first_block]
        hooks = [module.register_forward_pre_hook(lambda module, _: fill(module, device)) for module in modules]
        hooks += [module.register_forward_hook(record) for module in around]
        hooks.append(first_block.register_forward_hook(_leave))
        try:
            with torch.no_grad(), self._autocast():
                self._run(self._inputs)
        except _Leave as leave:
            return outputs, None if isinstance(leave.output, Tensor) else (None,) * (len(leave.output) - 1)
        finally:
            for hook in hooks:
                hook.remove()
        raise Error("The model's forward doesn't run its repeated blocks, so they can't be cut into stages.")


def _chain(model: nn.Module, count: int) -> list[nn.Module]:
    """The blocks, each of which feeds the next."""
    lists = list(_lists_of_blocks(model))
    if len(lists) > 1:
        raise Error(f"The model has {len(lists)} lists of blocks, and bench cuts only a single one for PyTorch.")
    blocks = lists[0] if lists else []
    if len(blocks) < count:
        raise Error(f"The model has {len(blocks)} repeated blocks, too few for {count} stages.")
    return blocks


def _lists_of_blocks(module: nn.Module) -> Iterator[list[nn.Module]]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    members = list(module.children())
    if is_list and len({type(member) for member in members}) == 1 and list(members[0].children()):
        yield members
    else:
        for member in members:
            yield from _lists_of_blocks(member)


def _around(module: nn.Module, blocks: list[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules with parameters that neither are nor hold a block."""
    for child in module.children():
        if child in blocks:
            continue
        if any(inner in blocks for inner in child.modules()):
            yield from _around(child, blocks)
        elif list(child.parameters()):
            yield child


def _hand_back(output: Any, *_: Any, **__: Any) -> Any:
    return output


def _leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
    raise _Leave(output)
