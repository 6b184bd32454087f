"""A Hugging Face model as a workload. Only its configuration is read, so no weights are downloaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oddfleet.bench.setup import Setup
from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS, LANGUAGE_MODELS
from oddfleet.zoo.tasks.pretrained import Kind, auto_class, kinds_of, load_config, most_positions

_TOKEN_ARGUMENTS = {"seq2seq": ("input_ids", "decoder_input_ids"), "speech": ("decoder_input_ids",)}
_SIDE = 224


class HubModel(NamedTuple):
    build: Callable[[], nn.Module]
    row_shape: tuple[int, ...]
    classes: int


class Logits(nn.Module):
    """Takes one tensor and returns one, as the built-in models do."""

    def __init__(self, model: nn.Module, arguments: tuple[str, ...], sound: tuple[int, int] | None) -> None:
        super().__init__()
        self.model, self._arguments = model, arguments
        self._sound = sound

    def forward(self, inputs: Tensor) -> Tensor:
        arguments = dict.fromkeys(self._arguments, inputs)
        if self._sound:
            dtype = next(self.model.parameters()).dtype
            arguments["input_features"] = inputs.new_zeros((len(inputs), *self._sound), dtype=dtype)
        logits: Tensor = self.model(**arguments).logits
        return logits


def open_hub_model(setup: Setup) -> HubModel:
    config = _read_config(setup.model)
    kind = _choose_kind(setup.model, config)
    if kind == "image":
        arguments: tuple[str, ...] = ("pixel_values",)
        row_shape, classes = _size_images(setup, config)
    else:
        arguments = _TOKEN_ARGUMENTS.get(kind, ("input_ids",))
        row_shape, classes = _size_text(setup, config.get_text_config())

    def build() -> nn.Module:
        model = auto_class(kind).from_config(config, dtype=torch.get_default_dtype(), trust_remote_code=False)
        # Whisper always hears 30 seconds, in two frames for each position of its encoder.
        sound = (config.num_mel_bins, 2 * config.max_source_positions) if kind == "speech" else None
        return Logits(model, arguments, sound)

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


def _choose_kind(name: str, config: Any) -> Kind:
    """The one that the model was saved as, or else the first that it can take."""
    saved, possible = kinds_of(config)
    kind = next(iter(saved + possible), None)
    if kind is None or (kind == "speech" and config.model_type != "whisper"):
        raise Error(
            f"{name} is a {config.model_type}, for which bench cannot make up batches. Choose a language model, an "
            "image classifier, or Whisper."
        )
    return kind


def _size_images(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    side = setup.image_size or getattr(config, "image_size", _SIDE)
    if hasattr(config, "image_size"):
        config.image_size = side
    config.num_labels = setup.classes or config.num_labels
    sides = (side, side) if isinstance(side, int) else tuple(side)
    return (getattr(config, "num_channels", 3), *sides), config.num_labels


def _size_text(setup: Setup, config: Any) -> tuple[tuple[int, ...], int]:
    if (positions := most_positions(config)) < setup.length:
        raise Error(f"{setup.model} takes rows of up to {positions} tokens. Give --length {positions} or less.")
    config.use_cache = False
    config.vocab_size = setup.vocabulary or config.vocab_size
    if (getattr(config, "pad_token_id", None) or 0) >= config.vocab_size:
        config.pad_token_id = 0
    return (setup.length,), config.vocab_size
