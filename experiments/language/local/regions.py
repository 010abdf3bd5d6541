"""Embeds and measures regions of photos, as the classifier sees them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from bridge.photos.batches import load_batches
from bridge.progress import batched

from ...workdir.cache import ArrayStore
from ...workdir.cached import CachedModels
from ...workdir.cells import Grid
from ...workdir.hashing import digest
from ..boxes import WHOLE, Box, cut, peak_box
from ..patches import MAP_SIZE, Patch
from ..vectors import unit_vectors
from . import pixels

if TYPE_CHECKING:
    from bridge.encoders.base import Encoder

_BATCH = 32
FINEST = 14, 14  # a cell for each of SigLIP's tokens


def cell_weights(side: int, grid: Grid) -> np.ndarray:
    """Returns how much of each of the encoder's patches lies in each cell, as (cells, side²)."""

    def overlaps(cells: int) -> np.ndarray:
        """Returns the overlap of each cell with each patch, along one axis."""
        edges, patches = np.linspace(0, side, cells + 1)[:, None], np.arange(side)
        return np.maximum(np.minimum(edges[1:], patches + 1) - np.maximum(edges[:-1], patches), 0)

    return np.kron(*map(overlaps, grid)).astype(np.float32)


def embed_cells(model: "Encoder", tokens: np.ndarray, grid: Grid) -> np.ndarray:
    """Pools images' tokens into an embedding for each cell, as (images, cells, width)."""
    weights = cell_weights(round(tokens.shape[1] ** 0.5), grid)
    return np.array([model.embed_regions(of_image, weights) for of_image in tokens], np.float16)


def _nearest_crop(patch: Patch) -> Box:
    """Returns the nearest to a patch of nine squares of half the photo's side.

    Returns the whole photo if the patch is not concentrated in one place.
    """
    (left, top, right, bottom), holds_most = peak_box(patch.map)
    x, y = (min(max(round(2 * ends - 1), 0), 2) / 4 for ends in (left + right, top + bottom))
    return (x, y, x + 0.5, y + 0.5) if holds_most else WHOLE


def _photo_by_photo(
    patches: Sequence[Patch], compute: Callable[[str, Sequence[Patch]], np.ndarray]
) -> np.ndarray:
    """Returns a row for each patch, in order, by calling `compute` once for each photo."""
    rows = defaultdict(list)
    for row, patch in enumerate(patches):
        rows[patch.image].append(row)
    parts = [compute(image, [patches[i] for i in positions]) for image, positions in rows.items()]
    return np.concatenate(parts)[np.argsort(np.concatenate(list(rows.values())))]


