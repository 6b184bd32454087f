"""Chooses the task that goes with a model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from oddfleet.recipes.models.presets import IMAGE_MODELS, LANGUAGE_MODELS, MOE_MODELS
from oddfleet.recipes.tasks import images, language, pretrained
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.recipes.tasks.task import Task


def load_task(options: TaskOptions) -> Task:
    """Reads the data and builds the model, whose new weights come from torch's global generator.

    Every rank may call it at once, also on one disk.
    """
    preset = find_preset(options.model)
    if preset not in MOE_MODELS:
        options.refuse("experts", "capacity", because=f"which is none of {', '.join(MOE_MODELS)}")
    if not options.lora:
        options.refuse(
            "lora_alpha", "lora_dropout", "lora_targets", "quantize", "dtype", because="which trains without --lora"
        )
    if preset:
        options.refuse("lora", "gradient_checkpointing", because="which is a preset and not a Hugging Face model")
        preset_task = images.preset_task if preset in IMAGE_MODELS else language.preset_task
        return preset_task(options, preset)
    if options.model.startswith("~/"):
        options = replace(options, model=str(Path(options.model).expanduser()))
    config = pretrained.load_config(options.model)
    kind = pretrained.kind_of(options.model, config)
    if kind == "image":
        return images.pretrained_task(options, config)
    return language.pretrained_task(options, config, kind)


def stored_format(model: str) -> Literal["nf4"] | None:
    """What `--quantize` is for a model that was published in 4 bits. Its own settings hold, so it may be fp4 too."""
    if find_preset(model):
        return None
    config = pretrained.load_config(str(Path(model).expanduser()) if model.startswith("~/") else model)
    return "nf4" if getattr(config, "quantization_config", None) else None


def default_experts(model: str, ranks: int) -> int | None:
    """Where their number follows the fleet."""
    return 2 * ranks if find_preset(model) == "moe-large" else None


def find_preset(name: str) -> str | None:
    """The preset of this name, in any case and with or without hyphens: `ResNet-20` is `resnet20`."""
    presets = {preset.replace("-", ""): preset for preset in (*LANGUAGE_MODELS, *IMAGE_MODELS)}
    return presets.get(re.sub("[-_]", "", name.lower()))
