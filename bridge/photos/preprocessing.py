"""Applies a model's preprocessing, and turns its inputs back into a picture."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from bridge.photos.decoding import MODEL_VIEW, sample_photos
from coe_jax.arrays import as_float

_LARGEST_INPUT = 128


def _output(function: Callable[[Image.Image], Any], photo: Image.Image) -> np.ndarray | None:
    """Returns what a preprocessing function gives, or `None` if it fails or gives no 3-D array."""
    with contextlib.suppress(Exception):
        if (inputs := np.asarray(as_float(function(photo)))).ndim == 3:
            return inputs
    return None


def _reads_deep(function: Callable[[Image.Image], Any]) -> bool:
    """Says whether a preprocessing function was written for 16-bit greyscale photos.

    One that was not fails on such a photo, clips it at 255, or gives values far beyond those that
    it gives for colour.
    """
    photo = sample_photos()[0]
    deep = Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257)
    whole, clipped, usual = (_output(function, image) for image in (deep, deep.convert("L"), photo))
    if whole is None or (clipped is not None and np.array_equal(whole, clipped)):
        return False
    if usual is None:
        return True
    is_clipped = np.array_equal(whole, _output(function, deep.convert("RGB")))  # type: ignore[arg-type]
    return whole.shape == usual.shape and not is_clipped and abs(whole).max() < _LARGEST_INPUT


class Preprocessing:
    """A model's preprocessing function, with its inverse.

    Inputs are float32, (channels, height, width). A view is the picture that they hold.
    """

    def __init__(self, function: Callable[[Image.Image], Any], is_users: bool = False):
        self._function = function
        self._reads_deep = is_users and _reads_deep(function)
        self._needs_deep = self._reads_deep and _output(function, sample_photos()[0]) is None
        self._shapes: dict[tuple[int, int], tuple[int, ...]] = {}
        try:
            self.sample = np.stack([*map(self, sample_photos())])
            if self.sample.ndim != 4:
                raise ValueError(f"it gives the shape {self.sample.shape[1:]}")
        except Exception as error:
            raise ValueError(f"preprocess must turn a PIL image into a tensor: {error}") from error

    def _apply(self, photo: Image.Image) -> np.ndarray:
        """Calls the function on a photo, converted to 16-bit grey if it takes nothing else."""
        if self._needs_deep and photo.mode == "RGB":
            photo = Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257)
        inputs = self._function(photo)
        if isinstance(inputs, Image.Image):
            raise TypeError("it gives another PIL image")
        return np.asarray(as_float(inputs))

    def __call__(self, photo: Image.Image) -> np.ndarray:
        """Turns a photo into the model's inputs.

        A picture that was made from inputs is not cropped a second time.
        """
        if self.scales_itself(photo):
            return self._apply(Image.fromarray(photo.deep.values))  # type: ignore[attr-defined]
        return self.inputs_of(photo) if MODEL_VIEW in photo.info else self._apply(photo)

    def scales_itself(self, photo: Image.Image) -> bool:
        """Says whether the function is given this photo's own values, of more than 8 bits."""
        return self._reads_deep and hasattr(photo, "deep") and photo.deep.values.ndim == 2

    @functools.cached_property
    def _range(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each channel's input value for black, and the difference from that to white."""
        black, white = (self(Image.new("RGB", (256, 256), colour)) for colour in ("black", "white"))
        centre = np.s_[:, black.shape[1] // 2, black.shape[2] // 2, None, None]
        return black[centre], (white - black)[centre]

    def view(self, inputs: np.ndarray) -> Image.Image:
        """Returns the crop that the model sees as a picture, with its scaling undone."""
        black, span = self._range
        if not (abs(span) > 1e-6).all():  # preprocessing that standardises each image
            black, span = inputs.min(), np.maximum(np.ptp(inputs), np.float32(1e-6))
        pixels = ((inputs - black) / span * 255).clip(0, 255).round().astype(np.uint8)
        return Image.fromarray(np.dstack([*np.broadcast_to(pixels[:3], (3, *pixels.shape[1:]))]))

    def inputs_of(self, view: Image.Image) -> np.ndarray:
        """Turns a view, which may have been edited, back into inputs. It inverts `view`."""
        black, span = self._range
        if not (abs(span) > 1e-6).all() or len(span) not in (1, 3):
            return self._apply(view)
        if view.size not in self._shapes:  # the inputs' shape may depend on the view's size
            self._shapes[view.size] = self._apply(view).shape
        _, height, width = self._shapes[view.size]
        resized = view.convert("L" if len(span) == 1 else "RGB").resize((width, height))
        pixels = np.moveaxis(np.atleast_3d(np.asarray(resized, np.float32)), 2, 0)
        return black + span * pixels / 255

    def can_show(self, inputs: np.ndarray, tolerance: float = 0.1) -> bool:
        """Says whether the inputs' `view` turns back into them.

        `tolerance` is the error allowed, as a share of their largest magnitude.
        """
        if inputs.shape != self.sample.shape[1:]:
            return False
        again = self.inputs_of(self.view(inputs))
        return bool(abs(again - inputs).max() <= tolerance * abs(inputs).max())

    def could_have_made(self, inputs: np.ndarray) -> bool:
        """Says whether these inputs could have come from this preprocessing.

        Every value must be one of the 256 levels that it gives, and more than 16 values must
        differ.
        """
        return self.can_show(inputs, 1e-5) and len(np.unique(inputs)) > 16

    def picture_of(self, inputs: np.ndarray) -> Image.Image:
        """Turns a user's normalised inputs into a picture that preprocesses back into them."""
        if not self.can_show(inputs):
            raise ValueError(
                f"A tensor of shape {inputs.shape} is normalised, but not as this model's "
                f"preprocessing does it, to {self.sample.shape[1:]}. Give that "
                "preprocessing along with the model, or photos that are not normalised."
            )
        view = self.view(inputs)
        view.info[MODEL_VIEW] = "1"
        return view

    def window(self, size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Returns the view's left, top, right and bottom, as shares of a photo of this size.

        It measures them by preprocessing a ramp of brightness along each axis.
        """
        edges = []
        for axis, length in enumerate(size):
            ramp = np.linspace(0, 255, length, dtype=np.float32)
            levels = np.broadcast_to(ramp if axis == 0 else ramp[:, None], size[::-1])
            photo = Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")
            seen = np.asarray(self.view(self(photo)).convert("L")) / 255
            line = seen[len(seen) // 2] if axis == 0 else seen[:, seen.shape[1] // 2]
            positions = (np.arange(len(line)) + 0.5) / len(line)
            middle = slice(3 * len(line) // 8, 5 * len(line) // 8 + 1)  # clear of any padding
            slope, start = np.polyfit(positions[middle], line[middle], 1)
            edges.append((float(start), float(start + slope)))
        (left, right), (top, bottom) = edges
        return left, top, right, bottom
