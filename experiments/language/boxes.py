"""Turns maps into boxes, crops, and words for a place.

A box is left, top, right and bottom, as shares of the picture.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

Box = tuple[float, float, float, float]
WHOLE: Box = (0, 0, 1, 1)
_LARGEST_CORNER = 0.42  # the width from which a box is too large to be called a corner
_IN_USUAL_PLACE = 0.6  # the share of a mask that lies where most of the others do
_RIM_COVERED, _RIM_OVER_MIDDLE = 0.3, 4
_COMPACT = 0.55  # the largest share of the photo that the box of a thing with a place takes up
_QUARTER, _MOST_OF_A_PHOTO = 0.25, 0.7


def mask_box(mask: np.ndarray) -> Box:
    """Returns the bounding box of a mask, which must not be empty."""
    (rows, columns), (height, width) = np.nonzero(mask), mask.shape
    left, top = int(columns.min()) / width, int(rows.min()) / height
    return left, top, int(columns.max() + 1) / width, int(rows.max() + 1) / height


class Peak(NamedTuple):
    """The square in which a map is strongest."""

    box: Box
    holds_most: bool  # if not, the map is strong in no one place


def peak_box(strength: np.ndarray, sides: tuple[float, ...] = (0.3, 0.45, 0.6)) -> Peak:
    """Finds the smallest of a few squares that holds half of a square map's energy.

    If none does, it returns the best square of the largest size. A flat map gives the whole
    picture.
    """
    energy, size = strength.astype(float) ** 2, len(strength)
    if np.ptp(energy) == 0:
        return Peak(WHOLE, False)
    for share in sides:
        side = round(share * size)
        rows = sliding_window_view(energy, side, axis=0).sum(axis=2)
        sums = sliding_window_view(rows, side, axis=1).sum(axis=2)
        if holds_most := bool(2 * sums.max() >= energy.sum()):
            break
    top, left = divmod(int(sums.argmax()), len(sums))
    return Peak((left / size, top / size, (left + side) / size, (top + side) / size), holds_most)


def cut(picture: Image.Image, box: Box) -> Image.Image:
    """Crops a picture to a box, and keeps at least one pixel."""
    left, top, right, bottom = np.multiply(box, picture.size * 2).round().astype(int).tolist()
    return picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def within(box: Box, window: Box) -> Box:
    """Converts a box of the model's view to one of the whole photo. The view shows `window`."""
    start, end = np.array(window[:2]), np.array(window[2:])
    corners = start + np.reshape(box, (2, 2)) * (end - start)
    return tuple(corners.clip(0, 1).round(4).ravel().tolist())


def _direction(x: float, y: float) -> str | None:
    """Puts a point's place into words, such as "at the top". Returns `None` for the middle."""
    vertical = "upper" if y < 0.36 else "lower" if y > 0.64 else ""
    horizontal = "left" if x < 0.36 else "right" if x > 0.64 else ""
    if vertical and horizontal:
        return f"in the {vertical} {horizontal} corner"
    if vertical:
        return "at the top" if vertical == "upper" else "at the bottom"
    return f"on the {horizontal}" if horizontal else None


def box_whereabouts(box: Box) -> str:
    """Puts a box's place into words, such as "in the upper left corner"."""
    left, top, right, bottom = box
    where = _direction((left + right) / 2, (top + bottom) / 2) or "in the centre"
    return where if right - left < _LARGEST_CORNER else where.removesuffix(" corner")


def _keeps_to_the_rim(frequency: np.ndarray) -> bool:
    """Says whether masks often lie on the photo's edge, and far less often in its middle half."""
    height, width = frequency.shape
    rim = np.concatenate([frequency[[0, -1]].ravel(), frequency[:, [0, -1]].ravel()]).mean()
    middle = frequency[height // 4 : -(height // 4), width // 4 : -(width // 4)].mean()
    return bool(rim >= _RIM_COVERED and rim >= _RIM_OVER_MIDDLE * middle)


def whereabouts(masks: list[np.ndarray]) -> str | None:
    """Says where a thing usually is. Returns `None` if much of it is elsewhere in most photos."""
    inside = np.array(masks) > 0
    usual = inside.mean(axis=0) >= 0.5
    in_usual_place = (inside & usual).sum(axis=(1, 2)) / inside.sum(axis=(1, 2)).clip(1)
    if np.median(in_usual_place) < _IN_USUAL_PLACE:
        return "around the edges" if _keeps_to_the_rim(inside.mean(axis=0)) else None
    if usual.mean() >= _MOST_OF_A_PHOTO and usual[usual.shape[0] // 2, usual.shape[1] // 2]:
        return "over most of the photo"
    rows, columns = np.nonzero(usual)
    height, width = usual.shape
    sides = sum(side.any() for side in (usual[0], usual[-1], usual[:, 0], usual[:, -1]))
    hollow = sides >= 2 and not usual[height // 2, width // 2]
    middle = "around the edges" if hollow else "in the centre"
    where = _direction((columns.mean() + 0.5) / width, (rows.mean() + 0.5) / height) or middle
    return where if usual.mean() <= _QUARTER else where.removesuffix(" corner")


def mask_whereabouts(mask: np.ndarray) -> str | None:
    """Puts one mask's place into words. Returns `None` if it is spread too widely to have one."""
    left, top, right, bottom = box = mask_box(mask)
    if _keeps_to_the_rim(mask) and min(right - left, bottom - top) == 1:
        return "around the edges"
    return box_whereabouts(box) if (right - left) * (bottom - top) <= _COMPACT else None
