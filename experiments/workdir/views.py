"""Caches photos as the classifier sees them, so that masks line up with pixels."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bridge.photos.decoding import UnreadableImageError, open_photo
from bridge.photos.preprocessing import LARGEST_VIEW

from .cache import Cache
from .extraction import Extractor
from .models import LazyClassifier


class Views:
    """The cache of views: photos resized and cropped as the classifier sees them.

    They are kept as JPEG files, so that pages and describers need neither the model nor the
    originals.
    """

    def __init__(self, cache: Cache, extractor: Extractor, classifier: LazyClassifier):
        self._cache, self._extractor, self._classifier = cache, extractor, classifier

    @property
    def key(self) -> str:
        """Gives the key of this cache of views, which is the same for models that crop alike."""
        return self._classifier.view_key

    def name(self, key: str) -> str:
        """Returns the path of a photo's view, relative to the work folder."""
        return f"{self._cache.name('views', self.key)}/{key}.jpg"

    def path(self, key: str) -> Path:
        """Returns the absolute path of a photo's view, which need not exist yet."""
        return self._cache.owner.root / self.name(key)

    def _write(self, key: str, inputs: np.ndarray | None = None) -> None:
        """Stores a photo's view. Its preprocessed inputs may spare reading it again."""
        preprocessing = self._classifier.loaded.preprocessing
        if inputs is None or preprocessing.scaling is None:
            view = preprocessing.view_of(self._extractor.require(key))
        else:
            view = preprocessing.view(inputs)
        view.thumbnail((LARGEST_VIEW, LARGEST_VIEW))
        self._cache.owner.write(self.name(key), jpeg(view, quality=95, subsampling=0))

    def keep(self, keys: Sequence[str], batch: Iterable) -> None:
        """Stores the views of images that are preprocessed already."""
        for key, inputs in zip(keys, batch, strict=True):
            if not self.path(key).exists():
                self._write(key, inputs)

    def open(self, key: str) -> Image.Image:
        """Opens a photo's view, and makes it again if it is missing or damaged."""
        try:
            return open_photo(self.path(key))
        except UnreadableImageError:
            self._write(key)
        return open_photo(self.path(key))


def jpeg(picture: Image.Image, **options: Any) -> bytes:
    """Encodes a picture as JPEG, with Pillow's options."""
    file = io.BytesIO()
    picture.save(file, "JPEG", **options)
    return file.getvalue()


def data_url(picture: Image.Image, quality: int = 82) -> str:
    """Encodes a picture as a JPEG data URL, which can sit in a page or a request."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg(picture, quality=quality)).decode()
