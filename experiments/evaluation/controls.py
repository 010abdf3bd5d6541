"""Tests whether a fit's summary is about the model, and not just about its photos."""

import dataclasses
from collections.abc import Callable

import numpy as np

from bridge.progress import logger, spread
from coe_jax.rivals import training

from ..pipelines.concepts.data import FitData
from ..pipelines.concepts.named import ConceptFit
from ..pipelines.concepts.targets import Targets
from .results import Results, ResultTable

_TOP = 5
_CUES = 5
_MAX_IMAGES = 20_000
_SCHEDULE = training.Schedule(3e-3, 60)

Refit = Callable[[FitData], ConceptFit]


def _leading(weight: np.ndarray) -> list[set[int]]:
    """Returns each class's leading concepts: those of its top five with a positive weight."""
    order = np.argsort(-weight, axis=1, kind="stable")[:, :_TOP]
    return [{m for m in top if row[m] > 0} for top, row in zip(order, weight, strict=True)]


def _leading_overlap(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the share of the leading concepts in `before` that also lead in `after`."""
    pairs = list(zip(_leading(before), _leading(after), strict=True))
    return sum(len(a & b) for a, b in pairs) / max(sum(len(a) for a, _ in pairs), 1)


class _Controls:
    """The control experiments that compare a fit's summary with a baseline description.

    The baseline describes each labelled class by its photos' mean targets, and sees no head.
    """

    def __init__(self, data: FitData, fit: ConceptFit, refit: Refit):
        self._data, self._fit, self._refit = data, fit, refit
        rows = np.array(spread(range(len(data.train)), _MAX_IMAGES))
        self._features = data.train.features(rows)
        self._predicted = data.deviations(self._features).argmax(axis=1)
        targets = Targets(data, fit.settings["power"])
        by_chunk = [targets.raw(data.train, chunk).mean(axis=1) for chunk in data.chunks(rows)[0]]
        self._targets = targets.standard(np.concatenate(by_chunk))
        labels = np.where(data.train.labels[rows] < 0, self._predicted, data.train.labels[rows])
        members = np.eye(len(data.classes))[labels]
        self.description = members.T @ self._targets / np.maximum(members.sum(axis=0), 1)[:, None]
        self.summary = np.asarray(fit.summary.weight)

    def _summary_with(self, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Fits again with another head, and returns the weights of that fit's summary."""
        head = weight.astype(np.float32), bias.astype(np.float32)
        return np.asarray(self._refit(dataclasses.replace(self._data, head=head)).summary.weight)

    def with_random_head(self) -> np.ndarray:
        """Returns the summary's weights for a random head of the real one's scale."""
        shape = self._data.head[0].shape
        weight = np.random.default_rng(0).normal(size=shape) * self._data.head[0].std()
        return self._summary_with(weight, -weight @ self._features.mean(axis=0))

    def _retrained(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Trains a new linear head on `labels`, and returns its weight and bias.

        It is trained on standardised features, and converted to read the raw ones.
        """
        mean, spread = self._features.mean(axis=0), self._features.std(axis=0)
        spread = np.maximum(spread, 0.1 * spread.mean())
        start = training.mlp_start(len(mean), 0, len(self._data.classes))
        examples = (self._features - mean) / spread, labels
        head = training.train(training.mlp, start, *examples, _SCHEDULE)
        weight, bias = np.asarray(head["head"]), np.asarray(head["head_bias"])
        return weight / spread, bias - weight @ (mean / spread)

    def cues_found(self) -> tuple[float, float]:
        """Returns the shares of planted cues that the summary and the description each name.

        To plant a cue, the photos that show a concept most are relabelled as one class, and the
        head is retrained.
        """
        random, named = np.random.default_rng(0), []
        classes = random.permutation(np.unique(self._predicted))[:_CUES]
        for index in classes:
            # The cue is a concept from another class's summary, so that it is reliable, and some
            # photos show it.
            others = (self.summary > 0).any(axis=0) & (self.description[index] < 0)
            if not others.any():
                continue
            cue = random.choice(np.flatnonzero(others))
            class_size = np.sum(self._predicted == index)
            count = max(class_size // 2, 2)
            labels = self._predicted.copy()
            labels[np.argsort(-self._targets[:, cue])[:count]] = index
            logger.info(
                "Teaching %s the cue %r", self._fit.class_names[index], self._data.concepts[cue]
            )
            summary = self._summary_with(*self._retrained(labels))
            named.append([summary[index, cue] > 0, cue in _leading(self.description)[index]])
        ours, theirs = np.mean(named, axis=0) if named else (0, 0)
        return float(ours), float(theirs)

    def within_classes(self, weight: np.ndarray) -> float:
        """Correlates the weighted concept scores with the logit, within each predicted class.

        This shows how well `weight` tells which of a class's own photos get the higher logit.
        """
        split = self._data.test or self._data.train
        features = split.features(np.array(spread(range(len(split)), _MAX_IMAGES)))
        deviations = self._data.deviations(features)
        predicted = deviations.argmax(axis=1)
        weighted_sums = np.sum(
            np.asarray(self._fit.cbm.concepts(features)) * weight[predicted], axis=1
        )
        pairs = np.stack([weighted_sums, deviations.max(axis=1)], axis=1).astype(np.float64)
        for index in np.unique(predicted):
            centred = pairs[predicted == index] - pairs[predicted == index].mean(axis=0)
            pairs[predicted == index] = centred / np.maximum(centred.std(axis=0), 1e-12)
        return float(pairs.prod(axis=1).mean())


def run_controls(data: FitData, refit: Refit) -> Results:
    """Runs the controls on a fit's summary and on the baseline description, and tabulates them.

    `refit` fits the same photos and bank, with whatever head the data has.
    """
    controls = _Controls(data, refit(data), refit)
    summary, description = controls.summary, controls.description
    described = np.zeros_like(description)
    for row, concepts in zip(described, _leading(description), strict=True):
        row[list(concepts)] = 1
    results = {
        "Leading concepts kept with a random head": (
            _leading_overlap(summary, controls.with_random_head()),
            1.0,
        ),
        "Taught cues that are named": controls.cues_found(),
        "Correlation with the logit within a class": tuple(
            map(controls.within_classes, (summary, described))
        ),
        "Leading concepts shared with the description": (
            _leading_overlap(summary, description),
            1.0,
        ),
    }
    rows = [
        {"Control": name, "Summary": ours, "Description of the photos": theirs}
        for name, (ours, theirs) in results.items()
    ]
    note = (
        f"The description is each class's {_TOP} highest mean targets. To teach a cue, the photos "
        "that show another class's concept most are relabelled and the head is retrained; the "
        "photos, their folders and the bank stay the same."
    )
    return Results("Controls", [ResultTable("controls", "Model or photos?", rows, note)], [])
