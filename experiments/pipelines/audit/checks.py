"""A repaired last layer beside the old one, on photos that the repair did not use."""

from typing import Any

import numpy as np

from bridge.progress import spread

from ...cues.trial import Head, class_scores, margins
from ...inputs.classes import UNLABELLED
from .influences import Influence
from .material import Material

_MOST_TRIED, _MOST_SPREAD = 96, 200  # photos


def whole_head(material: Material, head: Head) -> Head:
    """The model's own head, with the audited classes' rows replaced."""
    weight, bias = (part.copy() for part in material.classifier.head)
    rows = material.outputs if len(weight) > 1 else [0]
    weight[rows], bias[rows] = head
    return weight, bias


def _right(material: Material, features: np.ndarray, truth: np.ndarray, head: Head) -> np.ndarray:
    """Among all of the model's classes, as the checkpoint will answer."""
    answers = class_scores(features, whole_head(material, head)).argmax(axis=-1)
    return answers == np.array(material.outputs)[truth]


def _accuracy(material: Material, rows: np.ndarray, head: Head) -> list[dict[str, Any]]:
    truth, features = material.assumed[rows], material.features(rows)
    before, after = (_right(material, features, truth, own) for own in (material.head, head))
    classes = []
    for position, name in enumerate(material.class_names):
        own = truth == position
        counts = {"photos": own.sum(), "before": before[own].sum(), "after": after[own].sum()}
        classes.append({"name": name, **{key: int(value) for key, value in counts.items()}})
    return classes


def _evenly(
    material: Material, influence: Influence, rows: list[int], head: Head
) -> dict[str, int]:
    features, truth = influence.evenly(rows), material.assumed[rows]
    before, after = (_right(material, features, truth, own) for own in (material.head, head))
    return {"photos": before.size, "before": int(before.sum()), "after": int(after.sum())}


def _flips(
    material: Material, influence: Influence, rows: list[int], head: Head, index: int
) -> dict[str, Any]:
    flips, lifts, tried = [0, 0], [0.0, 0.0], 0
    if len(rows) >= 2 and len(pairs := influence.trial(rows)):
        tried = len(pairs)
        for when, own in enumerate((material.head, head)):
            cued, control = margins(pairs, own, index).T
            flips[when] = int(np.sum((cued > 0) & (control <= 0)))
            lifts[when] = float(np.mean(class_scores(pairs, own)[..., index] @ [1, -1]))
    return {
        "tried": tried,
        "flipped_before": flips[0],
        "flipped_after": flips[1],
        "effect_remaining": lifts[1] / lifts[0] if lifts[0] > 1e-6 else None,
    }


def measure(
    material: Material, influence: Influence, unused: list[int], head: Head, index: int
) -> dict[str, Any]:
    """The fields of a `Repair` that are measured."""
    labelled = [row for row in unused if material.labels[row] != UNLABELLED]
    scored = labelled or unused
    others = [r for r in unused if index not in (material.assumed[r], material.predicted[r])]
    return {
        "class_name": material.class_names[index],
        "labelled": bool(labelled),
        "classes": _accuracy(material, np.array(scored), head),
        "evenly": _evenly(material, influence, spread(scored, _MOST_SPREAD), head),
        **_flips(material, influence, spread(others, _MOST_TRIED), head, index),
    }
