"""Scoring regions of photos against the vocabulary."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

import coe_jax
from bridge.photos.batches import load_batches
from bridge.progress import batched
from bridge.relevance.channels import MAP_SIZE

from ...workdir.cache import ArrayStore, Cache
from ...workdir.extraction import Extractor
from ...workdir.models import LazyEncoder
from ...workdir.views import Views
from ..patches import Patch
from . import pixels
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
    """How far each word stands out in a region, in standard deviations over reference regions.

    With SigLIP, a photo is encoded once, and a region is its attention-pooling head run over
    the tokens inside. Other encoders see the masked photo, one pass per region.
    """

    def __init__(
        self,
        cache: Cache,
        extractor: Extractor,
        views: Views,
        encoder: LazyEncoder,
        reference: Sequence[str],
        extra: Sequence[str],
    ):
        self._cache, self._extractor, self._views = cache, extractor, views
        self._encoder, self._reference = encoder, reference
        self._encoded = encoded_words(extra)
        self.words = [*self._encoded, *measured_words()]

    def _store(self) -> ArrayStore:
        return self._cache.arrays("regions", self._views.key, self._encoder.fingerprint)

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes and measures the photos that are new."""
        store = self._store()
        todo = store.missing(images)
        if not todo:
            return
        model = self._encoder.loaded
        for image in todo:  # here, so that the loader threads only read
            self._views.open(image)
        size = self._extractor.batch_size(model.device)
        batches = load_batches("Patches", todo, self._views.open, model.preprocess, size)
        with store.writer() as add:
            for keys, batch in batches:
                measured = [pixels.measure(self._views.open(key)) for key in keys]
                arrays = {"measured": np.array(measured, np.float16)}
                if model.pooling:
                    arrays["tokens"] = model.pooling.tokens(batch).half().cpu().numpy()
                add(keys, arrays)

    def embed_pictures(self, pictures: Sequence[Image.Image]) -> np.ndarray:
        import torch

        model = self._encoder.loaded
        batches = batched(pictures, self._extractor.batch_size(model.device))
        rows = [model.images(torch.stack([*map(model.preprocess, batch)])) for batch in batches]
        return torch.cat(rows).float().cpu().numpy()

    def _embed(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        import torch

        model = self._encoder.loaded
        if model.pooling is None:
            return self.embed_pictures([patch.cut(self._views.open(image)) for patch in patches])
        tokens = torch.from_numpy(self._store().read([image], "tokens")[0])
        side = round(len(tokens) ** 0.5)
        weights = torch.from_numpy(np.array([patch.weights(side).ravel() for patch in patches]))
        return model.pooling.pool(tokens, weights).cpu().numpy()

    def cosines(self, embeddings: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        words = self._extractor.texts(self._encoder, texts)
        return np.asarray(coe_jax.cosine_similarity(embeddings, words))

    def _by_image(self, patches: Sequence[Patch], compute: Callable) -> np.ndarray:
        """One row per patch, from a function that takes one image and all its patches."""
        self.prepare([patch.image for patch in patches])
        rows = defaultdict(list)
        for row, patch in enumerate(patches):
            rows[patch.image].append(row)
        parts = [compute(image, [patches[row] for row in own]) for image, own in rows.items()]
        return np.concatenate(parts)[np.argsort(np.concatenate(list(rows.values())))]

    def embed(self, patches: Sequence[Patch]) -> np.ndarray:
        return self._by_image(patches, self._embed)

    def _measure(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        weights = np.array([patch.weights(MAP_SIZE) for patch in patches])
        cells = self._store().read([image], "measured")[0].astype(np.float32)
        # Most regions hold none of a colour or an edge; the root tames the few that are full of it.
        return np.hstack([np.einsum("ryx,wyx->rw", weights, cells) ** 0.5, pixels.place(weights)])

    def raw(self, patches: Sequence[Patch]) -> np.ndarray:
        """(patches, words): cosines, then measurements, each in its own unit."""
        cosines = self.cosines(self.embed(patches), [word.text for word in self._encoded])
        return np.hstack([cosines, self._by_image(patches, self._measure)])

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
