"""Scoring regions of photos against the vocabulary."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from bridge.cache.store import ArrayStore
from bridge.chain.channels import MAP_SIZE, Patch
from bridge.chain.views import Views
from bridge.language import pixels
from bridge.language.vocabulary import encoded_words, measured_words
from bridge.models.lazy import LazyEncoder
from bridge.progress import batched

_REGIONS_PER_REFERENCE = 8


def whole(image: str) -> Patch:
    return Patch(image, np.full((MAP_SIZE, MAP_SIZE), 255, np.uint8))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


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
        self, views: Views, encoder: LazyEncoder, reference: Sequence[str], extra: Sequence[str]
    ):
        self._views, self._encoder, self._reference = views, encoder, reference
        self._encoded = encoded_words(extra)
        self.words = [*self._encoded, *measured_words()]

    def _store(self) -> ArrayStore:
        settings = self._views.classifier.view_key, self._encoder.fingerprint
        return self._views.extractor.cache.arrays("regions", *settings)

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes and measures the photos that are new."""
        store, extractor = self._store(), self._views.extractor
        if not (todo := store.missing(images)):
            return
        model = self._encoder.loaded
        for image in todo:  # here, so that the loader threads only read
            self._views[image]
        size = extractor.batch_size(model.device)
        batches = extractor.batches(
            "Patches", todo, model.preprocess, size, self._views.__getitem__
        )
        with store.writer() as add:
            for keys, batch in batches:
                arrays = {
                    "measured": np.array([pixels.measure(self._views[k]) for k in keys], np.float16)
                }
                if model.pooling:
                    arrays["tokens"] = model.pooling.tokens(batch).half().cpu().numpy()
                add(keys, arrays)

    def embed_pictures(self, pictures: Sequence[Image.Image]) -> np.ndarray:
        import torch

        model = self._encoder.loaded
        batches = batched(pictures, self._views.extractor.batch_size(model.device))
        rows = [model.images(torch.stack([*map(model.preprocess, batch)])) for batch in batches]
        return torch.cat(rows).float().cpu().numpy()

    def _embed(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        import torch

        model = self._encoder.loaded
        if model.pooling is None:
            return self.embed_pictures([patch.cut(self._views[image]) for patch in patches])
        tokens = torch.from_numpy(self._store().read([image], "tokens")[0])
        side = round(len(tokens) ** 0.5)
        weights = torch.from_numpy(np.array([patch.weights(side).ravel() for patch in patches]))
        return model.pooling.pool(tokens, weights).cpu().numpy()

    def cosines(self, embeddings: np.ndarray, texts: Sequence[str]) -> np.ndarray:
        return _unit(embeddings) @ _unit(self._views.extractor.texts(self._encoder, texts)).T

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
