"""Chooses words for some of a channel's patches, and tests whether they predict where it fires.

A patch's embedding carries its photo's subject, so its best word may be true of another part of the
photo. Each patch is therefore set against look-alike places where the channel does not fire: the
rest of its photo, and the same place in the most similar photos that leave the channel quiet.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..atoms import ATOMS_PER_PATCH

PASSING_SCORE = 0.7  # as for a concept
FEWEST_TESTED = 3  # patches: two to choose a word, and one to try it on
_SUGGESTED = 16  # words that other photos put forward
# What a word gains for each point by which patches outscore the rest of their photos, and their
# look-alikes in other photos; and for a perfect correlation with the channel over other photos.
_OVER_REST, _OVER_OTHERS, _CORRELATED = 1, 0.5, 20


class WordEvidence(NamedTuple):
    """Every word's scores in one channel's patches, and in their look-alikes."""

    own: np.ndarray  # (patches, words)
    rest: np.ndarray  # (patches, words), NaN where a patch fills its photo
    others: np.ndarray  # (patches, look-alike photos, words)
    correlations: np.ndarray  # (words,), with the channel, over photos that have no patch
    handicaps: np.ndarray  # (patches, words), taken off where a channel cannot see a whole thing
    shown: np.ndarray  # (patches, words), whether the patch shows the word at all

    @property
    def merits(self) -> np.ndarray:
        """Gives how well each word stands for each patch, as (patches, words)."""
        merits = self.own - self.handicaps + _CORRELATED * self.correlations
        merits += _OVER_REST * np.nan_to_num(np.minimum(self.own - self.rest, 1))
        if self.others.shape[1]:
            merits += _OVER_OTHERS * (self.own - self.others.mean(axis=1))
        return merits

    def score(self, patches: np.ndarray, words: np.ndarray | int) -> float:
        """Returns the share of look-alikes in which each patch's word scores lower than in it.

        Of the shares for the rests of their photos and for other photos, it takes the lower.
        With no look-alike, it is 0.
        """
        own, rest = self.own[patches, words], self.rest[patches, words]
        tests = (own > rest)[~np.isnan(rest)], own[:, None] > self.others[patches, :, words]
        return min((float(wins.mean()) for wins in tests if wins.size), default=0)


class Wording(NamedTuple):
    """The words of some patches, best first, and how well the first predicts."""

    words: list[int]
    score: float


def _ranked(evidence: WordEvidence, merits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns each word's mean merit in some patches; −∞ unless most of them show it."""
    is_shown = evidence.shown[rows].mean(axis=0) > 0.5
    return np.where(is_shown, merits[rows].mean(axis=0), -np.inf)


def wording(evidence: WordEvidence, merits: np.ndarray, rows: np.ndarray) -> Wording:
    """Chooses up to three words for the patches at `rows`, and scores the choice.

    Each patch is left out in turn, the others choose a word, and that word is tried on the patch.
    The score is the share of look-alikes that it tells the patches from: 0.5 by chance.
    """
    ranked = _ranked(evidence, merits, rows)
    words = [int(word) for word in np.argsort(-ranked)[:ATOMS_PER_PATCH] if ranked[word] > -np.inf]
    if len(rows) < FEWEST_TESTED or not words:
        return Wording(words, 0)
    by_others = np.array([_ranked(evidence, merits, rows[rows != patch]) for patch in rows])
    has_word = by_others.max(axis=1) > -np.inf  # a patch without one counts as a miss
    score = evidence.score(rows[has_word], by_others.argmax(axis=1)[has_word])
    return Wording(words, score * float(has_word.mean()))


def suggested_words(evidence: WordEvidence) -> Iterator[tuple[int, np.ndarray, float]]:
    """Tries the words that follow a channel best over the photos that have none of its patches.

    Yields each that passes, with the patches that show it, and its score on those.
    """
    for word in np.argsort(-evidence.correlations)[:_SUGGESTED].tolist():
        rows = np.flatnonzero(evidence.shown[:, word])
        if evidence.correlations[word] > 0 and len(rows) >= FEWEST_TESTED:
            score = evidence.score(rows, word)
            if score >= PASSING_SCORE:
                yield word, rows, score
