"""Labelled pictures, as every image reader returns them, and decoding one image file."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from oddfleet.spec.errors import Error

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow goes by content, not by name, and for some other formats would start another program.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})
_SIXTEEN_BITS = re.compile(r";16[BLN]|, 65535\)")  # How Pillow's decoders name them, for PNG and TIFF, and for PPM.
_PERCENTILES = (0.1, 99.9)  # Not the extremes, or a single dead or hot pixel would take all the contrast.
Ranges = Mapping[str, tuple[float, float]]
"""For images of more than 8 bits, by Pillow's mode: the values that count as black and as white."""


@dataclass(frozen=True)
class Pictures:
    load: Callable[[int], Image.Image]
    """A picture by its index, in mode L or RGB, or grey with more than 8 bits. It pickles without the pixels."""
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    """The name of each label."""
    channels: int
    side: int
    """The shorter side of a typical picture, in pixels."""
    ranges: Ranges = field(default_factory=dict)

    def eight_bits(self, index: int) -> Image.Image:
        """One range serves all pictures, since how bright a picture is may be what tells its class."""
        image = self.load(index)
        if image.mode not in self.ranges:
            return image
        black, white = self.ranges[image.mode]
        levels = (np.asarray(image, np.float64) - black) * (255 / (white - black or 1))
        return Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))


def decode(file: Path | IO[bytes], where: str) -> Image.Image:
    """The picture as a viewer shows it: upright, and on white where it is transparent."""
    try:
        with warnings.catch_warnings():
            # Pillow checks the header's size before it allocates, but by default only warns.
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_FORMATS) as opened:
                is_cut = bool(_SIXTEEN_BITS.search(str(opened.tile)))
                image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Error(f"{where} is not a readable image ({error}). Replace or remove it.") from error
    if image.mode == "F" or image.mode.startswith("I"):
        return image if image.mode == "F" else Image.fromarray(np.asarray(image, np.int32))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info["is_cut_to_8_bits"] = is_cut
    return image.convert(mode)


def survey(load: Callable[[int], Image.Image], count: int) -> tuple[int, int, Ranges]:
    """The channels, typical side and ranges. It decodes every picture, so that a damaged one shows before training."""
    shapes = []
    cut_levels: list[float] = []
    ends: dict[str, list[Any]] = {}
    for index, image in enumerate(map(load, range(count))):
        logging.getLogger(__name__).info("Checking image %d of %d", index + 1, count)
        shapes.append((len(image.getbands()), min(image.size)))
        if image.info.get("is_cut_to_8_bits"):
            cut_levels.extend(np.percentile(np.asarray(image), _PERCENTILES))
        elif image.mode in ("I", "F") and (finite := np.isfinite(np.asarray(image))).any():
            levels = np.percentile(np.asarray(image)[finite], _PERCENTILES, method="nearest")
            ends.setdefault(image.mode, []).extend(levels)
    if cut_levels and np.ptp(cut_levels) < 64:
        raise Error(
            "The colour images of 16 bits use under a quarter of their range, as 12-bit cameras do. Pillow reads only "
            "their upper 8 bits, so they would lose their contrast. Scale them to the whole range, or to 8 bits."
        )
    channels, sides = np.array(shapes).T
    ranges = {mode: (float(min(values)), float(max(values))) for mode, values in ends.items()}
    return int(channels.max()), int(np.median(sides)), ranges
