"""Draws test charts, whose known content shows what a preprocessing function does."""

import numpy as np
from PIL import Image

Size = tuple[int, int]  # a width and a height

# Stored fingerprints rest on the patterns at this size, so neither may change.
STANDARD_SIZE = 301, 263


def patterns(size: Size = STANDARD_SIZE) -> list[Image.Image]:
    """Returns two fixed pictures of smooth colour."""
    noise = np.random.RandomState(0).randint(0, 256, (2, 9, 9, 3), dtype=np.uint8)
    return [Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR) for cells in noise]


def grain(size: Size = STANDARD_SIZE) -> Image.Image:
    """Returns a fixed picture of fine noise, which each way to interpolate smooths differently."""
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (*size[::-1], 3), np.uint8))


def marker(size: Size, box: tuple[int, int, int, int]) -> Image.Image:
    """Returns a grey picture with one light rectangle, whose corners are given in pixels."""
    chart = Image.new("RGB", size, (96, 96, 96))
    chart.paste((224, 224, 224), box)
    return chart
