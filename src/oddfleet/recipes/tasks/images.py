"""Image classification, with random crops, by cross-entropy and accuracy.

A Hugging Face model's images go through its own processor, which is exported with it, so that it later sees the
pixels that it was trained on.
"""

import json
import math
from collections.abc import Callable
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

from oddfleet.config.errors import Error
from oddfleet.config.units import format_names
from oddfleet.data.loss import Loss
from oddfleet.recipes.models.presets import IMAGE_MODELS
from oddfleet.recipes.readers.images import FORMATS, Pictures, open_images
from oddfleet.recipes.tasks import pretrained
from oddfleet.recipes.tasks.options import TaskOptions
from oddfleet.recipes.tasks.task import Task, building, call_alone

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

    def __call__(self, image: Image.Image) -> Tensor:
        image = fit(image, self.size)
        pixels = (np.atleast_3d(np.asarray(image)) / 255 - self.mean) / self.deviation
        return torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32))


@dataclass(frozen=True)
class ImageSplit:
    """Some of a set's pictures."""

    pictures: Pictures
    indices: NDArray[np.int64]


@dataclass(frozen=True)
class Images:
    part: ImageSplit
    prepare: Callable[[Image.Image], Tensor]
    channels: int
    size: int
    augment: bool = False
    flip: bool = False

    def __len__(self) -> int:
        return len(self.part.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        place = int(self.part.indices[index])
        image = self.part.pictures.eight_bits(place).convert("L" if self.channels == 1 else "RGB")
        if self.augment or self.flip:
            across, down, zoom, mirror = torch.rand(4, device="cpu").tolist()
            image = crop(image, self.size, across, down, zoom) if self.augment else image
            image = ImageOps.mirror(image) if self.flip and mirror < 0.5 else image
        return self.prepare(image), int(self.part.pictures.labels[place])


def fit(image: Image.Image, size: int) -> Image.Image:
    """The largest square in the middle, scaled to `size`."""
    return image if image.size == (size, size) else ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)


def crop(image: Image.Image, size: int, across: float, down: float, zoom: float) -> Image.Image:
    """A small image is shifted by up to a tenth of its side. Of a large one, a square of random size is kept."""
    if size <= LARGEST_SMALL_SIDE:
        reach = size // 10
        left, top = (int(draw * (2 * reach + 1)) - reach for draw in (across, down))
        image = fit(image, size).crop((left, top, left + size, top + size))
    else:
        side = max(round(min(image.size) * math.sqrt(0.35 + 0.65 * zoom)), 1)
        left = int(across * (image.width - side + 1))
        top = int(down * (image.height - side + 1))
        image = image.resize((size, size), Image.Resampling.BILINEAR, box=(left, top, left + side, top + side))
    return image


def preset_task(options: TaskOptions, preset: str) -> Task:
    train, held_out = _load_parts(options)
    pictures = train.pictures
    preparation = _measure(train, pictures.channels, options.image_size or min(pictures.side, LARGEST_DEFAULT_SIDE))
    with building(options):
        model = IMAGE_MODELS[preset](pictures.channels, preparation.size, len(pictures.classes))
    plain = Images(held_out, preparation, pictures.channels, preparation.size)
    return Task(
        model=model,
        loss=classification_loss,
        train=replace(plain, part=train, augment=options.augment, flip=options.flip),
        held_out=plain,
        collate=collate,
        batch_size=options.batch_size or min(128 if preparation.size <= LARGEST_SMALL_SIDE else 32, len(train.indices)),
        learning_rate=3e-3 if preset.startswith("resnet") else 5e-4,
        unit="images",
        units_per_row=1,
        overview=_overview(options, train, plain),
        save_assets=partial(_save, pictures, preparation),
    )


