"""Scoring photos and their patches against the vocabulary."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import coe_jax
from bridge.relevance.channels import MAP_SIZE
from coe_jax.arrays import z_scores
from coe_jax.bottleneck.presence import word_presence

from ..atoms import normalize_atom
from ..backend import Context
from ..boxes import cut, square_around
from ..patches import Patch, PhotoPatch, whole
from ..vocabulary.lexicon import Vocabulary, open_vocabulary
from . import pixels
from .mosaics import Mosaics
from .regions import Regions

MEASURED = {**pixels.MEASURED, **pixels.PLACED}
_BASELINE_PHOTOS, _REGIONS_PER_PHOTO = 96, 8
_LEAST_CROP = 0.3


class Word(NamedTuple):
    text: str
    kind: str  # the vocabulary's, or the direction of a measured word; "own" for a user's


class Crops(NamedTuple):
    """What the encoder sees in some crops. Both are (crops, encoded words)."""

    standing: np.ndarray  # each word's cosine, in standard deviations among all words
    presence: np.ndarray  # see `word_presence`


def _random_regions(images: Sequence[str], per_image: int) -> list[Patch]:
    """Blobs of all sizes: what a region looks like when no channel has chosen it."""
    random = np.random.RandomState(0)
    steps = np.linspace(0, 1, MAP_SIZE)
    regions = []
    for image in images:
        for row, column, size in random.rand(per_image, 3):
            distance = (steps[:, None] - row) ** 2 + (steps - column) ** 2
            blob = np.exp(-distance / (2 * (0.05 + 0.25 * size) ** 2))
            regions.append(Patch(image, (255 * blob / blob.max()).astype(np.uint8)))
    return regions


class WordScorer:
    """Its `words` are the `encoded` ones, which the encoder scores, then the `measured` ones."""

    def __init__(self, context: Context, own: Sequence[str]):
        self._context = context
        self.own = [text for text in map(normalize_atom, own) if text and text not in MEASURED]
        self.regions = Regions(context.cache, context.extractor, context.views, context.encoder)
        self.mosaics = Mosaics(context.cache, context.extractor, context.encoder)
        self.measured = [Word(*pair) for pair in MEASURED.items()]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        own = list(dict.fromkeys(self.own))
        return open_vocabulary(self._context.extractor, self._context.encoder, (), own)

    @functools.cached_property
    def _usable(self) -> np.ndarray:
        """Enlarged crops in a mosaic are all blur and seams, and colours are measured."""
        photos = self.regions.wholes(self._context.reference[:_BASELINE_PHOTOS])
        return self.vocabulary.in_place(photos) & np.array(
            [
                entry.kind == "own"
                or not (
                    entry.kind in ("colour", "artefact") or entry.rare or entry.text in MEASURED
                )
                for entry in self.vocabulary.entries
            ]
        )

    @functools.cached_property
    def encoded(self) -> list[Word]:
        pairs = zip(self.vocabulary.entries, self._usable, strict=True)
        return [Word(entry.text, entry.kind) for entry, usable in pairs if usable]

    @functools.cached_property
    def words(self) -> list[Word]:
        return [*self.encoded, *self.measured]

    @functools.cached_property
    def columns(self) -> dict[str, int]:
        return {word.text: column for column, word in enumerate(self.words)}

    def _cosines(self, embeddings: np.ndarray) -> np.ndarray:
        words = self.vocabulary.lexicon.embeddings[self._usable]
        return np.asarray(coe_jax.cosine_similarity(embeddings, words))

    def of_photos(self, images: Sequence[str]) -> np.ndarray:
        """(photos, words): cosines, then measurements, each in its own unit."""
        measured = self.regions.measure([whole(image) for image in images])
        return np.hstack([self._cosines(self.regions.wholes(images)), measured])

    def of_texts(self, images: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """(photos, texts): the encoder's cosines for any texts."""
        words = self._context.extractor.texts(self._context.encoder, texts)
        return np.asarray(coe_jax.cosine_similarity(self.regions.wholes(images), words))

    def of_crops(self, groups: Sequence[Sequence[PhotoPatch]], across: int) -> list[Crops]:
        """Each group of up to `across`² patches takes one pass of the encoder."""
        crops = [
            [cut(shown.picture(), square_around(shown.map, _LEAST_CROP)) for shown in group]
            for group in groups
        ]
        found = []
        for group, tiles in zip(groups, self.mosaics.embed(crops, across), strict=True):
            standing = np.asarray(z_scores(self._cosines(tiles).T)).T
            presence = np.asarray(word_presence(tiles, self.vocabulary.lexicon))[:, self._usable]
            found.append(Crops(standing[: len(group)], presence[: len(group)]))
        return found

    @functools.cached_property
    def _baseline(self) -> tuple[np.ndarray, np.ndarray]:
        """Each measured word's mean and spread over regions that no channel has chosen."""
        photos = self._context.reference[:_BASELINE_PHOTOS]
        values = self.regions.measure(_random_regions(photos, _REGIONS_PER_PHOTO))
        mean, spread = values.mean(axis=0), values.std(axis=0)
        colours = np.array([word.kind in ("colour", "colours") for word in self.measured])
        # A colour that the reference lacks must still cover a good part of a patch to be named.
        spread = np.maximum(spread, np.where(colours, 0.15, 1e-4))
        mean[-len(pixels.PLACED) :], spread[-len(pixels.PLACED) :] = 0, 1
        return mean, spread

    def of_pixels(self, patches: Sequence[PhotoPatch]) -> np.ndarray:
        """(patches, measured words), in standard deviations over random regions."""
        mean, spread = self._baseline
        return (self.regions.measure([shown.patch for shown in patches]) - mean) / spread
