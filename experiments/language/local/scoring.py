"""Scoring regions of photos against the vocabulary."""

import functools
from collections.abc import Sequence

import numpy as np

import coe_jax
from bridge.relevance.channels import MAP_SIZE

from ...workdir.cache import Cache
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ...workdir.views import Views
from ..patches import Patch
from . import pixels
from .regions import Regions
from .vocabulary import encoded_words, measured_words

_REGIONS_PER_REFERENCE = 8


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


class RegionScorer:
    """How far each word stands out in a region, in standard deviations over reference regions."""

    def __init__(
        self,
        cache: Cache,
        extractor: Extractor,
        views: Views,
        encoder: LazyEncoder,
        reference: Sequence[str],
        extra: Sequence[str],
    ):
        self._extractor, self._encoder, self._reference = extractor, encoder, reference
        self.regions = Regions(cache, extractor, views, encoder)
        self._encoded = encoded_words(extra)
        self.words = [*self._encoded, *measured_words()]

    def cosines(self, embeddings: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        words = self._extractor.texts(self._encoder, texts)
        return np.asarray(coe_jax.cosine_similarity(embeddings, words))

    def raw(self, patches: Sequence[Patch]) -> np.ndarray:
        """(patches, words): cosines, then measurements, each in its own unit."""
        cosines = self.cosines(self.regions.embed(patches), [word.text for word in self._encoded])
        return np.hstack([cosines, self.regions.measure(patches)])

    @functools.cached_property
    def baseline(self) -> tuple[np.ndarray, np.ndarray]:
        """Each word's mean and spread over the reference regions."""
        per_image = _REGIONS_PER_REFERENCE if self._encoder.loaded.pooling else 1
        scores = self.raw(_random_regions(self._reference, per_image))
        mean, spread = scores.mean(axis=0), scores.std(axis=0)
        colours = np.array([word.direction == "colour" for word in self.words])
        # A colour that the reference lacks must still cover a good part of a patch to be named.
        spread = np.maximum(spread, np.where(colours, 0.15, 1e-4))
        mean[-len(pixels.PLACED) :], spread[-len(pixels.PLACED) :] = 0, 1
        return mean, spread

    def scores(self, patches: Sequence[Patch]) -> np.ndarray:
        """(patches, words)."""
        mean, spread = self.baseline
        return (self.raw(patches) - mean) / spread
