"""Reads a few labelled photos from where a model fails, and refits its last layer with them.

This is deep feature reweighting (Kirichenko et al., 2023): the features mostly hold the subject
as well as the shortcut, and a few photos that part the two teach the last layer which is which.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assume
from bridge.protocols import Head
from coe_jax.audit import refit

from ...inputs.classes import UNLABELLED
from ...inputs.folders import Photo, list_photos, paths_of
from ...inputs.labels import PhotoLabel, with_plain_numbers
from ...language.template import listed
from .audited import AuditedSet
from .errors import originals_among

FOLDS = 5
_NAMED = 5  # classes, in a warning


class NewPhotos(NamedTuple):
    """The user's examples for a repair."""

    features: np.ndarray
    labels: np.ndarray
    folds: np.ndarray  # for cross-validation; copies share one
    copied: set[int]  # the audited rows that are copies of them, and so cannot test the repair


def _labels(photos: Sequence[Photo], audited: AuditedSet, source: str) -> np.ndarray:
    """Reads each example's class: what its label means among the audited photos, or else names."""
    classifier, dataset = audited.models.classifier, audited.dataset
    known = dict(zip(map(PhotoLabel.of, dataset.photos), dataset.labels.tolist(), strict=True))
    labels = []
    for photo in with_plain_numbers(photos, len(classifier.aliases), classifier.account.label_row):
        if (label := PhotoLabel.of(photo)) is None:
            raise ValueError(
                f"The example {photo.name} has no label. Put each photo of {source} in a folder "
                "that is named after its class, or give a table of paths and labels."
            )
        named = dataset.classes.by_name(label.name or "")
        labels.append(known.get(label, named[0] if len(named) == 1 else UNLABELLED))
        if labels[-1] == UNLABELLED:
            raise ValueError(
                f"The example {photo.name} is labelled {label}, which is none of the classes: "
                f"{', '.join(audited.class_names[:20])}."
            )
    return np.array(labels)


def _folds(labels: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Deals each class's examples into the folds in turn, with each copy in its original's."""
    distinct = np.unique(originals)
    folds = np.zeros(len(labels), int)
    folds[distinct[np.argsort(labels[distinct], kind="stable")]] = np.arange(len(distinct)) % FOLDS
    return folds[originals]


def read_new_photos(source: str, audited: AuditedSet) -> NewPhotos:
    """Runs the model on the examples in a folder or a table, all of which must have a label."""
    photos = list_photos(source)
    labels = _labels(photos, audited, source)
    rows, keys = audited.models.extract(paths_of(photos))
    if len(set(keys)) < FOLDS:
        raise ValueError(
            f"A repair needs {FOLDS} different examples or more, to check itself on them. "
            f"{source} has {len(set(keys))} that can be read."
        )
    labels, features = labels[rows], audited.models.features(keys)
    if lacking := [f'"{name}"' for k, name in enumerate(audited.class_names) if k not in labels]:
        more = [f"{len(lacking) - _NAMED} more"] * (len(lacking) > _NAMED)
        assume(
            f"No example is of {listed([*lacking[:_NAMED], *more])}. In the examples' "
            "surroundings, the repaired model may take those for the classes that have some."
        )
    originals = originals_among(audited, [*keys, *audited.keys])
    copied = np.flatnonzero(originals[len(keys) :] < len(keys))
    return NewPhotos(features, labels, _folds(labels, originals[: len(keys)]), set(copied.tolist()))


def _shares(labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Divides one half among the counted photos, so that each of their classes gets as much."""
    shares = counted / np.bincount(labels, counted)[labels].clip(1)
    return shares / (2 * shares.sum())


def refitted(audited: AuditedSet, rows: Sequence[int], new: NewPhotos, without: int = -1) -> Head:
    """Refits the last layer on some usual photos and the examples, which count as much together.

    Args:
        without: A fold of the examples to leave out.
    """
    usual = audited.assumed[list(rows)]
    shares = [_shares(usual, np.ones(len(usual))), _shares(new.labels, new.folds != without)]
    weight, bias = refit(
        *audited.head,
        np.concatenate([audited.features(rows), new.features]),
        np.concatenate([usual, new.labels]),
        np.concatenate(shares).astype(np.float32),
        audited.models.classifier.loaded.has_bias,
    )
    return np.asarray(weight), np.asarray(bias)
