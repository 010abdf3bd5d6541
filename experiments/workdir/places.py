"""Where in a photo a classifier's features come from."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bridge.photos.batches import load_batches
from bridge.progress import batched
from coe_jax.files import ReadOnlyError

from .cache import ArrayStore, Cache
from .extraction import Extractor
from .hashing import digest
from .models import LazyClassifier
from .views import Views

if TYPE_CHECKING:
    from bridge.models.places import PlaceReader
    from bridge.models.places import Places as FoundPlaces
    from bridge.relevance.tracer import Tracer

Grid = tuple[int, int]  # rows and columns
_ROWS_AT_ONCE = 4096
_MAX_SIDE, _MAX_TOKEN_SIDE = 8, 16
# A transformer's tokens are about their own place half way up. Two thirds up they decide the
# class, and later the class token has gathered most of that.
_LOCAL_DEPTH, _DECIDING_DEPTH = 1 / 2, 2 / 3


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
    def _any_reader(self) -> Callable[[Any], "FoundPlaces"] | None:
        if self._reader is not None:
            return self._reader
        model = self._classifier.loaded
        from bridge.relevance.layers import layer_places, placed_layer

        try:
            layer = placed_layer(model.module, model.sample.to(model.device), _LOCAL_DEPTH)
        except ValueError:  # it has no spatial layer at all
            return None
        return functools.partial(layer_places, model, layer)

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        def find() -> dict[str, Any]:
            reader, pooled = self._any_reader, self._reader is not None
            sides = reader(self._classifier.loaded.sample).places.shape[1:3] if reader else ()
            most = _MAX_SIDE if pooled else _MAX_TOKEN_SIDE
            cells = [math.ceil(side / math.ceil(side / most)) for side in sides]
            return {"pooled": pooled, "cells": cells}

        return self._cache.records("layouts").fetch(self._classifier.backbone_key, find)

    @property
    def cells(self) -> Grid | None:
        """Those of `read`; `None` for a model without any spatial layer."""
        return tuple(self._layout["cells"]) or None

    @property
    def grid(self) -> Grid | None:
        """The `cells`, if the features are their average. If not, they are an inner layer's."""
        return self.cells if self._layout["pooled"] else None

    @property
    def _store(self) -> ArrayStore:
        return self._cache.arrays("places", self._classifier.backbone_key)

    def prepare(self, keys: Sequence[str]) -> None:
        """Caches the readable photos' places, and in the same pass their features and views."""
        todo = self._store.missing(keys)
        if self.cells is not None and self._extractor.any_readable(todo):
            self._extract(todo)
        features = self._extractor.feature_store(self._classifier)
        known = [key for key in features.missing(keys) if key in self._store]
        for batch in batched(known, _ROWS_AT_ONCE):
            features.add(batch, {"rows": self._store.read(batch, "features")})

    def _extract(self, keys: Sequence[str]) -> None:
        model, reader = self._classifier.loaded, self._any_reader
        assert reader is not None and self.cells is not None
        from torch.nn.functional import adaptive_avg_pool2d

        size = self._extractor.batch_size(model.device)
        batches = load_batches("Features", keys, self._extractor.open, model.preprocess, size)
        with self._store.writer() as add:
            for done, batch in batches:
                found = reader(batch)
                cells = adaptive_avg_pool2d(found.places.movedim(3, 1), self.cells)
                rows = cells.flatten(2).transpose(1, 2).float().cpu().numpy()
                scale = np.abs(rows).max(axis=(1, 2), keepdims=True) + np.float32(1e-30)
                self._views.keep(done, batch)
                arrays = {"rows": (rows / scale).astype(np.float16), "scale": scale}
                add(done, {**arrays, "features": found.features.float().cpu().numpy()})

    def read(self, keys: Sequence[str]) -> np.ndarray:
        """(photos, cells, features) of prepared photos, to three digits."""
        return self._store.read(keys, "rows") * self._store.read(keys, "scale")

    def _tracer(self, measure: str) -> "Tracer":
        model = self._classifier.loaded
        from bridge.relevance.layers import placed_layer
        from bridge.relevance.tracer import Tracer

        layer = placed_layer(model.module, model.sample.to(model.device), _DECIDING_DEPTH)
        return Tracer(model, [layer], measure)

    @functools.cached_property
    def tracer(self) -> "Tracer":
        return self._tracer("relevance")

    @functools.cached_property
    def _any_tracer(self) -> "Tracer | None":
        with contextlib.suppress(ValueError):
            return self.tracer
        with contextlib.suppress(ValueError):
            return self._tracer("gradient")
        return None  # it has no spatial layer

    def decision_map(self, key: str, direction: np.ndarray) -> np.ndarray | None:
        """Where `direction`·features comes from in a photo, from −1 to 1."""

        def compute() -> list[list[float]]:
            photo = self._extractor.require(key)
            if self._reader is None and self._any_tracer is None:
                return []
            tracer = None if self._reader else self._any_tracer
            (values,) = self.maps(photo, direction[None], np.zeros(1, np.float32), tracer)
            return (values / (np.abs(values).max() or 1)).astype(float).round(2).tolist()

        records = self._cache.records("decisions", self._classifier.fingerprint)
        name = digest(key, direction)
        if (values := records.get(name)) is None:
            values = compute()
            with contextlib.suppress(ReadOnlyError):
                records.put(name, values)
        return np.array(values, np.float32) if values else None

    def maps(
        self, photo: Any, weight: np.ndarray, bias: np.ndarray, tracer: "Tracer | None" = None
    ) -> np.ndarray:
        """(rows of `weight`, height, width): where `weight`·features + `bias` comes from.

        With a `grid`, each map's mean is that score. Without, it is the places' relevance for it.
        """
        batch = self._classifier.loaded.preprocess(photo)[None]
        import torch

        if self._reader is not None:
            places = self._reader(batch).places[0].float().cpu().numpy()
            return np.moveaxis(places @ weight.T + bias, 2, 0)
        with (tracer or self.tracer).trace(batch, [-1]) as trace:
            maps = torch.cat([trace.projected_maps(0, torch.tensor(row)) for row in weight])
        return maps.cpu().numpy() * maps[0].numel()
