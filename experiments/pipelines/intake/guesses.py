"""Tests what had to be assumed of a model and its labels against the alternatives."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.assumptions import noting
from bridge.models.recipes import EXAMPLE
from bridge.photos.preprocessing import Preprocessing
from bridge.progress import batched, progress
from bridge.protocols import Classifier
from coe_jax.bottleneck import class_logits

from ...inputs.folders import Photo, paths_of
from ...inputs.labels import Reading
from ...workdir.cached import CachedModels
from . import sample as samples

_VERSION = 1  # part of the cache key
_SUBJECTS = {
    "weights": "the weights under {!r}",
    "from_scratch": "a model that does not rescale its input",
    "preprocess": "the preprocessing {!r}",
    "levels": "the levels {}",
}


class Change(NamedTuple):
    """A new value for one setting, with which the model is clearly more accurate."""

    setting: str
    value: Any
    right: int
    before: int
    photos: int

    @property
    def text(self) -> str:
        """Returns a sentence that tells the user what was changed, and why."""
        return (
            f"What was assumed is replaced by {_SUBJECTS[self.setting].format(self.value)}: the "
            f"model is then right on {self.right} of {self.photos} photos, and not {self.before}."
        )


class FirstSample:
    """The readable photos of a `first_sample`, with the model's answers."""

    def __init__(self, photos: Sequence[Photo], models: CachedModels):
        self._models = models
        rows, self.keys = models.extract(paths_of(photos), with_cells=True) if photos else ([], [])
        self.photos = [photos[row] for row in rows]
        self.answers = models.logits(self.keys).argmax(axis=1) if rows else np.zeros(0, int)

    def right(self, reading: Reading) -> np.ndarray:
        """Marks the photos that the model gets right, if their labels are read this way."""
        return self.answers == reading.labels(self.photos)

    def best_reading(self, readings: Sequence[Reading]) -> Reading:
        """Returns the first reading, unless another is clearly better.

        That may be an order of the outputs that is not among the readings. Raises if some such
        order is clearly better, but the photos do not show which.
        """
        first, labels = readings[0], readings[0].labels(self.photos)
        if not (first.is_assumed and self.keys):
            return first
        best, count = first, len(readings)
        rival = max(readings, key=lambda reading: self.right(reading).sum())
        if samples.is_clearly_better(self.right(rival), self.right(first), count):
            best, labels = rival, rival.labels(self.photos)
        possible = samples.right_if_reordered(labels, self.answers, len(first.classes))
        is_better = samples.is_clearly_better(possible, self.right(best), count)
        if not (is_better and samples.beats_chance(possible, labels)):
            return best
        if reordered := samples.reordered(best, labels, self.answers):
            return reordered
        raise ValueError(
            f"{best.text} That is wrong: the model is right on {self.right(best).sum()} of "
            f"{len(labels)} photos, and would be on {possible.sum()} in another order. List the "
            "labels in the order of its outputs, with --class_names."
        )

    def _answers(
        self, model: Classifier, inputs: Callable[[str], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        """Returns the classes that `model` predicts for the photos at `rows`, from `inputs`."""
        batches = batched([self.keys[row] for row in rows], model.batch_size)
        features = [model.features(np.stack([*map(inputs, batch)])) for batch in batches]
        return class_logits(np.concatenate(features), model.head).argmax(axis=1)

    def _alternative(self, setting: str, value: Any) -> tuple[Classifier, Callable]:
        """Returns the model with one setting changed, and a function from photo key to input."""
        classifier, opened = self._models.classifier, self._models.extractor.require
        model = classifier.loaded
        if setting == "preprocess":
            preprocessing = model.preprocessing_with(value)
            return model, lambda key: preprocessing(opened(key))
        if setting == "levels":
            return model, lambda key: _at_levels(model.preprocessing, opened(key), value)
        other = classifier.changed({setting: value}).quietly_loaded()
        return other, lambda key: other.preprocessing(opened(key))

    def _improvements(self, labels: np.ndarray, options: Sequence[tuple[str, Any]]) -> list[Change]:
        """Tries each pair of a setting and a value, and lists those that are clearly better."""
        before, changes = self.answers == labels, []
        for setting, value in _with_progress(options):
            right = np.zeros_like(before)
            with contextlib.suppress(ValueError), noting():  # the model may not run that way
                model, inputs = self._alternative(setting, value)
                # Most candidates mend too few errors for the other photos to matter.
                for rows in (np.flatnonzero(~before), np.flatnonzero(before)):
                    if len(rows):
                        right[rows] = self._answers(model, inputs, rows) == labels[rows]
                    if not samples.could_be_better(right.sum(), len(options)):
                        break
            is_better = samples.is_clearly_better(right, before, len(options))
            if is_better and samples.beats_chance(right, labels, len(options)):
                counts = int(right.sum()), int(before.sum()), len(right)
                changes.append(Change(setting, value, *counts))
                if right.all():
                    break
        return changes

    def best_change(self, reading: Reading, levels: Sequence[str]) -> Change | None:
        """Returns the change that helps most, or `None` if none is clearly better.

        It tries the model's variants, its other preprocessing recipes, and these other `levels`.
        """
        account = self._models.classifier.account
        options = [pair for variant in account.variants for pair in variant.items()]
        options += [("levels", candidate) for candidate in levels]
        options += [("preprocess", recipe) for recipe in account.recipes]
        if not (options and samples.could_be_better(np.sum(~self.right(reading)), len(options))):
            return None
        model = self._models.classifier.fingerprint
        improvements = self._models.cache.memoised(
            self._improvements, "guesses", model, self.keys, _VERSION
        )
        changes = improvements(reading.labels(self.photos), options)
        return max(changes, key=lambda change: change.right, default=None)

    def check_preprocessing(self, reading: Reading) -> None:
        """Raises if the preprocessing is a blind guess, with which the model is at chance."""
        classifier, right = self._models.classifier, self.right(reading)
        if not (self.keys and classifier.account.is_blind_guess and classifier.account.recipes):
            return
        if samples.is_at_chance(right, reading.labels(self.photos)):
            raise ValueError(
                f"The model came without its preprocessing. With ImageNet's it is right on "
                f"{right.sum()} of {len(right)} photos, and no other that was tried is clearly "
                f"better. Return its own from the factory that --model names, or give it as in "
                f"{EXAMPLE}."
            )


def _with_progress(options: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields the options, while a progress bar counts them."""
    with progress("Trying other ways to read the model", len(options)) as bar:
        for option in options:
            yield option
            bar.update()


def _at_levels(preprocessing: Preprocessing, photo: Image.Image, levels: str) -> np.ndarray:
    """Preprocesses a photo, after scaling it by `levels` if it has more than 8 bits."""
    if hasattr(photo, "deep") and not preprocessing.scales_itself(photo):
        photo = photo.deep.picture(levels)
    return preprocessing(photo)
