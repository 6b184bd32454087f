"""Units: the parts of a model that are gathered or recomputed as one."""

from collections import Counter

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def repeated_blocks(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """The outermost modules with parameters that stand in a list beside another of their class, by name."""
    children = {f"{prefix}{name}": child for name, child in model.named_children() if _has_parameters(child)}
    kinds = Counter(type(child) for child in children.values())
    blocks = {}
    for name, child in children.items():
        inner = repeated_blocks(child, f"{name}.")
        is_a_mere_list = type(child) in _LISTS and (bool(inner) or not isinstance(child, nn.Sequential))
        if _is_list(model) and kinds[type(child)] > 1 and not is_a_mere_list:
            blocks[name] = child
        else:
            blocks |= inner
    return blocks


def _is_list(module: nn.Module) -> bool:
    """One with a forward of its own, such as a list of experts, may run its members or not."""
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in _LISTS)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