class Regions:
    """Embeds and measures whole photos, their cells and their patches, through the cache.

    With SigLIP, a photo is encoded once, and a cell's embedding is the attention-pooling head run
    over the tokens inside it.
    """

    def __init__(self, models: CachedModels):
        self._cache, self._extractor = models.cache, models.extractor
        self._views, self._encoder = models.views, models.encoder

    def _store(self) -> ArrayStore:
        """Returns the store of each photo's tokens."""
        return self._cache.arrays("regions", self._views.key, self._encoder.fingerprint)

    def prepare(self, images: Sequence[str]) -> None:
        """Encodes the photos that are new."""
        store = self._store()
        todo = store.missing(images)
        if not todo or (model := self._encoder.loaded).pooling is None:
            return
        for image in todo:  # here, so that the loader threads only read
            self._views.open(image)
        size = self._extractor.batch_size(model)
        batches = load_batches("Regions", todo, self._views.open, model.inputs, size)
        with store.writer() as add:
            for keys, batch in batches:
                add(keys, {"tokens": model.image_tokens(batch).astype(np.float16)})

    def measurements(self, images: Sequence[str]) -> ArrayStore:
        """Returns a store whose `rows` hold the result of `pixels.measure` for these photos."""
        store = self._cache.arrays("pixels", self._views.key, pixels.VERSION)
        if todo := store.missing(images):
            with store.writer() as add, ThreadPoolExecutor() as pool:
                for batch in batched(todo, _BATCH):
                    rows = pool.map(pixels.measure, [self._views.open(image) for image in batch])
                    add(batch, {"rows": np.array(list(rows), np.float16)})
        return store

    def wholes(self, images: Sequence[str]) -> np.ndarray:
        """Returns the embeddings of whole photos, as (images, width)."""
        return self.cells(images, (1, 1)).read(images, "rows")[:, 0].astype(np.float32)

    def _cell_rows(self, images: Sequence[str], grid: Grid) -> np.ndarray:
        """Computes the embeddings of the photos' cells, as (images, cells, width).

        An encoder that cannot pool regions allows only a grid of one cell.
        """
        model = self._encoder.loaded
        if model.pooling is None:
            assert grid == (1, 1)
            batch = np.stack([model.inputs(self._views.open(image)) for image in images])
            return model.embed_images(batch)[:, None].astype(np.float16)
        return embed_cells(model, self._store().read(images, "tokens"), grid)

    def cells(self, images: Sequence[str], grid: Grid) -> ArrayStore:
        """Returns a store whose `rows` hold the cells' embeddings for these readable photos."""
        store = self._cache.arrays("cells", self._views.key, self._encoder.fingerprint, grid)
        if todo := store.missing(images):
            self.prepare(todo)
            with store.writer() as add:
                for batch in batched(todo, _BATCH):
                    add(batch, {"rows": self._cell_rows(batch, grid)})
        return store

    def _pooled(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        """Embeds patches of one photo by pooling its tokens, weighted by each patch's map."""
        tokens = self._store().read([image], "tokens")[0]
        weights = np.array([patch.weights(round(len(tokens) ** 0.5)).ravel() for patch in patches])
        return self._encoder.loaded.embed_regions(tokens, weights)

    def _cropped(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        """Embeds patches of one photo as crops, for an encoder that cannot pool regions.

        Patches share a few crops of each photo, since each crop takes a pass.
        """
        model, view = self._encoder.loaded, self._views.open(image)
        boxes = [_nearest_crop(patch) for patch in patches]
        store = self._cache.arrays("mosaics", self._views.key, self._encoder.fingerprint)
        keys = [digest(image, box) for box in boxes]
        if todo := store.missing(keys):
            crops = [model.inputs(cut(view, boxes[keys.index(key)])) for key in todo]
            store.add(todo, {"rows": model.embed_images(np.stack(crops))})
        return store.read(keys, "rows")

    def embed(self, patches: Sequence[Patch]) -> np.ndarray:
        """Returns the patches' embeddings, as (patches, width)."""
        self.prepare([patch.image for patch in patches])
        return _photo_by_photo(patches, self._pooled if self._encoder.pools else self._cropped)

    def _averaged(self, image: str, patches: Sequence[Patch]) -> np.ndarray:
        """Averages one photo's finest cells under each of some patches."""
        cells = self.cells([image], FINEST).read([image], "rows")[0].astype(np.float32)
        weights = np.array([patch.weights(FINEST[0]).ravel() for patch in patches])
        return weights @ unit_vectors(cells)

    def averaged(self, patches: Sequence[Patch]) -> np.ndarray:
        """Embeds patches as the mean of their cells. The encoder must pool regions.

        Pooling a whole patch would attend to its one most telling spot, however small that is.
        """
        self.cells([patch.image for patch in patches], FINEST)
        return _photo_by_photo(patches, self._averaged)

    def kept(self, patch: Patch) -> np.ndarray:
        """Does what `embed` does for one patch, but cached, so that a repeat loads no encoder."""
        store = self._cache.arrays("cells", self._views.key, self._encoder.fingerprint, "patches")
        if todo := store.missing(keys := [digest(patch)]):
            store.add(todo, {"rows": self.embed([patch])})
        return store.read(keys, "rows")

    def measure(self, patches: Sequence[Patch]) -> np.ndarray:
        """Returns how strongly each patch shows each of `pixels.MEASURED`, as (patches, words)."""
        store = self.measurements([patch.image for patch in patches])

        def of_photo(image: str, in_photo: Sequence[Patch]) -> np.ndarray:
            weights = np.array([patch.weights(MAP_SIZE) for patch in in_photo])
            cells = store.read([image], "rows")[0].astype(np.float32)
            # Most regions hold none of a colour or an edge. The square root keeps the few that
            # are full of it from being outliers.
            return np.tensordot(weights, cells, axes=([1, 2], [1, 2])) ** 0.5

        return _photo_by_photo(patches, of_photo)
