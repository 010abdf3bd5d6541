"""A backdrop: the same colours all round photos that otherwise differ."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from coe_jax.audit.marks import MASK_SIDE
from coe_jax.audit.thresholds import FEWEST, HALF, MOST, NEARLY_ALL, OTHERWISE_DIFFERENT

from .patch import Patch
from .photos import Photos

_SIDE = 14


def _colours(pictures: np.ndarray) -> np.ndarray:
    cell = MASK_SIDE // _SIDE
    return pictures.reshape(len(pictures), _SIDE, cell, _SIDE, cell, 3).mean(axis=(2, 4))


def _find(pictures: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, list[int]] | None:
    """Its mask, and which of some `marks.small` pictures have it, the clearest first."""
    if min(len(pictures), len(others)) < FEWEST:
        return None
    usual = np.median(_colours(pictures), axis=0)
    near, far = (np.linalg.norm(_colours(some) - usual, axis=-1) for some in (pictures, others))
    ratios = np.median(near, axis=0) / np.maximum(np.median(far, axis=0), 1)
    rim = np.pad(np.zeros((_SIDE - 2,) * 2, bool), 1, constant_values=True)
    if np.mean(ratios[rim] < OTHERWISE_DIFFERENT) <= MOST:
        return None
    cells = ndimage.binary_propagation(rim & (ratios < HALF), mask=ratios < HALF)
    if cells.mean() > NEARLY_ALL:  # that is their palette
        return None
    apart = near[:, cells].mean(axis=1) / np.median(far[:, cells].mean(axis=1))
    bearers = [position for position in np.argsort(apart).tolist() if apart[position] < HALF]
    smooth = Image.fromarray(cells.astype(np.float32)).resize((MASK_SIDE,) * 2)
    return (np.asarray(smooth) > HALF, bearers) if len(bearers) >= FEWEST else None


def backdrop(photos: Photos, keys: Sequence[str], controls: list[str]) -> Patch | None:
    """Patterns would cut it into pieces, of which none may be enough to change an answer."""
    found = _find(photos.small(keys), photos.small(controls))
    if found is None:
        return None
    mask, bearers = found
    donors = [keys[position] for position in bearers]
    return Patch(donors, controls, dict.fromkeys(donors, mask))
