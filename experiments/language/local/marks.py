"""Pictures in which marks are looked for, and what a mark is called."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from coe_jax.audit import MASK_SIDE

_STRONG = 0.4
_LINES_A_SIDE = 0.6  # the share of two sides of the photo that a border covers
OVERLAY, BACKDROP, _BORDER = "overlay", "backdrop", "border"
KINDS = ("logo", "watermark", "text", "caption text", "date stamp", "sticker", "label", "ruler")
NAMES = (*KINDS, OVERLAY, BACKDROP, _BORDER)


def small(pictures: Sequence[Image.Image]) -> np.ndarray:
    size = MASK_SIDE, MASK_SIDE
    shrunk = [picture.resize(size, Image.Resampling.BOX) for picture in pictures]
    return np.array(shrunk, np.int16).reshape(len(pictures), *size, 3)


def strong_part(strength: np.ndarray) -> np.ndarray:
    """Where a patch's map is strong, at the size of `small`."""
    return np.asarray(Image.fromarray(strength).resize((MASK_SIDE, MASK_SIDE))) > _STRONG * 255


def plain_name(mask: np.ndarray) -> str:
    """What its shape alone says."""
    sides = [mask[0].mean(), mask[-1].mean(), mask[:, 0].mean(), mask[:, -1].mean()]
    return _BORDER if sorted(sides)[-2] > _LINES_A_SIDE else OVERLAY
