"""Finds a backdrop: the same colours all round photos that otherwise differ."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from coe_jax.audit import MASK_SIDE

from ...cues.photos import Photos
from ...cues.search import FEWEST_PHOTOS

_SIDE = 14
# A cell counts as the same if the class's distance from its usual colour there is below this share
# of other photos' distance from that colour.
_SAME_AT_THE_RIM, _SAME_BACKDROP = 1 / 3, 0.5
_SURROUNDING = 0.6  # the share of the rim that a backdrop takes up
_WHOLE_PHOTO = 0.85  # the share of the photo beyond which it is a palette


def _colours(pictures: np.ndarray) -> np.ndarray:
    """Averages each picture's colours over the cells of a coarse grid."""
    cell = MASK_SIDE // _SIDE
    return pictures.reshape(len(pictures), _SIDE, cell, _SIDE, cell, 3).mean(axis=(2, 4))


def _find_backdrop(pictures: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, list[int]] | None:
    """Finds a backdrop that small pictures share and `others` lack, if there is one.

    Returns its mask, and the positions of the pictures that have it, the clearest first.
    """
    if min(len(pictures), len(others)) < FEWEST_PHOTOS:
        return None
    usual = np.median(_colours(pictures), axis=0)
    near, far = (np.linalg.norm(_colours(some) - usual, axis=-1) for some in (pictures, others))
    ratios = np.median(near, axis=0) / np.maximum(np.median(far, axis=0), 1)
    rim = np.pad(np.zeros((_SIDE - 2,) * 2, bool), 1, constant_values=True)
    if np.mean(ratios[rim] < _SAME_AT_THE_RIM) <= _SURROUNDING:
        return None
    cells = ndimage.binary_propagation(
        rim & (ratios < _SAME_BACKDROP), mask=ratios < _SAME_BACKDROP
    )
    if cells.mean() > _WHOLE_PHOTO:
        return None
    apart = near[:, cells].mean(axis=1) / np.median(far[:, cells].mean(axis=1))
    with_backdrop = [
        position for position in np.argsort(apart).tolist() if apart[position] < _SAME_BACKDROP
    ]
    smooth = Image.fromarray(cells.astype(np.float32)).resize((MASK_SIDE,) * 2)
    return (
        (np.asarray(smooth) > 0.5, with_backdrop) if len(with_backdrop) >= FEWEST_PHOTOS else None
    )


def backdrop_of(photos: Photos, keys: Sequence[str], controls: list[str]) -> np.ndarray | None:
    """Finds the mask of a backdrop that the first photo shares with the other `keys`."""
    backdrop = _find_backdrop(photos.small(keys), photos.small(controls))
    if backdrop is None:
        return None
    mask, with_backdrop = backdrop
    return mask if 0 in with_backdrop else None
