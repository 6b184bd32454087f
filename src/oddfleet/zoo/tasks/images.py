"""Image classification, with random crops and flips, by cross-entropy and accuracy."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from oddfleet.rows.loss import Loss
from oddfleet.spec.errors import Error
from oddfleet.zoo.models.presets import IMAGE_MODELS
from oddfleet.zoo.readers.images import FORMATS, open_images
from oddfleet.zoo.readers.pictures import Pictures
from oddfleet.zoo.tasks import pretrained
from oddfleet.zoo.tasks.options import TaskOptions
from oddfleet.zoo.tasks.task import Task, building

HELD_OUT_FRACTION = 0.1
MOST_HELD_OUT_IMAGES = 10_000
MEASURED_IMAGES = 256
LARGEST_SMALL_SIDE = 64
LARGEST_DEFAULT_SIDE = 224


@dataclass(frozen=True)
class Preparation:
    """What the model expects: squares of `size` pixels from 0 to 1, less `mean`, over `deviation`, by channel."""

    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class Part:
    """Some of a set's pictures."""

    pictures: Pictures
    indices: NDArray[np.int64]


@dataclass(frozen=True)
class Images:
    part: Part
    preparation: Preparation
    augment: bool

    def __len__(self) -> int:
        return len(self.part.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        place = int(self.part.indices[index])
        size, mean, deviation = self.preparation.size, self.preparation.mean, self.preparation.deviation
        image = self.part.pictures.load(place).convert("L" if len(mean) == 1 else "RGB")
        image = crop_and_flip(image, size) if self.augment else fit(image, size)
        pixels = (np.atleast_3d(np.asarray(image)) / 255 - mean) / deviation
        return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32)), int(self.part.pictures.labels[place])


def fit(image: Image.Image, size: int) -> Image.Image:
    """The largest square in the middle, scaled to `size`."""
    return image if image.size == (size, size) else ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)


def crop_and_flip(image: Image.Image, size: int) -> Image.Image:
    """A small image is shifted by up to a tenth of its side. Of a large one, a square of random size is kept."""
    across, down, zoom, flip = torch.rand(4).tolist()
    if size <= LARGEST_SMALL_SIDE:
        reach = size // 10
        left, top = (int(draw * (2 * reach + 1)) - reach for draw in (across, down))
        image = fit(image, size).crop((left, top, left + size, top + size))
    else:
        side = max(round(min(image.size) * math.sqrt(0.35 + 0.65 * zoom)), 1)
        left, top = int(across * (image.width - side + 1)), int(down * (image.height - side + 1))
        image = image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
    return ImageOps.mirror(image) if flip < 0.5 else image


def preset_task(options: TaskOptions, preset: str) -> Task:
    train, held_out = _load_parts(options)
    pictures = train.pictures
    preparation = _measure(train, pictures.channels, options.image_size or min(pictures.side, LARGEST_DEFAULT_SIDE))
    with building(options):
        model = IMAGE_MODELS[preset](pictures.channels, preparation.size, len(pictures.classes))
    return Task(
        model=model,
        loss=classification_loss,
        train=Images(train, preparation, options.augment),
        held_out=Images(held_out, preparation, augment=False),
        collate=collate,
        batch_size=options.batch_size or min(128 if preparation.size <= LARGEST_SMALL_SIDE else 32, len(train.indices)),
        learning_rate=3e-3 if preset.startswith("resnet") else 5e-4,
        unit="images",
        units_per_row=1,
        save_assets=partial(_save, pictures.classes, preparation),
    )


def pretrained_task(options: TaskOptions, config: Any) -> Task:
    train, held_out = _load_parts(options)
    classes = train.pictures.classes
    new_head = config.num_labels != len(classes)
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: label for label, name in enumerate(classes)}
    settings = _processor_settings(options.model)
    preparation = _pretrained_preparation(options, config, settings, train)

    def save_assets(folder: Path) -> None:
        _save(classes, preparation, folder)
        if settings:
            (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))

    return Task(
        model=pretrained.load_model(options, config, "image", new_head=new_head),
        weights=pretrained.weights(options),
        loss=classification_loss,
        train=Images(train, preparation, options.augment),
        held_out=Images(held_out, preparation, augment=False),
        collate=collate,
        batch_size=options.batch_size or min(32, len(train.indices)),
        learning_rate=pretrained.learning_rate(options),
        unit="images",
        units_per_row=1,
        save_assets=save_assets,
    )


