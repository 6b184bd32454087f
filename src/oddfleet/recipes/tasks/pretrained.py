"""Loads a Hugging Face model for training: its kind, its weights, LoRA and gradient checkpointing."""

import contextlib
import difflib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.recipes.models.presets import IMAGE_MODELS, LANGUAGE_MODELS
from oddfleet.recipes.readers.hub import import_extra
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.state import quantized

ModelKind = Literal["masked", "causal", "image", "seq2seq", "speech"]

# Each kind's Auto class, its table of classes, and how the names of such models end. A model without a head gets the
# first that it can take: BERT and its kin have a causal head too, but were trained with the masked one.
_KINDS: dict[ModelKind, tuple[str, str, tuple[str, ...]]] = {
    "seq2seq": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES", ()),
    "speech": ("AutoModelForSpeechSeq2Seq", "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES", ()),
    "masked": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES", ("ForMaskedLM",)),
    "causal": (
        "AutoModelForCausalLM",
        "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
        ("ForCausalLM", "ForConditionalGeneration"),
    ),
    "image": ("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES", ()),
}
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"
_log = logging.getLogger(__name__)


def load_config(name: str) -> Any:
    folder = Path(name)
    if (folder / "adapter_config.json").is_file():
        raise Error(f"{name} holds a LoRA adapter, not a model. Merge it into its model with peft, or use --resume.")
    if folder.exists() and not (folder / "config.json").is_file():
        raise Error(f"{name} is not the folder of a Hugging Face model: it holds no config.json. {_choices(name)}")
    if not folder.exists() and (folder.is_absolute() or name.startswith(".")):
        raise Error(f"There is no folder {name}. {_choices(name)}")
    try:
        transformers = import_extra("transformers", "A Hugging Face model")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds, with no common base.
        raise Error(f"Cannot load the model {name}. {_choices(name)}\n{error}") from error
    quantized.check_config(name, config)
    if (settings := getattr(config, "quantization_config", None)) and not settings.get("load_in_4bit"):
        raise Error(f"{name} is in int8, which only a script can train. Use the model that it was made from.")
    return config


def _choices(name: str) -> str:
    presets = [*LANGUAGE_MODELS, *IMAGE_MODELS]
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name.lower(), presets, n=1))
    return f"{guess}Give a hub name, a model's folder, or a preset: {', '.join(presets)}."


def kinds_of(config: Any) -> tuple[list[ModelKind], list[ModelKind]]:
    """The kinds that the model was saved as, and all that transformers' Auto classes can load it as, best first."""
    from transformers.models.auto import modeling_auto

    saved_as = (config.architectures or [""])[0]
    saved = []
    possible = []
    for kind, (_, table, endings) in _KINDS.items():
        classes = getattr(modeling_auto, table).get(config.model_type)
        # As a causal model, an encoder-decoder would be its decoder alone.
        if classes and (kind in ("seq2seq", "speech")) == bool(config.is_encoder_decoder):
            possible.append(kind)
            if saved_as in (classes if isinstance(classes, tuple) else [classes]) or saved_as.endswith(endings):
                saved.append(kind)
    return saved, possible


def kind_of(name: str, config: Any) -> ModelKind:
    """What the model was trained as; for one saved without a head, the head that it can take."""
    saved_as = (config.architectures or ["Model"])[0]
    saved, possible = kinds_of(config)
    kinds = saved or (possible if saved_as.endswith(("Model", "ForPreTraining", "Backbone")) else [])
    if not kinds or config.is_encoder_decoder:
        raise Error(
            f"{name} is a {saved_as}, and `oddfleet train` has tasks only for causal and masked language models and "
            "image classifiers. Train it from Python: oddfleet.Trainer(model, optimizer) takes it as it is."
        )
    return kinds[0]


def most_positions(config: Any) -> int:
    names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limits = (getattr(config.get_text_config(), name, None) or 0 for name in names)
    return next((limit for limit in limits if limit > 0), 2**31)


def auto_class(kind: ModelKind) -> Any:
    import transformers

    return getattr(transformers, _KINDS[kind][0])


def skeleton(config: Any, kind: ModelKind, dtype: torch.dtype | None = None) -> Any:
    """The model on the meta device, where it takes no memory."""
    try:
        with torch.device("meta"):
            return auto_class(kind).from_config(config, dtype=dtype or torch.float32, trust_remote_code=False)
    except Exception as error:
        raise Error(f"transformers cannot build {config.name_or_path} from its config.json: {error}") from error


