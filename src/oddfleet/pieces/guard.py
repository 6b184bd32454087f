"""Keeping users from a model whose weights are split, where they would get nonsense."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from oddfleet.comm.group import Group
from oddfleet.rows.modes import uncompiled
from oddfleet.spec.errors import Error


class Guard:
    """Calling these modules, or their `state_dict` or `load_state_dict`, raises unless the trainer does it."""

    def __init__(self, group: Group, modules: Sequence[nn.Module]) -> None:
        """The first module is the model. Only its check runs under torch.compile, which would compile each step."""
        self._check = _Check(group)
        self._hooks = [modules[0].register_forward_pre_hook(uncompiled(self._check.__call__))]
        self._hooks += [module.register_forward_pre_hook(self._check) for module in modules[1:]]
        self._hooks += [register(self._check) for module in modules for register in _state_hooks(module)]

    def abandon(self) -> None:
        """The trainer is closed, and the weights stay split."""
        self._check.closed = True

    def lift(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _state_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [module.register_state_dict_pre_hook, module._register_load_state_dict_pre_hook]


class _Check:
    def __init__(self, group: Group) -> None:
        self._group, self.closed = weakref.ref(group), False

    def __call__(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.closed or (group := self._group()) is None:
            raise Error(
                "This model's weights were split over several ranks, and their trainer is closed. Take them before "
                "that, with trainer.state_dict() or trainer.export(), or build the model anew and load a checkpoint."
            )
        if not group.in_call:
            raise Error(
                "This model's weights are split over several ranks, so it can't be used directly. On every rank, "
                "call trainer.predict(batch) for its output, or trainer.state_dict() or trainer.load_state_dict(). "
                "Or pass layout='data', which keeps the model whole on every rank."
            )