def _load_parts(options: TaskOptions) -> tuple[Part, Part]:
    options.refuse("tokens", "length", "text_field", because="which classifies images")
    if options.data is None:
        raise Error(f"{options.model} classifies images, so it needs --data: {FORMATS}.")
    pictures, held_out = open_images(options.data)
    if options.eval_data is not None:
        whole, split = open_images(options.eval_data)
        held_out = split or whole
    if pictures.labels.min() == pictures.labels.max():
        raise Error(
            f"All images in {options.data} are of one class, `{pictures.classes[pictures.labels[0]]}`. "
            "Give the folder that directly holds a folder for each class."
        )
    if held_out is None:
        return _hold_out(pictures, options.data)
    held_out = _relabel(held_out, pictures.classes, options.eval_data or options.data)
    return Part(pictures, np.arange(len(pictures.labels))), Part(held_out, np.arange(len(held_out.labels)))


def _hold_out(pictures: Pictures, data: str) -> tuple[Part, Part]:
    """Evenly spaced pictures of each class, but never a class's only one."""
    period = max(round(1 / HELD_OUT_FRACTION), math.ceil(len(pictures.labels) / MOST_HELD_OUT_IMAGES))
    is_held = np.zeros(len(pictures.labels), bool)
    for label in np.unique(pictures.labels):
        is_held[np.flatnonzero(pictures.labels == label)[1::period]] = True
    if not is_held.any():
        raise Error(f"{data} has too few images: with one for each class, none can be held out. Add more.")
    return Part(pictures, np.flatnonzero(~is_held)), Part(pictures, np.flatnonzero(is_held))


def _relabel(pictures: Pictures, classes: tuple[str, ...], data: str) -> Pictures:
    """Held-out data may lack some classes, and so number the rest differently."""
    known = {name: label for label, name in enumerate(classes)}
    if pictures.classes == classes:
        return pictures
    labels = np.array([known.get(name, -1) for name in pictures.classes])[pictures.labels]
    if (labels < 0).any():
        name = pictures.classes[pictures.labels[labels.argmin()]]
        raise Error(f"The held-out images in {data} have the class `{name}`, which the training images lack.")
    return replace(pictures, labels=labels, classes=classes)


def _measure(part: Part, channels: int, size: int) -> Preparation:
    raw = Images(part, Preparation(min(size, LARGEST_SMALL_SIDE), (0.0,) * channels, (1.0,) * channels), augment=False)
    chosen = np.linspace(0, len(raw) - 1, min(len(raw), MEASURED_IMAGES)).astype(int)
    pixels = np.stack([raw[index][0].numpy() for index in chosen]).astype(np.float64)
    # Rounded, so that ranks whose arithmetic differs in the last place still agree.
    mean, deviation = pixels.mean((0, 2, 3)).round(4), pixels.std((0, 2, 3)).round(4).clip(min=0.01)
    return Preparation(size, tuple(mean.tolist()), tuple(deviation.tolist()))


def _processor_settings(name: str) -> dict[str, Any]:
    """Only the numbers are needed; the processor itself would need torchvision."""
    from transformers import ImageProcessingMixin

    try:
        return dict(ImageProcessingMixin.get_image_processor_dict(name)[0])
    except OSError:
        return {}


def _pretrained_preparation(options: TaskOptions, config: Any, settings: Mapping[str, Any], train: Part) -> Preparation:
    if (channels := getattr(config, "num_channels", 3)) not in (1, 3):
        raise Error(f"{options.model} takes images of {channels} channels, but grey ones have 1 and coloured ones 3.")
    own = settings.get("crop_size") or settings.get("size") or getattr(config, "image_size", None)
    if isinstance(own, Mapping):
        own = own.get("height") or own.get("shortest_edge")
    own = own[0] if isinstance(own, list | tuple) else own
    if hasattr(config, "image_size") and options.image_size != own:
        options.refuse("image_size", because=f"which takes images of {own} pixels")
    size = options.image_size or own or min(train.pictures.side, LARGEST_DEFAULT_SIDE)
    if not (settings.get("image_mean") and settings.get("image_std")):
        return _measure(train, channels, size)
    mean, deviation = (tuple(np.resize(settings[name], channels).tolist()) for name in ("image_mean", "image_std"))
    return Preparation(size, mean, deviation)


def _save(classes: tuple[str, ...], preparation: Preparation, folder: Path) -> None:
    (folder / "images.json").write_text(json.dumps({"version": 1, "classes": classes, **asdict(preparation)}, indent=2))


def collate(rows: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    return torch.stack([image for image, _ in rows]), torch.tensor([label for _, label in rows])


def classification_loss(model: Any, batch: tuple[Tensor, Tensor]) -> Loss:
    images, labels = batch
    output = model(images)
    logits = getattr(output, "logits", output)
    mean = F.cross_entropy(logits, labels)
    return Loss(mean, len(labels), {"accuracy": (logits.argmax(-1) == labels).to(mean.dtype).mean()})
