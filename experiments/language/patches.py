"""Represents patches: the parts of photos that a channel responds to."""

from collections.abc import Callable, Sequence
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
    """A part of a photo, given by the photo's key and a map of strengths over it."""

    image: str  # the photo's key
    map: np.ndarray  # (MAP_SIZE, MAP_SIZE) bytes, 255 at the strongest place

    def weights(self, size: int) -> np.ndarray:
        """Returns (size, size) pooling weights that sum to 1: the map within the mask, by cell.

        They are uniform if the mask is empty.
        """
        inside = np.where(self.map > MASK_THRESHOLD * 255, self.map, 0).astype(np.float32)
        cells = np.asarray(Image.fromarray(inside).resize((size, size), Image.Resampling.BOX))
        return cells / cells.sum() if cells.any() else np.full_like(cells, 1 / cells.size)

    def cut(self, view: Image.Image, outside: float = 0) -> Image.Image:
        """Darkens all of `view` but the patch, to the share `outside` of its brightness."""
        smooth = Image.fromarray(self.map).resize(view.size, Image.Resampling.BILINEAR)
        mask = smooth.point(lambda value: 255 * (value > MASK_THRESHOLD * 255))
        return Image.composite(view, view.point(lambda value: int(value * outside)), mask)


def whole(image: str) -> Patch:
    """Returns the patch that covers all of a photo."""
    return Patch(image, np.full((MAP_SIZE, MAP_SIZE), 255, np.uint8))


def under_heatmap(image: str, heatmap: np.ndarray) -> Patch:
    """Returns the patch where a signed heatmap of the pixels is positive, or the whole photo."""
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
        """Returns the photo as the model saw it."""
        return self._view(self.patch.image)

    def masked(self, outside: float = 0) -> Image.Image:
        """Returns the picture, with all but the patch darkened.

        Args:
            outside: How much brightness the rest keeps, from 0 to 1.
        """
        return self.patch.cut(self.picture(), outside)


class ChannelPatches(NamedTuple):
    """One channel's layer and patches, as a describer is shown them."""

    layer: Layer
    patches: list[PhotoPatch]  # strongest first
    activations: (
        Sequence[float] | np.ndarray
    ) = ()  # on a sample of the probe photos: `Context.reference`

    @property
    def are_whole_photos(self) -> bool:
        """Says whether the channel has no map, as a class token has none."""
        return all(np.ptp(shown.map) == 0 for shown in self.patches)


def shrunk(values: np.ndarray, size: int = MAP_SIZE) -> np.ndarray:
    """Resizes a map to (size, size), and scales it so that its largest magnitude is 1."""
    resized = np.asarray(Image.fromarray(values).resize((size, size), Image.Resampling.BILINEAR))
    return resized / max(np.abs(resized).max(), np.float32(1e-30))


def patch_maps(maps: np.ndarray) -> np.ndarray:
    """Turns channels' maps into patches' maps: the positive part, shrunk and blurred, as bytes.

    A map without a positive part, like a class token's, becomes the whole image.
    """
    positive = np.array([shrunk(values.clip(min=0)) for values in maps])
    # Strided shortcuts leave relevance on every other position only; the blur closes the gaps.
    smooth = ndimage.gaussian_filter(positive, 0.9, mode="mirror", radius=2, axes=(1, 2))
    peaks = smooth.max(axis=(1, 2), keepdims=True)
    shares = np.divide(smooth, peaks, out=np.ones_like(smooth), where=peaks > 0)
    return (255 * shares).round().astype(np.uint8)
