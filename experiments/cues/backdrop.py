"""A backdrop: the same colours all round photos that otherwise differ."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from ..language.local.marks import MASK_SIDE
from ..thresholds import FEWEST, HALF, MOST, NEARLY_ALL, OTHERWISE_DIFFERENT
from .cue import measured
from .patch import Patch
from .photos import Photos

_SIDE = 14


def _colours(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX), float)


def backdrop(photos: Photos, keys: Sequence[str], controls: list[str]) -> Patch | None:
    """Patterns would cut it into pieces, of which none may be enough to change an answer."""
    own, others = (measured(_colours, photos, some) for some in (keys, controls))
    usual = np.median(own, axis=0)
    near, far = (np.linalg.norm(colours - usual, axis=-1) for colours in (own, others))
    ratios = np.median(near, axis=0) / np.maximum(np.median(far, axis=0), 1)
    rim = np.pad(np.zeros((_SIDE - 2,) * 2, bool), 1, constant_values=True)
    if np.mean(ratios[rim] < OTHERWISE_DIFFERENT) <= MOST:
        return None
    cells = ndimage.binary_propagation(rim & (ratios < HALF), mask=ratios < HALF)
    if cells.mean() > NEARLY_ALL:  # that is their palette
        return None
    apart = near[:, cells].mean(axis=1) / np.median(far[:, cells].mean(axis=1))
    donors = [keys[position] for position in np.argsort(apart) if apart[position] < HALF]
    smooth = Image.fromarray(cells.astype(np.float32)).resize((MASK_SIDE, MASK_SIDE))
    masks = dict.fromkeys(donors, np.asarray(smooth) > HALF)
    return Patch(donors, controls, masks) if len(donors) >= FEWEST else None
