"""A trial's photos as a page shows them: before, after and control, each with its answer."""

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
    image: str
    given: bool  # the cue was inserted; if not, it was removed
    pictures: list[str]  # before, after and control, within the work folder
    answers: list[str]
    probabilities: list[float]
    cropped: bool = False  # a crop stood in for the photo


def outline(mask: np.ndarray) -> str:
    """As an SVG path, in hundredths of the picture."""
    from skimage import measure

    parts = []
    for contour in measure.find_contours(np.pad(mask, 1), 0.5):
        points = (measure.approximate_polygon(contour, 0.7)[:, ::-1] - 0.5) * 100 / len(mask)
        parts.append("M" + "L".join(f"{x:.0f} {y:.0f}" for x, y in points.clip(0, 100)) + "Z")
    return "".join(parts)


class TrialExamples(NamedTuple):
    cache: Cache
    head: Head
    class_names: Sequence[str]

    def _kept(self, picture: Image.Image) -> str:
        picture = picture.copy()
        picture.thumbnail((448, 448))
        content = jpeg(picture, quality=92, subsampling=0)
        name = f"{self.cache.name('edits', 1)}/{digest(content)}.jpg"
        if not (self.cache.owner.root / name).exists():
            self.cache.owner.write(name, content)
        return name

    def of(self, asked: Asked, image: str, given: bool) -> TrialExample:
        chances = np.asarray(probabilities(asked.features @ self.head[0].T + self.head[1]))
        return TrialExample(
            image,
            given,
            [
                *map(
                    self._kept,
                    (asked.before, asked.edit.picture, asked.edit.control or asked.before),
                )
            ],
            [self.class_names[index] for index in chances.argmax(axis=1)],
            chances.max(axis=1).astype(float).round(4).tolist(),
            asked.is_cropped,
        )
