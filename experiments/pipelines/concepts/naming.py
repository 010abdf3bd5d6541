"""Names for built-in concepts whose own words would mislead."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STANDS_OUT = 0.5  # standard deviations by which a concept is higher in a class
_DUE_TO_THE_CUE = 0.5  # the share of that rise which a cue must explain


class KnownCue(NamedTuple):
    """A finding of the audit."""

    name: str
    class_name: str
    move: list[float]  # what it adds to the features


def numbered(count: int) -> list[str]:
    """Each is still a direction among the features, with its pictures."""
    return [f"pattern {number}" for number in range(1, count + 1)]


def _distinct(names: Sequence[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def after_cues(
    names: Sequence[str],
    cues: Sequence[KnownCue],
    class_names: Sequence[str],
    weight: np.ndarray,
    scores: np.ndarray,
    predicted: np.ndarray,
) -> list[str]:
    """A concept that stands out in a class mostly because of a cue takes that cue's name.

    Args:
        weight: (concepts, features).
        scores: (images, concepts), of images that the model gives to the classes `predicted`.
    """
    renamed = list(names)
    for cue in reversed(cues):  # so that the first finding has the last word
        own = np.array(class_names)[predicted] == cue.class_name
        if own.any() and not own.all():
            rise = scores[own].mean(axis=0) - scores[~own].mean(axis=0)
            stands_out = rise > _STANDS_OUT * scores.std(axis=0)
            for concept in np.flatnonzero(
                stands_out & (weight @ cue.move > _DUE_TO_THE_CUE * rise)
            ):
                renamed[concept] = cue.name
    return _distinct(renamed)
