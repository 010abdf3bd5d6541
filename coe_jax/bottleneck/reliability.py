"""Tests whether a concept's score finds what it is named after, in a way that resists outliers.

The measure is the AUC: how often the score is higher on an image from the target's top tenth than
on another; for a concept that many images have, the top third gives the firmer answer and is taken.
A correlation would fail the sharpest concepts, which are noise on most photos.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_CHANCE, _USEFUL = 0.5, 0.7
_TOP_SHARES = (1 / 10, 1 / 3)
_FEWEST_POSITIVES = 3
# An AUC of n positives varies like a share of 3·n coin flips at chance, and of 2·n near 1.
_FLIPS = 2.5
_Z = 1.96


class Reliability(NamedTuple):
    """Each concept's AUC, and its 95% interval."""

    value: Float[np.ndarray, " concepts"]
    low: Float[np.ndarray, " concepts"]
    high: Float[np.ndarray, " concepts"]

    @property
    def passed(self) -> Bool[np.ndarray, " concepts"]:
        """Marks the concepts whose AUC is at least 0.7, with an interval that lies above chance."""
        return (self.low > _CHANCE) & (self.value >= _USEFUL)


def _auc(scores: np.ndarray, targets: np.ndarray, share: float) -> tuple[float, float, float]:
    """Returns the scores' AUC for the top `share` of the targets, and the ends of its interval."""
    count = min(max(round(share * targets.size), _FEWEST_POSITIVES), targets.size // 2)
    threshold = np.partition(targets, -count)[-count]
    positive = (targets >= threshold) & (targets > targets.min())
    if not positive.any():
        return _CHANCE, 0, 1
    others = np.sort(scores[~positive])
    below = sum(np.searchsorted(others, scores[positive], side) for side in ("left", "right"))
    value = float(np.mean(below)) / (2 * len(others))
    # Wilson's interval.
    flips = _FLIPS / (1 / positive.sum() + 1 / len(others))
    centre = value + _Z**2 / (2 * flips)
    margin = _Z * np.sqrt(value * (1 - value) / flips + (_Z / (2 * flips)) ** 2)
    scale = 1 + _Z**2 / flips
    return value, (centre - margin) / scale, (centre + margin) / scale


def rank_reliability(
    scores: Float[np.ndarray, "images concepts"],
    targets: Float[np.ndarray, "images concepts"],
) -> Reliability:
    """Measures each concept's AUC on held-out images, on the host.

    Of the target's top tenth and top third, it takes the one whose interval starts higher.
    """
    rows = []
    for pair in zip(scores.T, targets.T, strict=True):
        options = [_auc(*pair, share) for share in _TOP_SHARES]
        rows.append(max(options, key=lambda option: option[1]))
    return Reliability(*np.array(rows).T)
