"""Holds a data set's photos, labels and splits, which are resolved once for every pipeline."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bridge.progress import logger, spread
from coe_jax.bottleneck import EXCLUSIVE

from .classes import UNLABELLED, ClassChoice, Classes, positions_among
from .folders import Photo, paths_of, shard_of
from .labels import Reading


@dataclasses.dataclass(frozen=True)
class PhotoSet:
    """A data set's photos, each with its label and its split. The training photos come first."""

    source: str  # the folder or table that was given
    photos: list[Photo]
    is_test: np.ndarray
    classes: Classes
    outputs: list[int]  # each class's output in the whole model
    labels: np.ndarray  # positions among `classes`, or UNLABELLED
    test_source: str | None = None  # if the test photos were given separately
    output_kind: str = EXCLUSIVE
    truths: np.ndarray | None = None  # (photos, all outputs), in place of labels for other kinds

    @classmethod
    def labelled(
        cls,
        source: str,
        train: list[Photo],
        test: list[Photo],
        reading: Reading,
        test_source: str | None = None,
    ) -> "PhotoSet":
        """Builds a set whose photos are labelled by `reading`, among all of a model's classes."""
        photos = train + test
        is_test = np.arange(len(photos)) >= len(train)
        classes, labels = reading.classes, reading.labels(photos)
        return cls(source, photos, is_test, classes, [*range(len(classes))], labels, test_source)

    @classmethod
    def to_explain(
        cls, source: str, photos: list[Photo], classes: Classes, labels: np.ndarray
    ) -> "PhotoSet":
        """Builds a set of photos to explain, which all count as test photos."""
        return cls(
            source, photos, np.ones(len(photos), bool), classes, [*range(len(classes))], labels
        )

    def __len__(self) -> int:
        return len(self.photos)

    @property
    def paths(self) -> list[Path]:
        return paths_of(self.photos)

    def take(self, rows: Sequence[int] | np.ndarray) -> "PhotoSet":
        """Returns a set of only the photos at these positions."""
        rows = np.asarray(rows, int)
        photos = [self.photos[row] for row in rows]
        truths = None if self.truths is None else self.truths[rows]
        return dataclasses.replace(
            self, photos=photos, is_test=self.is_test[rows], labels=self.labels[rows], truths=truths
        )

    @property
    def train(self) -> "PhotoSet":
        return self.take(np.flatnonzero(~self.is_test))

    @property
    def test(self) -> "PhotoSet":
        return self.take(np.flatnonzero(self.is_test))

    def sample(self, limit: int | None) -> "PhotoSet":
        """Returns at most `limit` of the photos, evenly spaced."""
        return self.take(spread(range(len(self)), limit))

    def shard(self, index: int, count: int) -> "PhotoSet":
        """Returns shard `index` of `count`, which has every `count`th photo."""
        return self.take(shard_of(range(len(self)), index, count))

    def own_classes(self) -> list[int] | None:
        """Returns the classes that occur among the labels, if the model has more than those.

        Returns `None` if a training photo has no label, or if fewer than two classes occur.
        """
        seen = sorted(set(self.labels.tolist()) - {UNLABELLED})
        if UNLABELLED in self.train.labels or not 1 < len(seen) < len(self.classes):
            return None
        total = len(self.classes)
        logger.info("Explaining the folders' %d classes, of the model's %d.", len(seen), total)
        return seen

    def among(self, wanted: ClassChoice | None, logits: int) -> "PhotoSet":
        """Restricts the set to the wanted classes. Photos of other classes lose their labels.

        `logits` is how many logits the model has.
        """
        classes, outputs = self.classes.chosen(wanted, logits, self.output_kind == EXCLUSIVE)
        labels = positions_among(outputs, self.labels.tolist())
        return dataclasses.replace(self, classes=classes, outputs=outputs, labels=labels)
