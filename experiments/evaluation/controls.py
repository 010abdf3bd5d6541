"""Whether a short explanation is about the model, and not just about its photos."""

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
    """Each class's first few concepts with a positive weight."""
    order = np.argsort(-weight, axis=1, kind="stable")[:, :_TOP]
    return [{m for m in top if row[m] > 0} for top, row in zip(order, weight, strict=True)]


def _kept(before: np.ndarray, after: np.ndarray) -> float:
    pairs = list(zip(_leading(before), _leading(after), strict=True))
    return sum(len(a & b) for a, b in pairs) / max(sum(len(a) for a, _ in pairs), 1)


class _Controls:
    """The baseline describes each labelled class by its photos' mean targets, and sees no head."""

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
        head = weight.astype(np.float32), bias.astype(np.float32)
        return np.asarray(self._refit(dataclasses.replace(self._data, head=head)).summary.weight)

    def with_random_head(self) -> np.ndarray:
        shape = self._data.head[0].shape
        weight = np.random.default_rng(0).normal(size=shape) * self._data.head[0].std()
        return self._summary_with(weight, -weight @ self._features.mean(axis=0))

    def _retrained(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear head from scratch, trained on standardised features."""
        mean, spread = self._features.mean(axis=0), self._features.std(axis=0)
        spread = np.maximum(spread, 0.1 * spread.mean())
        start = training.mlp_start(len(mean), 0, len(self._data.classes))
        examples = (self._features - mean) / spread, labels
        head = training.train(training.mlp, start, *examples, _SCHEDULE)
        weight, bias = np.asarray(head["head"]), np.asarray(head["head_bias"])
        return weight / spread, bias - weight @ (mean / spread)

    def cues_found(self) -> tuple[float, float]:
        """The share of taught cues that the summary names, and that the description does."""
        random, found = np.random.default_rng(0), []
        classes = random.permutation(np.unique(self._predicted))[:_CUES]
        for index in classes:
            # The cue is another class's reason, so that it is reliable and to be seen somewhere.
            others = (self.summary > 0).any(axis=0) & (self.description[index] < 0)
            if not others.any():
                continue
            cue = random.choice(np.flatnonzero(others))
            own_count = np.sum(self._predicted == index)
            count = max(own_count // 2, 2)
            labels = self._predicted.copy()
            labels[np.argsort(-self._targets[:, cue])[:count]] = index
            logger.info(
                "Teaching %s the cue %r", self._fit.class_names[index], self._data.concepts[cue]
            )
            summary = self._summary_with(*self._retrained(labels))
            found.append([summary[index, cue] > 0, cue in _leading(self.description)[index]])
        ours, theirs = np.mean(found, axis=0) if found else (0, 0)
        return float(ours), float(theirs)

    def within_classes(self, weight: np.ndarray) -> float:
        """How well these weights tell which of a class's own photos get the higher logit."""
        split = self._data.test or self._data.train
        features = split.features(np.array(spread(range(len(split)), _MAX_IMAGES)))
        deviations = self._data.deviations(features)
        predicted = deviations.argmax(axis=1)
        told = np.sum(np.asarray(self._fit.cbm.concepts(features)) * weight[predicted], axis=1)
        pairs = np.stack([told, deviations.max(axis=1)], axis=1).astype(np.float64)
        for index in np.unique(predicted):
            own = pairs[predicted == index] - pairs[predicted == index].mean(axis=0)
            pairs[predicted == index] = own / np.maximum(own.std(axis=0), 1e-12)
        return float(pairs.prod(axis=1).mean())


def run_controls(data: FitData, refit: Refit) -> Results:
    """`refit` fits the same photos and bank, with whatever head the data has."""
    controls = _Controls(data, refit(data), refit)
    summary, description = controls.summary, controls.description
    described = np.zeros_like(description)
    for row, concepts in zip(described, _leading(description), strict=True):
        row[list(concepts)] = 1
    results = {
        "Leading concepts kept with a random head": (
            _kept(summary, controls.with_random_head()),
            1.0,
        ),
        "Taught cues that are named": controls.cues_found(),
        "Correlation with the logit within a class": tuple(
            map(controls.within_classes, (summary, described))
        ),
        "Leading concepts shared with the description": (_kept(summary, description), 1.0),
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
