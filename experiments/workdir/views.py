"""Photos as the classifier sees them, so that masks line up with pixels."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from bridge.photos.decoding import MODEL_VIEW, UnreadableImageError, open_photo

from .cache import Cache
from .extraction import Extractor
from .models import LazyClassifier

if TYPE_CHECKING:
    from bridge.models.classifier import Classifier

_MAX_SIDE = 448


class Views:
    """Kept as JPEG files, so that pages and describers need neither the model nor the originals."""

    def __init__(self, cache: Cache, extractor: Extractor, classifier: LazyClassifier):
        self._cache, self._extractor, self._classifier = cache, extractor, classifier

    @property
    def key(self) -> str:
        """The same for models that crop alike."""
        return self._classifier.view_key

    def name(self, key: str) -> str:
        """Within the work folder."""
        return f"{self._cache.name('views', self.key)}/{key}.jpg"

    def path(self, key: str) -> Path:
        return self._cache.owner.root / self.name(key)

    def _write(self, key: str, inputs: Any) -> None:
        view = self._classifier.loaded.view(inputs)
        view.thumbnail((_MAX_SIDE, _MAX_SIDE))
        self._cache.owner.write(self.name(key), jpeg(view, quality=95, subsampling=0))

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


def jpeg(picture: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", **options)
    return file.getvalue()


def data_url(picture: Image.Image, quality: int = 82) -> str:
    """The picture as a JPEG that can sit in a page or a request."""
    return "data:image/jpeg;base64," + base64.b64encode(jpeg(picture, quality=quality)).decode()


def view_window(model: "Classifier", size: tuple[int, int]) -> tuple[float, float, float, float]:
    """Left, top, right and bottom of the view, as shares of a photo of this size."""
    edges = []
    for axis, length in enumerate(size):
        ramp = np.linspace(0, 255, length, dtype=np.float32)
        levels = np.broadcast_to(ramp if axis == 0 else ramp[:, None], size[::-1])
        photo = Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")
        seen = np.asarray(model.view(model.preprocess(photo)).convert("L")) / 255
        line = seen[len(seen) // 2] if axis == 0 else seen[:, seen.shape[1] // 2]
        positions = (np.arange(len(line)) + 0.5) / len(line)
        middle = slice(3 * len(line) // 8, 5 * len(line) // 8 + 1)  # clear of any padding
        slope, start = np.polyfit(positions[middle], line[middle], 1)
        edges.append((float(start), float(start + slope)))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def picture_of(model: "Classifier", inputs: Any) -> Image.Image:
    """A user's preprocessed tensor as a picture that `preprocess` turns back into it."""
    view = model.view(inputs) if inputs.shape == model.sample.shape[1:] else None
    if view is None or (model.inputs_of(view) - inputs).abs().max() > 0.1 * inputs.abs().max():
        raise ValueError(
            f"A tensor of shape {tuple(inputs.shape)} is normalised, but not as this model's "
            f"preprocessing does it, to {tuple(model.sample.shape[1:])}. Give that "
            "preprocessing along with the model, or photos that are not normalised."
        )
    view.info[MODEL_VIEW] = "1"
    return view
