"""Every wrong photo and what pushed it, labels that look wrong, and photos in both splits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.progress import batched, spread
from coe_jax.bottleneck.splits import copies_matter, find_originals

from ...inputs.classes import UNLABELLED
from ...thresholds import MOST, NEARLY_ALL
from .material import Material

_NEIGHBOURS = 7
_MAX_REFERENCE = 10_000


def confusion(material: Material) -> dict[str, Any] | None:
    """On the labelled test photos; without any, on the training photos."""
    labelled = material.labels != UNLABELLED
    on_test = bool((labelled & material.is_test).any())
    rows = labelled & (material.is_test == on_test)
    if not rows.any():
        return None
    counts = np.zeros((len(material.class_names),) * 2, int)
    np.add.at(counts, (material.labels[rows], material.predicted[rows]), 1)
    return {"split": "test" if on_test else "training", "counts": counts.tolist()}


def wrong_rows(material: Material) -> list[int]:
    return np.flatnonzero(material.assumed != material.predicted).tolist()


def group_errors(material: Material, pushers: Sequence[int | None]) -> list[dict[str, Any]]:
    """`pushers` has, for each of `wrong_rows`, the finding that pushed it. Large groups first."""
    groups = defaultdict(list)
    for row, finding in zip(wrong_rows(material), pushers, strict=True):
        groups[int(material.predicted[row]), finding].append(material.describe(row))
    ordered = sorted(groups.items(), key=lambda group: (group[0][1] is None, -len(group[1])))
    return [
        {"predicted": material.class_names[index], "finding": finding, "photos": photos}
        for (index, finding), photos in ordered
    ]


def doubtful_labels(material: Material) -> list[dict[str, Any]]:
    """Photos whose neighbours nearly all have one other label. A head can memorise; they cannot."""
    labelled = np.flatnonzero(material.labels != UNLABELLED)
    if len(labelled) <= 2 * _NEIGHBOURS:
        return []
    reference = np.array(spread(labelled.tolist(), _MAX_REFERENCE))
    known = material.features(reference)
    centre = known.mean(axis=0)
    known = (known - centre) / np.maximum(np.linalg.norm(known - centre, axis=1), 1e-30)[:, None]
    parts = []
    for rows in batched(labelled.tolist(), 1024):
        likeness = (material.features(rows) - centre) @ known.T
        likeness[np.equal.outer(rows, reference)] = -np.inf
        parts.append(np.argpartition(-likeness, _NEIGHBOURS, axis=1)[:, :_NEIGHBOURS])
    votes, labels = material.labels[reference][np.concatenate(parts)], material.labels[labelled]
    loyal = np.mean(votes == labels[:, None], axis=1)
    cohesive = {label for label in np.unique(labels) if np.median(loyal[labels == label]) >= MOST}
    doubtful = []
    for row, label, own in zip(labelled.tolist(), labels, votes, strict=True):
        counts = np.bincount(own)
        if (
            counts.argmax() != label
            and counts.max() >= NEARLY_ALL * _NEIGHBOURS
            and label in cohesive
        ):
            doubtful.append(
                {**material.describe(row), "looks_like": material.class_names[counts.argmax()]}
            )
    return doubtful


def can_find_near_copies(material: Material) -> bool:
    return copies_matter(len(material.keys), material.head[0].shape[1])


def shared_photos(material: Material) -> list[dict[str, Any]]:
    """Test photos that are copies or near-copies of training photos."""
    firsts: dict[str, int] = {}
    originals = np.array([firsts.setdefault(key, row) for row, key in enumerate(material.keys)])
    if material.is_test.any() and can_find_near_copies(material):
        originals = find_originals(material.features(range(len(originals))))[originals]
    leaked = np.flatnonzero(material.is_test & ~material.is_test[originals]).tolist()
    return [
        {"test": material.describe(row), "training": material.describe(int(originals[row]))}
        for row in leaked
    ]
