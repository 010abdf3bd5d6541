"""Detects held-out photos that show the same scenes as fitted ones, as crops and frames do."""

import contextlib
from collections.abc import Callable

import numpy as np
from PIL import Image

import coe_jax
from bridge.progress import spread

from .data import FitData

SHARED_SCENES = (
    "Many held-out photos overlap photos that were fitted, as crops or frames of one scene do. "
    "Reliability and R² then overstate how well the concepts hold on new photos."
)
_CHECKED, _MOST_FITTED = 6, 5000  # photos
_SIDE, _LEAST_MATCHES = 192, 8
_SAME_PIXELS = 0.85  # the correlation of two photos that show one scene, once they are lined up


def overlap(first: Image.Image, second: Image.Image) -> bool:
    """Says whether two photos show the same scene.

    One is moved, turned and resized so that its ORB keypoints match the other's. Their pixels must
    then correlate.
    """
    from skimage import feature, measure, transform

    greys, points, descriptors = [], [], []
    for picture in (first, second):
        grey = picture.convert("L")
        grey.thumbnail((_SIDE, _SIDE))
        greys.append(np.asarray(grey) / 255)
        corners = feature.ORB(n_scales=5, n_keypoints=200, fast_threshold=0.03)
        with contextlib.suppress(RuntimeError, IndexError):  # it has no corners
            corners.detect_and_extract(greys[-1])
            points.append(corners.keypoints[:, ::-1])
            descriptors.append(corners.descriptors)
    if len(points) < 2 or min(map(len, points)) < _LEAST_MATCHES:
        return False
    matches = feature.match_descriptors(*descriptors, max_ratio=0.8)
    if len(matches) < _LEAST_MATCHES:
        return False
    pairs = points[0][matches[:, 0]], points[1][matches[:, 1]]
    move, agreeing = measure.ransac(pairs, transform.SimilarityTransform, 2, 2, rng=0)
    if move is None or agreeing.sum() < _LEAST_MATCHES:
        return False
    moved = transform.warp(greys[1], move, output_shape=greys[0].shape, cval=np.nan)
    both = np.isfinite(moved)
    return bool(np.corrcoef(moved[both], greys[0][both])[0, 1] >= _SAME_PIXELS)


def share_scenes(data: FitData, photo: Callable[[str], Image.Image]) -> bool:
    """Says whether a third of a few held-out photos overlap the fitted photo most like them."""
    held = np.array(spread(data.rows.held_out.tolist(), _CHECKED))
    fitted = np.array(spread(data.rows.fitted.tolist(), _MOST_FITTED))
    features, known = data.train.features(held), data.train.features(fitted)
    centre = known.mean(axis=0)
    nearest = np.argmax(coe_jax.cosine_similarity(features - centre, known - centre), axis=1)
    keys = data.train.keys
    pairs = zip(held, fitted[np.asarray(nearest)], strict=True)
    return 3 * sum(overlap(photo(keys[a]), photo(keys[b])) for a, b in pairs) >= len(held)
