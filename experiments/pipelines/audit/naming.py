"""What a pattern shows, from its crops, and whether that is its class's subject."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

import coe_jax
from coe_jax.arrays import z_scores

from ...language.boxes import crop_box, cut
from ...language.local.marks import mark_name
from ...language.local.mosaics import ABOUT_MOSAICS, Mosaics
from ...language.vocabulary.lexicon import ANIMAL_TOPICS, Vocabulary
from ..concepts.presence import typical_presence
from .discovery import Pattern
from .edits import Donor
from .material import Material
from .stamps import Stamp

UNNAMED, _SOME_PART = "unnamed pattern", "part of the subject"
_CROPS, _LONE_CROPS = 4, 3
_NAMED = 0.07  # the least presence of a name
_BEST_MATCHES = 8
_BESIDE_SUBJECT = 0.8  # a part's name must match its crops nearly as well as the subject's does
_MEANINGFUL = 2.5  # a class's name describes its photos from this many standard deviations
_OF_SUBJECT = 0.62
_MOSTLY = 0.55
# A crop has its whole photo's tint, and enlarging it adds blur and blocks. Neither is a thing in
# a place, and `casts` measures them.
_NOT_OF_A_PLACE = (
    *(f"{hue} tint" for hue in ("yellow", "blue", "green", "red", "purple")),
    *("sepia tone", "black and white photo", "oversaturated colours", "washed-out contrast"),
    *("inverted colours", "thermal colours", "night vision"),
    *("blurry", "out of focus", "motion blur", "camera shake", "stretched image"),
    *("jpeg blocks", "pixelation", "sensor noise", "film grain", "grainy"),
)


class Reading(NamedTuple):
    name: str
    subject: bool
    embedding: np.ndarray


class _Subject(NamedTuple):
    word: int  # in the vocabulary; −1 for the class's name
    least: float  # how far it must stand out on a crop of the subject
    is_animal: bool
    in_place: np.ndarray  # marks the words that suit the class's kind of photo


class Namer:
    def __init__(self, material: Material, mosaics: Mosaics, vocabulary: Vocabulary):
        self._material, self._mosaics, self._vocabulary = material, mosaics, vocabulary
        self._usable = ~np.isin(vocabulary.texts, ABOUT_MOSAICS)
        self._of_a_place = ~np.isin(vocabulary.texts, _NOT_OF_A_PLACE)
        self._of_animals = np.array([entry.topic in ANIMAL_TOPICS for entry in vocabulary.entries])
        self._subjects: dict[int, _Subject] = {}

    def _crops(self, pattern: Pattern, count: int) -> list[Image.Image]:
        shown = pattern.occurrences[:count]
        return [cut(self._material.view(row), crop_box(strength)) for row, strength in shown]

    def _presence(self, tiles: np.ndarray) -> np.ndarray:
        weights = np.ones((1, len(tiles)), np.float32)
        presence = typical_presence(tiles[None], weights, self._vocabulary) * self._usable
        return presence / presence.sum()

    def _standing(self, tiles: np.ndarray, index: int) -> np.ndarray:
        """(words + 1,): how far each word, and last the class's name, stands out on some tiles."""
        lexicon = self._vocabulary.lexicon
        texts = np.vstack([lexicon.embeddings, lexicon.subjects[index]])
        return np.asarray(z_scores(coe_jax.cosine_similarity(tiles, texts).T)).mean(axis=1)

    def _subject(self, index: int, of_wholes: np.ndarray, tiles: Sequence[np.ndarray]) -> _Subject:
        standing, word = self._standing(of_wholes, index), -1
        if standing[word] < _MEANINGFUL:  # a name such as "grade 2": go by what the photos show
            word = int(np.argmax(standing[:-1] * self._vocabulary.lexicon.objects))
        best = max(standing[word], *(self._standing(own, index)[word] for own in tiles))
        is_animal = self._presence(of_wholes)[self._of_animals].sum() > _MOSTLY
        return _Subject(
            word, _OF_SUBJECT * best, bool(is_animal), self._vocabulary.in_place(of_wholes)
        )

    def _reading(self, tiles: np.ndarray, index: int) -> Reading:
        subject, presence = self._subjects[index], self._presence(tiles)
        standing = self._standing(tiles, index)
        alike = standing[subject.word] >= subject.least
        # A leg or a flank says little about the species, but is plainly part of an animal.
        part = subject.is_animal and presence[self._of_animals].sum() > _MOSTLY
        of_subject = bool(alike or part)
        # The subject's topic favours words that do not match the crop, such as "litter" on a truck.
        least = np.sort(standing[:-1])[-_BEST_MATCHES]
        if of_subject:
            least = max(least, _BESIDE_SUBJECT * standing[subject.word])
        presence = presence * subject.in_place * self._of_a_place * (standing[:-1] >= least)
        if subject.is_animal and not of_subject:
            presence = presence * ~self._of_animals
        if presence.max() >= _NAMED:
            name = self._vocabulary.texts[presence.argmax()]
        else:
            name = _SOME_PART if of_subject else UNNAMED
        return Reading(name, of_subject, tiles.mean(axis=0))

    def read(self, patterns: Sequence[Pattern]) -> list[Reading]:
        """Of one class's patterns."""
        index = patterns[0].index
        wholes = [self._material.view(row) for row in self._material.members(index)[:_CROPS]]
        groups = [self._crops(pattern, _CROPS) for pattern in patterns]
        *tiles, of_wholes = self._mosaics.embed([*groups, wholes])
        self._subjects[index] = self._subject(index, of_wholes, tiles)
        return [self._reading(own, index) for own in tiles]

    def read_closely(self, pattern: Pattern) -> Reading:
        """After `read`, from crops that the encoder sees one at a time: slower, and surer."""
        crops = [[crop] for crop in self._crops(pattern, _LONE_CROPS)]
        return self._reading(self._mosaics.embed(crops, across=1)[:, 0], pattern.index)

    def takes_in_subject(self, index: int, donors: Sequence[Donor]) -> bool:
        """Whether the masks hold the subject too, so that pasting them would prove nothing."""
        kept = []
        for row, mask in donors[:_LONE_CROPS]:
            view = self._material.view(row)
            grey = Image.new("RGB", view.size, "grey")
            kept.append([Image.composite(view, grey, mask.resize(view.size))])
        subject = self._subjects[index]
        standing = self._standing(self._mosaics.embed(kept, across=1)[:, 0], index)
        return bool(standing[subject.word] >= subject.least)

    def stamp_name(self, stamp: Stamp) -> str:
        rows = list(stamp.masks)[: 1 if stamp.moves else 2]
        pictures = [self._material.view(row) for row in rows]
        return mark_name(stamp.mask, pictures, self._mosaics, self._vocabulary)
