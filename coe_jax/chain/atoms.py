"""Choosing a channel's atoms from word scores. These run on the host: rows are few and ragged."""

import numpy as np
from jaxtyping import Bool, Float, Int

_CANDIDATES = 300
_RIDGE = 0.2
_STEPS = 300


def word_weights(
    word_scores: Float[np.ndarray, "photos words"],
    activations: Float[np.ndarray, " photos"],
    usable: Bool[np.ndarray, " words"],
) -> Float[np.ndarray, " words"]:
    """How much each usable word adds to a prediction of the channel: a non-negative ridge fit.

    `word_scores` are z-scores over the photos.
    """
    target = (activations - activations.mean()) / (activations.std() or 1)
    correlations = target.astype(word_scores.dtype) @ word_scores / len(target)
    columns = np.flatnonzero(usable)
    columns = columns[np.argsort(-correlations[columns], kind="stable")[:_CANDIDATES]]
    chosen = word_scores[:, columns].astype(np.float64)
    gram = chosen.T @ chosen / len(target) + _RIDGE * np.eye(len(columns))
    rate = 1 / max(float(np.linalg.norm(gram)), _RIDGE)
    inertia = (1 - np.sqrt(_RIDGE * rate)) / (1 + np.sqrt(_RIDGE * rate))
    current = previous = np.zeros(len(columns))
    for _ in range(_STEPS):
        ahead = current + inertia * (current - previous)
        moved = ahead + rate * (correlations[columns] - gram @ ahead)
        previous, current = current, np.maximum(moved, 0)
    weights = np.zeros(len(usable))
    weights[columns] = current
    return weights


def deal_atoms(
    visibility: Float[np.ndarray, "patches words"],
    weights: Float[np.ndarray, " words"],
    count: int,
) -> Int[np.ndarray, "patches count"]:
    """Gives each patch `count` words, so that a word's frequency follows its weight.

    A word goes only to patches where its visibility is above zero, the clearest first. A patch
    with room left then takes its most visible words.
    """
    weighted = np.flatnonzero(weights)
    available, dealt = visibility[:, weighted] > 0, np.zeros(len(weighted))
    hands: list[list[int]] = [[] for _ in visibility]
    while available.any():
        word = int(np.where(available.any(axis=0), weights[weighted] / (dealt + 0.5), 0).argmax())
        patch = int(np.where(available[:, word], visibility[:, weighted[word]], 0).argmax())
        hands[patch].append(int(weighted[word]))
        dealt[word] += 1
        available[patch, word] = False
        if len(hands[patch]) == count:
            available[patch] = False
    for hand, row in zip(hands, visibility + visibility.mean(axis=0), strict=True):
        spare = [word for word in np.argsort(-row)[:count].tolist() if word not in hand]
        hand += spare[: count - len(hand)]
    return np.array(hands)
