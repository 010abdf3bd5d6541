"""Scales photos of more than 8 bits to pictures, on one scale for a whole data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

EACH = "each"  # the levels that scale each photo by its own range of values


class Range(NamedTuple):
    """The lowest and highest of one photo's values."""

    low: float
    high: float
    most: float  # the largest value of its depth if that is unsigned and up to 16 bits, or else 0


class Deep(NamedTuple):
    """A photo of more than 8 bits, as values of any numeric type. Higher is brighter.

    The shape is (rows, columns) or (rows, columns, 3).
    """

    values: np.ndarray
    white: int = 0  # the largest value of the depth that its file states, if it states one
    opacity: np.ndarray | None = None  # from 0 to 1
    missing: np.ndarray | None = None  # marks the pixels that hold its file's no-data value

    def range(self) -> Range:
        """Returns the range of the finite values that are data, or raises if there are none."""
        values = self.values if self.missing is None else self.values[~self.missing]
        finite = values[np.isfinite(values)]
        if finite.size == 0:
            raise ValueError("none of its values is finite, and other than its no-data value")
        most = self.white or (65535 if self.values.dtype == np.uint16 else 0)
        return Range(float(finite.min()), float(finite.max()), most)

    def picture(self, levels: str) -> Image.Image:
        """Scales the values to an 8-bit RGB picture, between the black and white of `levels`.

        Missing data is black, and what is transparent lies on white.
        """
        extent = self.range()
        low, high = (min(extent.low, 0), extent.high) if levels == EACH else read_levels(levels)
        shares = np.nan_to_num((self.values.astype(np.float32) - low) / (high - low or 1)).clip(
            0, 1
        )
        if self.missing is not None:
            shares[self.missing] = 0
        if self.opacity is not None:
            shares = 1 - (1 - shares) * self.opacity.reshape(
                self.opacity.shape + (1,) * (shares.ndim - 2)
            )
        return Image.fromarray((255 * shares).round().astype(np.uint8)).convert("RGB")


def read_levels(text: str) -> tuple[float, float]:
    """Parses "BLACK:WHITE" into the values that become black and white."""
    try:
        low, high = map(float, text.split(":"))
        if not -np.inf < low < high < np.inf:
            raise ValueError
    except ValueError:
        raise ValueError(f'levels must be BLACK:WHITE or "{EACH}", not {text!r}.') from None
    return low, high


def check_levels(text: str | None) -> None:
    """Raises unless the levels are empty, "each" or a valid "BLACK:WHITE"."""
    if text and text != EACH:
        read_levels(text)


def covers(levels: str, values: Range) -> bool:
    """Says whether a photo's values lie within the levels, so that none is clipped."""
    low, high = (values.low, values.high) if levels == EACH else read_levels(levels)
    slack = (high - low) / 510  # half a level
    return low - slack <= values.low and values.high <= high + slack


def possible_levels(ranges: Sequence[Range], as_typed: bool) -> list[str]:
    """Returns the levels that could suit a whole data set, the likeliest first.

    For unsigned photos, `as_typed` puts the whole range of their depth before that of the bits in
    use.
    """
    low, high = min(extent.low for extent in ranges), max(extent.high for extent in ranges)
    most = max(extent.most for extent in ranges) if all(extent.most for extent in ranges) else 0
    most = most and max(most, high)  # a file may hold more than it states
    if most:  # X-rays often fill only 12 of their 16 bits
        filled = 2 ** max(int(high).bit_length(), 8) - 1
        options = [f"0:{white:.0f}" for white in ((most, filled) if as_typed else (filled, most))]
    elif low >= 0 and high <= 255:
        options = ["0:1" if high <= 1 else "0:255"]
    else:
        options = [f"{min(low, 0):.7g}:{max(high, 1):.7g}"]
    return list(dict.fromkeys([*options, EACH]))
