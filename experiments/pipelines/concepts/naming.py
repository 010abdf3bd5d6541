"""Renames built-in concepts whose own words would mislead."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_STANDS_OUT = 0.5  # standard deviations by which a concept is higher in a class
_DUE_TO_THE_CUE = 0.5  # the share of that rise which a cue must explain


class KnownCue(NamedTuple):
    """A cue that the audit found in a class, with its effect on the features."""

    name: str
    class_name: str
    move: list[float]  # what it adds to the features


def numbered(count: int) -> list[str]:
    """Returns "pattern 1", "pattern 2" and so on, for concepts whose words cannot be trusted.

    Each such concept is still a direction among the features, and has its pictures.
    """
    return [f"pattern {number}" for number in range(1, count + 1)]


def _distinct(names: Sequence[str]) -> list[str]:
    """Makes names unique by adding "(2)", "(3)" and so on to repeats."""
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
    """Renames each concept that stands out in a class mostly because of a cue after that cue.

    Args:
        weight: (concepts, features).
        scores: (images, concepts), of images whose predicted classes are `predicted`.
    """
    renamed = list(names)
    for cue in reversed(cues):  # so that the first finding's name overwrites the others
        in_class = np.array(class_names)[predicted] == cue.class_name
        if in_class.any() and not in_class.all():
            rise = scores[in_class].mean(axis=0) - scores[~in_class].mean(axis=0)
            stands_out = rise > _STANDS_OUT * scores.std(axis=0)
            due_to_cue = weight @ cue.move > _DUE_TO_THE_CUE * rise
            for concept in np.flatnonzero(stands_out & due_to_cue):
                renamed[concept] = cue.name
    return _distinct(renamed)
