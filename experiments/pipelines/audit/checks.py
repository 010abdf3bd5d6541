"""Compares a repaired last layer with the old one, on photos that the repair did not use."""

from typing import Any

import numpy as np

from bridge.progress import spread
from bridge.protocols import Head
from coe_jax.bottleneck import class_scores

from ...cues.harness import flips, margins
from ...inputs.classes import UNLABELLED
from .audited import AuditedSet
from .influences import Influence

_MOST_TRIED, _MOST_SPREAD = 96, 200  # photos


def whole_head(audited: AuditedSet, head: Head) -> Head:
    """Returns the model's own head, with the audited classes' rows replaced by `head`."""
    weight, bias = (part.copy() for part in audited.models.classifier.head)
    rows = audited.outputs if len(weight) > 1 else [0]
    weight[rows], bias[rows] = head
    return weight, bias


def right(audited: AuditedSet, features: np.ndarray, truth: np.ndarray, head: Head) -> np.ndarray:
    """Marks the photos that a head gets right.

    It answers among all of the model's classes, as the checkpoint will.
    """
    answers = class_scores(features, whole_head(audited, head)).argmax(axis=-1)
    return answers == np.array(audited.outputs)[truth]


def _accuracy(audited: AuditedSet, rows: np.ndarray, head: Head) -> list[dict[str, Any]]:
    """Counts, for each class, its photos and the right answers before and after the repair."""
    truth, features = audited.assumed[rows], audited.features(rows)
    before, after = (right(audited, features, truth, layer) for layer in (audited.head, head))
    classes = []
    for position, name in enumerate(audited.class_names):
        in_class = truth == position
        counts = {
            "photos": in_class.sum(),
            "before": before[in_class].sum(),
            "after": after[in_class].sum(),
        }
        classes.append({"name": name, **{key: int(value) for key, value in counts.items()}})
    return classes


def _evenly(
    audited: AuditedSet, influence: Influence, rows: list[int], head: Head
) -> dict[str, int]:
    """Counts the right answers before and after the repair, with the cue in all classes alike."""
    features, truth = influence.evenly(rows), audited.assumed[rows]
    before, after = (right(audited, features, truth, layer) for layer in (audited.head, head))
    return {"photos": before.size, "before": int(before.sum()), "after": int(after.sum())}


def _flips(
    audited: AuditedSet, influence: Influence, rows: list[int], head: Head, index: int
) -> dict[str, Any]:
    """Measures the flips and the lift that an insertion causes, before and after the repair."""
    counts, lifts, tried = [0, 0], [0.0, 0.0], 0
    if len(rows) >= 2 and len(features := influence.trial(rows)):
        tried = len(features)
        for when, layer in enumerate((audited.head, head)):
            counts[when] = int(flips(margins(features, layer, index)).sum())
            lifts[when] = float(np.mean(class_scores(features, layer)[..., index] @ [0, 1, -1]))
    return {
        "tried": tried,
        "flipped_before": counts[0],
        "flipped_after": counts[1],
        "effect_remaining": lifts[1] / lifts[0] if lifts[0] > 1e-6 else None,
    }


def measure(
    audited: AuditedSet,
    influence: Influence | None,
    unused: list[int],
    head: Head,
    index: int | None,
) -> dict[str, Any]:
    """Measures a repaired head on the `unused` rows, and returns those fields of a `Repair`.

    Without an influence and its class, there is only accuracy to measure.
    """
    labelled = [row for row in unused if audited.labels[row] != UNLABELLED]
    if not (scored := labelled or unused):
        raise ValueError("No photos are left to check the repair on. Give more test photos.")
    accuracy = {"labelled": bool(labelled), "classes": _accuracy(audited, np.array(scored), head)}
    if influence is None or index is None:
        untried = {"tried": 0, "flipped_before": 0, "flipped_after": 0, "effect_remaining": None}
        return accuracy | untried | {"class_name": None, "evenly": None}
    others = [r for r in unused if index not in (audited.assumed[r], audited.predicted[r])]
    return {
        **accuracy,
        "class_name": audited.class_names[index],
        "evenly": _evenly(audited, influence, spread(scored, _MOST_SPREAD), head),
        **_flips(audited, influence, spread(others, _MOST_TRIED), head, index),
    }
