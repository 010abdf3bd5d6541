"""Choosing a patch's atoms from its word scores. These run on the host: rows are few and ragged."""

import numpy as np
from jaxtyping import Bool, Float, Int

# How much what a channel's patches share counts, beside what one patch shows.
COMMONALITY = 3.0
# The best of a channel's dozen unrelated things scores nearly this high by chance.
_VISIBLE_THING = 2.0


def best_words(
    scores: Float[np.ndarray, "patches words"],
    directions: Int[np.ndarray, " words"],
    usable: Bool[np.ndarray, " words"],
    count: int,
    commonality: float = COMMONALITY,
) -> Int[np.ndarray, "patches count"]:
    """Per patch, the best word of each of its `count` best directions.

    As in the paper's prompt, what recurs across a channel's patches comes first.
    """
    ranked = np.where(usable, scores + commonality * scores.mean(axis=0), -np.inf)
    chosen = []
    for _ in range(count):
        best = ranked.argmax(axis=1)
        chosen.append(best)
        ranked = np.where(directions == directions[best][:, None], -np.inf, ranked)
    return np.stack(chosen, axis=1)


def fitting_atom(
    scores: Float[np.ndarray, " atoms"],
    probabilities: Float[np.ndarray, " atoms"],
    things: Bool[np.ndarray, " atoms"],
) -> int | None:
    """The atom that is both common in its channel and visible in a region, if any is.

    Every region has edges, so an atom marked as a thing tells a reader more, and gets a bonus.
    """
    visible = scores >= np.where(things, _VISIBLE_THING, 0)
    if not visible.any():
        return None
    merit = scores + 0.5 * np.log(probabilities) + things
    return int(np.where(visible, merit, -np.inf).argmax())
