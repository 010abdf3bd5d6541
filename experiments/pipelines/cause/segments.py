"""Divides one photo into a few regions, along the outlines of what it shows."""

import numpy as np
from PIL import Image

from ...language.local.superpixels import Superpixels
from ...language.vectors import unit_vectors

REGIONS = 7
_CELL_WEIGHT = 0.7  # beside colour's 1
_LARGEST_WEIGHT = 0.03  # of the photo: the size beyond which a region is no harder to merge
_BACKGROUND = 0.25  # the share of the photo's edge along which a background runs


def is_background(mask: np.ndarray) -> bool:
    """Says whether a region runs along much of the photo's edge."""
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() >= _BACKGROUND


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Centres some rows, and scales them to a mean squared length of 1."""
    centred = rows - rows.mean(axis=0)
    return centred / max(np.sqrt((centred**2).sum(axis=1).mean()), 1e-6)


def _neighbours(superpixels: np.ndarray) -> np.ndarray:
    """Marks each pair of superpixels that touch, as a symmetric matrix."""
    touching = np.zeros((superpixels.max() + 1,) * 2, bool)
    touching[superpixels[1:], superpixels[:-1]] = True
    touching[superpixels[:, 1:], superpixels[:, :-1]] = True
    return touching | touching.T


def _merged(superpixels: np.ndarray, looks: np.ndarray) -> np.ndarray:
    """Merges the most alike neighbours until `REGIONS` are left. Returns each superpixel's region.

    The rule is Ward's, with a cap on the weight of size. Without the cap, a plain sky is cut in
    three before a diver is parted from it.
    """
    sizes, touching = np.bincount(superpixels.ravel()) / superpixels.size, _neighbours(superpixels)
    regions, products = np.arange(len(looks)), looks @ looks.T
    for _ in range(len(looks) - REGIONS):
        first, second = np.nonzero(np.triu(touching, 1))
        distances = products[first, first] + products[second, second] - 2 * products[first, second]
        weights = sizes[first] * sizes[second] / (sizes[first] + sizes[second])
        cheapest = (distances * np.minimum(weights, _LARGEST_WEIGHT)).argmin()
        kept, gone = pair = [first[cheapest], second[cheapest]]
        # The merged region's look is the mean of the two, and so are its products with the others.
        shares = sizes[pair] / sizes[pair].sum()
        products[kept] = shares @ products[pair]
        products[:, kept] = products[:, pair] @ shares
        sizes[kept] += sizes[gone]
        touching[kept] = touching[:, kept] = touching[kept] | touching[gone]
        touching[gone] = touching[:, gone] = False
        regions[regions == gone] = kept
    return regions


def segmented(picture: Image.Image, cells: np.ndarray | None) -> np.ndarray:
    """Returns the masks of a picture's connected regions, as (regions, MASK_SIDE, MASK_SIDE).

    Superpixels are merged by their colour, and by the classifier's own `cells` of a middle layer.
    The cells keep a textured thing in one piece.
    """
    superpixels = Superpixels.of(picture)
    looks = _standardised(superpixels.means(superpixels.colours))
    if cells is not None:
        textures = _standardised(superpixels.means(unit_vectors(cells)))
        looks = np.hstack([looks, _CELL_WEIGHT * textures])
    regions = _merged(superpixels.numbers, looks)[superpixels.numbers]
    return regions == np.unique(regions)[:, None, None]
