"""bitsandbytes' frozen weights, as plain tensors that any layout can place.

A 4-bit weight is a tensor of packed bytes, with a `quant_state` that holds its scales. While a trainer has the model,
each tensor of that state is a frozen parameter of the layer, under the name that bitsandbytes saves it by. So it is
sharded, sent, guarded and stored with no code of its own, and the layer still runs its own kernels.
"""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from oddfleet import torch_compat
from oddfleet.config.errors import Error

FORMATS = "bitsandbytes' nf4, fp4 and int8"
_TYPICAL = {"absmax": 0.05, "quant_map": 0.5, "nested_absmax": 0.01, "nested_quant_map": 0.5, "nested_offset": 0.05}
"""The parts of a 4-bit weight, each with about the size of its values."""
_SETTINGS = "weight.quant_state.bitsandbytes__"
_NESTED_BLOCK = 256


def layers(model: nn.Module, kind: str = "Linear4bit") -> dict[str, Any]:
    """The model's layers of that class of bitsandbytes, which is not imported to find out."""
    library = sys.modules.get("bitsandbytes")
    modules = model.named_modules() if library else ()
    return {name: module for name, module in modules if library and isinstance(module, getattr(library.nn, kind))}


def is_in(model: nn.Module) -> bool:
    return bool(layers(model)) or is_int8(model)


def is_int8(model: nn.Module) -> bool:
    """Such a layer keeps its weight in a state of its own too, so it has to stay where it was loaded."""
    return bool(layers(model, "Linear8bitLt"))


def is_packed(tensor: Tensor) -> bool:
    return "quant_state" in vars(tensor)


def is_part(name: str) -> bool:
    """Whether the parameter of this name belongs to a 4-bit weight's state."""
    return typical_scale(name) is not None


def typical_scale(name: str) -> float | None:
    owner, _, part = name.rpartition(".")
    return _TYPICAL.get(part) if owner.rpartition(".")[2] == "weight" else None


def shape_of(parameter: Tensor) -> torch.Size:
    """Of the matrix that it stands for."""
    state = vars(parameter).get("quant_state")
    return parameter.shape if state is None else torch.Size(state.shape)


def check_config(name: str, config: Any) -> None:
    """Refuse a model of transformers that is quantised by another method."""
    settings = getattr(config, "quantization_config", None)
    method = settings.get("quant_method") if isinstance(settings, Mapping) else getattr(settings, "quant_method", None)
    method = getattr(method, "value", method)
    if settings and method not in (None, "bitsandbytes") and not getattr(settings, "dequantize", False):
        raise Error(
            f"{name} is quantised with {method}, and oddfleet trains on {FORMATS} only. Use the model that it was "
            "made from, and quantise that to nf4."
        )


