"""Maps drawn over photos. Everywhere, orange speaks for and blue against."""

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
    small = picture.copy()
    small.thumbnail((side, side))
    small.info = {}  # a JPEG would keep the photo's comment
    return small


def thumbnail(picture: Image.Image, side: int) -> str:
    return data_url(_shrunk(picture, side))


def published_jpeg(picture: Image.Image) -> bytes:
    """Encodes a picture as the site keeps it."""
    return jpeg(_shrunk(picture, _SIDE), quality=85)


def _mask(values: np.ndarray, size: tuple[int, int]) -> Image.Image:
    levels = (values.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)


def overlay(picture: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """A dimmed grey picture under a signed map that runs from −1 to 1."""
    shown = picture.convert("L").point(lambda value: 25 + int(value * 0.55)).convert("RGB")
    for colour, values in ((FOR, heatmap), (AGAINST, -heatmap)):
        shown.paste(colour, mask=_mask(0.92 * values, picture.size))
    return shown


def shade(values: np.ndarray, peak: float | None = None) -> str:
    """A small picture that, stretched over a photo, dims it except where the map nears `peak`.

    A word about colour or texture cannot be judged through a coloured overlay.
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
    """Before, after and control, each with its step, the model's answer and its probability."""
    steps = "Cropped" if cropped else "As it is", "With it" if given else "Without it", "Control"
    return [
        (Shot(source, f"{photo}. {step}: {answer}"), step, answer, chance)
        for source, step, answer, chance in zip(sources, steps, answers, chances, strict=True)
    ]
