"""Measures how peculiar each place of a photo is to a class. It runs on the host.

A place is peculiar if many of the class's other photos have one just like it, anywhere, and the
photos of no other class do. That needs no fixed position, size or edge.
"""

import math
from collections.abc import Sequence

import numpy as np

# Added to each cosine distance, so that two exact copies are not infinitely peculiar.
_LEAST_DISTANCE = 0.02


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Scales the last axis to length 1."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def usual_cells(cells: np.ndarray) -> np.ndarray:
    """Averages the directions of `cells`, (photos, rows, columns, width), at each position.

    A transformer's tokens carry their position, so each position needs a centre of its own.
    """
    return _unit(cells).mean(axis=0)


def centred_cells(cells: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Turns cells into unit vectors that say how each differs from the `usual_cells`.

    Lengths are dropped first: a few of a transformer's tokens are twenty times as long as the rest.
    """
    return _unit(_unit(cells) - usual).astype(np.float32)


def _distance(cells: np.ndarray, photos: Sequence[np.ndarray], closest_share: float) -> np.ndarray:
    """Measures each cell's cosine distance to its best match, in the photos that match it best."""
    best = np.array([(other.reshape(-1, cells.shape[1]) @ cells.T).max(axis=0) for other in photos])
    count = math.ceil(closest_share * len(photos))
    return 1 + _LEAST_DISTANCE - np.sort(best, axis=0)[-count:].mean(axis=0)


def cell_peculiarity(
    cells: np.ndarray,
    own_class: Sequence[np.ndarray],
    other_classes: Sequence[Sequence[np.ndarray]],
    closest_share: float,
) -> np.ndarray:
    """Maps how much nearer each cell of one photo is to its class than to the nearest other class.

    Args:
        cells: (rows, columns, width), from `centred_cells`, like all the others.
        own_class: For each other photo of the class, all or some of its cells.
        other_classes: The same, for each other class.
        closest_share: The share of a class's photos over which the best matches are averaged.

    Returns:
        (rows, columns): the logarithm of the ratio of the two distances. Zero is not peculiar.
    """
    flat = cells.reshape(-1, cells.shape[-1])
    to_own = _distance(flat, own_class, closest_share)
    to_others = np.min([_distance(flat, other, closest_share) for other in other_classes], axis=0)
    return np.log(to_others / to_own).reshape(cells.shape[:-1])
