"""The tensors of a model, with the places where its modules keep them. A blank is one on the meta device."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from oddfleet import torch_compat

Kind = Literal["parameter", "buffer", "unsaved buffer", "attribute"]


class Slot(NamedTuple):
    """One place of a tensor. A tied weight has several."""

    name: str
    path: tuple[nn.Module, ...]
    """From the model down to the module that has the tensor."""
    table: dict[str, Any]
    key: str


@dataclass(eq=False)
class Kept:
    tensor: Tensor
    kind: Kind
    blank: bool
    slots: list[Slot] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def owner(self) -> nn.Module:
        return self.slots[0].path[-1]


def kept_tensors(model: nn.Module) -> list[Kept]:
    """In the order, and under the names, of `named_parameters` and `named_buffers`."""
    found: dict[int, Kept] = {}

    def visit(prefix: str, path: tuple[nn.Module, ...]) -> None:
        module = path[-1]
        tables: dict[Kind, dict[str, Any]] = {
            "parameter": torch_compat.parameter_table(module),
            "buffer": torch_compat.buffer_table(module),
            "attribute": vars(module),
        }
        for kind, table in tables.items():
            for key, tensor in table.items():
                if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                    unsaved = not torch_compat.is_persistent(module, key)
                    new = Kept(tensor, "unsaved buffer" if unsaved else kind, tensor.is_meta)
                    kept = found.setdefault(id(tensor), new)
                    first = kept.kind == "attribute" != kind
                    kept.kind = new.kind if first else kept.kind
                    kept.slots.insert(0 if first else len(kept.slots), Slot(prefix + key, path, table, key))
        for key, child in torch_compat.child_table(module).items():
            if child is not None and child not in path:
                visit(f"{prefix}{key}.", (*path, child))

    visit("", (model,))
    return list(found.values())


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers. That library is not imported to find out."""
    return any(
        cls.__name__ == "PreTrainedModel" and cls.__module__.startswith("transformers.") for cls in type(module).__mro__
    )


def adapted_layer(slot: Slot) -> Any | None:
    """The layer of peft that added this tensor, if one did."""
    for module, child in zip(slot.path, slot.name.split("."), strict=True):
        if child in getattr(type(module), "adapter_layer_names", ()) and child != "modules_to_save":
            return module
    return None
