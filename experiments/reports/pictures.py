"""Makes the pages' pictures: thumbnails, and maps drawn over photos.

Everywhere, orange is evidence for a class and blue is evidence against it.
"""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..language.boxes import WHOLE, Box
from ..workdir.views import data_url, jpeg

FOR, AGAINST = (255, 90, 20), (40, 120, 255)
_SIDE = 448


class Shot(NamedTuple):
    """A picture on a page. What lies over it can be switched off once it is enlarged."""

    source: str | None  # a data URL, or a path from the work folder; None if the photo is gone
    alt: str
    photo: str | None = None  # its name, by which its explanation is found
    shade: str | None = None
    box: Box = WHOLE
    outline: str | None = None  # an SVG path in hundredths of the picture, in place of the box


def _shrunk(picture: Image.Image, side: int) -> Image.Image:
    """Returns a copy that fits a square of `side` pixels, without the photo's metadata."""
    small = picture.copy()
    small.thumbnail((side, side))
    small.info = {}  # a JPEG would keep the photo's comment
    return small


def thumbnail(picture: Image.Image, side: int) -> str:
    """Shrinks a picture to fit a square of `side` pixels, and returns it as a data URL."""
    return data_url(_shrunk(picture, side))


def published_jpeg(picture: Image.Image) -> bytes:
    """Encodes a picture as the site keeps it."""
    return jpeg(_shrunk(picture, _SIDE), quality=85)


def _mask(values: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Turns values from 0 to 1 into a greyscale mask of the given size."""
    levels = (values.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)


def overlay(picture: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Draws a signed map, which runs from −1 to 1, over a dimmed grey copy of a picture."""
    shown = picture.convert("L").point(lambda value: 25 + int(value * 0.55)).convert("RGB")
    for colour, values in ((FOR, heatmap), (AGAINST, -heatmap)):
        shown.paste(colour, mask=_mask(0.92 * values, picture.size))
    return shown


def shade(values: np.ndarray, peak: float | None = None) -> str:
    """Returns the data URL of a small picture that dims a photo except where a map is high.

    Stretched over the photo, it is clear where the map nears `peak`, by default its maximum. A word
    about colour or texture cannot be judged through a coloured overlay.
    """
    shares = np.asarray(values, np.float32) / max(peak or values.max(), 1e-9)
    lit = ((shares - 0.15) / 0.35).clip(0, 1)
    pixels = np.stack([0 * lit, 140 * (1 - lit)], axis=-1).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def trial_shots(
    photo: str,
    sources: Sequence[str | None],
    given: bool,
    answers: Sequence[str],
    chances: Sequence[float],
    cropped: bool = False,
) -> list[tuple[Shot, str, str, float]]:
    """Captions a trial's three pictures: before the edit, after it, and the control.

    Each comes with its step's name, the model's answer and its probability. `given` says that the
    cue was inserted, and not removed.
    """
    steps = "Cropped" if cropped else "As it is", "With it" if given else "Without it", "Control"
    return [
        (Shot(source, f"{photo}. {step}: {answer}"), step, answer, chance)
        for source, step, answer, chance in zip(sources, steps, answers, chances, strict=True)
    ]
