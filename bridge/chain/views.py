"""Photos as the classifier sees them, so that masks line up with pixels."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

from bridge.chain.channels import Patch
from bridge.extraction import Extractor
from bridge.inputs.photos import open_photo
from bridge.models.lazy import LazyClassifier
from coe_jax.files import atomic_write

_MAX_SIDE = 448


class Views:
    """Kept as JPEG files, so that pages and describers need neither the model nor the originals."""

    def __init__(self, extractor: Extractor, classifier: LazyClassifier):
        self.extractor, self.classifier = extractor, classifier

    def _path(self, key: str) -> Path:
        return self.extractor.cache.folder("views", self.classifier.view_key) / f"{key}.jpg"

    def keep(self, keys: Sequence[str], batch: Iterable) -> None:
        """Stores the views of images that are preprocessed already."""
        for key, inputs in zip(keys, batch, strict=True):
            if not self._path(key).exists():
                view = self.classifier.loaded.view(inputs)
                view.thumbnail((_MAX_SIDE, _MAX_SIDE))
                with atomic_write(self._path(key)) as file:
                    view.save(file, "JPEG", quality=95, subsampling=0)

    def __getitem__(self, key: str) -> Image.Image:
        if not self._path(key).exists():
            self.keep([key], [self.classifier.loaded.preprocess(self.extractor.require(key))])
        return open_photo(self._path(key))


class AtlasPatch:
    """One of the images that stand for a channel."""

    def __init__(self, name: str, patch: Patch, views: Views):
        self.name = name
        self.map = patch.map  # bytes over the picture, 255 where the channel acts most
        self._patch, self._views = patch, views

    def picture(self) -> Image.Image:
        """The photo as the model saw it."""
        return self._views[self._patch.image]

    def masked(self, outside: float = 0) -> Image.Image:
        """The picture, with all but the patch darkened to `outside`."""
        return self._patch.cut(self.picture(), outside)
