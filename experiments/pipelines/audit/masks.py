"""Which pixels of a photo belong to a pattern."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from .discovery import FEWEST_PHOTOS, Pattern
from .edits import MASK_SIDE, Donor
from .material import Material

_COMPARED = 16
_SAME_LEVELS = 14  # of 255
_AGREEING = 0.7
_LEAST_AREA = 0.004
_STRONG = 0.4


def _enlarged(strength: np.ndarray) -> np.ndarray:
    """A cell sees beyond its own square, so the mask reaches a third of a cell further."""
    picture = Image.fromarray(strength.astype(np.float32))
    smooth = np.asarray(picture.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR))
    reach = max(round(MASK_SIDE / len(strength) / 3), 3)
    return ndimage.binary_dilation(smooth >= _STRONG * smooth.max(), iterations=reach)


def _small(material: Material, rows: list[int]) -> np.ndarray:
    size = MASK_SIDE, MASK_SIDE
    return np.array([material.view(row).resize(size, Image.Resampling.BOX) for row in rows], float)


def stamp_mask(material: Material, pattern: Pattern) -> np.ndarray | None:
    """The pixels that are the same in most of the pattern's photos, if it lies on such."""
    shown = pattern.occurrences[:_COMPARED]
    pictures = _small(material, [row for row, _ in shown])
    typical = np.median(pictures, axis=0)

    def agreeing(photos: np.ndarray) -> np.ndarray:
        return np.abs(photos - typical).max(axis=3) < _SAME_LEVELS

    same = agreeing(pictures).sum(axis=0) >= max(_AGREEING * len(shown), FEWEST_PHOTOS + 1)
    others = material.outsiders(pattern.index)[:_COMPARED].tolist()
    if others:  # what every class has, such as a scanner's black margin, marks none
        same &= agreeing(_small(material, others)).mean(axis=0) < 0.5
    same = ndimage.binary_closing(np.pad(same, 2, "edge"), iterations=2)[2:-2, 2:-2]
    usual = np.mean([_enlarged(strength) for _, strength in shown], axis=0) >= 0.4
    blobs, _ = ndimage.label(same, np.ones((3, 3)))
    sizes = np.bincount(blobs.ravel())
    touched = [blob for blob in np.unique(blobs[usual & same]) if sizes[blob] >= 8]
    mask = np.isin(blobs, touched)
    if mask.mean() < _LEAST_AREA or (mask & usual).sum() < 0.1 * usual.sum():
        return None
    return ndimage.binary_dilation(mask, iterations=2)


def stamped(material: Material, pattern: Pattern, stamp: np.ndarray) -> Pattern:
    """The pattern in only those photos that really bear the stamp, the clearest first."""
    shown = pattern.occurrences
    pixels = _small(material, [row for row, _ in shown])[:, stamp]
    typical = np.median(pixels[:_COMPARED], axis=0)
    agreement = (np.abs(pixels - typical).max(axis=2) < _SAME_LEVELS).mean(axis=1)
    kept = [shown[i] for i in np.argsort(-agreement) if agreement[i] >= agreement.max() / 2]
    prevalence = pattern.prevalence * len(kept) / len(shown)
    return dataclasses.replace(pattern, occurrences=kept, prevalence=prevalence)


def donors(pattern: Pattern, stamp: np.ndarray | None) -> list[Donor]:
    masks = (_enlarged(strength) if stamp is None else stamp for _, strength in pattern.occurrences)
    pairs = zip(pattern.occurrences, masks, strict=True)
    return [Donor(row, Image.fromarray(mask.astype(np.uint8) * 255)) for (row, _), mask in pairs]


def bears(material: Material, row: int, mark: Any) -> bool:
    """Whether a photo has the pixels of a `PlacedCue` that is a stamp."""
    donor, mask = mark.donors[0]
    own, theirs = _small(material, [row, donor])[:, np.asarray(mask) > 0]
    return bool(np.mean(np.abs(own - theirs).max(axis=1) < _SAME_LEVELS) > 0.5)
