"""Deciding which concepts may speak for each class, and summing the classes up by them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import (
    Reliability,
    Solution,
    Summary,
    class_affinity,
    model_affinity,
    rank_reliability,
    summarize,
)

from .data import FitData
from .presence import WordPresence, WordSimilarity
from .targets import FitMoments, Targets

_MAX_IMAGES = 20_000
_MAX_VALUES = 50_000_000
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 150, 4096
_FAINT = 0.15  # a concept with less than this share of the class's best affinity is left out


class ScoredSample(NamedTuple):
    """Training images in memory."""

    rows: np.ndarray
    scores: np.ndarray  # (images, concepts)
    deviations: np.ndarray  # (images, classes)

    @property
    def predicted(self) -> np.ndarray:
        return self.deviations.argmax(axis=1)


def sample_scores(data: FitData, solution: Solution) -> ScoredSample:
    limit = min(_MAX_IMAGES, _MAX_VALUES // len(data.concepts))
    rows = np.array(spread(range(len(data.train)), limit))
    features = data.train.features(rows)
    return ScoredSample(
        rows, np.asarray(solution.model.concepts(features)), data.deviations(features)
    )


def held_out_reliability(
    data: FitData, targets: Targets, solution: Solution, solve: Callable[[FitMoments], Solution]
) -> Reliability:
    """Each image is scored by a fit that has not seen it. Few images take turns to be held out."""
    scores: list[np.ndarray] = []
    wanted: list[np.ndarray] = []
    for fifth in range(5):
        rows = np.flatnonzero(data.rows.fifths == fifth)
        scored = sum(len(part) for part in scores)
        if scored >= _ENOUGH_HELD_OUT or not 2 <= len(rows) <= len(data.train) - 2:
            continue
        trial = solution if fifth == 0 else solve(targets.moments_without(fifth))
        rows = np.array(spread(rows.tolist(), _MOST_HELD_OUT))
        weight, bias = np.asarray(trial.trial_weight), np.asarray(trial.trial_bias)
        scores.append(data.train.features(rows) @ weight.T + bias)
        wanted += [targets.raw(data.train, chunk).mean(axis=1) for chunk in data.chunks(rows)[0]]
    return rank_reliability(np.concatenate(scores), np.concatenate(wanted))


def _standing_out(data: FitData, targets: Targets, sample: ScoredSample) -> np.ndarray:
    """(classes, concepts): how far above its mean a target is where the model finds the class."""
    classes, predicted = len(data.classes), sample.predicted
    totals = np.zeros((classes, len(data.concepts)), np.float32)
    (chunks,) = data.chunks(np.arange(len(sample.rows)))
    for chunk in chunks:
        rows, members = sample.rows[chunk], np.eye(classes, dtype=np.float32)[predicted[chunk]]
        values = targets.standard(targets.raw(data.train, rows))
        totals += class_affinity(values, data.evidence(data.train, rows, predicted[chunk]), members)
    counts = np.bincount(predicted, minlength=classes)[:, None]
    return np.maximum(totals / np.maximum(counts, 1), 0).astype(np.float32)


def summarize_classes(
    data: FitData,
    targets: Targets,
    sample: ScoredSample,
    importance: np.ndarray,
    reliable: np.ndarray,
    present: WordPresence | None,
) -> Summary:
    """A concept may speak for a class if it is reliable, stands out there, and is to be seen."""
    affinity = _standing_out(data, targets, sample)
    if data.train.cells is None:
        affinity = np.asarray(model_affinity(affinity, importance)).copy()
    eligible = np.tile(reliable, (len(affinity), 1))
    if present is not None:
        presence = present.by_class[:, present.vocabulary.positions(data.concepts)]
        affinity *= np.sqrt(presence)
        eligible &= presence >= present.thresholds.in_class
        if present.built_in:
            likeness = WordSimilarity(present.vocabulary, data.concepts)
            for row, own, seen in zip(eligible, affinity, presence, strict=True):
                strengths = own * row * ~likeness.echoes(seen)
                row[:] = False
                row[likeness.distinct(strengths, len(row))] = True
    eligible &= affinity >= _FAINT * (affinity * eligible).max(axis=1, keepdims=True)
    weight, offset = summarize(sample.scores, sample.deviations, affinity, eligible)
    return Summary(np.asarray(weight), np.asarray(offset))
