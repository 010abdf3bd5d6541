"""Stores a trial's photos for a page to show: before, after and control, each with its answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.protocols import Head
from coe_jax.bottleneck import probabilities

from ...cues.harness import Asked
from ...workdir.cache import Cache
from ...workdir.hashing import digest
from ...workdir.views import jpeg


class TrialExample(NamedTuple):
    """One edited photo of a trial, with the model's answers before, after and for the control."""

    image: str
    given: bool  # the cue was inserted; if not, it was removed
    pictures: list[str]  # before, after and control, within the work folder
    answers: list[str]
    probabilities: list[float]
    cropped: bool = False  # a crop stood in for the photo


class TrialExamples(NamedTuple):
    """Makes examples of edited photos, and stores their pictures in the work folder."""

    cache: Cache
    head: Head
    class_names: Sequence[str]

    def _store(self, picture: Image.Image) -> str:
        """Stores a picture as a small JPEG, and returns its path within the work folder."""
        picture = picture.copy()
        picture.thumbnail((448, 448))
        content = jpeg(picture, quality=92, subsampling=0)
        name = f"{self.cache.name('edits', 1)}/{digest(content)}.jpg"
        if not (self.cache.owner.root / name).exists():
            self.cache.owner.write(name, content)
        return name

    def of(self, asked: Asked, image: str, given: bool) -> TrialExample:
        """Makes the example of one edit. `given` says that it was an insertion, not a removal."""
        chances = np.asarray(probabilities(asked.features @ self.head[0].T + self.head[1]))
        pictures = asked.before, asked.edit.picture, asked.edit.control or asked.before
        return TrialExample(
            image,
            given,
            [self._store(picture) for picture in pictures],
            [self.class_names[index] for index in chances.argmax(axis=1)],
            chances.max(axis=1).astype(float).round(4).tolist(),
            asked.is_cropped,
        )
