"""Stamps: the same pixels in many of a class's photos, at one place or moving about."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from ...language.local import marks
from ...language.local.marks import MASK_SIDE, TEMPLATE
from .discovery import Occurrence, Pattern
from .edits import PlacedCue
from .masks import enlarged
from .material import Material

_SEARCHED = 48  # of a class's photos
_FEWEST_SEARCHED = 8  # fewer agree on some pixels by chance
_BARE_MAJORITY = 0.55
# Shared pixels that are many and fill the middle are a plain subject, such as a wall.
_LARGE, _MIDDLE = 0.15, slice(MASK_SIDE // 3, 2 * MASK_SIDE // 3)
_TEMPLATES_TRIED = 4
_TIGHTER = 0.2


class Stamp(NamedTuple):
    masks: dict[int, np.ndarray]  # by the row of each photo that bears it, the clearest first
    share: float  # of the photos that were searched
    moves: bool

    @property
    def mask(self) -> np.ndarray:
        return next(iter(self.masks.values()))

    def overlaps(self, other: "Stamp") -> bool:
        """Whether the two are one thing."""
        for row in self.masks.keys() & other.masks.keys():
            ours, theirs = self.masks[row], other.masks[row]
            return bool((ours & theirs).sum() > 0.5 * min(ours.sum(), theirs.sum()))
        return False


def _small(material: Material, rows: Sequence[int]) -> np.ndarray:
    return marks.small([material.view(row) for row in rows])


def _others(material: Material, index: int) -> np.ndarray:
    return _small(material, material.outsiders(index)[: marks.COMPARED].tolist())


def _bearers(pictures: np.ndarray, mask: np.ndarray) -> list[int]:
    """The positions of the pictures that have the usual pixels under a mask, the clearest first."""
    pixels = pictures[:, mask]
    agreement = marks.alike(pixels, np.median(pixels[: marks.COMPARED], axis=0)).mean(axis=1)
    return [i for i in np.argsort(-agreement).tolist() if agreement[i] >= agreement.max() / 2]


def _by_chance(pictures: np.ndarray, mask: np.ndarray) -> bool:
    """A tint brings all pixels closer, so some agree. A stamp's agree far better than the rest."""
    spread = marks.spread_of(pictures)
    return bool(np.quantile(spread[mask], 0.25) > _TIGHTER * np.median(spread[~mask]))


def _solid(mask: np.ndarray) -> np.ndarray:
    """Without holes and frayed edges, from which a repair would learn to tell pasted photos."""
    return mask | (ndimage.gaussian_filter(mask.astype(float), 3) > 0.5)


def _fixed(
    rows: Sequence[int], pictures: np.ndarray, others: np.ndarray, place: np.ndarray, least: float
) -> Stamp | None:
    mask = marks.mark_on(marks.shared_pixels(pictures[: marks.COMPARED], others), place, least)
    if mask is None or (mask.mean() > _LARGE and mask[_MIDDLE, _MIDDLE].mean() > 0.5):
        return None
    kept = _bearers(pictures, mask)
    if _by_chance(pictures[kept], mask):
        return None
    return Stamp(dict.fromkeys([rows[i] for i in kept], _solid(mask)), len(kept) / len(rows), False)


def _window(strength: np.ndarray) -> tuple[slice, slice]:
    """A template's place, at the middle of a map's strongest part."""
    smooth = np.asarray(Image.fromarray(strength.astype(np.float32)).resize((MASK_SIDE,) * 2))
    totals = ndimage.uniform_filter(smooth, 2 * TEMPLATE, mode="constant")
    centre = np.array(np.unravel_index(totals.argmax(), totals.shape))
    top, left = (centre - TEMPLATE // 2).clip(0, MASK_SIDE - TEMPLATE).tolist()
    return slice(top, top + TEMPLATE), slice(left, left + TEMPLATE)


def _moving(shown: Sequence[Occurrence], pictures: np.ndarray, others: np.ndarray) -> Stamp | None:
    """Lines the photos up on a piece of one of them, if most hold a copy of that piece."""
    for picture, (_, strength) in zip(pictures, shown[:_TEMPLATES_TRIED], strict=False):
        window = _window(strength)
        shifts = marks.copies_of(picture, window, pictures, others)
        if shifts is None:
            continue
        aligned = marks.lined_up(pictures, shifts)
        place = np.zeros((MASK_SIDE, MASK_SIDE), bool)
        place[window] = True
        if stamp := _fixed(range(len(shown)), aligned, others, place, 0.5):
            moved = {
                shown[i].row: ndimage.shift(mask, shifts[i], order=0)
                for i, mask in stamp.masks.items()
            }
            return Stamp(moved, stamp.share, True)
    return None


def stamp_under(material: Material, pattern: Pattern) -> Stamp | None:
    """The stamp that a pattern lies on, if any."""
    shown, others = pattern.occurrences, _others(material, pattern.index)
    rows = [row for row, _ in shown]
    pictures = _small(material, rows)
    usual = np.mean([enlarged(strength) for _, strength in shown[: marks.COMPARED]], axis=0) >= 0.4
    stamp = _fixed(rows, pictures, others, usual, 0.1)
    if stamp is None and len(others):
        stamp = _moving(shown, pictures, others)
    return stamp and stamp._replace(share=stamp.share * pattern.prevalence)


def stamp_of_class(material: Material, index: int) -> Stamp | None:
    """What most of a class's photos share, which need not stand out as a pattern."""
    rows = np.random.default_rng(0).permutation(material.members(index))[:_SEARCHED].tolist()
    if len(rows) < _FEWEST_SEARCHED:
        return None
    pictures, others = _small(material, rows), _others(material, index)
    rough = marks.shared_pixels(pictures, others, _BARE_MAJORITY) > 0
    if not rough.any():
        return None
    kept = _bearers(pictures, rough)
    stamp = _fixed([rows[i] for i in kept], pictures[kept], others, rough, 0.5)
    return stamp and stamp._replace(share=len(stamp.masks) / len(rows))


def bears(material: Material, row: int, mark: PlacedCue, moves: bool) -> bool:
    """Whether a photo has the pixels of a cue that is a stamp."""
    donor, drawn = mark.donors[0]
    (own, theirs), mask = _small(material, [row, donor]), np.asarray(drawn) > 0
    if moves:
        window = _window(mask)
        (corner,), _ = marks.best_matches(theirs[window], own[None])
        own = np.roll(own, [window[0].start, window[1].start] - corner, axis=(0, 1))
    return bool(marks.alike(own, theirs)[ndimage.binary_erosion(mask)].mean() > 0.5)
