"""Tests whether the encoder knows the user's kind of photo, by telling their classes apart.

An encoder always has a best word. On X-rays or steel that word is a guess, and a believable one.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

import coe_jax
from bridge.assumptions import note
from bridge.progress import logger, spread
from coe_jax.bottleneck import probabilities

from ...inputs.classes import UNLABELLED
from ...workdir.cached import CachedModels
from ...workdir.hashing import digest
from ..vocabulary.embeddings import vocabulary_embeddings
from ..vocabulary.words import SPECIALIST_TOPICS, entries
from .regions import Regions

_PHOTOS, _MOST_CLASSES = 72, 12
_FIRST_LOOK = 3  # one photo in so many is shown first
_NEEDED_GAIN = 0.4  # how far from chance to perfect the encoder's recall must get
_CLEAR_RECALL = 0.85  # the recall on a first few photos that spares the rest
_SURE_ANSWER = 0.6  # the probability at which the model's answer can stand for a label
_LABELLED_ENOUGH = 0.6  # the share of photos with a class that allows the test
_MOSTLY_EVERYDAY = 0.6  # the share of everyday photos that stands in for the test
_FEW_PHOTOS, _BEST_WORDS = 5, 3
_PLACEHOLDER = re.compile(r"(class|label|output|[a-z])?[ _-]?\d+", re.IGNORECASE)
_NOT_EVERYDAY = *SPECIALIST_TOPICS, "general"


def sure_answers(logits: np.ndarray) -> np.ndarray:
    """Returns the model's answers, to stand for labels, and UNLABELLED where it is unsure."""
    shares = probabilities(logits)
    return np.where(shares.max(axis=1) > _SURE_ANSWER, shares.argmax(axis=1), UNLABELLED)


class Competence:
    """A zero-shot test of the encoder, which decides whether its built-in words may be used.

    `classes` is called when first needed, and gives some photos' classes by their position among
    `names`. A photo that has only the model's unsure guess should be UNLABELLED there, since either
    of the two may be wrong where the encoder differs from it.
    """

    def __init__(
        self, models: CachedModels, names: Sequence[str], classes: Callable[[], Mapping[str, int]]
    ):
        self._cache, self._extractor, self._encoder = models.cache, models.extractor, models.encoder
        self._views, self._names, self._classes = models.views, names, classes
        self._regions = Regions(models)
        self.has_names = not all(map(_PLACEHOLDER.fullmatch, names))
        self.key = digest(models.encoder.trusted or list(names))

    @property
    def _store(self) -> tuple[str, str, str]:
        """Returns the kind and the settings under which its measurements are cached."""
        return "competence", self._views.key, self._encoder.fingerprint

    def _measure(self, photos: list[list[str]], names: list[str]) -> list[float]:
        """Returns what `_recall` does, but spares photos where it can.

        A third of the photos is enough, if nearly all of those are recognised.
        """
        first = self._recall([group[::_FIRST_LOOK] for group in photos], names)
        return first if first[0] >= _CLEAR_RECALL else self._recall(photos, names)

    def _recall(self, photos: list[list[str]], names: list[str]) -> list[float]:
        """Returns the encoder's mean zero-shot recall over the classes, and that of chance.

        `photos` has a group for each of the first `names`. The other names are only wrong answers.
        """
        texts = self._extractor.texts(self._encoder, names)
        embeddings = self._regions.wholes([key for group in photos for key in group])
        answers = np.asarray(coe_jax.cosine_similarity(embeddings, texts)).argmax(axis=1)
        parts = np.split(answers, np.cumsum([len(group) for group in photos])[:-1])
        return [
            float(np.mean([np.mean(part == k) for k, part in enumerate(parts)])),
            1 / len(names),
        ]

    def _score(self, classes: Mapping[str, int]) -> list[float]:
        """Returns the recall on a sample of the commonest classes' photos, and that of chance."""
        photos = defaultdict(list)
        for key, index in classes.items():
            photos[index].append(key)
        present = [index for index, _ in Counter(classes.values()).most_common(_MOST_CLASSES)]
        # With few classes among the photos, the model's other classes make it a real choice.
        absent = [index for index in range(len(self._names)) if index not in photos]
        offered = present + spread(absent, _MOST_CLASSES)[: _MOST_CLASSES - len(present)]
        sample = [spread(photos[index], _PHOTOS // len(present)) for index in present]
        names = [self._names[index] for index in offered]
        return self._cache.memoised(self._measure, *self._store)(sample, names)

    def examples(self, index: int) -> list[str]:
        """Picks a few photos of a class. For the commonest classes, the test has encoded these."""
        classes = self._classes()
        tested = min(len(set(classes.values()) - {UNLABELLED}), _MOST_CLASSES)
        keys = [key for key, label in classes.items() if label == index]
        return spread(keys, _PHOTOS // tested)[::_FIRST_LOOK]

    def _share_of_everyday(self, keys: list[str]) -> float:
        """Returns the share of photos whose best word is for an everyday thing or a part of one.

        With only a few photos, one odd word would decide, so each photo has a few words. One
        of those must be everyday, and none medical.
        """
        words = vocabulary_embeddings(self._extractor, self._encoder)
        cosines = np.asarray(coe_jax.cosine_similarity(self._regions.wholes(keys), words))
        of_content = [entry.kind not in ("colour", "artefact") for entry in entries()]
        count = _BEST_WORDS if len(keys) <= _FEW_PHOTOS else 1
        best = np.argsort(np.where(of_content, cosines, -1), axis=1)[:, -count:]
        is_everyday = np.array([entry.topic not in _NOT_EVERYDAY for entry in entries()])
        is_clinical = np.array([entry.topic == "medicine" for entry in entries()])
        return float(np.mean(is_everyday[best].any(axis=1) & ~is_clinical[best].any(axis=1)))

    @functools.cached_property
    def reason(self) -> str | None:
        """Returns why the encoder seems not to know the photos, or `None` if it does know them.

        Without class names or enough labels, it goes by whether they show everyday things.
        """
        if self._encoder.trusted:
            return None
        classes = self._classes()
        known = {key: index for key, index in classes.items() if index != UNLABELLED}
        if not self.has_names or len(known) <= _LABELLED_ENOUGH * len(classes):
            keys = spread(list(classes), _PHOTOS // 3)
            everyday = self._cache.memoised(
                self._share_of_everyday, *self._store, _BEST_WORDS, _FEW_PHOTOS
            )(keys)
            if everyday > _MOSTLY_EVERYDAY:
                return None
            lacking = "photos without labels" if self.has_names else "classes without names"
            return f"it cannot be tested on {lacking}, and sees few everyday things"
        recall, chance = self._score(known)
        if recall - chance >= _NEEDED_GAIN * (1 - chance):
            return None
        return (
            f"from the class names alone it recognises {recall:.0%} of them, where chance is "
            f"{chance:.0%}"
        )

    @functools.cached_property
    def doubt(self) -> str | None:
        """Returns a warning of why the built-in words are not used and what to do, or `None`."""
        if (reason := self.reason) is None:
            return None
        text = (
            f"The encoder does not know these photos: {reason}. So none of its built-in words "
            "is used; go by the pictures. For words, give an --encoder that knows the field, or "
            "fit with --annotations. If only the names are at fault, as with “grade 2”, give "
            "--class_names that describe the photos, or --trust_encoder."
        )
        logger.warning("%s", text)
        return text

    @property
    def knows(self) -> bool:
        """Says whether the built-in words may be used. If not, the current result notes why."""
        note(filter(None, [self.doubt]))
        return self.doubt is None
