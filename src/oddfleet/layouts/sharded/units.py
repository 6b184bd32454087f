"""Units: the sets of parameters that are gathered as one, and the modules whose calls need them."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from oddfleet.layouts.units import repeated_blocks
from oddfleet.pieces.fill.blanks import Kept, kept_tensors

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclass(frozen=True, eq=False)
class Unit:
    name: str
    parameters: list[Kept]
    modules: list[nn.Module]
    is_rest: bool = False
    """Whether it is the small parameters from all over the model, which stay gathered for a whole pass."""

    @property
    def nbytes(self) -> int:
        return sum(kept.tensor.nbytes for kept in self.parameters)


def find_units(model: nn.Module, least: float | None) -> list[Unit]:
    """Each innermost module with `least` parameters. By default the repeated blocks, and large modules beside them."""
    left = {id(k.tensor): k for k in kept_tensors(model) if k.kind == "parameter" and k.tensor.numel()}
    blocks = set(repeated_blocks(model).values()) if least is None else set()
    if least is None:
        in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
        least = _count(left.values()) // 8
        least = min(least, in_blocks // (2 * len(blocks))) if blocks else least
    units = []

    def take(name: str, parameters: list[Kept], modules: list[nn.Module], is_rest: bool = False) -> None:
        if parameters:
            units.append(Unit(name, [left.pop(id(kept.tensor)) for kept in parameters], modules, is_rest))

    def visit(name: str, module: nn.Module) -> None:
        for key, child in module.named_children() if module not in blocks else ():
            visit(f"{name}.{key}".lstrip("."), child)
        here = [left[id(parameter)] for parameter in module.parameters() if id(parameter) in left]
        own = [kept for kept in here if all(module in slot.path for slot in kept.slots)]
        if module is not model and not isinstance(module, _NEVER_CALLED) and (module in blocks or _count(own) >= least):
            take(name, own, [module])
        for kept in here:
            if kept not in own and kept.tensor.numel() >= least:  # A large tied weight.
                take(kept.name, [kept], _owners([kept]))

    visit("", model)
    take("the rest", list(left.values()), list(dict.fromkeys([model, *_owners(left.values())])), is_rest=True)
    return units


def frozen_apart(units: list[Unit], trained: Collection[str]) -> list[Unit]:
    """The same, with frozen parameters in units of their own."""
    halves = [
        Unit(unit.name, [k for k in unit.parameters if (k.name in trained) == wanted], unit.modules, unit.is_rest)
        for unit in units
        for wanted in (False, True)
    ]
    return [half for half in halves if half.parameters]


def _count(parameters: Collection[Kept]) -> int:
    return sum(kept.tensor.numel() for kept in parameters)


def _owners(parameters: Collection[Kept]) -> list[nn.Module]:
    return list(dict.fromkeys(slot.path[-1] for kept in parameters for slot in kept.slots))
