"""Cuts a picture into small pieces that follow the outlines of what it shows."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import sparse

from coe_jax.audit import MASK_SIDE

_COUNT, _COMPACTNESS = 150, 8
_LAB_WEIGHTS = 0.6, 1, 1  # lightness counts for less, since shade crosses outlines


class Superpixels(NamedTuple):
    """A picture at the size of a mask, with the number of each pixel's superpixel."""

    numbers: np.ndarray
    colours: np.ndarray  # weighted Lab values

    @classmethod
    def of(cls, picture: Image.Image) -> "Superpixels":
        from skimage import color, segmentation

        pixels = np.asarray(picture.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BOX))
        numbers = segmentation.slic(pixels, _COUNT, _COMPACTNESS, sigma=0.6, start_label=0)
        return cls(numbers, color.rgb2lab(pixels) * _LAB_WEIGHTS)

    def overlaps(self, rows: int, columns: int) -> sparse.csr_array:
        """Counts the pixels that each superpixel shares with each cell of a grid."""
        steps = np.arange(MASK_SIDE)
        cells = (steps * rows // MASK_SIDE)[:, None] * columns + steps * columns // MASK_SIDE
        pairs = self.numbers.ravel(), cells.ravel()
        shape = self.numbers.max() + 1, rows * columns
        return sparse.csr_array((np.ones(MASK_SIDE**2), pairs), shape)

    def means(self, cells: np.ndarray) -> np.ndarray:
        """Averages a (rows, columns, width) map over each superpixel, as (superpixels, width)."""
        overlaps = self.overlaps(*cells.shape[:2])
        return overlaps @ cells.reshape(-1, cells.shape[2]) / overlaps.sum(axis=1)[:, None]
