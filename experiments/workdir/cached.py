"""Puts a classifier and an encoder behind a work folder's cache, for every pipeline to use."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.progress import batched

from .cache import Cache
from .cells import Cells
from .extraction import Extractor
from .models import LazyClassifier, LazyEncoder
from .views import Views


class Readable(NamedTuple):
    """The positions and keys of those among some photos that could be read."""

    rows: list[int]  # their positions
    keys: list[str]


class CachedModels:
    """A classifier and an encoder whose results are cached in a work folder.

    Each result is computed once, and a model loads only for a result that is missing.
    """

    def __init__(
        self, cache: Cache, extractor: Extractor, classifier: LazyClassifier, encoder: LazyEncoder
    ):
        self.cache, self.extractor = cache, extractor
        self.classifier, self.encoder = classifier, encoder
        self.workdir = cache.owner.root
        self.views = Views(cache, extractor, classifier)
        self.cells = Cells(cache, extractor, classifier, self.views)

    def of_output(self, row: int, baseline: float, scale: float) -> "CachedModels":
        """Returns these models with `LazyClassifier.of_output` as the classifier."""
        classifier = self.classifier.of_output(row, baseline, scale)
        return CachedModels(self.cache, self.extractor, classifier, self.encoder)

    def extract(self, paths: Sequence[Path], with_cells: bool = False) -> Readable:
        """Caches the photos' features, and their cells if asked. Returns the readable photos."""
        keys = self.extractor.identify(paths)
        if with_cells:
            self.cells.prepare(keys)
        store = self.extractor.features(self.classifier, keys)
        rows = [row for row, key in enumerate(keys) if key in store]
        return Readable(rows, [keys[row] for row in rows])

    def features(self, keys: Sequence[str]) -> np.ndarray:
        """Reads the cached features of photos that `extract` has seen."""
        return self.extractor.feature_store(self.classifier).read(keys, "rows")

    def logits(self, keys: Sequence[str]) -> np.ndarray:
        """Computes the logits of photos that `extract` has seen, as (photos, classes)."""
        return self.classifier.logits(self.features(keys))

    def features_of_views(self, views: Sequence[Image.Image]) -> np.ndarray:
        """Runs the model on views, which may have been edited. The features are not cached."""
        model, rows = self.classifier.loaded, []
        for batch in batched(views, self.extractor.batch_size(model)):
            by_shape = itertools.groupby(map(model.preprocessing.inputs_of, batch), np.shape)
            rows += [model.features(np.stack(list(alike))) for _, alike in by_shape]
        return np.concatenate(rows)
