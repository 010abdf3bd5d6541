"""Embeds crops of photos, several to a pass.

A region that is pooled from a whole photo's tokens carries much of that photo, so a logo beside
a tulip reads as "floral". A crop shows only itself. Crops of one thing are laid side by side,
since a small crop needs few of the encoder's pixels.
"""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from bridge.progress import batched, progress

from ...workdir.cached import CachedModels
from ...workdir.hashing import digest
from .regions import embed_cells

_SIDE = 224


def mosaic(crops: Sequence[Image.Image], across: int) -> Image.Image:
    """Lays crops out as one square picture of `across`² tiles. They repeat if there are fewer."""
    side = math.ceil(_SIDE / across)
    sheet = Image.new("RGB", (side * across,) * 2)
    for tile in range(across**2):
        crop = crops[tile % len(crops)].resize((side, side), Image.Resampling.BICUBIC)
        sheet.paste(crop, (tile % across * side, tile // across * side))
    return sheet


class Mosaics:
    """Embeds groups of crops as mosaics, and caches the result."""

    def __init__(self, models: CachedModels):
        self._cache, self._extractor, self._encoder = models.cache, models.extractor, models.encoder

    def embed(self, groups: Sequence[Sequence[Image.Image]], across: int = 2) -> np.ndarray:
        """Returns the embedding of each tile of each group's mosaic, as (groups, tiles, width).

        An encoder that cannot pool regions gives each tile the embedding of the whole mosaic.
        """
        return self.cells([mosaic(crops, across) for crops in groups], across)

    def cells(self, sheets: Sequence[Image.Image], across: int) -> np.ndarray:
        """Embeds the `across`² cells of each picture, as (pictures, cells, width)."""
        keys = [digest(np.asarray(sheet)) for sheet in sheets]
        store = self._cache.arrays("mosaics", self._encoder.fingerprint, across)
        todo, by_key = store.missing(keys), dict(zip(keys, sheets, strict=True))
        if todo:
            size = self._extractor.batch_size(self._encoder.loaded)
            with store.writer() as add, progress("Crops", len(todo)) as bar:
                for batch in batched(todo, size):
                    add(batch, {"rows": self._tiles([by_key[key] for key in batch], across)})
                    bar.update(len(batch))
        return store.read(keys, "rows").astype(np.float32)

    def _tiles(self, sheets: Sequence[Image.Image], across: int) -> np.ndarray:
        """Encodes a batch of mosaics, and returns their tiles' embeddings."""
        model = self._encoder.loaded
        batch = np.stack([*map(model.inputs, sheets)])
        if model.pooling is None:
            return model.embed_images(batch)[:, None].repeat(across**2, axis=1).astype(np.float16)
        return embed_cells(model, model.image_tokens(batch), (across, across))
