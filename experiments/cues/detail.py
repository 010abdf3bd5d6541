"""Fine detail, whatever made it: the subject's texture, or processing that has no name here."""

import dataclasses
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageFilter

from coe_jax.audit.marks import MASK_SIDE

from .cue import Swap, is_nearest_a_donor
from .photos import Photos
from .processes import detail_of

_PIECE, _AROUND = 6, 2  # pixels: a piece's side, and how far beyond it the shapes must agree
RIM = np.pad(np.zeros((MASK_SIDE * 5 // 7,) * 2, bool), MASK_SIDE // 7, constant_values=True)


def _coarse(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.filter(ImageFilter.GaussianBlur(_PIECE / 4)), np.float32)


def _pieces(pixels: np.ndarray, step: int, margin: int = 0) -> np.ndarray:
    """(rows, columns, colours, side, side): the piece that begins at every `step`."""
    padded = np.pad(pixels, [(margin, margin + _PIECE - 1)] * 2 + [(0, 0)], "symmetric")
    side = _PIECE + 2 * margin
    return sliding_window_view(padded, (side, side), axis=(0, 1))[::step, ::step]


def _shading(coarse: np.ndarray, step: int) -> np.ndarray:
    """(pieces, values): the light and shade in and around each piece."""
    pieces = _pieces(coarse.mean(axis=2, keepdims=True), step, _AROUND)[..., ::2, ::2]
    values = pieces.reshape(-1, pieces[0, 0].size)
    return values - values.mean(axis=1, keepdims=True)


def _nearest(pieces: np.ndarray, offered: np.ndarray) -> np.ndarray:
    """In a third of the time of SciPy's `vq`, since each block of scores stays in the cache."""
    # The nearest has the largest piece·other − |other|²/2, which is one product with a row more.
    columns = np.vstack([offered.T, -np.square(offered).sum(axis=1) / 2])
    rows = np.pad(pieces, ((0, 0), (0, 1)), constant_values=1)
    blocks = np.array_split(rows, math.ceil(len(rows) / 64))
    return np.concatenate([(block @ columns).argmax(axis=1) for block in blocks])


@dataclasses.dataclass(frozen=True)
class Detail(Swap):
    """Each small piece of a photo takes the detail of the donor's piece that is shaded most alike.
    So the photo keeps its own outlines, and none of the donor's come along.
    """

    aspect = "detail"
    from_the_rim: bool = False  # only the donors' pieces within `RIM` are taken

    def swapped(self, picture: Image.Image, donor: Image.Image) -> Image.Image:
        own, theirs = _coarse(picture), _coarse(donor)
        step = math.ceil(max(donor.size) / MASK_SIDE)
        details = _pieces(donor - theirs, step)
        offered = np.arange(details.shape[0] * details.shape[1])
        if self.from_the_rim:
            rim = np.asarray(Image.fromarray(RIM).resize(details.shape[1::-1]))
            offered = offered[rim.ravel()]
        nearest = _nearest(_shading(own, _PIECE), _shading(theirs, step)[offered])
        pieces = details[np.unravel_index(offered[nearest], details.shape[:2])]
        grid = pieces.reshape(math.ceil(picture.height / _PIECE), -1, 3, _PIECE, _PIECE)
        detail = grid.transpose(0, 3, 1, 4, 2).reshape(len(grid) * _PIECE, -1, 3)
        pixels = own + detail[: picture.height, : picture.width]
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    def shows(self, photos: Photos, key: str) -> bool:
        return is_nearest_a_donor(self, detail_of, photos, key)
