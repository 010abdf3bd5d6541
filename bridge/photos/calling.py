"""Calls a preprocessing function with the kind of picture that it takes, in one layout."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from bridge.photos.charts import patterns
from coe_jax.arrays import as_float

_MODES = "RGB", "L", "I;16"
_LARGEST_INPUT = 128
_REPEATS, _REPEATS_IF_DRAWING = 12, 200


def _in_mode(photo: Image.Image, mode: str) -> Image.Image:
    """Converts an RGB picture to one of `_MODES`."""
    if mode == "I;16":
        return Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257)
    return photo.convert(mode)  # a copy, which the function may change in place


def _random_states() -> bytes:
    """Returns the states of Python's, NumPy's and torch's global generators."""
    torch = sys.modules.get("torch")
    of_numpy = np.random.get_state()  # noqa: NPY002  # which users' functions draw from
    return pickle.dumps([random.getstate(), of_numpy, torch and torch.get_rng_state().numpy()])


class PhotoFunction:
    """A preprocessing function whose inputs are given as (channels, rows, columns).

    It is tried on some photos: as RGB, or failing that as 8-bit or 16-bit greyscale.

    Attributes:
        photo: The first of those photos that it takes.
        mode: Pillow's name for the kind of picture that it is given.
    """

    def __init__(
        self,
        function: Callable[[Image.Image], Any],
        is_users: bool,
        photos: Sequence[Image.Image],
        grey: bool,
    ):
        self._function, self._is_users = function, is_users
        self.photo, self.mode, shape = self._first_taken(photos, _MODES[1:] if grey else _MODES)
        self._colour_axis = int(np.argmin(shape)) if len(shape) == 3 else None
        self._reads_deep = is_users and self._is_written_for_deep()
        if is_users:
            self.check_repeatable(self.photo)
            self.check_repeatable(patterns(self.photo.size)[0])

    def _output(self, picture: Image.Image) -> np.ndarray:
        """Returns what the function gives for a picture, without a batch axis of one."""
        output = self._function(picture)
        if isinstance(output, Image.Image | Mapping):
            raise TypeError(f"it gives {type(output).__name__}")
        inputs = np.asarray(as_float(output))
        inputs = inputs[0] if inputs.ndim == 4 and len(inputs) == 1 else inputs
        if inputs.ndim not in (2, 3):
            raise ValueError(f"it gives the shape {inputs.shape}, which is not one picture's")
        return inputs

    def _first_taken(
        self, photos: Sequence[Image.Image], modes: Sequence[str]
    ) -> tuple[Image.Image, str, tuple[int, ...]]:
        """Finds a photo and a mode that the function takes, and the shape that it then gives."""
        errors = []
        for mode in modes:
            for photo in photos:
                try:
                    return photo, mode, self._output(_in_mode(photo, mode)).shape
                except Exception as error:
                    errors.append(error)
        raise ValueError(
            f"preprocess must turn a PIL image into a tensor, and fails on a photo of "
            f"{photos[0].width} x {photos[0].height}: {errors[0]}"
        ) from errors[0]

    def _is_written_for_deep(self) -> bool:
        """Says whether the function was written for 16-bit greyscale photos.

        One that was not fails on such a photo, clips it at 255, or gives values far beyond those
        that it gives for 8 bits.
        """
        if self.mode == "I;16":
            return True
        pattern = patterns(self.photo.size)[0]
        deep = _in_mode(pattern, "I;16")
        try:
            whole = self._output(deep.copy())
        except Exception:
            return False
        for mode in ("L", "RGB"):
            with contextlib.suppress(Exception):
                if np.array_equal(whole, self._output(deep.convert(mode))):
                    return False
        usual = self._output(_in_mode(pattern, self.mode))
        return whole.shape == usual.shape and abs(whole).max() < _LARGEST_INPUT

    def __str__(self) -> str:
        """Describes for a receipt what the function is given, and what it gives."""
        given = {"RGB": "RGB", "L": "greyscale", "I;16": "16-bit greyscale"}[self.mode]
        shape = self.in_own_layout(self(self.photo)[None]).shape[1:]
        return f"from {given} to {' x '.join(map(str, shape))}"

    def scales_itself(self, photo: Image.Image) -> bool:
        """Says whether the function is given this photo's own values, of more than 8 bits."""
        return self._reads_deep and hasattr(photo, "deep") and photo.deep.values.ndim == 2

    def __call__(self, photo: Image.Image) -> np.ndarray:
        if self.scales_itself(photo):
            inputs = self._output(Image.fromarray(photo.deep.values))  # type: ignore[attr-defined]
        elif photo.mode == self.mode and not self._is_users:  # ours leave a photo as it is
            inputs = self._output(photo)
        else:
            inputs = self._output(_in_mode(photo, self.mode))
        if self._colour_axis is None:
            return inputs[None]
        return np.moveaxis(inputs, self._colour_axis, 0)

    def in_own_layout(self, batch: Any) -> Any:
        """Gives a batch of inputs, as an array or a tensor, the layout that the function gives."""
        if self._colour_axis is None:
            return batch[:, 0]
        for axis in range(1, self._colour_axis + 1):
            batch = batch.swapaxes(axis, axis + 1)
        return batch

    def check_repeatable(self, photo: Image.Image) -> None:
        """Raises if the function gives other inputs for the same photo.

        An augmentation may seldom act, so a function that draws random numbers is run more often.
        """
        states = _random_states()
        with np.errstate(all="ignore"):
            first = self(photo)
            for _ in range(_REPEATS if states == _random_states() else _REPEATS_IF_DRAWING):
                if not np.array_equal(first, self(photo), equal_nan=True):
                    raise ValueError(
                        "preprocess is random: it gives other inputs for the same photo. Give the "
                        "transform that you validate with, without a random crop, flip or jitter."
                    )
