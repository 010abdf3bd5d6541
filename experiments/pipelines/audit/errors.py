"""Finds wrong answers and their causes, labels that look wrong, and photos in two splits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import copies_matter, find_originals

from ...cues.cue import SUBJECT
from ...cues.harness import ask, margins, mattered, removals
from ...inputs.classes import UNLABELLED
from ...workdir.hashing import digest
from .audited import AuditedSet
from .findings import Case
from .witness import Witness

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


class _InPhoto(NamedTuple):
    """Whether a photo has a cue, and whether taking it out matters; `None` if it cannot be."""

    present: bool
    mattered: bool | None = None


class Causes:
    """Looks in single photos for the findings that could explain an answer. Results are cached.

    Those are the suspects, what the model relies on, and what a word has located; but not a
    class's subject. The named ones are looked for first.
    """

    def __init__(self, audited: AuditedSet, cases: Sequence[Case]):
        self._audited = audited
        self._cases = [
            (position, case)
            for position, case in enumerate(cases)
            if case.finding.suspect
            or (case.finding.kind != SUBJECT and (case.finding.followed or case.finding.is_named))
        ]
        self._cases.sort(key=lambda pair: not (pair[1].finding.suspect or pair[1].finding.is_named))
        self._cues = {digest(case.finding.edit): case.cue for _, case in self._cases}
        self._names = {position: digest(case.finding.edit) for position, case in self._cases}
        models = audited.models
        settings = models.classifier.fingerprint, models.encoder.fingerprint, audited.outputs
        self._in_photo = models.cache.memoised(self._look, "trials", "errors", *settings)

    def _look(self, cue_name: str, index: int, key: str) -> _InPhoto:
        """Looks for a cue of a class in a photo, and asks the model without it."""
        cue, photos = self._cues[cue_name], self._audited.photos
        if not cue.is_in(photos, key):
            return _InPhoto(present=False)
        if not (asked := ask(photos, removals(cue, photos, [key]))):
            return _InPhoto(present=True)
        return _InPhoto(
            True, bool(mattered(*margins(asked[0].features, self._audited.head, index)))
        )

    def _looks(self, key: str, index: int) -> Iterator[tuple[int, Case, _InPhoto]]:
        """Yields each of a class's findings, with its position and what a photo shows of it."""
        for position, case in self._cases:
            if case.of_class == index:
                yield position, case, self._in_photo(self._names[position], index, key)

    def of_answer(self, key: str, index: int) -> int | None:
        """Finds the position of the first finding whose removal matters to a photo's answer.

        A suspect that cannot be removed, as processing cannot, only has to be in the photo.
        """
        for position, case, (present, matters) in self._looks(key, index):
            if matters or (present and matters is None and case.finding.suspect):
                return position
        return None

    def has_a_cue_of(self, key: str, index: int) -> bool:
        """Says whether a photo has something beside the subject that a class relies on."""
        return any(
            in_photo.present and (case.finding.followed or case.finding.unsettled)
            for _, case, in_photo in self._looks(key, index)
        )


def group_errors(audited: AuditedSet, causes: Causes) -> list[dict[str, Any]]:
    """Groups the wrong photos by their prediction and the finding behind it, large groups first."""
    groups, wrong = defaultdict(list), np.flatnonzero(audited.assumed != audited.predicted).tolist()
    with audited.photos.working("Errors", len(wrong)) as bar:
        for row in wrong:
            index = int(audited.predicted[row])
            groups[index, causes.of_answer(audited.keys[row], index)].append(audited.describe(row))
            bar.update()
    ordered = sorted(groups.items(), key=lambda group: (group[0][1] is None, -len(group[1])))
    return [
        {"predicted": audited.class_names[index], "finding": finding, "photos": photos}
        for (index, finding), photos in ordered
    ]


def _outvoted(audited: AuditedSet) -> list[tuple[int, int]]:
    """Lists the rows whose nearest neighbours nearly all have one other label, with that label.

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
    outvoted = []
    for row, label, photo_votes in zip(labelled.tolist(), labels, votes, strict=True):
        counts = np.bincount(photo_votes)
        if counts.argmax() != label and counts.max() >= _OUTVOTING and label in cohesive:
            outvoted.append((row, int(counts.argmax())))
    return outvoted


def outvoted_photos(
    audited: AuditedSet, causes: Causes, witness: Witness | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Sorts the photos that look like another class into doubtful labels and counter-examples.

    The neighbours are found in the model's own features, so they share its shortcuts. A photo is
    a counter-example if it has a cue of that class, or if the witness does not see that class.
    """
    doubtful, unusual = list[dict[str, Any]](), list[dict[str, Any]]()
    for row, other in _outvoted(audited):
        key = audited.keys[row]
        is_unusual = (witness and witness.sees(key) != other) or causes.has_a_cue_of(key, other)
        entry = {**audited.describe(row), "looks_like": audited.class_names[other]}
        (unusual if is_unusual else doubtful).append(entry)
    return doubtful, unusual


def can_find_near_copies(audited: AuditedSet) -> bool:
    """Says whether the photos are few enough to be searched for near-copies."""
    return copies_matter(len(audited.keys), audited.head[0].shape[1])


def originals_among(audited: AuditedSet, keys: Sequence[str]) -> np.ndarray:
    """Gives each photo the position of its first copy, or near-copy if those can be found."""
    firsts: dict[str, int] = {}
    originals = np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])
    if can_find_near_copies(audited):
        return find_originals(audited.models.features(keys))[originals]
    return originals


def shared_photos(audited: AuditedSet) -> list[dict[str, Any]]:
    """Lists the test photos that are copies or near-copies of photos in another split."""
    if not audited.is_test.any():
        return []
    originals = originals_among(audited, audited.keys)
    splits = np.array([photo.split or "" for photo in audited.dataset.photos])
    is_elsewhere = ~audited.is_test[originals] | (splits != splits[originals])
    leaked = np.flatnonzero(audited.is_test & is_elsewhere).tolist()
    return [
        {"test": audited.describe(row), "training": audited.describe(int(originals[row]))}
        for row in leaked
    ]