def pretrained_task(options: TaskOptions, config: Any) -> Task:
    train, held_out = _load_parts(options)
    classes = train.pictures.classes
    new_head = config.num_labels != len(classes)
    config.id2label = dict(enumerate(classes))
    config.label2id = {name: label for label, name in enumerate(classes)}
    channels = getattr(config, "num_channels", 3)
    if channels not in (1, 3):
        raise Error(f"{options.model} takes images of {channels} channels, but grey ones have 1 and coloured ones 3.")
    processor = _load_processor(options, config, train, channels)
    prepare = partial(_process, processor)
    shapes = {tuple(prepare(Image.new("L" if channels == 1 else "RGB", size)).shape) for size in ((40, 30), (30, 40))}
    if len(shapes) > 1:
        raise Error(f"The image processor of {options.model} keeps each image's shape, so images make no batch.")
    plain = Images(held_out, prepare, channels, min(shapes.pop()[-2:]))
    mean, deviation = (
        tuple(np.resize(getattr(processor, name, None) or neutral, channels).tolist())
        for name, neutral in (("image_mean", 0.0), ("image_std", 1.0))
    )
    model = pretrained.load_model(options, config, "image", new_head=new_head)
    in_dtype = partial(collate, dtype=model.dtype)  # Under LoRA, the weights stay as they were saved.
    if not options.on_meta:
        try:
            call_alone(model)(in_dtype([plain[0]]), torch.no_grad()(classification_loss))
        except Exception as error:  # A model may raise anything.
            raise Error(f"{options.model} cannot classify what its image processor gives: {error}") from error

    def save_assets(folder: Path) -> None:
        _save(train.pictures, Preparation(plain.size, mean, deviation), folder)
        processor.save_pretrained(folder)

    return Task(
        model=model,
        weights=pretrained.weights(options),
        loss=classification_loss,
        train=replace(plain, part=train, augment=options.augment, flip=options.flip),
        held_out=plain,
        collate=in_dtype,
        batch_size=options.batch_size or min(32, len(train.indices)),
        learning_rate=pretrained.learning_rate(options),
        unit="images",
        units_per_row=1,
        overview=_overview(options, train, plain),
        save_assets=save_assets,
    )


def _overview(options: TaskOptions, train: ImageSplit, held_out: Images) -> str:
    pictures = train.pictures
    counts = np.bincount(pictures.labels[train.indices], minlength=len(pictures.classes))
    classes = format_names((f"{name} ({count:,})" for name, count in zip(pictures.classes, counts, strict=True)), 20)
    is_part = held_out.part.pictures is pictures
    origin = "a part of each class" if is_part else options.eval_data or "the data's own split"
    changes = [name for name, is_on in (("cropped", options.augment), ("mirrored", options.flip)) if is_on]
    lines = [
        f"Training: {len(train.indices):,} images from {options.data}",
        f"Held out: {len(held_out):,} images, {origin}",
        f"Classes:  {classes}",
        f"Pixels:   {' × '.join(map(str, held_out[0][0].shape))}",
    ]
    if changes:
        lines[-1] += f", {' and '.join(changes)} at random in training"
    lines += [f"Depth:    {low:g} is black and {high:g} is white" for low, high in pictures.ranges.values()]
    return "\n".join(lines)


def _load_parts(options: TaskOptions) -> tuple[ImageSplit, ImageSplit]:
    options.refuse("tokens", "length", "text_field", "records", because="which classifies images")
    if options.data is None:
        raise Error(f"{options.model} classifies images, so it needs --data: {FORMATS}.")
    pictures, held_out = open_images(options.data, strict=not options.all_files)
    if options.eval_data is not None:
        whole, split = open_images(options.eval_data, strict=False)
        held_out = split or whole
    if pictures.labels.min() == pictures.labels.max():
        raise Error(
            f"All images in {options.data} are of one class, `{pictures.classes[pictures.labels[0]]}`. "
            "Give the folder that directly holds a folder for each class."
        )
    if held_out is None:
        return _hold_out(pictures, options.data)
    held_out = _relabel(held_out, pictures.classes, options.eval_data or options.data)
    held_out = replace(held_out, ranges={**held_out.ranges, **pictures.ranges})
    return ImageSplit(pictures, np.arange(len(pictures.labels))), ImageSplit(held_out, np.arange(len(held_out.labels)))


