"""Draws a first sample of labelled photos, and tests whether one way to read them is better."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import bdtr, bdtrc

from bridge.progress import spread

from ...inputs.classes import UNLABELLED
from ...inputs.folders import Photo
from ...inputs.labels import Reading

_FEWEST, _PER_CLASS, _MOST = 64, 4, 256  # photos
SIGNIFICANCE = 0.01  # the chance that any of the candidates is taken though it is no better


def first_sample(photos: Sequence[Photo], reading: Reading) -> list[Photo]:
    """Draws a small sample of the labelled photos, taking one from each class in turn."""
    groups = collections.defaultdict(list)
    for photo, label in zip(photos, reading.labels(photos).tolist(), strict=True):
        if label != UNLABELLED:
            groups[label].append(photo)
    size = min(max(_FEWEST, _PER_CLASS * len(groups)), _MOST)
    spreads = [spread(group, -(-size // len(groups))) for group in groups.values()]
    return [photo for turn in itertools.zip_longest(*spreads) for photo in turn if photo][:size]


def _at_least(count: int, among: int, chance: float) -> float:
    """Returns the binomial probability of at least `count` successes in `among` tries."""
    return float(bdtrc(count - 1, among, chance)) if count else 1.0


def _chance(labels: np.ndarray) -> float:
    """Returns the accuracy of always answering with the commonest label."""
    return float(np.bincount(labels).max() / len(labels))


def could_be_better(mended: int, candidates: int) -> bool:
    """Says whether correcting `mended` answers, and spoiling none, would pass the sign test.

    The test is that of `is_clearly_better`.
    """
    return _at_least(mended, mended, 0.5) * candidates <= SIGNIFICANCE


def is_clearly_better(right: np.ndarray, than: np.ndarray, candidates: int) -> bool:
    """Says whether `right` marks significantly more correct answers than `than` does.

    This is a sign test on the photos where they differ, with a Bonferroni correction for the number
    of `candidates`.
    """
    mended, spoilt = int(np.sum(right & ~than)), int(np.sum(than & ~right))
    return _at_least(mended, mended + spoilt, 0.5) * candidates <= SIGNIFICANCE


def beats_chance(right: np.ndarray, labels: np.ndarray, candidates: int = 1) -> bool:
    """Says whether the accuracy is significantly above that of the best constant answer."""
    return _at_least(int(right.sum()), len(right), _chance(labels)) * candidates <= SIGNIFICANCE


def is_at_chance(right: np.ndarray, labels: np.ndarray) -> bool:
    """Says whether the accuracy is about that of the best constant answer, or worse.

    It must not be clearly above that, and must be clearly short of half way from there to perfect.
    """
    is_poor = bdtr(int(right.sum()), len(right), (1 + _chance(labels)) / 2) <= SIGNIFICANCE
    return bool(is_poor) and not beats_chance(right, labels)


def _assignment(labels: np.ndarray, answers: np.ndarray, outputs: int) -> np.ndarray:
    """Returns for each output the one to move its labels to, so that most answers are right."""
    counts = np.eye(outputs) / 2  # a tie leaves an output where it is
    np.add.at(counts, (labels, answers), 1)
    return linear_sum_assignment(counts, maximize=True)[1]


def right_if_reordered(labels: np.ndarray, answers: np.ndarray, outputs: int) -> np.ndarray:
    """Marks the photos that would be right if the outputs were matched in the best order.

    This is cross-validated: each class's photos are halved, and each half is judged in the order
    that suits the other halves best.
    """
    turns = np.array([np.sum(labels[:row] == label) for row, label in enumerate(labels)])
    right = np.zeros(len(labels), bool)
    for half in (turns % 2 == 0, turns % 2 == 1):
        moved = _assignment(labels[~half], answers[~half], outputs)
        right[half] = moved[labels[half]] == answers[half]
    return right


def reordered(reading: Reading, labels: np.ndarray, answers: np.ndarray) -> Reading | None:
    """Returns the reading in the order that suits the model's answers best.

    Returns `None` unless every class has a few photos, and most of them agree with its new place.
    """
    moved = _assignment(labels, answers, len(reading.classes))
    for label in set(reading.outputs.values()):
        votes = answers[labels == label] == moved[label]
        if len(votes) < _PER_CLASS or votes.mean() <= 0.5:
            return None
    return reading.moved(dict(enumerate(moved.tolist())))
