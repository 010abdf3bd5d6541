"""Choosing a channel's atoms from word scores. These run on the host: rows are few and ragged."""

import numpy as np
from jaxtyping import Float, Int

_CANDIDATES = 300
_RIDGE = 0.05
_ROOM_BONUS = 2  # filling the patches evenly leaves later words a choice


def deal_atoms(
    word_scores: Float[np.ndarray, "photos words"],
    target: Float[np.ndarray, " photos"],
    visibility: Float[np.ndarray, "patches words"],
    count: int,
    name: int | None = None,
) -> Int[np.ndarray, "patches count"]:
    """Gives each patch `count` words that it shows, so that all together predict the target.

    `word_scores` are z-scores over the photos, and a patch shows a word where its visibility is
    above zero. The name goes to every patch that shows it. Each further atom is the word, of those
    that recur, that makes the atoms' sum correlate best with the target. A patch that shows too few
    of them takes its most visible words.
    """
    correlations = (target - target.mean()).astype(word_scores.dtype) @ word_scores / len(target)
    words = np.flatnonzero((visibility > 0).sum(axis=0) >= min(len(visibility), 2))
    words = words[np.argsort(-correlations[words], kind="stable")[:_CANDIDATES]]
    if name is not None:
        words = np.append(name, words[words != name])
    scores = word_scores[:, words].astype(np.float64)
    gram = scores.T @ scores / len(target) + _RIDGE * np.eye(len(words))

    available, dealt = visibility[:, words] > 0, np.zeros(len(words))
    hands: list[list[int]] = [[] for _ in visibility]
    while available.any():
        agreement = dealt @ correlations[words] + correlations[words]
        variance = dealt @ gram @ dealt + 2 * gram @ dealt + np.diag(gram)
        best = np.where(available.any(axis=0), agreement / np.sqrt(variance), -np.inf).argmax()
        if name is not None and available[:, 0].any():
            best = 0
        appeal = visibility[:, words[best]] - _ROOM_BONUS * np.array([*map(len, hands)])
        patch = np.where(available[:, best], appeal, -np.inf).argmax()
        hands[patch].append(int(words[best]))
        dealt[best] += 1
        available[patch, best] = False
        if len(hands[patch]) == count:
            available[patch] = False

    for hand, row in zip(hands, visibility + visibility.mean(axis=0), strict=True):
        spare = [word for word in np.argsort(-row)[:count].tolist() if word not in hand]
        hand += spare[: count - len(hand)]
    return np.array(hands)
