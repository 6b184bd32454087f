"""The units that are gathered on this rank, and how they reach the model.

The model's parameters stay hollow. A unit's whole tensors come out of one autograd node, which leads back to them, and
stand in their slots while one of the unit's modules runs. A unit is fetched when something needs it, and dropped:

    keep=none      when another is fetched, unless its module is still running, and after its backward
    keep=forward   after its backward
    keep=all       when its pieces change
"""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.layouts.sharded.saved import SavedWeights
from oddfleet.layouts.sharded.units import Unit
from oddfleet.pieces.guard import absent, changed_in_a_pass
from oddfleet.rows.modes import uncompiled, with_forwards
from oddfleet.spec.errors import Error
from oddfleet.spec.sharded import Keep


class Residence:
    def __init__(self, units: Sequence[Unit], keep: Keep, expect: Callable[[int, list[str]], None]) -> None:
        """`expect` hears, in backward, which parameters of a unit are about to get their gradients."""
        self.values: dict[int, list[Tensor]] = {}
        self.saved = SavedWeights(self.whole)
        self._units, self._keep, self._expect = units, keep, expect
        self._parameters: dict[str, Any] = {kept.name: kept.tensor for unit in units for kept in unit.parameters}
        self._places = {kept.name: (u, i) for u, unit in enumerate(units) for i, kept in enumerate(unit.parameters)}
        self._needs: dict[nn.Module, list[int]] = {}
        for number, unit in enumerate(units):
            for module in unit.modules:
                self._needs.setdefault(module, []).append(number)
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._linked: dict[int, Sequence[Tensor]] = {}
        self._running = Counter[int]()
        self._fetch: Callable[[int], list[Tensor]] | None = None
        self._check: Callable[[int, list[Tensor]], None] | None = None

    @contextlib.contextmanager
    def during_a_pass(
        self, fetch: Callable[[int], list[Tensor]], check: Callable[[int, list[Tensor]], None] | None = None
    ) -> Iterator[None]:
        """`check` sees each unit before it is dropped. With one, weights are told from activations in any case."""
        self._fetch, self._check = fetch, check
        hooks = self.saved.hooks() if self._keep != "all" or check else contextlib.nullcontext()
        for module in self._needs:  # The same objects from pass to pass, or torch.compile would compile again.
            if getattr(self._forwards.get(module), "__wrapped__", None) != module.forward:
                self._forwards[module] = self._forward_of(module)
        try:
            with absent(self._parameters, self), with_forwards(self._forwards), hooks:
                yield
            for unit in list(self.values):
                self._refuse_changes(unit)
        except BaseException:
            self.clear()
            raise
        finally:
            self._fetch = self._check = None
            self._linked.clear()
        if self._keep != "all":
            self.clear()

    def whole(self, name: str) -> Tensor:
        unit, index = self._places[name]
        return self._wholes(unit)[index]

    def relink(self, name: str) -> None:
        self._linked.pop(self._places[name][0], None)

    def after_backward(self, unit: int) -> None:
        if self._keep != "all" and unit in self.values and not self._running[unit]:
            self._refuse_changes(unit)
            self.drop(unit)

    def drop(self, unit: int) -> None:
        self.values.pop(unit, None)
        self._linked.pop(unit, None)
        self.saved.forget({kept.name for kept in self._units[unit].parameters})

    def clear(self) -> None:
        self.values.clear()
        self._linked.clear()
        self.saved.forget(set(self._parameters))

    @uncompiled
    def _wholes(self, unit: int) -> Sequence[Tensor]:
        if unit in self._linked:
            return self._linked[unit]
        if self._fetch is None:
            raise Error("Backward ran after its pass was over. Under the layout sharded, call it inside the loss.")
        parameters = self._units[unit].parameters
        with torch.inference_mode(False), torch.enable_grad():
            if unit not in self.values:
                for other in [u for u in self.values if self._is_passing(u) and not self._running[u]]:
                    self._refuse_changes(other)
                    self.drop(other)
                self.values[unit] = self._fetch(unit)
                for kept, value in zip(parameters, self.values[unit], strict=True):
                    self.saved.add(kept.name, value, is_dropped=self._is_passing(unit))
            names, expect = [kept.name for kept in parameters], functools.partial(self._expect, unit)
            wholes: Sequence[Tensor] = _Link.apply(self.values[unit], names, expect, *(k.tensor for k in parameters))  # type: ignore[no-untyped-call]
        for whole in wholes:
            torch_compat.pass_as_parameter(whole)
        self._linked[unit] = wholes
        return wholes

    def _is_passing(self, unit: int) -> bool:
        return self._keep == "none" and not self._units[unit].is_rest

    def _refuse_changes(self, unit: int) -> None:
        for kept, value in zip(self._units[unit].parameters, self.values[unit], strict=True):
            if torch_compat.version(value) and not isinstance(
                kept.owner, nn.RNNBase
            ):  # cuDNN moves those to one buffer.
                raise changed_in_a_pass(kept.name)
        if self._check:
            self._check(unit, self.values[unit])

    def _forward_of(self, module: nn.Module) -> Callable[..., Any]:
        """torch.compile breaks its graph here, and compiles the module's own forward apart."""

        forward = module.forward

        def gathered(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for unit in self._needs[module]:
                    stack.enter_context(self._in_its_slots(unit))
                return forward(*args, **kwargs)

        return functools.wraps(forward)(torch.compiler.disable(gathered, recursive=False))

    @contextlib.contextmanager
    def _in_its_slots(self, unit: int) -> Iterator[None]:
        filled = []
        for kept, whole in zip(self._units[unit].parameters, self._wholes(unit), strict=True):
            for slot in kept.slots:
                if slot.table.get(slot.key) is kept.tensor:  # Not if it is there already, or another stands in.
                    slot.table[slot.key] = whole
                    filled.append((slot, kept.tensor))
        self._running[unit] += 1
        try:
            yield
        finally:
            self._running[unit] -= 1
            for slot, parameter in filled:
                slot.table[slot.key] = parameter
                if isinstance(slot.path[-1], nn.RNNBase):  # Which keeps a list of its weights.
                    setattr(slot.path[-1], slot.key, parameter)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: list[Tensor], names: list[str], expect: Callable[[list[str]], None], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.names, ctx.expect = names, expect
        wholes = tuple(value.detach() for value in values)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(w for w, needs in zip(wholes, ctx.needs_input_grad[3:], strict=True) if not needs)
        )
        return wholes

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.expect([name for name, gradient in zip(ctx.names, gradients, strict=True) if gradient is not None])
        return None, None, None, *gradients
