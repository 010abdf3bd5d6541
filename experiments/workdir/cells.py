"""Computes and caches where in a photo a classifier's features come from."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.photos.batches import load_batches
from bridge.progress import batched
from bridge.protocols import Layer, Tracer
from coe_jax.arrays import average_pool

from .cache import ArrayStore, Cache
from .extraction import Extractor
from .models import LazyClassifier
from .views import Views

Grid = tuple[int, int]  # rows and columns
_ROWS_AT_ONCE = 4096
_MAX_SIDE, _MAX_TOKEN_SIDE = 8, 16
_MIDDLE_SIDE = 14


class _Layout(NamedTuple):
    """The grid of cells that is cached for a model, and how it relates to the features."""

    is_averaged: bool  # whether the features are the mean of the cells
    shape: Grid | None


class Cells:
    """A classifier's features for each cell of a photo, and maps of where a score comes from.

    The maps are exact for a model that averages a spatial map, and use relevance for any other.
    """

    def __init__(
        self, cache: Cache, extractor: Extractor, classifier: LazyClassifier, views: Views
    ):
        self._cache, self._extractor = cache, extractor
        self._classifier, self._views = classifier, views

    def _find_layout(self) -> _Layout:
        """Runs the model on its sample, to learn how many cells it has."""
        model = self._classifier.loaded
        _, cells = model.cells(model.preprocessing.sample)
        if cells is None:
            return _Layout(model.averages_cells, None)
        most = _MAX_SIDE if model.averages_cells else _MAX_TOKEN_SIDE
        rows, columns = (math.ceil(side / math.ceil(side / most)) for side in cells.shape[1:3])
        return _Layout(model.averages_cells, (rows, columns))

    @functools.cached_property
    def _layout(self) -> _Layout:
        return self._cache.memoised(self._find_layout, "layouts", self._classifier.backbone_key)()

    @property
    def shape(self) -> Grid | None:
        """Gives the rows and columns of the cells from `read`; `None` without a spatial layer."""
        return self._layout.shape

    @property
    def grid(self) -> Grid | None:
        """Gives the `shape` if the features are the mean of the cells, and otherwise `None`."""
        return self.shape if self._layout.is_averaged else None

    @property
    def _store(self) -> ArrayStore:
        return self._cache.arrays("places", self._classifier.backbone_key)

    def prepare(self, keys: Sequence[str]) -> None:
        """Caches the readable photos' cells, and in the same pass their features and views."""
        todo = self._store.missing(keys)
        if self.shape is not None and self._extractor.any_readable(todo):
            self._extract(todo, self.shape)
        features = self._extractor.feature_store(self._classifier)
        known = [key for key in features.missing(keys) if key in self._store]
        for batch in batched(known, _ROWS_AT_ONCE):
            features.add(batch, {"rows": self._store.read(batch, "features")})

    def _extract(self, keys: Sequence[str], shape: Grid) -> None:
        """Runs the model on photos, and caches their cells, features and views.

        The cells are pooled to `shape`, and stored in float16 with one scale for each photo.
        """
        model = self._classifier.loaded
        size = self._extractor.batch_size(model)
        batches = load_batches("Features", keys, self._extractor.open, model.preprocessing, size)
        with self._store.writer() as add:
            for done, batch in batches:
                features, cells = model.cells(batch)
                rows = average_pool(cells, shape).reshape(len(done), math.prod(shape), -1)
                scale = np.abs(rows).max(axis=(1, 2), keepdims=True) + np.float32(1e-30)
                self._views.keep(done, batch)
                arrays = {"rows": (rows / scale).astype(np.float16), "scale": scale}
                add(done, {**arrays, "features": features})

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """Reads the cells of prepared photos as (photos, cells, features), good to three digits."""
        return self._store.read(keys, "rows") * self._store.read(keys, "scale")

    @functools.cached_property
    def _middle_layer(self) -> Layer | None:
        key = self._classifier.backbone_key, "middle"
        return self._cache.memoised(self._find_middle_layer, "layouts", *key)()

    def _find_middle_layer(self) -> Layer | None:
        """Finds the spatial layer half way up, if the cached cells are those of the last one."""
        model = self._classifier.loaded
        if self.grid is not None:
            with contextlib.suppress(ValueError):  # it has no layers to choose from
                half_way = model.deciding_layer().depth / 2
                return min(model.layers(None), key=lambda layer: abs(layer.depth - half_way))
        return None

    def middle(self, keys: Sequence[str]) -> np.ndarray:
        """Gives the cells of a middle layer, as (photos, rows, columns, width).

        These tell what lies at a place, where the last layer's mostly tell the photo's class. A
        transformer's cached cells are such; a CNN's take another pass, and are not stored.
        """
        if (layer := self._middle_layer) is None:
            self.prepare(keys)
            return self.read(keys).reshape(len(keys), *(self.shape or ()), -1)
        model, parts = self._classifier.loaded, []
        tracer, channels = model.tracer([layer], "activation"), range(layer.channels)
        for batch_keys in batched(keys, self._extractor.batch_size(model)):
            inputs = [model.preprocessing.inputs_of(self._views.open(key)) for key in batch_keys]
            for _, alike in itertools.groupby(inputs, np.shape):
                batch = np.stack(list(alike))
                with tracer.trace(batch, [-1] * len(batch)) as trace:
                    maps = [trace.maps(0, [i] * len(channels), channels) for i in range(len(batch))]
                cells = np.moveaxis(np.array(maps), 1, 3)
                parts.append(average_pool(cells, (_MIDDLE_SIDE, _MIDDLE_SIDE)))
        return np.concatenate(parts)

    @functools.cached_property
    def _tracer(self) -> Tracer:
        """Builds the relevance tracer of the model's deciding layer."""
        model = self._classifier.loaded
        return model.tracer([model.deciding_layer()], "relevance")

    @functools.cached_property
    def _any_tracer(self) -> Tracer | None:
        """Returns the relevance tracer, else a gradient tracer, else `None`."""
        model = self._classifier.loaded
        with contextlib.suppress(ValueError):
            return self._tracer
        with contextlib.suppress(ValueError):
            return model.tracer([model.deciding_layer()], "gradient")
        return None  # it has no spatial layer

    def _find_decision_map(self, key: str, direction: np.ndarray) -> list[list[float]]:
        """Computes a `decision_map` as lists for JSON; empty without a spatial layer."""
        photo, tracer = self._extractor.require(key), None
        if self.grid is None and (tracer := self._any_tracer) is None:
            return []
        (values,) = self.maps(photo, direction[None], np.zeros(1, np.float32), tracer)
        return (values / (np.abs(values).max() or 1)).astype(float).round(2).tolist()

    def decision_map(self, key: str, direction: np.ndarray) -> np.ndarray | None:
        """Maps where `direction`·features comes from in a photo, from −1 to 1."""
        model = self._classifier.fingerprint
        values = self._cache.memoised(self._find_decision_map, "decisions", model)(key, direction)
        return np.array(values, np.float32) if values else None

    def maps(
        self, photo: Image.Image, weight: np.ndarray, bias: np.ndarray, tracer: Tracer | None = None
    ) -> np.ndarray:
        """Maps where each score `weight`·features + `bias` comes from in a photo.

        The result is (rows of `weight`, height, width).

        With a `grid`, each map's mean is that score. Without, it is the cells' relevance for it.
        """
        model = self._classifier.loaded
        batch = model.preprocessing(photo)[None]
        if model.averages_cells and (cells := model.cells(batch)[1]) is not None:
            return np.moveaxis(cells[0] @ weight.T + bias, 2, 0)
        with (tracer or self._tracer).trace(batch, [-1]) as trace:
            maps = np.concatenate([trace.projected_maps(0, row) for row in weight])
        return maps * maps[0].size
