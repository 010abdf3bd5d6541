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
_LOOK_ALIKES = 3  # of each image
# An AUC of n positives varies like a share of 3·n coin flips at chance, and of 2·n near 1.
_FLIPS = 2.5
_Z = 1.96


class Reliability(NamedTuple):
    """Each concept's AUC, and its 95% interval; and its `look_alike_scores`, if it has a word."""

    value: Float[np.ndarray, " concepts"]
    low: Float[np.ndarray, " concepts"]
    high: Float[np.ndarray, " concepts"]
    look_alikes: Float[np.ndarray, " concepts"] | None = None

    @property
    def passed(self) -> Bool[np.ndarray, " concepts"]:
        """Marks the concepts whose scores are at least 0.7, with an interval above chance."""
        weaker = (
            self.value if self.look_alikes is None else np.minimum(self.value, self.look_alikes)
        )
        return (self.low > _CHANCE) & (weaker >= _USEFUL)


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


def look_alike_scores(
    scores: Float[np.ndarray, "images concepts"],
    targets: Float[np.ndarray, "images concepts"],
    features: Float[np.ndarray, "images features"],
) -> Float[np.ndarray, " concepts"]:
    """Measures whether each word tells where its concept fires from look-alikes where it does not.

    A score that only follows a class has a high AUC for any word that goes with the class. So each
    image of the score's top tenth is set against those nearest in features that score less than
    half as far above the median. Returns the share of those pairs that the target orders rightly.
    """
    centred = features - features.mean(axis=0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-30)
    nearest = np.argsort(-(centred @ centred.T), axis=1)
    count, shares = max(round(_TOP_SHARES[0] * len(scores)), _FEWEST_POSITIVES), []
    for levels, target in zip((scores - np.median(scores, axis=0)).T, targets.T, strict=True):
        firing = np.argsort(-levels)[:count]
        is_quiet = levels[nearest[firing]] < levels[firing, None] / 2
        is_taken = is_quiet & (is_quiet.cumsum(axis=1) <= _LOOK_ALIKES)
        orders = np.sign(target[firing, None] - target[nearest[firing]])[is_taken]
        shares.append((1 + orders.mean()) / 2 if len(orders) else _CHANCE)
    return np.array(shares)
