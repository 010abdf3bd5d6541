"""Reads photos that come as arrays. What their values mean is decided once, for all of them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from bridge.photos.depth import Deep
from bridge.photos.preprocessing import Preprocessing

_LARGEST_NORMALISED, _SLACK = 16, 0.01
_TRIED = 4  # arrays that are tested for being normalised already


class Scale(enum.Enum):
    """The possible meanings of the values in an array that holds a photo."""

    UNIT = "pixels from 0 to 1"
    BYTES = "pixels from 0 to 255"
    NORMALISED = "the model's inputs, normalised already"
    DEEP = "values of more than 8 bits"


def as_array(value: Any) -> np.ndarray:
    """Converts an array or a tensor of one photo to a NumPy array (rows, columns, channels)."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    pixels = np.atleast_3d(np.asarray(value))
    if pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"An array of shape {tuple(value.shape)} is no image of 1, 3 or 4 channels."
        )
    return pixels


def _by_range(arrays: Sequence[np.ndarray]) -> Scale:
    """Guesses the arrays' scale from their types and their lowest and highest values."""
    low = min(float(np.nanmin(array)) for array in arrays)
    high = max(float(np.nanmax(array)) for array in arrays)
    if all(array.dtype.kind in "iu" for array in arrays):
        is_wide = any(array.dtype == np.uint16 for array in arrays)
        return Scale.DEEP if low < 0 or high > 255 or is_wide else Scale.BYTES
    if low < -_SLACK or 1 + _SLACK < high < _LARGEST_NORMALISED:
        return Scale.NORMALISED
    if high <= 1 + _SLACK:
        return Scale.UNIT
    return Scale.BYTES if high <= 255.5 else Scale.DEEP


def find_scale(arrays: Sequence[np.ndarray], preprocessing: Callable[[], Preprocessing]) -> Scale:
    """Decides on one scale for all the arrays.

    Pale photos may be normalised and still lie between 0 and 1. They are recognised by having only
    values that the model's preprocessing can give.
    """
    floats = [array for array in arrays if array.dtype != np.uint8]
    scale = _by_range(floats) if floats else Scale.BYTES
    if scale is Scale.UNIT:
        inputs = (np.moveaxis(array, 2, 0) for array in floats[:_TRIED])
        if all(preprocessing().could_have_made(values) for values in inputs):
            return Scale.NORMALISED
    return scale


def scaled(array: np.ndarray, scale: Scale) -> Image.Image | Deep | np.ndarray:
    """Converts an array on this scale to a PIL image, or to a `Deep` if it has over 8 bits.

    An array stays one only if it is normalised, and is then (channels, height, width).
    """
    scale = Scale.BYTES if array.dtype == np.uint8 else scale
    if scale is Scale.NORMALISED:
        return np.moveaxis(array, 2, 0).astype(np.float32)
    values = array[..., 0] if array.shape[2] == 1 else array
    if scale is Scale.DEEP:
        return Deep(values if values.ndim == 2 else values[..., :3])
    values = np.nan_to_num(values * (255.0 if scale is Scale.UNIT else 1.0))
    if values.min() < -255 * _SLACK or values.max() > 255 * (1 + _SLACK):
        raise ValueError(
            f"The first arrays are {scale.value}, but a later one has values from "
            f"{array.min():.3g} to {array.max():.3g}. Give PIL images or files, or shuffle them."
        )
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
