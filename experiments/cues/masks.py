"""Makes, moves and stores masks, and edits a picture under one.

A mask is a square of `MASK_SIDE` booleans, stretched over the photo as the model sees it.
"""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter
from scipy import ndimage

from coe_jax.audit import MASK_SIDE

Masks = dict[str, np.ndarray]  # by photo

_SHIFT_STEP = 7  # pixels between the places that are tried for a mask
_MIRRORINGS = 4  # after which a pixel takes the nearest colour
_ROOM = 0.1  # the share of a subject that may be covered, beyond the least that is possible


def enlarged(cells: np.ndarray) -> np.ndarray:
    """Stretches a map of cells smoothly to the size of a mask."""
    picture = Image.fromarray(cells.astype(np.float32))
    return np.asarray(picture.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BICUBIC))


def shrunk(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Gives the share of each cell of a grid that a mask covers."""
    picture = Image.fromarray(mask.astype(np.float32))
    return np.asarray(picture.resize((shape[1], shape[0]), Image.Resampling.BOX))


def box_mask(box: Sequence[float]) -> np.ndarray:
    """Makes the mask of a box: left, top, right and bottom, as shares of the picture."""
    left, top, right, bottom = (round(edge * MASK_SIDE) for edge in box)
    mask = np.zeros((MASK_SIDE, MASK_SIDE), bool)
    mask[top:bottom, left:right] = True
    return mask


def peak_weights(values: np.ndarray) -> np.ndarray:
    """Stretches a map to the size of a mask, and sets it to zero below half of its peak."""
    smooth = enlarged(values)
    return np.where(smooth >= max(smooth.max() / 2, 1e-30), smooth, 0)


def weight_within(weights: np.ndarray, mask: np.ndarray) -> float:
    """Gives the share of a map's weight that lies within a mask."""
    return float(weights[mask].sum() / max(weights.sum(), 1e-30))


def grown(mask: np.ndarray, pixels: int) -> np.ndarray:
    """Dilates a mask by so many pixels."""
    return ndimage.distance_transform_edt(~mask) <= pixels if mask.any() else mask


def share_within(mask: np.ndarray, other: np.ndarray) -> float:
    """Gives the share of a mask that lies within another."""
    return float((mask & other).sum() / max(mask.sum(), 1))


def pasted(
    picture: Image.Image, source: Image.Image, mask: np.ndarray, softness: int = 0
) -> Image.Image:
    """Copies the masked part of `source` into a picture."""
    alpha = Image.fromarray(mask).convert("L").filter(ImageFilter.GaussianBlur(softness))
    alpha = alpha.resize(picture.size, Image.Resampling.BILINEAR)
    return Image.composite(source.resize(picture.size), picture, alpha)


def filled(picture: Image.Image, mask: np.ndarray, fades: bool = False) -> Image.Image:
    """Replaces the masked part by a smooth continuation of what surrounds it.

    If it `fades`, it turns grey away from its edge, so that a large part loses its colour too.
    """
    size = 28, 28
    known = np.asarray(Image.fromarray(mask).convert("L").resize(size, Image.Resampling.BOX)) == 0
    colours = np.asarray(picture.resize(size, Image.Resampling.BOX), np.float32) * known[..., None]
    counts: Any = 3e-2 if fades else 1e-9  # the weight of grey
    sums = counts * 127
    for sigma, weight in ((1.5, 1), (4, 1e-2), (12, 1e-4)):
        sums += weight * ndimage.gaussian_filter(colours, (sigma, sigma, 0))
        counts += weight * ndimage.gaussian_filter(known.astype(np.float32), sigma)[..., None]
    fill = Image.fromarray(np.asarray(sums / counts).clip(0, 255).astype(np.uint8))
    return pasted(picture, fill, mask)


def continued(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Fills a whole picture with its masked part, by mirroring that at its outline."""
    inner = ndimage.binary_erosion(mask, border_value=1)  # its rim holds some of its neighbour
    known = np.asarray(Image.fromarray(inner if inner.any() else mask).resize(picture.size))
    nearest = ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True)
    sources, last = np.indices(known.shape), np.reshape(known.shape, (2, 1, 1)) - 1
    for _ in range(_MIRRORINGS):
        sources = (2 * nearest[:, *sources] - sources).clip(0, last)
    return Image.fromarray(np.asarray(picture)[*nearest[:, *sources]])


def elsewhere(mask: np.ndarray) -> np.ndarray:
    """Moves a mask to where it overlaps itself least."""
    steps = range(0, MASK_SIDE, MASK_SIDE // 4)
    moved = [np.roll(mask, (y, x), axis=(0, 1)) for y in steps for x in steps]
    return min(moved, key=lambda other: (other & mask).sum())


def as_much_elsewhere(mask: np.ndarray) -> np.ndarray:
    """Marks as many pixels as a mask has, as far from it as possible; or else all the others."""
    distances = ndimage.distance_transform_edt(~mask)
    return ~mask & (distances >= np.quantile(distances, 1 - mask.mean()))


def _possible_shifts(occupied: np.ndarray) -> list[int]:
    """Lists the shifts along one axis that keep a mask within the photo.

    A mask that the photo's edge cuts off stays at that edge.
    """
    first, last = int(occupied.min()), int(occupied.max())
    if first == 0 or last == MASK_SIDE - 1:
        return [0]
    return [shift for shift in range(-first, MASK_SIDE - last) if shift % _SHIFT_STEP == 0]


def shift_beside(mask: np.ndarray, subject: np.ndarray) -> tuple[int, int]:
    """Finds the shortest shift, down and right, that moves a mask off a map of the subject."""
    rows, columns = np.nonzero(mask)
    downs, rights = _possible_shifts(rows), _possible_shifts(columns)
    shifts = sorted(((d, r) for d in downs for r in rights), key=lambda shift: np.hypot(*shift))
    covered = np.array([subject[rows + down, columns + right].sum() for down, right in shifts])
    has_room = covered <= covered.min() + _ROOM * subject.sum()
    return shifts[int(has_room.argmax())]


def shifted(picture: Image.Image, down: int, right: int) -> Image.Image:
    """Rolls a picture by a shift that is given in a mask's pixels."""
    steps = round(down * picture.height / MASK_SIDE), round(right * picture.width / MASK_SIDE)
    return Image.fromarray(np.roll(np.asarray(picture), steps, axis=(0, 1)))


def outline(mask: np.ndarray) -> str:
    """Traces a mask's outline as an SVG path, in hundredths of the picture."""
    from skimage import measure

    parts = []
    for contour in measure.find_contours(np.pad(mask, 1), 0.5):
        points = (measure.approximate_polygon(contour, 0.7)[:, ::-1] - 0.5) * 100 / len(mask)
        parts.append("M" + "L".join(f"{x:.0f} {y:.0f}" for x, y in points.clip(0, 100)) + "Z")
    return "".join(parts)


def mask_text(mask: np.ndarray) -> str:
    """Stores a mask as a PNG file in base64."""
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def mask_from(text: str) -> np.ndarray:
    """Reads a mask that `mask_text` stored."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("1"))


def masks_to_json(masks: Masks) -> dict[str, str]:
    return {key: mask_text(mask) for key, mask in masks.items()}


def masks_from_json(stored: Mapping[str, str]) -> Masks:
    return {key: mask_from(text) for key, text in stored.items()}
