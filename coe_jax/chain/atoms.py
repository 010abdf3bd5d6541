"""Choosing a channel's atoms from word scores. These run on the host: rows are few and ragged."""

import numpy as np
from jaxtyping import Float, Int

_CANDIDATES = 300
_ROUNDS = 3


def deal_atoms(
    word_scores: Float[np.ndarray, "photos words"],
    target: Float[np.ndarray, " photos"],
    visibility: Float[np.ndarray, "patches words"],
    count: int,
    *,
    ridge: Float[np.ndarray, " words"],
    name: int | None = None,
) -> Int[np.ndarray, "patches count"]:
    """Gives each patch `count` words that it shows, so that all together predict the target.

    `word_scores` are z-scores over the photos, and a patch shows a word where its visibility is
    above zero. Patches start with their most visible words, and with the name if they show it. Each
    other atom in turn is then exchanged for the word that makes the atoms' sum correlate best with
    the target. `ridge` is added to each word's variance, so a noisy word is repeated less.
    """
    correlations = (target - target.mean()).astype(word_scores.dtype) @ word_scores / len(target)
    first_choice = visibility + visibility.mean(axis=0)
    free = np.ones((len(visibility), count), bool)
    if name is not None:
        named = visibility[:, name] > 0
        first_choice[named, name], free[named, 0] = np.inf, False
    start = np.argsort(-first_choice, axis=1, kind="stable")[:, :count]

    shown = np.flatnonzero((visibility > 0).any(axis=0))
    words = np.union1d(shown[np.argsort(-correlations[shown], kind="stable")[:_CANDIDATES]], start)
    scores, correlations = word_scores[:, words].astype(np.float64), correlations[words]
    gram = scores.T @ scores / len(target) + np.diag(ridge[words])
    hands = np.searchsorted(words, start)
    dealt = np.bincount(hands.ravel(), minlength=len(words))
    for patch, slot in [*np.argwhere(free)] * _ROUNDS:
        available = visibility[patch, words] > 0
        available[np.delete(hands[patch], slot)] = False
        if not available.any():
            continue
        dealt[hands[patch, slot]] -= 1
        overlap = gram @ dealt
        agreement = dealt @ correlations + correlations
        variance = dealt @ overlap + 2 * overlap + np.diag(gram)
        hands[patch, slot] = np.where(available, agreement / np.sqrt(variance), -np.inf).argmax()
        dealt[hands[patch, slot]] += 1
    return words[hands]
