"""First values for a module's blanks, without the memory for any other module's.

They are what building the model and calling `model.apply(init)` would leave: each module's `reset_parameters`, then
the scheme of transformers or peft, then `init`. A module may set its children's tensors, so all modules above the
owner are called too, while every other tensor of the model is stood in for by one on the meta device.

Parameters draw from one stream of random numbers in the model's order, as they do when it is built. So their values
don't depend on who asks, and a plain model gets those that the same seed would give it on the CPU.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.comm.raw import as_bytes, checksum
from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.data.modes import derive_seed, private_generators

# The tensors of a model, with the places where its modules keep them. A blank is one on the meta device.

TensorKind = Literal["parameter", "buffer", "unsaved buffer", "attribute"]


class TensorSlot(NamedTuple):
    """One place of a tensor. A tied weight has several."""

    name: str
    path: tuple[nn.Module, ...]
    """From the model down to the module that has the tensor."""
    table: dict[str, Any]
    key: str


@dataclass(eq=False)
class Kept:
    tensor: Tensor
    kind: TensorKind
    blank: bool
    slots: list[TensorSlot] = field(default_factory=list)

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
        tables: dict[TensorKind, dict[str, Any]] = {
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
                    kept.slots.insert(0 if first else len(kept.slots), TensorSlot(prefix + key, path, table, key))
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


def adapted_layer(slot: TensorSlot) -> Any | None:
    """The layer of peft that added this tensor, if one did."""
    for module, child in zip(slot.path, slot.name.split("."), strict=False):
        if child in getattr(type(module), "adapter_layer_names", ()) and child != "modules_to_save":
            return module
    return None


Init = Callable[[nn.Module], object]
_CPU = torch.device("cpu")
_TRIAL_BYTES = 1 << 20
_UNSET_BYTE = 0xA5  # What stands for NaN in tensors of whole numbers.


class _Absent(nn.Parameter):
    """Stands in for a tensor whose turn it isn't."""

    _is_hf_initialized = True  # So transformers spends no time on it.

    def __setattr__(self, name: str, value: object) -> None:
        if name != "data":
            super().__setattr__(name, value)


class Initialiser:
    def __init__(self, tensors: Sequence[Kept], blanks: Sequence[Kept], init: Init | None, generator: Tensor) -> None:
        """Of `tensors`, which are all of the model's, it is to fill `blanks`, from that state of torch's generator."""
        self._init = init
        self._seed = checksum(generator)
        together: dict[tuple[nn.Module, bool], list[Kept]] = {}
        for blank in blanks:
            together.setdefault((blank.owner, blank.kind == "parameter"), []).append(blank)
        self._parameters = [mates for (_, are_parameters), mates in together.items() if are_parameters]
        self._buffers = [mates for (_, are_parameters), mates in together.items() if not are_parameters]
        self._generators = [generator]  # Its state before each module's parameters, as far as that is known.
        self._absent = {kept: _Absent(torch.empty_like(kept.tensor, device="meta"), False) for kept in tensors}

    def check(self) -> None:
        """Refuse now what can be seen without much work. One small module of each class is filled on trial."""
        if unfilled := [b.name for mates in self._parameters + self._buffers if not self._calls(mates) for b in mates]:
            raise _nothing_fills(unfilled)
        small = [mates for mates in self._parameters if sum(blank.tensor.nbytes for blank in mates) <= _TRIAL_BYTES]
        for mates in {type(mates[0].owner): mates for mates in small}.values():
            self._draw(mates, None)

    def buffers(self) -> Iterator[tuple[Kept, Tensor]]:
        for mates in self._buffers:
            yield from self._draw(mates, None)[0].items()

    def parameters(self, names: Container[str]) -> Iterator[tuple[Kept, Tensor]]:
        """The whole values of at least these, on the CPU."""
        wanted = [any(blank.name in names for blank in mates) for mates in self._parameters]
        for index, mates in enumerate(self._parameters):
            if wanted[index] or (index + 1 == len(self._generators) and any(wanted[index:])):
                values, after = self._draw(mates, self._generators[index])
                self._generators[index + 1 : index + 2] = [after]
                while values:
                    yield values.popitem()

    def _draw(self, blanks: Sequence[Kept], generator: Tensor | None) -> tuple[dict[Kept, Tensor], Tensor]:
        """Also returns the generator's next state. Without one to start from, the blanks' name seeds it."""
        seed = derive_seed(self._seed, blanks[0].name.replace(f"{torch_compat.COMPILED_CHILD}.", ""))
        with self._standing_in(blanks), private_generators(seed, _CPU), torch.no_grad(), _CPU:
            if generator is not None:
                torch.set_rng_state(generator)
            for call in self._calls(blanks):
                try:
                    call()
                except Exception as error:
                    raise Error(
                        f"Initialising {blanks[0].name} failed: {error!r}. Only one module's own tensors have values "
                        "at a time, so init= must not read those of another."
                    ) from error
            values = {blank: _result(blank) for blank in blanks}
            after = torch.get_rng_state()
        if unset := [blank.name for blank, value in values.items() if _is_unset(value)]:
            raise _nothing_fills(unset)
        return values, after

    def _calls(self, blanks: Sequence[Kept]) -> list[Callable[[], object]]:
        calls = _default_calls(blanks[0].slots[0])
        if self._init:
            paths = [slot.path for blank in blanks for slot in blank.slots]
            depths = {module: depth for path in paths for depth, module in enumerate(path)}
            owners = dict.fromkeys(path[-1] for path in paths)
            above = sorted((module for module in depths if module not in owners), key=lambda module: -depths[module])
            calls += [functools.partial(self._init, module) for module in (*owners, *above)]
        return calls

    @contextlib.contextmanager
    def _standing_in(self, blanks: Sequence[Kept]) -> Iterator[None]:
        present = {blank: _unset_like(blank) for blank in blanks}
        try:
            for kept, absent in self._absent.items():
                for slot in kept.slots:
                    slot.table[slot.key] = present.get(kept, absent)
            yield
        finally:
            for kept in self._absent:
                for slot in kept.slots:
                    slot.table[slot.key] = kept.tensor


