"""Applies known kinds of processing, and measures the traces that they leave in a picture."""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from ..workdir.views import jpeg

_SIDE = 224  # strengths are for a picture of this size
JPEG = "JPEG compression"
_SCALES = 0.7, 1.4, 2.8, 5.6
_SAVED_BEFORE = 0.16  # how little saving at its own quality changes a file, beside a higher one


def _resampled(picture: Image.Image, factor: float) -> Image.Image:
    """Lowers a picture's resolution by shrinking it and enlarging it again."""
    shrink = min(_SIDE / factor / min(picture.size), 1)
    size = max(round(picture.width * shrink), 1), max(round(picture.height * shrink), 1)
    return picture.resize(size, Image.Resampling.LANCZOS).resize(picture.size)


def _blurred(picture: Image.Image, radius: float) -> Image.Image:
    """Applies a Gaussian blur, whose radius is scaled to the picture's size."""
    return picture.filter(ImageFilter.GaussianBlur(radius * min(picture.size) / _SIDE))


def _compressed(picture: Image.Image, coarseness: float) -> Image.Image:
    """Saves a picture as a JPEG of quality 100 / `coarseness`, at most 95, and reads it back."""
    return Image.open(io.BytesIO(jpeg(picture, quality=round(100 / max(coarseness, 1.05)))))


def _sharpened(picture: Image.Image, amount: float) -> Image.Image:
    """Applies an unsharp mask, whose radius is scaled to the picture's size."""
    radius = 1.5 * min(picture.size) / _SIDE
    return picture.filter(ImageFilter.UnsharpMask(radius, round(100 * amount), 0))


def _noisy(picture: Image.Image, spread: float) -> Image.Image:
    """Adds Gaussian noise, seeded by the pixels. Half of all colour pictures get coloured noise."""
    pixels = np.asarray(picture)
    random = np.random.default_rng(pixels.sum())
    noise = random.normal(0, spread * min(picture.size) / _SIDE, (*pixels.shape[:2], 1))
    if pixels.std(axis=2).any() and random.random() < 0.5:
        noise = random.normal(0, noise.std(), pixels.shape)
    return Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))


def _grey(picture: Image.Image, share: float) -> Image.Image:
    """Blends a picture with its greyscale copy. A `share` of 1 or more leaves no colour."""
    return Image.blend(picture, picture.convert("L").convert("RGB"), min(share, 1))


class Process(NamedTuple):
    """A kind of processing: the function that applies it, and the strengths that are tried."""

    apply: Callable[[Image.Image, float], Image.Image]
    strengths: tuple[float, ...]
    lossy: bool  # it takes something away, which it cannot take away again


PROCESSES = {
    "low resolution": Process(_resampled, (1.4, 2, 2.8, 4, 5.6), True),
    "blur": Process(_blurred, (0.8, 1.3, 2, 3, 4.5), True),
    JPEG: Process(_compressed, (2, 3.3, 6, 10, 20), True),
    "lack of colour": Process(_grey, (1.25,), True),
    "sharpening": Process(_sharpened, (0.6, 1.2, 2, 3.2, 5), False),
    "noise or grain": Process(_noisy, (4, 8, 13, 20, 30), False),
}


def detail_of(picture: Image.Image) -> np.ndarray:
    """Measures a picture's fine detail at three scales, and its colourfulness.

    Each of the first three values is the log of the detail at one scale over that at the next
    coarser one.
    """
    grey = picture.convert("L")
    blurs = [grey, *(grey.filter(ImageFilter.GaussianBlur(radius)) for radius in _SCALES)]
    bands = np.abs(np.diff(np.array(blurs, np.float32), axis=0)).mean(axis=(1, 2))
    chroma = np.ptp(np.asarray(picture)[::4, ::4], axis=2).mean()
    return np.append(-np.diff(np.log(bands + 0.05)), np.tanh(chroma / 2))


def quality_of(picture: Image.Image) -> int:
    """Estimates the lowest JPEG quality that a picture was ever saved at; 100 if none shows.

    It works in whatever format the picture is now. Saving it at that quality again changes less
    than saving it at a higher one.
    """
    left, top = (max(side - 128, 0) // 16 * 8 for side in picture.size)  # on the blocks' grid
    grey = picture.crop((left, top, left + 128, top + 128)).convert("L")
    changes = {}
    for quality in range(4, 91):
        again = Image.open(io.BytesIO(jpeg(grey, quality=quality))).convert("L")
        blocks = (np.asarray(again, float) - np.asarray(grey)).reshape(16, 8, 16, 8)
        changes[quality] = blocks.var(axis=(1, 3)).mean()  # a flat block's level proves nothing
    for quality in range(4, 81):
        later = [changes[other] for other in range(quality + 1, quality + 11)]
        if changes[quality] <= min(later) and changes[quality] < _SAVED_BEFORE * max(later):
            return quality
    return 100
