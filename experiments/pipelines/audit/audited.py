"""Holds the photos of an audit or a repair, and the model's answers on them."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bridge.progress import batched, spread
from coe_jax.bottleneck import probabilities

from ...cues.cue import Cue
from ...cues.evidence import ClassEvidence
from ...cues.harness import margins
from ...cues.photos import Photos
from ...cues.trial import Trial
from ...inputs.classes import UNLABELLED
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo
from ...inputs.manifests import is_table
from ...inputs.subjects import Boxes, Outline, check_scale
from ...workdir.cached import CachedModels
from ..concepts.data import check_enough_images

_ROWS_AT_ONCE = 4096
_MOST_SURVEYED = 1000  # photos, beside those in which cues are looked for
_USUAL = 256  # photos that give a typical margin
_FEWEST_SEARCHED, _MOST_SEARCHED, _CONTROLS = 16, 32, 32  # photos


class AuditedSet:
    """A data set's readable photos, with the model's answers. A class is given by its index.

    `outlines` are those of the subjects, for each photo of the data set.
    """

    def __init__(
        self, dataset: PhotoSet, models: CachedModels, outlines: Sequence[Outline | None] = ()
    ):
        self.listed, self.keys = models.extract(dataset.paths, with_cells=True)
        check_enough_images(len(self.keys))
        self.models, self.dataset = models, dataset.take(self.listed)
        self.labels, self.is_test = self.dataset.labels, self.dataset.is_test
        self.class_names, self.outputs = dataset.classes.names, dataset.outputs
        self.head = models.classifier.head_of(dataset.outputs)
        self.names = [*map(self._name, self.dataset.photos, self.is_test)]
        # By class, how many of its photos could not be read.
        self.unreadable = Counter(np.delete(dataset.labels, self.listed).tolist())
        self._outlines = {
            key: outline
            for row, key in zip(self.listed, self.keys, strict=True)
            if outlines and (outline := outlines[row])
        }
        boxes = {key: drawn for key, drawn in self._outlines.items() if isinstance(drawn, Boxes)}
        check_scale(boxes, lambda key: models.extractor.require(key).size, self.name_of)

    @functools.cached_property
    def photos(self) -> Photos:
        """Gives the photos in the form that cues are found and edited in."""
        evidence = ClassEvidence(self.models.cells, self.head, self.class_of)
        return Photos(self.models, self._outlines, evidence)

    def _name(self, photo: Photo, is_test: bool) -> str:
        """Names a photo by its path under the audited folder, or by its name in a table.

        A test photo that was given apart is named by its whole path.
        """
        root = self.dataset.source
        if is_table(root) and not (is_test and self.dataset.test_source):
            return photo.name
        inside = photo.path.is_relative_to(root)
        return (photo.path.relative_to(root) if inside else photo.path).as_posix()

    def features(self, rows: Iterable[int]) -> np.ndarray:
        return self.models.features([self.keys[row] for row in rows])

    @functools.cached_property
    def _predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """Computes each photo's predicted class, and the probability of that class."""
        predicted, chances = [], []
        for rows in batched(range(len(self.keys)), _ROWS_AT_ONCE):
            batch = probabilities(self.features(rows) @ self.head[0].T + self.head[1])
            predicted.append(batch.argmax(axis=1))
            chances.append(batch.max(axis=1))
        return np.concatenate(predicted), np.concatenate(chances)

    @property
    def predicted(self) -> np.ndarray:
        return self._predictions[0]

    @property
    def confidence(self) -> np.ndarray:
        return self._predictions[1]

    @functools.cached_property
    def assumed(self) -> np.ndarray:
        """Gives each photo's label, or its prediction if it has no label."""
        return np.where(self.labels == UNLABELLED, self.predicted, self.labels)

    def members(self, index: int) -> np.ndarray:
        """Lists the rows that the model rightly gives to a class, as far as labels tell."""
        return np.flatnonzero((self.predicted == index) & (self.assumed == index))

    @functools.cached_property
    def name_of(self) -> dict[str, str]:
        """Maps each key to the name of the first photo that has it."""
        return dict(zip(self.keys[::-1], self.names[::-1], strict=True))

    @functools.cached_property
    def class_of(self) -> dict[str, int]:
        """Maps each key to its photo's `assumed` class."""
        return dict(zip(self.keys, self.assumed.tolist(), strict=True))

    @functools.cached_property
    def trained_on(self) -> set[str]:
        """Gives the keys of the photos that the model was trained on, as far as the splits tell."""
        return {key for key, is_test in zip(self.keys, self.is_test, strict=True) if not is_test}

    def _mixed(self, rows: np.ndarray, tests_first: bool) -> list[str]:
        """Lists the distinct keys of some rows, by split and then by digest.

        A retrained model then meets the same photos first.
        """
        ordered = sorted((self.is_test[row] != tests_first, self.keys[row]) for row in rows)
        return list(dict.fromkeys(key for _, key in ordered))

    def shuffled(self, index: int) -> list[str]:
        """Lists the `members`, the training photos first: a cue is found where it was learnt."""
        return self._mixed(self.members(index), tests_first=False)

    def outsiders(self, index: int) -> list[str]:
        """Lists photos of other classes, the test photos first: the model is less sure of those."""
        rows = np.flatnonzero((self.predicted != index) & (self.assumed != index))
        return self._mixed(rows, tests_first=True)

    @functools.cached_property
    def samples(self) -> list[list[str]]:
        """Lists, by class, the photos to look for cues in. Of many, some are kept for trials."""
        samples = []
        for members in map(self.shuffled, range(len(self.class_names))):
            count = np.clip(2 * len(members) // 3, _FEWEST_SEARCHED, _MOST_SEARCHED)
            samples.append(members[:count])
        return samples

    @functools.cached_property
    def surveyed(self) -> list[str]:
        """Lists the photos in which a thing is counted: all, or of very many, a spread of them."""
        sampled = [key for keys in self.samples for key in keys]
        return list(dict.fromkeys([*spread(self.keys, _MOST_SURVEYED), *sampled]))

    def controls(self, index: int) -> list[str]:
        """Lists photos of other classes that serve as a class's controls.

        They come from the end of the `outsiders`, since trials take recipients from the start.
        """
        return self.outsiders(index)[::-1][:_CONTROLS]

    def trial(self, index: int, cue: Cue, recipients: Sequence[str]) -> Trial:
        """Sets up the trial of a class's cue, for the audit and for a repair alike."""
        inside = margins(self.models.features(self.shuffled(index)[:_USUAL]), self.head, index)
        outside = margins(self.models.features(self.outsiders(index)[:_USUAL]), self.head, index)
        photos = self.photos
        if cue.inserts_into_crops:
            photos = photos.cropping(self.trained_on.intersection(recipients))
        return Trial(photos, self.head, index, (float(inside.mean()), float(outside.mean())))

    def view_path(self, key: str) -> str:
        """Returns the path of a photo's view within the work folder, and stores it if need be."""
        self.photos.view(key)  # so that the file is there
        return self.models.views.name(key)

    def describe(self, row: int) -> dict[str, Any]:
        """Returns a photo's entry in the audit: its name, view, split, label and prediction."""
        label = self.labels[row]
        return {
            "image": self.names[row],
            "view": self.view_path(self.keys[row]),
            "split": "test" if self.is_test[row] else "training",
            "label": None if label == UNLABELLED else self.class_names[label],
            "prediction": self.class_names[self.predicted[row]],
            "probability": round(float(self.confidence[row]), 4),
        }

    def record(self) -> list[list[Any]]:
        """Lists each photo's name, digest and label, so that later changes can be noticed."""
        labels = [None if index == UNLABELLED else self.class_names[index] for index in self.labels]
        return [list(row) for row in zip(self.names, self.keys, labels, strict=True)]

    def cells(self, rows: Iterable[int]) -> np.ndarray:
        """Reads the cells that some photos' features are averaged from: (photos, cells, width)."""
        return self.models.cells.read([self.keys[row] for row in rows])