def _nothing_fills(names: Sequence[str]) -> Error:
    return Error(
        f"Nothing fills {format_names(names)}, built on the meta device. Give the trainer weights= with safetensors "
        "that hold it, or init= with a function that sets all of it, given its module."
    )


def _default_calls(slot: TensorSlot) -> list[Callable[[], object]]:
    layer = adapted_layer(slot)
    if layer is not None:
        return _adapter_calls(slot, layer)
    calls = [reset for module in reversed(slot.path) if (reset := _reset_of(module))]
    for depth in reversed(range(len(slot.path))):
        host: Any = next(filter(is_pretrained, slot.path[depth::-1]), None)
        if host is not None:
            calls.append(functools.partial(host._init_weights, slot.path[depth]))
    return calls


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    name = next((name for name in ("reset_parameters", "_reset_parameters") if hasattr(type(module), name)), None)
    return getattr(module, name) if name else None


def _adapter_calls(slot: TensorSlot, layer: Any) -> list[Callable[[], object]]:
    """peft moves fresh adapters to the device of their layer. Those of plain LoRA can be drawn again."""
    configs: Any = next((vars(each)["peft_config"] for each in slot.path if "peft_config" in vars(each)), {})
    adapter = next((part for part in reversed(slot.name.split(".")) if part in configs), None)
    scheme = getattr(configs.get(adapter), "init_lora_weights", None)
    if scheme not in (True, False, "gaussian") or not hasattr(layer, "reset_lora_parameters"):
        return []
    reset = _reset_of(slot.path[-1])
    return [*filter(None, [reset]), functools.partial(layer.reset_lora_parameters, adapter, scheme)]


def _unset_like(blank: Kept) -> Tensor:
    tensor = torch.empty(blank.tensor.shape, dtype=blank.tensor.dtype, device=_CPU)
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        as_bytes(tensor).fill_(_UNSET_BYTE)
    return nn.Parameter(tensor, blank.tensor.requires_grad) if blank.kind == "parameter" else tensor


def _is_unset(value: Tensor) -> bool:
    if value.is_meta:
        return True
    if value.is_floating_point() or value.is_complex():
        return bool(value.isnan().any())
    return value.numel() > 0 and bool((as_bytes(value) == _UNSET_BYTE).all())


def _result(blank: Kept) -> Tensor:
    """From its slot, where `init` may have put a new tensor."""
    value: Tensor = blank.slots[0].table[blank.slots[0].key].detach()
    if value.shape != blank.tensor.shape:
        raise Error(
            f"init= gave {blank.name} the shape {tuple(value.shape)} in place of {tuple(blank.tensor.shape)}. "
            "Let it set the values only."
        )
    return value if value.is_meta else value.to(_CPU, blank.tensor.dtype)
