"""Loads a Hugging Face model for training: its kind, its weights, LoRA and gradient checkpointing."""

import contextlib
import difflib
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS, LANGUAGE_MODELS
from oddfleet.zoo.readers.hub import import_extra
from oddfleet.zoo.tasks.options import TaskOptions

Kind = Literal["masked", "causal", "image"]

# BERT and its kin have a causal head too, but were trained with the masked one: it comes first.
_AUTO_CLASSES: dict[Kind, tuple[str, str]] = {
    "masked": ("AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"),
    "causal": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
    "image": ("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES"),
}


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
    if getattr(config, "quantization_config", None):
        raise Error(f"{name} has quantised weights, which oddfleet cannot train. Use the model that it was made from.")
    return config


def _choices(name: str) -> str:
    presets = [*LANGUAGE_MODELS, *IMAGE_MODELS]
    guess = "".join(f"Did you mean {close}? " for close in difflib.get_close_matches(name.lower(), presets, n=1))
    return f"{guess}Give a hub name, a model's folder, or a preset: {', '.join(presets)}."


def kind_of(name: str, config: Any) -> Kind:
    """What the model was trained as; for one saved without a head, the head that it can take."""
    from transformers.models.auto import modeling_auto

    saved_as = (config.architectures or ["Model"])[0]
    heads = {kind: getattr(modeling_auto, table).get(config.model_type) for kind, (_, table) in _AUTO_CLASSES.items()}
    kinds = [kind for kind, head in heads.items() if saved_as in (head if isinstance(head, tuple) else [head])]
    if not kinds and saved_as.endswith(("Model", "ForPreTraining")):
        kinds = [kind for kind, head in heads.items() if head]
    if not kinds or config.is_encoder_decoder:
        raise Error(
            f"{name} is a {saved_as}, and `oddfleet train` has tasks only for causal and masked language models and "
            "image classifiers. Train it from Python: oddfleet.Trainer(model, optimizer) takes it as it is."
        )
    return kinds[0]


def load_model(options: TaskOptions, config: Any, kind: Kind, *, new_head: bool = False) -> Any:
    """The model in training mode. An image classifier gets a `new_head` if its config has other classes."""
    import transformers

    auto = getattr(transformers, _AUTO_CLASSES[kind][0])
    # Small updates vanish in 16-bit weights. Frozen ones get none, and may stay as they were saved.
    if options.on_meta:
        model = _on_meta(auto, options.model, config, config.dtype if options.lora else torch.float32)
        if new_head:
            _fill_head(model)
    else:
        model = _from_files(auto, options.model, config, "auto" if options.lora else torch.float32, kind)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            options.refuse("gradient_checkpointing", because="for which transformers does not offer it")
        # Later releases of transformers 5 have renamed the method.
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
    return (_add_lora(model, options, kind) if options.lora else model).train()


def weights(options: TaskOptions) -> str | None:
    """What the trainer fills the model from."""
    return options.model if options.on_meta else None


def _from_files(auto: Any, name: str, config: Any, dtype: torch.dtype | str, kind: Kind) -> Any:
    try:
        return auto.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=kind == "image",
            use_safetensors=True,
            trust_remote_code=False,
        )
    except Exception as error:
        raise Error(f"Cannot load the weights of {name}, which must be safetensors: {error}") from error


def _on_meta(auto: Any, name: str, config: Any, dtype: torch.dtype | None) -> Any:
    from transformers import GenerationConfig

    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype or torch.float32, trust_remote_code=False)
    if model.can_generate():
        with contextlib.suppress(OSError):  # Not every model has one. Exported weights take it along.
            model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def _fill_head(model: Any) -> None:
    """With values of its own, it is not filled from the files, which hold one for other classes."""
    body = set(model.base_model.modules())
    for module in model.modules():
        if isinstance(module, nn.Linear) and module not in body and module.out_features == model.config.num_labels:
            model._init_weights(module.to_empty(device="cpu"))


def _add_lora(model: Any, options: TaskOptions, kind: Kind) -> Any:
    from transformers.pytorch_utils import Conv1D

    peft = import_extra("peft", "--lora")
    config = peft.LoraConfig(
        r=options.lora,
        lora_alpha=options.lora,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM" if kind == "causal" else None,
        modules_to_save=["classifier"] if kind == "image" else None,
    )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise Error(f"Cannot add LoRA to the linear layers of {options.model}: {error} Leave --lora out.") from error


def learning_rate(options: TaskOptions) -> float:
    return 5e-4 if options.lora else 5e-5
