"""Where in a photo a classifier's features come from."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.photos.batches import load_batches

from .cache import ArrayStore, Cache
from .extraction import Extractor
from .models import LazyClassifier
from .views import Views

if TYPE_CHECKING:
    from bridge.models.places import PlaceReader
    from bridge.relevance.tracer import Tracer

Grid = tuple[int, int]  # rows and columns
_MAX_SIDE = 8


class Places:
    """Features by place, for a model that averages a spatial map; relevance for any other."""

    def __init__(
        self, cache: Cache, extractor: Extractor, classifier: LazyClassifier, views: Views
    ):
        self._cache, self._extractor = cache, extractor
        self._classifier, self._views = classifier, views

    @functools.cached_property
    def _reader(self) -> "PlaceReader | None":
        classifier = self._classifier.loaded
        from bridge.models.places import find_places

        return find_places(classifier)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """The cells of `read`, or `None` if the features are no average over places."""

        def find() -> list[int]:
            if self._reader is None:
                return []
            sides = self._reader(self._classifier.loaded.sample).places.shape[1:3]
            return [math.ceil(side / math.ceil(side / _MAX_SIDE)) for side in sides]

        sides = self._cache.records("grids").fetch(self._classifier.fingerprint, find)
        return (sides[0], sides[1]) if sides else None

    @property
    def _store(self) -> ArrayStore:
        return self._cache.arrays("places", self._classifier.fingerprint)

    def prepare(self, keys: Sequence[str]) -> None:
        """Caches the readable photos' places, and in the same pass their features and views."""
        todo = self._store.missing(keys)
        if self.grid is None or not self._extractor.any_readable(todo):
            return
        from torch.nn.functional import adaptive_avg_pool2d

        model, reader = self._classifier.loaded, self._reader
        assert reader is not None
        size = self._extractor.batch_size(model.device)
        batches = load_batches("Features", todo, self._extractor.open, model.preprocess, size)
        features = self._extractor.feature_store(self._classifier)
        with self._store.writer() as add, features.writer() as add_features:
            for done, batch in batches:
                found = reader(batch)
                cells = adaptive_avg_pool2d(found.places.movedim(3, 1), self.grid)
                rows = cells.flatten(2).transpose(1, 2).float().cpu().numpy()
                scale = np.abs(rows).max(axis=(1, 2), keepdims=True) + np.float32(1e-30)
                self._views.keep(done, batch)
                add_features(done, {"rows": found.features.float().cpu().numpy()})
                add(done, {"rows": (rows / scale).astype(np.float16), "scale": scale})

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """(photos, cells, features) of prepared photos, to three digits."""
        return self._store.read(keys, "rows") * self._store.read(keys, "scale")

    @functools.cached_property
    def tracer(self) -> "Tracer":
        """Of the deepest layer at which a decision still lies in places."""
        model = self._classifier.loaded
        from bridge.relevance.layers import placed_layer
        from bridge.relevance.tracer import Tracer

        return Tracer(model, [placed_layer(model.module, model.sample.to(model.device))], True)

    def maps(self, photo: Any, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """(rows of `weight`, height, width): where `weight`·features + `bias` comes from.

        With a `grid`, each map's mean is that score. Without, it is the places' relevance for it.
        """
        batch = self._classifier.loaded.preprocess(photo)[None]
        import torch

        if self._reader is not None:
            places = self._reader(batch).places[0].float().cpu().numpy()
            return np.moveaxis(places @ weight.T + bias, 2, 0)
        with self.tracer.trace(batch, [-1]) as trace:
            maps = torch.cat([trace.projected_maps(0, torch.tensor(row)) for row in weight])
        return maps.cpu().numpy() * maps[0].numel()