def expose(model: nn.Module) -> None:
    """Make each 4-bit weight's state parameters of its layer. On the meta device they are blanks like any other."""
    for layer in layers(model, "Linear8bitLt").values():
        if layer.weight.CB is not None:  # Its first call would, and a dry run can't undo that.
            layer.init_8bit_state()
    for layer in layers(model).values():
        weight = layer.weight
        table = torch_compat.parameter_table(layer)
        if "weight.absmax" in table:
            continue
        if weight.is_meta:
            _pack_blank(layer)
        elif not weight.bnb_quantized:
            weight.to(weight.device)
        elif getattr(weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # Which undoes the repacking below.
        # In eval mode, some CPUs would repack the weight in place, for a kernel that has no backward.
        layer.support_avx512bf16_for_cpu = False
        if layer.bias is not None and layer.compute_dtype:  # As its first call would, and only where it runs.
            layer.bias.data = layer.bias.data.to(layer.compute_dtype)
        for part, holder, attribute in _parts(weight.quant_state):
            table[f"weight.{part}"] = nn.Parameter(getattr(holder, attribute).clone(), requires_grad=False)
            setattr(holder, attribute, table[f"weight.{part}"])


def conceal(model: nn.Module) -> None:
    """Undo `expose`."""
    for layer in layers(model).values():
        for part, holder, attribute in _parts(layer.weight.quant_state):
            if torch_compat.parameter_table(layer).pop(f"weight.{part}", None) is not None:
                setattr(holder, attribute, getattr(holder, attribute).data)


def quantize(layer: Any, values: Tensor) -> dict[str, Tensor]:
    """The layer's parameters for this matrix, by their keys in the layer."""
    from bitsandbytes.functional import quantize_4bit

    weight = layer.weight
    packed, state = quantize_4bit(
        values.to(weight.quant_state.dtype).contiguous(),
        blocksize=weight.blocksize,
        compress_statistics=weight.compress_statistics,
        quant_type=weight.quant_type,
        quant_storage=weight.quant_storage,
    )
    return {"weight": packed} | {f"weight.{part}": getattr(holder, key) for part, holder, key in _parts(state)}


def settings_key(prefix: str, layer: Any) -> str:
    """Under which files hold the settings of a packed weight, and its offset, as JSON."""
    return f"{prefix}{_SETTINGS}{layer.weight.quant_type}"


def read_settings(stored: Tensor) -> dict[str, Any]:
    from bitsandbytes.utils import unpack_tensor_to_dict

    settings: dict[str, Any] = unpack_tensor_to_dict(stored)
    return settings


def with_true_offsets(state: dict[str, Any]) -> dict[str, Any]:
    """Of a gathered state dict, whose JSON was written by a rank that may have had placeholders for them."""
    for key in [key for key in state if _SETTINGS in key]:
        offset = state.get(f"{key.partition(_SETTINGS)[0]}weight.nested_offset")
        if offset is not None:
            from bitsandbytes.utils import pack_dict_to_tensor

            state[key] = pack_dict_to_tensor(read_settings(state[key]) | {"nested_offset": offset.item()})
    return state


def packed_bytes(elements: int) -> int:
    """Of a matrix in NF4, with blocks of 64 whose scales are quantised too."""
    return math.ceil(elements * (1 / 2 + 1 / 64 + 4 / 64 / _NESTED_BLOCK))


def bytes_in_nf4(model: nn.Module) -> int:
    """Of a plain model, if its linear layers were quantised and all else were in 16 bits."""
    matrices = {id(module.weight) for module in model.modules() if isinstance(module, nn.Linear)}
    matrices -= {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    return sum(packed_bytes(p.numel()) if id(p) in matrices else 2 * p.numel() for p in model.parameters())


def convert_skeleton(model: Any, settings: Any) -> None:
    """Give a model of transformers on the meta device the layers that `from_pretrained` would for these settings."""
    from transformers.quantizers import AutoHfQuantizer

    dtype = model.dtype
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    try:
        quantizer.validate_environment()
    except ImportError as error:
        raise Error(
            "A 4-bit model needs bitsandbytes. Install oddfleet with its extra: pip install '.[quantize]'"
        ) from error
    quantizer.preprocess_model(model=model, dtype=dtype, device_map=None)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    for layer in layers(model).values():
        for parameter in layer.parameters():
            parameter.data = parameter.data.to(dtype)
    expose(model)


def _parts(state: Any) -> Iterator[tuple[str, Any, str]]:
    """Each one's name, with the object and the attribute that hold it."""
    yield "absmax", state, "absmax"
    yield "quant_map", state, "code"
    if state.nested:
        yield "nested_absmax", state.state2, "absmax"
        yield "nested_quant_map", state.state2, "code"
        yield "nested_offset", state, "offset"


def _pack_blank(layer: Any) -> None:
    """Give a weight on the meta device the shapes that quantising it would."""
    from bitsandbytes.functional import QuantState

    def blank(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    weight = layer.weight
    shape = torch.Size([layer.out_features, layer.in_features])
    blocks = math.ceil(shape.numel() / weight.blocksize)
    scales: dict[str, Any] = {"absmax": blank(blocks)}
    if weight.compress_statistics:
        nested = QuantState(
            blank(math.ceil(blocks / _NESTED_BLOCK)), code=blank(256), blocksize=_NESTED_BLOCK, dtype=torch.float32
        )
        scales = {"absmax": blank(blocks, dtype=torch.uint8), "offset": blank(), "state2": nested}
    dtype = weight.quant_state.dtype if weight.quant_state else weight.dtype
    weight.quant_state = layer.quant_state = QuantState(
        **scales, shape=shape, code=blank(16), blocksize=weight.blocksize, quant_type=weight.quant_type, dtype=dtype
    )
    weight.data = blank((shape.numel() + 1) // (2 * weight.quant_storage.itemsize), 1, dtype=weight.quant_storage)
    weight.bnb_quantized = True