def _hold_out(pictures: Pictures, data: str) -> tuple[ImageSplit, ImageSplit]:
    """Evenly spaced pictures of each class, but never a class's only one."""
    period = max(round(1 / HELD_OUT_FRACTION), math.ceil(len(pictures.labels) / MOST_HELD_OUT_IMAGES))
    is_held = np.zeros(len(pictures.labels), bool)
    for label in np.unique(pictures.labels):
        is_held[np.flatnonzero(pictures.labels == label)[1::period]] = True
    if not is_held.any():
        raise Error(f"{data} has too few images: with one for each class, none can be held out. Add more.")
    return ImageSplit(pictures, np.flatnonzero(~is_held)), ImageSplit(pictures, np.flatnonzero(is_held))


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


def _measure(part: ImageSplit, channels: int, size: int) -> Preparation:
    side = min(size, LARGEST_SMALL_SIDE)
    raw = Images(part, Preparation(side, (0.0,) * channels, (1.0,) * channels), channels, side)
    chosen = np.linspace(0, len(raw) - 1, min(len(raw), MEASURED_IMAGES)).astype(int)
    pixels = np.stack([raw[index][0].numpy() for index in chosen]).astype(np.float64)
    # Rounded, so that ranks whose arithmetic differs in the last place still agree.
    mean = pixels.mean((0, 2, 3)).round(4)
    deviation = pixels.std((0, 2, 3)).round(4).clip(min=0.01)
    return Preparation(size, tuple(mean.tolist()), tuple(deviation.tolist()))


def _load_processor(options: TaskOptions, config: Any, train: ImageSplit, channels: int) -> Any:
    """The model's own. One that has none gets one that does as the presets do."""
    import transformers

    own = getattr(config, "image_size", None)
    own = own[0] if isinstance(own, list | tuple) else own
    if own and options.image_size != own:
        options.refuse("image_size", because=f"which takes images of {own} pixels")
    size = options.image_size or own
    try:
        stored = transformers.ImageProcessingMixin.get_image_processor_dict(options.model)[0]
    except OSError as error:
        if any(Path(options.model).glob("*processor_config.json")):
            raise Error(f"Cannot load the image processor of {options.model}: {error}") from error
        measured = _measure(train, channels, size or min(train.pictures.side, LARGEST_DEFAULT_SIDE))
        return transformers.BitImageProcessorPil(
            size={"shortest_edge": measured.size},
            crop_size={"height": measured.size, "width": measured.size},
            image_mean=measured.mean,
            image_std=measured.deviation,
            do_convert_rgb=channels == 3,
        )
    try:
        # Pillow's backend, so that machines with and without torchvision get the same pixels.
        processor = transformers.AutoImageProcessor.from_pretrained(
            options.model, backend="pil", trust_remote_code=False
        )
        if size and (options.image_size or "size" not in stored):
            side = _process(processor, Image.new("L" if channels == 1 else "RGB", (32, 32))).shape[-1]
            settings = processor.to_dict()
            for name in settings.keys() & {"size", "crop_size"}:
                settings[name] = {key: round(value * size / side) for key, value in dict(settings[name]).items()}
            processor = type(processor).from_dict(settings)
    except Exception as error:  # transformers raises many kinds, with no common base.
        raise Error(f"Cannot load the image processor of {options.model}: {error}") from error
    return processor


def _process(processor: Any, image: Image.Image) -> Tensor:
    try:
        pixels: Tensor = processor(image, return_tensors="pt")["pixel_values"][0]
    except ValueError as error:
        raise Error(f"The model's image processor refuses an image of {image.size} pixels: {error}") from error
    return pixels.float()


def _save(pictures: Pictures, preparation: Preparation, folder: Path) -> None:
    facts = {"version": 1, "classes": pictures.classes, **asdict(preparation)}
    if pictures.ranges:
        facts["ranges"] = pictures.ranges
    (folder / "images.json").write_text(json.dumps(facts, indent=2))


def collate(rows: list[tuple[Tensor, int]], dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    return torch.stack([image for image, _ in rows]).to(dtype), torch.tensor([label for _, label in rows])


def classification_loss(model: Any, batch: tuple[Tensor, Tensor]) -> Loss:
    images, labels = batch
    output = model(images)
    logits = getattr(output, "logits", output)
    mean = F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)
    return Loss(mean, len(labels), {"accuracy": (logits.argmax(-1) == labels).to(mean.dtype).mean()})
