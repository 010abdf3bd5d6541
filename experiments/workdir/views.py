"""Photos as the classifier sees them, so that masks line up with pixels."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from bridge.photos.decoding import UnreadableImageError, open_photo
from coe_jax.files import atomic_write

from .cache import Cache
from .extraction import Extractor
from .models import LazyClassifier

_MAX_SIDE = 448


class Views:
    """Kept as JPEG files, so that pages and describers need neither the model nor the originals."""

    def __init__(self, cache: Cache, extractor: Extractor, classifier: LazyClassifier):
        self._cache, self._extractor, self._classifier = cache, extractor, classifier

    @property
    def key(self) -> str:
        """The same for models that crop alike."""
        return self._classifier.view_key

    def path(self, key: str) -> Path:
        return self._cache.folder("views", self.key) / f"{key}.jpg"

    def _write(self, key: str, inputs: Any) -> None:
        view = self._classifier.loaded.view(inputs)
        view.thumbnail((_MAX_SIDE, _MAX_SIDE))
        with atomic_write(self.path(key)) as file:
            view.save(file, "JPEG", quality=95, subsampling=0)

    def keep(self, keys: Sequence[str], batch: Iterable) -> None:
        """Stores the views of images that are preprocessed already."""
        for key, inputs in zip(keys, batch, strict=True):
            if not self.path(key).exists():
                self._write(key, inputs)

    def open(self, key: str) -> Image.Image:
        """The view, made again if it is missing or damaged."""
        try:
            return open_photo(self.path(key))
        except UnreadableImageError:
            photo = self._extractor.require(key)
        self._write(key, self._classifier.loaded.preprocess(photo))
        return open_photo(self.path(key))
