"""Which pixels of a photo belong to a pattern."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage

from ...language.local import marks
from ...language.local.marks import MASK_SIDE
from .discovery import Pattern
from .edits import Donor
from .material import Material

_STRONG = 0.4


def _enlarged(strength: np.ndarray) -> np.ndarray:
    """A cell sees beyond its own square, so the mask reaches a third of a cell further."""
    picture = Image.fromarray(strength.astype(np.float32))
    smooth = np.asarray(picture.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BILINEAR))
    reach = max(round(MASK_SIDE / len(strength) / 3), 3)
    return ndimage.binary_dilation(smooth >= _STRONG * smooth.max(), iterations=reach)


def _small(material: Material, rows: list[int]) -> np.ndarray:
    return marks.small([material.view(row) for row in rows])


def stamp_mask(material: Material, pattern: Pattern) -> np.ndarray | None:
    """The pixels that are the same in most of the pattern's photos, if it lies on such."""
    shown = pattern.occurrences[: marks.COMPARED]
    others = material.outsiders(pattern.index)[: marks.COMPARED].tolist()
    pictures = _small(material, [row for row, _ in shown])
    usual = np.mean([_enlarged(strength) for _, strength in shown], axis=0) >= 0.4
    return marks.mark_on(marks.shared_pixels(pictures, _small(material, others)), usual, 0.1)


def stamped(material: Material, pattern: Pattern, stamp: np.ndarray) -> Pattern:
    """The pattern in only those photos that really bear the stamp, the clearest first."""
    shown = pattern.occurrences
    pixels = _small(material, [row for row, _ in shown])[:, stamp]
    typical = np.median(pixels[: marks.COMPARED], axis=0)
    agreement = marks.alike(pixels, typical).mean(axis=1)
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
    return bool(marks.alike(own, theirs).mean() > 0.5)
