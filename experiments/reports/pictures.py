"""Maps drawn over photos. Everywhere, orange speaks for and blue against."""

import numpy as np
from PIL import Image, ImageDraw

FOR, AGAINST = (255, 90, 20), (40, 120, 255)


def _mask(values: np.ndarray, size: tuple[int, int]) -> Image.Image:
    levels = (values.astype(np.float32).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(levels).resize(size, Image.Resampling.BICUBIC)


def overlay(picture: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """A dimmed grey picture under a signed map that runs from −1 to 1."""
    shown = picture.convert("L").point(lambda value: 25 + int(value * 0.55)).convert("RGB")
    for colour, values in ((FOR, heatmap), (AGAINST, -heatmap)):
        shown.paste(colour, mask=_mask(0.92 * values, picture.size))
    return shown


def spotlight(picture: Image.Image, values: np.ndarray, peak: float | None = None) -> Image.Image:
    """The picture in its own colours where the map nears `peak`, and dimmed elsewhere.

    A word about colour or texture cannot be judged through a coloured overlay.
    """
    shares = np.asarray(values) / max(peak or values.max(), 1e-9)
    dimmed = picture.point(lambda value: int(value * 0.5))
    return Image.composite(picture, dimmed, _mask((shares - 0.15) / 0.35, picture.size))


def boxed(picture: Image.Image, box: tuple[float, ...]) -> Image.Image:
    """With an outline around a box that is given in shares."""
    shown = picture.copy()
    if tuple(box) != (0, 0, 1, 1):
        corners = np.multiply(box, picture.size * 2).tolist()
        ImageDraw.Draw(shown).rectangle(corners, outline=FOR, width=max(picture.width // 60, 2))
    return shown
