"""Tests what had to be assumed of a model and its labels against the alternatives."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.assumptions import noting
from bridge.models.recipes import COMMON_COLOURS, EXAMPLE, red_for_blue
from bridge.photos.preprocessing import Preprocessing
from bridge.progress import batched, progress
from bridge.protocols import Classifier
from coe_jax.bottleneck import class_logits

from ...inputs.folders import Photo, paths_of
from ...inputs.labels import Reading
from ...workdir.cached import CachedModels
from . import sample as samples

_VERSION = 2  # part of the cache key
_SUBJECTS = {
    "weights": "the weights under {!r}",
    "from_scratch": "a model that does not rescale its input",
    "preprocess": "the preprocessing {!r}",
    "levels": "the levels {}",
    "exchanged": "red and blue exchanged",
}
# No setting can put this right for a function of the user's. It is tried only to name the cause.
_EXCHANGED = "exchanged", "bgr"


class Change(NamedTuple):
    """A new value for one setting, with which the model is clearly more accurate."""

    setting: str
    value: Any
    marks: list[bool]  # of the photos that it then gets right
    before: int  # how many it got right

    @property
    def right(self) -> int:
        return sum(self.marks)

    @property
    def subject(self) -> str:
        """Names the new value, for a sentence."""
        return _SUBJECTS[self.setting].format(self.value)

    @property
    def text(self) -> str:
        """Returns a sentence that tells the user what was changed, and why."""
        return (
            f"What was assumed is replaced by {self.subject}: the model is then right on "
            f"{self.right} of {len(self.marks)} photos, and not {self.before}."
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

    def _right_in_best_order(self, reading: Reading) -> np.ndarray:
        """Marks the photos that would be right if the outputs were matched in the best order."""
        labels = reading.labels(self.photos)
        return samples.right_if_reordered(labels, self.answers, len(reading.classes))

    def _is_out_of_order(self, reading: Reading, rivals: int) -> bool:
        """Says whether the answers would be clearly better with the outputs in another order."""
        possible, labels = self._right_in_best_order(reading), reading.labels(self.photos)
        is_better = samples.is_clearly_better(possible, self.right(reading), rivals)
        return is_better and samples.beats_chance(possible, labels)

    def best_reading(self, readings: Sequence[Reading]) -> Reading:
        """Returns the first reading, unless another is clearly better.

        That may be an order of the outputs that is not among the readings. Raises if some such
        order is clearly better, but the photos do not show which.
        """
        best = first = readings[0]
        if not (first.is_assumed and self.keys):
            return first
        rival = max(readings, key=lambda reading: self.right(reading).sum())
        if samples.is_clearly_better(self.right(rival), self.right(first), len(readings)):
            best = rival
        if not self._is_out_of_order(best, len(readings)):
            return best
        if reordered := samples.reordered(best, best.labels(self.photos), self.answers):
            return reordered
        raise ValueError(
            f"{best.text} That is wrong: the model is right on {self.right(best).sum()} of "
            f"{len(self.keys)} photos, and would be on {self._right_in_best_order(best).sum()} in "
            "another order. List the labels in the order of its outputs, with --class_names."
        )

    def change_of_pixels(self, readings: Sequence[Reading], levels: Sequence[str]) -> Change | None:
        """Returns a change of the pixels that explains why the outputs seem out of order, if any.

        A model that is given the wrong colours confuses its classes consistently, which renaming
        them would hide. This raises if the photos fit both explanations equally.
        """
        first = readings[0]
        if not (first.is_assumed and self.keys and self._is_out_of_order(first, len(readings))):
            return None
        recipes = self._models.classifier.account.recipes
        options = [("levels", candidate) for candidate in levels]
        options += [("preprocess", recipe) for recipe in recipes if recipe in COMMON_COLOURS]
        change = self._best_of(first, options if recipes else [*options, _EXCHANGED])
        if change is None:
            return None
        reordered, changed = self._right_in_best_order(first), np.array(change.marks)
        if samples.is_clearly_better(reordered, changed, 1):
            return None
        if change.setting != _EXCHANGED[0] and samples.is_clearly_better(changed, reordered, 1):
            return change
        raise ValueError(
            f"{first.text} So the model is right on {change.before} of {len(changed)} photos. It "
            f"would be on {change.right} with {change.subject}, and on {reordered.sum()} with its "
            "outputs in another order. The photos do not show which is true. List the classes in "
            "the order of its outputs, with --class_names."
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
        if setting == "exchanged":
            return model, lambda key: model.preprocessing(red_for_blue(opened(key)))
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
                changes.append(Change(setting, value, right.tolist(), int(before.sum())))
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
        return self._best_of(reading, options)

    def _best_of(self, reading: Reading, options: Sequence[tuple[str, Any]]) -> Change | None:
        """Returns the option that helps most, or `None` if none is clearly better."""
        if not (options and samples.could_be_better(np.sum(~self.right(reading)), len(options))):
            return None
        model = self._models.classifier.fingerprint
        improvements = self._models.cache.memoised(
            self._improvements, "guesses", model, self.keys, _VERSION
        )
        changes = improvements(reading.labels(self.photos), options)
        return max(changes, key=lambda change: change.right, default=None)

    def check_preprocessing(self, reading: Reading) -> None:
        """Raises if the user's function has the wrong colours, or a blind guess is at chance."""
        classifier, right = self._models.classifier, self.right(reading)
        if classifier.account.is_users_function and (
            change := self._best_of(reading, [_EXCHANGED])
        ):
            raise ValueError(
                f"The model is right on {change.before} of {len(right)} photos, and on "
                f"{change.right} with {change.subject}. preprocess is given RGB pictures, where "
                "OpenCV reads BGR. Let it reverse the colours, as in np.asarray(image)[..., ::-1]."
            )
        if not (self.keys and classifier.account.is_blind_guess and classifier.account.recipes):
            return
        if samples.is_at_chance(right, reading.labels(self.photos)):
            raise ValueError(
                f"The model came without its preprocessing. With the usual one it is right on "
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
    if hasattr(photo, "deep") and not preprocessing.function.scales_itself(photo):
        photo = photo.deep.picture(levels)
    return preprocessing(photo)
