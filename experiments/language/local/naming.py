"""A channel's one name. Every second patch picks it, and the others test it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .scoring import Crops, Word

# An encoded word's standing, and a measured word's score, from which a patch shows it.
SHOWN_STANDING, SHOWN_PIXELS = 2.8, 0.75
_PICKED_STANDING = 3.2
_BEST_MATCHES = 3
_PICKED_PIXELS, _PICKED_PIXELS_LATE = 1.1, 1.5
_PLAIN = 2.5  # a score beyond which a word is no truer
_COLOUR_BONUS = 0.6  # "red" says more than "vivid colour"
MOST, _NEARLY_ALL = 0.55, 0.85
# A unit in the first half of a model sees a few dozen pixels, and seldom the thing around them.
_EARLY = 0.55


class Name(NamedTuple):
    text: str
    score: float  # the share of the testing patches that show it


def encoded_name(
    picking: Crops, testing: Crops, words: Sequence[Word], depth: float
) -> Name | None:
    """A user's own word if one fits. Otherwise the most present of the best matches."""
    standing = picking.standing.mean(axis=0)
    presence = np.sqrt(picking.presence).mean(axis=0)
    own = np.where([word.kind == "own" for word in words], standing, 0)
    if own.max() >= SHOWN_STANDING:
        best, least = int(own.argmax()), MOST
    else:
        matches = np.argsort(-standing)[:_BEST_MATCHES]
        matches = matches[standing[matches] >= _PICKED_STANDING]
        if len(matches) == 0:
            return None
        best, least = matches[presence[matches].argmax()], MOST if depth > _EARLY else _NEARLY_ALL
    score = float(np.mean(testing.standing[:, best] >= SHOWN_STANDING))
    return Name(words[best].text, score) if score >= least else None


def measured_name(
    picking: np.ndarray, testing: np.ndarray, words: Sequence[Word], depth: float
) -> Name | None:
    """Every patch has some edges, so a late channel needs more of them to be named for that."""
    typical = np.minimum(np.median(picking, axis=0), _PLAIN)
    clear = typical >= (_PICKED_PIXELS_LATE if depth > _EARLY else _PICKED_PIXELS)
    colours = np.array([word.kind == "colour" for word in words])
    best = int(np.where(clear, typical + _COLOUR_BONUS * colours, -np.inf).argmax())
    score = float(np.mean(testing[:, best] >= SHOWN_PIXELS))
    # Most patches have some lines or grain, so such a word says little unless it fits nearly all.
    least = MOST if colours[best] else _NEARLY_ALL
    return Name(words[best].text, score) if clear[best] and score >= least else None
