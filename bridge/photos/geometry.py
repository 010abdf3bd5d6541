"""Measures which part of a photo a preprocessing function keeps, and which way up."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.photos.charts import Size, marker

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of a photo
ToInputs = Callable[[Image.Image], np.ndarray]  # gives (channels, rows, columns)

# Where to look for the kept part: ever nearer to the centre, and then to the sides.
_SEARCHED: list[Box] = [(0.5 - r, 0.5 - r, 0.5 + r, 0.5 + r) for r in (1 / 4, 1 / 16, 1 / 64)]
_SEARCHED += [(x, y, x + 0.2, y + 0.2) for x, y in itertools.product((0.15, 0.4, 0.65), repeat=2)]
_FAINT = 0.05  # of a marker's strongest response
_WIDEST = 0.2  # standard deviation of a marker's image, as a share of the inputs' side
_SLANT = 0.1  # how far a row of the photo may slope in the inputs


class Turn(NamedTuple):
    """How a function turns a photo: it may mirror either axis, and then exchange the two."""

    flips_rows: bool = False
    flips_columns: bool = False
    transposes: bool = False

    def _flipped(self, values: np.ndarray, axes: tuple[int, int]) -> np.ndarray:
        return np.flip(values, tuple(itertools.compress(axes, self[:2])))

    def applied(self, values: np.ndarray) -> np.ndarray:
        """Turns upright values, whose last axes are rows and columns, as the function would."""
        values = self._flipped(values, (-2, -1))
        return values.swapaxes(-2, -1) if self.transposes else values

    def undone(self, values: np.ndarray, axes: tuple[int, int] = (-2, -1)) -> np.ndarray:
        """Turns values upright. `axes` are those of their rows and columns."""
        return self._flipped(values.swapaxes(*axes) if self.transposes else values, axes)


class Geometry(NamedTuple):
    """The part of a photo that its inputs show, and how that is turned."""

    window: Box  # it reaches beyond the photo where the function pads
    turn: Turn


def _centre(response: np.ndarray) -> np.ndarray | None:
    """Returns the x and y of a marker's image as shares, or `None` unless it is one small spot."""
    if not response.max() > 0:
        return None
    weights = np.where(response > _FAINT * response.max(), response, 0)
    centre = []
    for profile in (weights.sum(axis=0), weights.sum(axis=1)):
        places = (np.arange(len(profile)) + 0.5) / len(profile)
        mean = np.average(places, weights=profile)
        if np.average((places - mean) ** 2, weights=profile) > _WIDEST**2:
            return None
        centre.append(mean)
    return np.array(centre)


def _by_markers(to_inputs: ToInputs, size: Size, area: Box) -> Geometry | None:
    """Measures the geometry by markers in three corners of an area, if all of them show.

    Each marker has a chart of its own. The charts have the same pixels in another order, so a
    function that equalises or standardises them treats them alike, and they differ only at the
    markers.
    """
    start, extent = np.multiply(area[:2], size), np.subtract(area[2:], area[:2]) * size
    sides = np.maximum(np.round(extent / 6), 1)
    shares = np.array([(0.2, 0.2), (0.8, 0.2), (0.2, 0.8)])
    corners = np.round(start + shares * extent - sides / 2).astype(int)
    boxes = [(*corner, *(corner + sides).astype(int)) for corner in corners]
    first, second, third = (to_inputs(marker(size, box)) for box in boxes)
    if not first.shape == second.shape == third.shape:
        return None
    trios = (first, second, third), (second, first, third), (third, first, second)
    centres = [_centre(np.minimum(abs(a - b), abs(a - c)).sum(axis=0)) for a, b, c in trios]
    found = [centre for centre in centres if centre is not None]
    if len(found) < 3:
        return None
    # Its rows say where a step to the right, and a step down, lead in the inputs.
    origin, steps = found[0], np.array(found[1:]) - found[0]
    if transposes := bool(abs(steps[0, 1]) > abs(steps[0, 0])):
        origin, steps = origin[::-1], steps[:, ::-1]
    along, across = np.diag(steps), np.diag(steps[:, ::-1])
    if (abs(across) >= _SLANT * abs(along)).any():
        return None
    in_photo = (corners + sides / 2) / size
    scale = np.diag(in_photo[1:] - in_photo[0]) / along
    edges = np.sort([in_photo[0] - origin * scale, in_photo[0] + (1 - origin) * scale], axis=0)
    left, top, right, bottom = edges.ravel().tolist()
    return Geometry((left, top, right, bottom), Turn(along[1] < 0, along[0] < 0, transposes))


def measure(to_inputs: ToInputs, size: Size) -> Geometry | None:
    """Measures what a function keeps of a photo of this size.

    It returns `None` if the inputs do not hold the photo's rows and columns.
    """
    for area in _SEARCHED:
        if rough := _by_markers(to_inputs, size, area):
            # Markers that lie far apart, and wholly in view, give the precise figures.
            left, top, right, bottom = np.clip(rough.window, 0, 1).tolist()
            return _by_markers(to_inputs, size, (left, top, right, bottom))
    return None


def in_pixels(window: Box | np.ndarray, size: Size) -> tuple[int, int, int, int]:
    """Converts a window to whole pixels of a photo of this size."""
    left, top, right, bottom = np.round(np.multiply(window, (*size, *size))).astype(int).tolist()
    return left, top, max(right, left + 1), max(bottom, top + 1)
