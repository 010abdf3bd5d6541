"""Which pixels of a photo belong to a pattern."""

from collections.abc import Mapping

import numpy as np
from PIL import Image
from scipy import ndimage

from ...language.local.marks import MASK_SIDE
from .edits import Donor

_STRONG = 0.4


def enlarged(strength: np.ndarray) -> np.ndarray:
    """A cell sees beyond its own square, so the mask reaches a third of a cell further."""
    picture = Image.fromarray(strength.astype(np.float32))
    smooth = np.asarray(picture.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR))
    reach = max(round(MASK_SIDE / len(strength) / 3), 3)
    return ndimage.binary_dilation(smooth >= _STRONG * smooth.max(), iterations=reach)


def donors(masks: Mapping[int, np.ndarray]) -> list[Donor]:
    return [Donor(row, Image.fromarray(mask.astype(np.uint8) * 255)) for row, mask in masks.items()]
