"""A Hugging Face model as a workload. Only its configuration is read, so no weights are downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.bench.setup import Setup
from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS, LANGUAGE_MODELS
from oddfleet.zoo.tasks.pretrained import load_config

# BERT and its kin have a causal head too, but were trained with the masked one: it comes first.
_HEADS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "AutoModelForImageClassification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
}
_SIDE = 224


class HubModel(NamedTuple):
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    classes: int


class Logits(nn.Module):
    """Takes one tensor and returns one, as the built-in models do."""

    def __init__(self, model: nn.Module, arguments: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self._arguments = model, arguments

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.model(**dict.fromkeys(self._arguments, inputs)).logits
        return logits


def open_hub_model(setup: Setup) -> HubModel:
    config = _read_config(setup.model)
    head = _choose_head(setup.model, config)
    if head == "AutoModelForImageClassification":
        arguments: tuple[str, ...] = ("pixel_values",)
        row_shape, classes = _size_images(setup, config)
    else:
        arguments = ("input_ids", "decoder_input_ids") if head == "AutoModelForSeq2SeqLM" else ("input_ids",)
        row_shape, classes = _size_text(setup, config.get_text_config())

    def build() -> nn.Module:
        import transformers

        model = getattr(transformers, head).from_config(config, dtype=torch.get_default_dtype())
        return Logits(model, arguments)

    return HubModel(build, row_shape, classes)


def _read_config(name: str) -> Any:
    try:
        return load_config(name)
    except Error as error:
        if "/" in name:
            raise
        known = ", ".join([*LANGUAGE_MODELS, *IMAGE_MODELS])
        cause = str(error.__cause__ or error).splitlines()[0]
        raise Error(
            f"Unknown model '{name}'. The known ones: {known}. It is no Hugging Face model either: {cause}"
        ) from error


def _choose_head(name: str, config: Any) -> str:
    """The one that the model was saved with, or else the first that it can take."""
    from transformers.models.auto import modeling_auto

    classes = {head: getattr(modeling_auto, table).get(config.model_type) for head, table in _HEADS.items()}
    possible = [head for head in _HEADS if classes[head]]
    if not possible:
        raise Error(
            f"{name} is a {config.model_type}, for which bench cannot make up batches. Choose a language model or an "
            "image classifier."
        )
    return next((head for head in possible if classes[head] in (config.architectures or [])), possible[0])


def _size_images(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    side = setup.image_size or getattr(config, "image_size", _SIDE)
    if hasattr(config, "image_size"):
        config.image_size = side
    config.num_labels = setup.classes or config.num_labels
    sides = (side, side) if isinstance(side, int) else tuple(side)
    return (getattr(config, "num_channels", 3), *sides), config.num_labels


def _size_text(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    if 0 < (positions := getattr(config, "max_position_embeddings", None) or 0) < setup.length:
        raise Error(f"{setup.model} takes rows of up to {positions} tokens. Give --length {positions} or less.")
    config.use_cache = False
    config.vocab_size = setup.vocabulary or config.vocab_size
    if (getattr(config, "pad_token_id", None) or 0) >= config.vocab_size:
        config.pad_token_id = 0
    return (setup.length,), config.vocab_size