def load_model(options: TaskOptions, config: Any, kind: ModelKind, *, new_head: bool = False) -> Any:
    """The model in training mode. An image classifier gets a `new_head` if its config has other classes."""
    _log.info("Loading the weights of %s", options.model)
    is_headless = not kinds_of(config)[0] and (config.architectures or [""])[0].endswith("Model")
    # Small updates vanish in 16-bit weights. Frozen ones get none, and may stay as they were saved.
    dtype = getattr(torch, options.dtype) if options.dtype else None
    if options.on_meta:
        model = _on_meta(options.model, config, kind, (dtype or config.dtype) if options.lora else torch.float32)
        if new_head:
            _fill_head(model)
        if options.quantize:
            _quantize(model, _head_names(model))
    else:
        model = _from_files(options.model, config, kind, (dtype or "auto") if options.lora else torch.float32)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            options.refuse("gradient_checkpointing", because="for which transformers does not offer it")
        # Later releases of transformers 5 have renamed the method.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    if options.lora:
        model = add_lora(model, options, kind, _head_names(model) if kind == "image" or is_headless else [])
    return model.train()


def weights(options: TaskOptions) -> str | None:
    """What the trainer fills the model from."""
    return options.model if options.on_meta else None


def _from_files(name: str, config: Any, kind: ModelKind, dtype: torch.dtype | str) -> Any:
    try:
        with _without_conversion():
            model, found = auto_class(kind).from_pretrained(
                name,
                use_kernels=False,  # Or a GPU would run code from the hub, which no other rank has and no graph holds.
                config=config,
                dtype=dtype,
                ignore_mismatched_sizes=kind == "image",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except Exception as error:
        raise Error(f"Cannot load the weights of {name}, which must be safetensors: {error}") from error
    # transformers gives what it does not find random values. That is right only for a new head.
    fresh = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    body = {id(parameter) for parameter in model.base_model.parameters()}
    lacking = [key for key, value in model.named_parameters() if key in fresh and id(value) in body]
    if lacking := [key for key in lacking if "pooler" not in key.split(".")]:
        raise Error(f"{name} lacks {format_names(lacking)} in the shape of its config.json. Give the whole model.")
    return model


@contextlib.contextmanager
def _without_conversion() -> Iterator[None]:
    """Where a model on the hub has no safetensors, transformers would have a bot open a pull request there."""
    before = os.environ.get(_NO_CONVERSION)
    os.environ[_NO_CONVERSION] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_CONVERSION]
        if before is not None:
            os.environ[_NO_CONVERSION] = before


def _on_meta(name: str, config: Any, kind: ModelKind, dtype: torch.dtype | None) -> Any:
    from transformers import GenerationConfig

    model = skeleton(config, kind, dtype)
    if model.can_generate():
        with contextlib.suppress(OSError):  # Not every model has one. Exported weights take it along.
            model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def _quantize(model: Any, heads: list[str]) -> None:
    """As QLoRA does: NF4, with scales that are quantised too. A model that was published so keeps its settings."""
    from transformers import BitsAndBytesConfig

    usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    stored = getattr(model.config, "quantization_config", None)
    settings = stored or usual | ({} if model.get_output_embeddings() else {"llm_int8_skip_modules": heads})
    quantized.convert_skeleton(model, BitsAndBytesConfig.from_dict(settings | {"bnb_4bit_compute_dtype": model.dtype}))


def _fill_head(model: Any) -> None:
    """With values of its own, it is not filled from the files, which hold one for other classes."""
    body = set(model.base_model.modules())
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in body and module.out_features == model.config.num_labels:
            model._init_weights(module.to_empty(device="cpu"))


def _head_names(model: Any) -> list[str]:
    """The outermost modules that have parameters, and share none with the base model."""
    body = set(model.base_model.parameters())
    names: list[str] = []
    for name, module in model.named_modules():
        own = set(module.parameters())
        if own and not own & body and not any(name.startswith(f"{outer}.") for outer in names):
            names.append(name)
    return names


def add_lora(model: Any, options: TaskOptions, kind: ModelKind, heads: Sequence[str]) -> Any:
    """The `heads` train whole."""
    from transformers.pytorch_utils import Conv1D

    peft = import_extra("peft", "--lora")
    layers = {name for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    targets = [target.strip() for target in (options.lora_targets or "").split(",") if target.strip()]
    for target in targets if targets != ["all-linear"] else ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):  # peft objects only if none matches.
            known = sorted({name.rpartition(".")[2] for name in layers})
            raise Error(f"{options.model} has no layer `{target}`. Give --lora-targets some of: {', '.join(known)}.")
    config = peft.LoraConfig(
        r=options.lora,
        lora_alpha=options.lora_alpha or options.lora,
        lora_dropout=options.lora_dropout,
        target_modules="all-linear" if targets in ([], ["all-linear"]) else targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM" if kind == "causal" else None,
        modules_to_save=list(heads) or None,
    )
    try:
        return peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise Error(
            f"Cannot add LoRA to {options.model}: {error} Name other layers with --lora-targets, or leave --lora out."
        ) from error


def learning_rate(options: TaskOptions) -> float:
    return 5e-4 if options.lora else 5e-5
