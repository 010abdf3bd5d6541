"""Prepares the small pictures in which marks are looked for, and lists the names of marks."""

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
    """Shrinks pictures to the size of a mask, as (pictures, side, side, 3) signed integers."""
    size = MASK_SIDE, MASK_SIDE
    shrunk = [picture.resize(size, Image.Resampling.BOX) for picture in pictures]
    return np.array(shrunk, np.int16).reshape(len(pictures), *size, 3)


def strong_part(strength: np.ndarray) -> np.ndarray:
    """Returns a mask of where a patch's map is strong, at the size of `small`."""
    return np.asarray(Image.fromarray(strength).resize((MASK_SIDE, MASK_SIDE))) > _STRONG * 255


def plain_name(mask: np.ndarray) -> str:
    """Names a mark by its shape alone: "border" if it lines two sides, or else "overlay"."""
    sides = [mask[0].mean(), mask[-1].mean(), mask[:, 0].mean(), mask[:, -1].mean()]
    return _BORDER if sorted(sides)[-2] > _LINES_A_SIDE else OVERLAY
