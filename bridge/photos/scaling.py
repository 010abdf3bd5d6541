"""Learns how a preprocessing function scales each colour, where that can be undone."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.photos.charts import Size
from bridge.photos.geometry import ToInputs

_ORANGE, _GREY = (200, 120, 40), (100, 100, 100)
_SLACK = 1.5  # levels, of 255


class Scaling(NamedTuple):
    """Inputs in which each channel is a linear function of one colour, or all are of the grey."""

    black: np.ndarray  # (channels, 1, 1), each channel's value for black
    span: np.ndarray  # the difference from that to its value for white
    colours: tuple[int, ...] | None  # each channel's: (2, 1, 0) is BGR, and `None` is grey

    def pixels(self, inputs: np.ndarray) -> np.ndarray:
        """Turns inputs into 8-bit RGB, as (3, rows, columns)."""
        levels = ((inputs - self.black) / self.span * 255).clip(0, 255).round().astype(np.uint8)
        return levels[[0, 0, 0] if self.colours is None else np.argsort(self.colours)]

    def inputs(self, picture: Image.Image) -> np.ndarray:
        """Turns a picture's pixels into inputs, without resizing them."""
        if self.colours is None:
            levels = np.asarray(picture.convert("L"), np.float32)[None]
        else:
            rgb = np.moveaxis(np.asarray(picture.convert("RGB"), np.float32), 2, 0)
            levels = rgb[list(self.colours)]
        return self.black + self.span * levels / 255


def learn_scaling(to_inputs: ToInputs, size: Size) -> Scaling | None:
    """Learns a function's scaling from pictures of one colour each.

    It returns `None` for any other treatment of colour, such as a gamma, another colour space, or
    standardising each photo by itself.
    """

    def centre(colour: str | tuple[int, int, int]) -> np.ndarray:
        inputs = to_inputs(Image.new("RGB", size, colour))
        return inputs[:, inputs.shape[1] // 2, inputs.shape[2] // 2, None, None]

    black = centre("black")
    span = centre("white") - black
    if not (abs(span) > 1e-6).all():
        return None
    orange, grey = (((centre(colour) - black) / span * 255).ravel() for colour in (_ORANGE, _GREY))
    if not np.allclose(grey, _GREY[0], atol=_SLACK):
        return None
    if np.ptp(orange) < _SLACK:
        return Scaling(black, span, None)
    if len(orange) == 3 and np.allclose(np.sort(orange), sorted(_ORANGE), atol=_SLACK):
        return Scaling(black, span, tuple(int(abs(level - _ORANGE).argmin()) for level in orange))
    return None
