"""Finds wrong answers and their causes, labels that look wrong, and photos in two splits."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import copies_matter, find_originals

from ...cues.cue import SUBJECT
from ...cues.harness import ask, margins, mattered, removals
from ...inputs.classes import UNLABELLED
from .audited import AuditedSet
from .findings import Case

_NEIGHBOURS = 7
_OUTVOTING = 6  # neighbours that must share another label
_COHESIVE = 0.6  # the share of its own class among a typical photo's neighbours, for votes to count
_MAX_REFERENCE = 10_000


def confusion(audited: AuditedSet) -> dict[str, Any] | None:
    """Counts the confusion matrix, with a row for each label; `None` without labels.

    It is of the labelled test photos or, without any, of the training photos.
    """
    labelled = audited.labels != UNLABELLED
    on_test = bool((labelled & audited.is_test).any())
    rows = labelled & (audited.is_test == on_test)
    if not rows.any():
        return None
    counts = np.zeros((len(audited.class_names),) * 2, int)
    np.add.at(counts, (audited.labels[rows], audited.predicted[rows]), 1)
    return {"split": "test" if on_test else "training", "counts": counts.tolist()}


def _cause(audited: AuditedSet, row: int, cases: Sequence[Case]) -> int | None:
    """Finds the position of the first finding that explains a wrong answer, if any does.

    The finding must be a suspect, or a cue other than the subject that the model relies on. It must
    be in the photo, and its removal must matter. A suspect that cannot be removed counts too.
    """
    key, index, photos = audited.keys[row], int(audited.predicted[row]), audited.photos
    for position, (of_class, cue, finding) in enumerate(cases):
        is_a_cause = finding.suspect or (finding.followed and finding.kind != SUBJECT)
        if of_class != index or not is_a_cause or not cue.is_in(photos, key):
            continue
        if asked := ask(photos, removals(cue, photos, [key])):
            if mattered(*margins(asked[0].features, audited.head, index)):
                return position
        elif finding.suspect:  # what processing took away cannot be put back
            return position
    return None


def group_errors(audited: AuditedSet, cases: Sequence[Case]) -> list[dict[str, Any]]:
    """Groups the wrong photos by their prediction and the finding behind it, large groups first."""
    groups, wrong = defaultdict(list), np.flatnonzero(audited.assumed != audited.predicted).tolist()
    with audited.photos.working("Errors", len(wrong)) as bar:
        for row in wrong:
            cause = _cause(audited, row, cases)
            groups[int(audited.predicted[row]), cause].append(audited.describe(row))
            bar.update()
    ordered = sorted(groups.items(), key=lambda group: (group[0][1] is None, -len(group[1])))
    return [
        {"predicted": audited.class_names[index], "finding": finding, "photos": photos}
        for (index, finding), photos in ordered
    ]


def doubtful_labels(audited: AuditedSet) -> list[dict[str, Any]]:
    """Lists the photos whose nearest neighbours in the features nearly all have one other label.

    A head can memorise a wrong label, but the neighbours cannot.
    """
    labelled = np.flatnonzero(audited.labels != UNLABELLED)
    if len(labelled) <= 2 * _NEIGHBOURS:
        return []
    from sklearn.neighbors import NearestNeighbors

    reference = np.array(spread(labelled.tolist(), _MAX_REFERENCE))
    known = audited.features(reference)
    centre = known.mean(axis=0)
    search = NearestNeighbors(n_neighbors=_NEIGHBOURS + 1, metric="cosine").fit(known - centre)
    nearest = reference[search.kneighbors(audited.features(labelled) - centre)[1]]
    others = [near[near != row][:_NEIGHBOURS] for row, near in zip(labelled, nearest, strict=True)]
    votes, labels = audited.labels[np.array(others)], audited.labels[labelled]
    agreement = np.mean(votes == labels[:, None], axis=1)
    cohesive = {
        label for label in np.unique(labels) if np.median(agreement[labels == label]) >= _COHESIVE
    }
    doubtful = []
    for row, label, photo_votes in zip(labelled.tolist(), labels, votes, strict=True):
        counts = np.bincount(photo_votes)
        if counts.argmax() != label and counts.max() >= _OUTVOTING and label in cohesive:
            doubtful.append(
                {**audited.describe(row), "looks_like": audited.class_names[counts.argmax()]}
            )
    return doubtful


def can_find_near_copies(audited: AuditedSet) -> bool:
    """Says whether the photos are few enough to be searched for near-copies."""
    return copies_matter(len(audited.keys), audited.head[0].shape[1])


def shared_photos(audited: AuditedSet) -> list[dict[str, Any]]:
    """Lists the test photos that are copies or near-copies of photos in another split."""
    firsts: dict[str, int] = {}
    originals = np.array([firsts.setdefault(key, row) for row, key in enumerate(audited.keys)])
    if audited.is_test.any() and can_find_near_copies(audited):
        originals = find_originals(audited.features(range(len(originals))))[originals]
    splits = np.array([photo.split or "" for photo in audited.dataset.photos])
    is_elsewhere = ~audited.is_test[originals] | (splits != splits[originals])
    leaked = np.flatnonzero(audited.is_test & is_elsewhere).tolist()
    return [
        {"test": audited.describe(row), "training": audited.describe(int(originals[row]))}
        for row in leaked
    ]
