"""Samples the photos that a work folder knows, for an explained photo to be compared with."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bridge.assumptions import noting
from bridge.progress import spread
from coe_jax.audit import COMPARED

from ...inputs.classes import UNLABELLED
from ...inputs.dataset import PhotoSet
from ...language.local.competence import sure_answers
from ...workdir.cached import CachedModels

_PER_CLASS = 64
_OVER_ALL_CLASSES = 256


class KnownPhoto(NamedTuple):
    """A photo of the work folder's data set: its key in the cache, its name and its class."""

    key: str
    name: str
    label: int


class ClassSample(NamedTuple):
    """Some photos of one class, and some of the other classes."""

    members: list[KnownPhoto]
    controls: list[KnownPhoto]


class KnownPhotos:
    """Cached samples of a data set. Without labels, classes go by the model's sure answers.

    Args:
        listed: Lists the data set. It is called only for a sample that is not cached.
        key: Changes whenever the photos, their labels or the model would.
        kind: What the photos are to a reader, such as "training photos".
    """

    def __init__(self, models: CachedModels, listed: Callable[[], PhotoSet], key: str, kind: str):
        self._models, self._listed = models, functools.cache(listed)
        self.key, self.kind = key, kind
        self.overall = models.cache.memoised(self._overall, "samples", key)
        self.of_class = models.cache.memoised(self._of_class, "samples", key)

    def _read(self, photos: PhotoSet) -> list[KnownPhoto]:
        """Returns the readable ones of some photos. The receipt has named the others already."""
        with noting():
            rows, keys = self._models.extract(photos.paths)
        if not keys:
            return []
        photos, answers = photos.take(rows), sure_answers(self._models.logits(keys))
        labels = np.where(photos.labels == UNLABELLED, answers, photos.labels).tolist()
        return [*map(KnownPhoto, keys, [photo.name for photo in photos.photos], labels)]

    def _overall(self) -> list[KnownPhoto]:
        """Samples the whole data set."""
        return self._read(self._listed().sample(_OVER_ALL_CLASSES))

    def _of_class(self, index: int) -> ClassSample:
        """Samples the photos of one class, and those of the others."""
        dataset = self._listed()
        if (dataset.labels == UNLABELLED).all():
            members = [photo for photo in self.overall() if photo.label == index]
            controls = [photo for photo in self.overall() if photo.label not in (index, UNLABELLED)]
            return ClassSample(spread(members, _PER_CLASS), spread(controls, COMPARED))
        in_class = dataset.take(np.flatnonzero(dataset.labels == index))
        outside = dataset.take(np.flatnonzero(~np.isin(dataset.labels, (index, UNLABELLED))))
        if not len(in_class):
            return ClassSample([], [])
        return ClassSample(
            self._read(in_class.sample(_PER_CLASS)), self._read(outside.sample(COMPARED))
        )
