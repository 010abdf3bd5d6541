"""Decides which concepts may speak for each class, and summarises the classes by them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import (
    EXCLUSIVE,
    Reliability,
    Solution,
    Summary,
    class_affinity,
    look_alike_scores,
    model_affinity,
    rank_reliability,
    summarize,
)

from .data import FitData, Split
from .presence import WordPresence, WordSimilarity
from .targets import FitMoments, Targets

_MAX_IMAGES = 20_000
_MAX_VALUES = 50_000_000
_ENOUGH_HELD_OUT, _MOST_HELD_OUT = 150, 4096
_MOST_COMPARED = 1000  # held-out photos among which look-alikes are sought
_PEAK = 0.1  # the share of a photo's cells in which a concept fires most
_FAINT = 0.15  # a concept with less than this share of the class's best affinity is left out


class ScoredSample(NamedTuple):
    """A sample of the training images, with their concept scores and centred logits."""

    rows: np.ndarray
    scores: np.ndarray  # (images, concepts)
    deviations: np.ndarray  # (images, classes)

    @property
    def predicted(self) -> np.ndarray:
        return self.deviations.argmax(axis=1)


def sample_scores(data: FitData, solution: Solution) -> ScoredSample:
    """Scores the concepts on as many training images as comfortably fit in memory."""
    limit = min(_MAX_IMAGES, _MAX_VALUES // len(data.concepts))
    rows = np.array(spread(range(len(data.train)), limit))
    features = data.train.features(rows)
    return ScoredSample(
        rows, np.asarray(solution.model.concepts(features)), data.deviations(features)
    )


class _HeldOut(NamedTuple):
    """Concepts' scores and targets on images that a fit has not seen, as (images, concepts)."""

    scores: np.ndarray
    targets: np.ndarray
    peaks: np.ndarray  # the scores where each concept fires most; without cells, the photo's
    at_peaks: np.ndarray  # the targets there
    features: np.ndarray


def _held_out(split: Split, targets: Targets, trial: Solution, rows: np.ndarray) -> _HeldOut:
    """Scores some images by the fit that has not seen them."""
    weight, bias = np.asarray(trial.trial_weight), np.asarray(trial.trial_bias)
    features, by_region = split.features(rows), targets.raw(split, rows)
    scores, wanted = features @ weight.T + bias, by_region.mean(axis=1)
    if split.cells is None:
        return _HeldOut(scores, wanted, scores, wanted, features)
    maps = split.cells(rows) @ weight.T + bias
    strongest = np.argsort(-maps, axis=1)[:, : max(round(_PEAK * maps.shape[1]), 1)]
    peaks, at_peaks = (np.take_along_axis(v, strongest, 1).mean(axis=1) for v in (maps, by_region))
    return _HeldOut(scores, wanted, peaks, at_peaks, features)


def held_out_reliability(
    data: FitData, targets: Targets, solution: Solution, solve: Callable[[FitMoments], Solution]
) -> Reliability:
    """Measures each concept's reliability on images that the scoring fit has not seen.

    If the held-out fifth has too few images, further fifths are held out in turn, each with a fit
    of its own from `solve`.
    """
    parts: list[_HeldOut] = []
    for fifth in range(5):
        rows = np.flatnonzero(data.rows.fifths == fifth)
        scored = sum(len(part.scores) for part in parts)
        if scored >= _ENOUGH_HELD_OUT or not 2 <= len(rows) <= len(data.train) - 2:
            continue
        trial = solution if fifth == 0 else solve(targets.moments_without(fifth))
        rows = np.array(spread(rows.tolist(), _MOST_HELD_OUT))
        parts += [_held_out(data.train, targets, trial, chunk) for chunk in data.chunks(rows)[0]]
    held = _HeldOut(*map(np.concatenate, zip(*parts, strict=True)))
    reliability = rank_reliability(held.scores, held.targets)
    if data.texts is None or not data.train.keys or data.doubt:  # no word is claimed of photos
        return reliability
    rows = np.array(spread(range(len(held.scores)), _MOST_COMPARED))
    compared = (values[rows] for values in (held.peaks, held.at_peaks, held.features))
    return reliability._replace(look_alikes=look_alike_scores(*compared))


def _standing_out(data: FitData, targets: Targets, sample: ScoredSample) -> np.ndarray:
    """Measures how far above its mean each target is in the images predicted as each class.

    Returns (classes, concepts), in standard deviations, and zero where it is below the mean.
    """
    classes, predicted = len(data.classes), sample.predicted
    totals = np.zeros((classes, len(data.concepts)), np.float32)
    (chunks,) = data.chunks(np.arange(len(sample.rows)))
    for chunk in chunks:
        rows, members = sample.rows[chunk], np.eye(classes, dtype=np.float32)[predicted[chunk]]
        values = targets.standard(targets.raw(data.train, rows))
        totals += class_affinity(values, data.evidence(data.train, rows, predicted[chunk]), members)
    counts = np.bincount(predicted, minlength=classes)[:, None]
    return np.maximum(totals / np.maximum(counts, 1), 0).astype(np.float32)


def summarize_outputs(
    data: FitData,
    targets: Targets,
    sample: ScoredSample,
    importance: np.ndarray,
    reliable: np.ndarray,
    present: WordPresence | None,
) -> Summary:
    """Summarises each class, label or value by a few concepts.

    An output without rivals gets the summary of the photos in which it is high, against the rest.
    """
    if data.output_kind == EXCLUSIVE:
        return _summarize_classes(data, targets, sample, importance, reliable, present)
    weights, offsets = [], []
    for row, contest in enumerate(data.contests()):
        lead = sample.deviations[:, row] - data.baselines[row]
        sides = sample._replace(deviations=np.stack([-lead, lead], axis=1))
        its_words = present and present._replace(by_class=present.by_class[2 * row : 2 * row + 2])
        signed = np.stack([-importance[row], importance[row]])
        weight, offset = _summarize_classes(contest, targets, sides, signed, reliable, its_words)
        weights.append(weight[1])
        offsets.append(offset[1] + data.baselines[row])
    return Summary(np.array(weights), np.array(offsets))


def _summarize_classes(
    data: FitData,
    targets: Targets,
    sample: ScoredSample,
    importance: np.ndarray,
    reliable: np.ndarray,
    present: WordPresence | None,
) -> Summary:
    """Summarises each class by a few concepts.

    A concept may speak for a class if it is reliable, stands out in that class and, where presence
    was measured, is present in its photos.
    """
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
            # Of words that say the same of a class, only the strongest stays eligible.
            for row, affinities, seen in zip(eligible, affinity, presence, strict=True):
                strengths = affinities * row * ~likeness.echoes(seen)
                row[:] = False
                row[likeness.distinct(strengths, len(row))] = True
    eligible &= affinity >= _FAINT * (affinity * eligible).max(axis=1, keepdims=True)
    weight, offset = summarize(sample.scores, sample.deviations, affinity, eligible)
    return Summary(np.asarray(weight), np.asarray(offset))
