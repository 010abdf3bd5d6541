"""The parts of photos that stand for a channel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from bridge.protocols import Layer

PATCHES_PER_CHANNEL = 15
MAP_SIZE = 28
# A patch is where its map exceeds this share of its maximum.
MASK_THRESHOLD = 0.2
CROP_SIDES = 0.45, 0.6, 0.8, 1  # of a patch on a page, with enough around it to be recognised


class Patch(NamedTuple):
    image: str  # the photo's key
    map: np.ndarray  # (MAP_SIZE, MAP_SIZE) bytes, 255 at the strongest place

    def weights(self, size: int) -> np.ndarray:
        """(size, size): the map within the mask, averaged over cells; never all zero."""
        inside = np.where(self.map > MASK_THRESHOLD * 255, self.map, 0).astype(np.float32)
        cells = np.asarray(Image.fromarray(inside).resize((size, size), Image.Resampling.BOX))
        return cells / cells.sum() if cells.any() else np.full_like(cells, 1 / cells.size)

    def cut(self, view: Image.Image, outside: float = 0) -> Image.Image:
        """The photo as the model saw it, with all but the patch darkened to `outside`."""
        smooth = Image.fromarray(self.map).resize(view.size, Image.Resampling.BILINEAR)
        mask = smooth.point(lambda value: 255 * (value > MASK_THRESHOLD * 255))
        return Image.composite(view, view.point(lambda value: int(value * outside)), mask)


def whole(image: str) -> Patch:
    return Patch(image, np.full((MAP_SIZE, MAP_SIZE), 255, np.uint8))


def under_heatmap(image: str, heatmap: np.ndarray) -> Patch:
    """Where a signed heatmap of the pixels is positive."""
    heat = ndimage.gaussian_filter(heatmap.astype(np.float32).clip(min=0), len(heatmap) / 40)
    cells = np.asarray(Image.fromarray(heat).resize((MAP_SIZE, MAP_SIZE), Image.Resampling.BOX))
    if not cells.any():
        return whole(image)
    return Patch(image, (255 * cells / cells.max()).round().astype(np.uint8))


class PhotoPatch:
    """A part of a photo, with the photo.

    Attributes:
        name: The photo's name.
        map: (28, 28) bytes over the picture, 255 where the channel acts most.
    """

    def __init__(self, name: str, patch: Patch, view: Callable[[str], Image.Image]):
        self.name, self.map, self.patch = name, patch.map, patch
        self._view = view

    def picture(self) -> Image.Image:
        """The photo as the model saw it."""
        return self._view(self.patch.image)

    def masked(self, outside: float = 0) -> Image.Image:
        """The picture, with all but the patch darkened.

        Args:
            outside: How much brightness the rest keeps, from 0 to 1.
        """
        return self.patch.cut(self.picture(), outside)


class ChannelPatches(NamedTuple):
    """What a describer is shown of one channel."""

    layer: Layer
    patches: list[PhotoPatch]  # strongest first


def shrunk(values: np.ndarray, size: int = MAP_SIZE) -> np.ndarray:
    """A map as (size, size), scaled so that its largest magnitude is 1."""
    resized = np.asarray(Image.fromarray(values).resize((size, size), Image.Resampling.BILINEAR))
    return resized / max(np.abs(resized).max(), np.float32(1e-30))


def patch_maps(maps: np.ndarray) -> np.ndarray:
    """The positive part as bytes. A map without one, like a class token's, is the whole image."""
    positive = np.array([shrunk(values.clip(min=0)) for values in maps])
    # Strided shortcuts leave relevance on every other position only; the blur closes the gaps.
    smooth = ndimage.gaussian_filter(positive, 0.9, mode="mirror", radius=2, axes=(1, 2))
    peaks = smooth.max(axis=(1, 2), keepdims=True)
    shares = np.divide(smooth, peaks, out=np.ones_like(smooth), where=peaks > 0)
    return (255 * shares).round().astype(np.uint8)
