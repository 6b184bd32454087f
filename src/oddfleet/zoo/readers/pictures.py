"""Labelled pictures, as every image reader returns them, and decoding one image file."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from oddfleet.spec.errors import Error
from oddfleet.zoo.readers.cache import Mapped

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")


@dataclass(frozen=True)
class Pictures:
    load: Callable[[int], Image.Image]
    """A picture by its index, in mode L or RGB. It pickles without the pixels."""
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    """The name of each label."""
    channels: int
    side: int
    """The shorter side of a typical picture, in pixels."""


def load_mapped(pixels: Mapped, index: int) -> Image.Image:
    return Image.fromarray(pixels.array[index])


def decode(file: Path | IO[bytes], where: str) -> Image.Image:
    """The picture as a viewer shows it: upright, on white where it is transparent, with 8 bits a channel."""
    try:
        with warnings.catch_warnings():
            # Pillow checks the header's size before it allocates, but by default only warns.
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_formats()) as opened:
                image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"{where} is not a readable image ({error}). Replace or remove it.") from error
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA", "F") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _formats() -> list[str]:
    """Pillow goes by content, not by name, and for some other formats would start another program."""
    return sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})


def survey(load: Callable[[int], Image.Image], count: int) -> tuple[int, int]:
    """The channels and typical side. It decodes every picture, so that a damaged one shows before training does."""
    shapes = np.array([(len(image.getbands()), min(image.size)) for image in map(load, range(count))])
    return int(shapes[:, 0].max()), int(np.median(shapes[:, 1]))
