"""A channel's one name. Every second patch picks a few words, and the others test them in turn.

A word's `tracking` is the size of its correlation with the channel over the reference photos. The
sign is left out, since a transformer's channel may answer to a thing by falling.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .pixels import HUES
from .scoring import Crops, Word

# An encoded word's standing, and a measured word's score, from which a patch shows it.
SHOWN_STANDING, SHOWN_PIXELS = 2.8, 0.75
MOST, _MANY, _NEARLY_ALL = 0.55, 0.7, 0.85
_SHORTLIST = 3
_STRONG_STANDING, _STRONG_PIXELS = 3.2, 2.0
_PICKED_STANDING, _PICKED_PIXELS, _PICKED_PIXELS_LATE = 2.5, 1.1, 1.5
_PLAIN = 2.5  # a score beyond which a word is no truer
_COLOUR_BONUS = {"colour": 0.6, "colours": 0.3}  # "red" says more than "vivid colour"
_TRACKS_AT_ALL, _TRACKS, _TRACKS_WELL, _TRACKS_BETTER_BY = 0.1, 0.3, 0.5, 0.25
_TRACKING_WEIGHT = 3
_PATTERNS = ("relationship", "shape", "texture")
# A unit in the first half of a model sees a few dozen pixels, and seldom the thing around them.
_EARLY = 0.55


class Name(NamedTuple):
    text: str
    score: float  # the share of the testing patches that show it


def encoded_name(
    picking: Crops, testing: Crops, words: Sequence[Word], tracking: np.ndarray, least: float
) -> Name | None:
    """A user's own word if one fits. Otherwise a best match that `least` of the patches show."""
    standing = picking.standing.mean(axis=0)
    scores = np.mean(testing.standing >= SHOWN_STANDING, axis=0)
    own = np.where([word.kind == "own" for word in words], standing, 0)
    best = int(own.argmax())
    if own[best] >= SHOWN_STANDING and scores[best] >= MOST:
        return Name(words[best].text, float(scores[best]))

    shortlist = np.argsort(-standing)[:_SHORTLIST].tolist()
    matches = [w for w in shortlist if standing[w] >= _PICKED_STANDING]
    rank = np.digitize(standing, [SHOWN_STANDING, _STRONG_STANDING])
    strong = (standing >= _STRONG_STANDING) | (tracking >= _TRACKS)
    merit = np.sqrt(picking.presence).mean(axis=0) * np.exp(_TRACKING_WEIGHT * tracking)
    for word in sorted(matches, key=lambda w: (rank[w], merit[w]), reverse=True):
        if scores[word] >= (least if strong[word] else max(least, _MANY)):
            return Name(words[word].text, float(scores[word]))
    return None


def measured_name(
    picking: np.ndarray,
    testing: np.ndarray,
    words: Sequence[Word],
    tracking: np.ndarray,
    depth: float,
) -> Name | None:
    """Every patch has some edges, so a late channel needs more of them to be named for that."""
    typical = np.minimum(np.median(picking, axis=0), _PLAIN)
    scores = np.mean(testing >= SHOWN_PIXELS, axis=0)
    clear = typical >= (_PICKED_PIXELS_LATE if depth > _EARLY else _PICKED_PIXELS)
    bonus = np.array([_COLOUR_BONUS.get(word.kind, 0) for word in words])
    merit = typical + bonus + _TRACKING_WEIGHT * tracking
    # Most patches have some lines or grain, so a faint word of that kind must fit nearly all.
    strong = (typical >= _STRONG_PIXELS) | (tracking >= _TRACKS_WELL)
    least = np.select([bonus > 0, strong], [MOST, _MANY], _NEARLY_ALL)
    matches = np.flatnonzero(clear & (tracking >= _TRACKS_AT_ALL)).tolist()
    for word in sorted(matches, key=merit.__getitem__, reverse=True)[:_SHORTLIST]:
        if scores[word] >= least[word]:
            return Name(words[word].text, float(scores[word]))
    return None


def channel_name(
    picking: Crops,
    testing: Crops,
    measured: np.ndarray,
    *,
    words: Sequence[Word],
    tracking: np.ndarray,
    depth: float,
) -> Name | None:
    """A thing comes before a colour or an edge, which every thing has.

    `words` and `tracking` cover the encoded words, then the measured ones. `measured` has a row for
    every patch.
    """
    count, early = picking.standing.shape[1], depth <= _EARLY
    encoded = picking, testing, words[:count], tracking[:count]
    thing = encoded_name(*encoded, least=_NEARLY_ALL if early else MOST)
    plain = measured_name(measured[::2], measured[1::2], words[count:], tracking[count:], depth)
    if thing is None or plain is None:
        return thing or plain or encoded_name(*encoded, least=_MANY)

    texts = [word.text for word in words]
    of_thing, of_plain = texts.index(thing.text), texts.index(plain.text)
    kind = words[of_thing].kind
    # A mosaic's seams pass for a pattern, so a pattern's name yields to a plain colour.
    if kind in _PATTERNS and plain.text in HUES and plain.score >= thing.score:
        return plain
    # A crop of the sky has a parachute in its corner, but an early channel follows only the sky.
    follows_plain = tracking[of_plain] > tracking[of_thing] + _TRACKS_BETTER_BY
    if early and kind != "own" and follows_plain and plain.score >= _NEARLY_ALL:
        return plain
    return thing
