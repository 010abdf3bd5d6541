"""Layers, channels and the image patches that stand for them."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

PATCHES_PER_CHANNEL = 15
MAP_SIZE = 28
# A patch is where its map exceeds this share of its maximum.
MASK_THRESHOLD = 0.2


class Layer(NamedTuple):
    name: str
    channels: int
    axis: int  # of the channels in the layer's output
    depth: float  # the share of the model's weighted layers that have run by its end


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


class ChannelPatches(NamedTuple):
    layer: Layer
    patches: list[Patch]  # strongest first


class Numbering:
    """One running number for the channels of all layers."""

    def __init__(self, layers: Sequence[Layer]):
        self.layers = list(layers)
        self._starts = [0, *itertools.accumulate(layer.channels for layer in layers)]

    def __len__(self) -> int:
        return self._starts[-1]

    def span(self, index: int) -> slice:
        return slice(self._starts[index], self._starts[index + 1])

    def locate(self, number: int) -> tuple[int, int]:
        """The layer's position, and the channel within it."""
        index = bisect.bisect_right(self._starts, number) - 1
        return index, number - self._starts[index]

    def number(self, layer: str, channel: int) -> int:
        names = [known.name for known in self.layers]
        if layer not in names:
            raise ValueError(f"The atlas has the layers {', '.join(names)}, not {layer!r}.")
        index = names.index(layer)
        if not 0 <= channel < self.layers[index].channels:
            raise ValueError(f"{layer} has {self.layers[index].channels} channels, not {channel}.")
        return self._starts[index] + channel
