"""The built-in models by name."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import nn

from oddfleet.recipes.models.language import GPT, LSTM, MoEGPT
from oddfleet.recipes.models.vision import MLP, VGG, ResNet, ViT

MOE_MODELS: Mapping[str, Callable[..., nn.Module]] = {
    "moe": partial(MoEGPT, layers=2, heads=4, width=128, experts=8),
    "moe-large": partial(MoEGPT, layers=20, heads=32, width=1024, experts=4),
}
"""The language models that also take `experts` and `capacity`."""

LANGUAGE_MODELS: Mapping[str, Callable[[int, int], nn.Module]] = {
    "gpt": partial(GPT, layers=2, heads=4, width=128),
    "gpt-mini": partial(GPT, layers=4, heads=4, width=256),
    "gpt-small": partial(GPT, layers=12, heads=12, width=768),
    "gpt-medium": partial(GPT, layers=24, heads=16, width=1024),
    "gpt-large": partial(GPT, layers=24, heads=16, width=1536),
    "gpt-xl": partial(GPT, layers=24, heads=24, width=2064),
    "gpt-xxl": partial(GPT, layers=32, heads=32, width=2560),
    "gpt-xxxl": partial(GPT, layers=32, heads=32, width=4096),
    "gpt-13b": partial(GPT, layers=48, heads=48, width=5184),
    "gpt-175b": partial(GPT, layers=96, heads=96, width=12288),
    "gpt-1t": partial(GPT, layers=128, heads=128, width=25600),
    "lstm": lambda vocabulary, length: LSTM(vocabulary, layers=2, width=200, dropout=0.2),
    **MOE_MODELS,
}
"""Each is called with the size of the vocabulary and the length of a row."""

IMAGE_MODELS: Mapping[str, Callable[[int, int, int], nn.Module]] = {
    "mlp": partial(MLP, widths=(512, 512, 512)),
    "vgg": partial(VGG, depths=(1, 1, 2, 2, 2)),
    "vgg16": partial(VGG, depths=(2, 2, 3, 3, 3)),
    "resnet18": partial(ResNet, width=64, depths=(2, 2, 2, 2)),
    "resnet20": partial(ResNet, width=16, depths=(3, 3, 3)),
    "resnet50": partial(ResNet, width=64, depths=(3, 4, 6, 3), bottleneck=True),
    "vit": partial(ViT, layers=6, heads=3, width=192),
    "vit-base": partial(ViT, layers=12, heads=12, width=768),
}
"""Each is called with the images' channels, their side in pixels, and the number of classes."""


def preset_length(preset: str) -> int:
    """The tokens in a row of a language model, unless the user says otherwise."""
    return 32 if preset in MOE_MODELS else 64 if preset in ("gpt", "lstm") else 128
