"""Marks: pixels that are the same in many photos, such as a logo or a frame.

An encoder reads a logo's letters instead of calling it a logo, so marks are found by their pixels.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from scipy import fft, ndimage

import coe_jax

from ..boxes import cut
from ..vocabulary.lexicon import Vocabulary
from .mosaics import Mosaics

MASK_SIDE = 112
COMPARED = 16  # photos
_SAME_LEVELS = 14  # of 255
FLAT = 12  # a spread of levels below which shared pixels are a plain background
TEMPLATE = 14  # the side of a piece that is looked for in other photos
_PLAIN = 20**2  # a piece with less variance matches too much
_COPY = 0.2  # a copy differs from it by less than this share of its variance
_CHANCE = 3  # and other classes' best matches differ this many times as much
_STRONG = 0.4
_FEWEST = 4
_LEAST_AREA = 0.004
_SMALL_NAMES = (
    *("logo", "watermark", "text", "caption text", "date stamp", "sticker", "label", "ruler"),
    *("signature", "arrow overlay", "redaction bar", "coloured square patch"),
)
NAMES = (*_SMALL_NAMES, "backdrop", "border")


def small(pictures: Sequence[Image.Image]) -> np.ndarray:
    size = MASK_SIDE, MASK_SIDE
    return np.array([picture.resize(size, Image.Resampling.BOX) for picture in pictures], float)


def place_of(strength: np.ndarray) -> np.ndarray:
    """Where a patch's map is strong, at the size of `small`."""
    return np.asarray(Image.fromarray(strength).resize((MASK_SIDE, MASK_SIDE))) > _STRONG * 255


def alike(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.abs(pixels - others).max(axis=-1) < _SAME_LEVELS


def spread_of(pictures: np.ndarray) -> np.ndarray:
    """Per pixel, how far a typical picture lies from their median."""
    return np.median(np.abs(pictures - np.median(pictures, axis=0)).max(axis=-1), axis=0)


def shared_pixels(pictures: np.ndarray, others: np.ndarray, share: float = 0.7) -> np.ndarray:
    """Numbers the blobs that this share of some `small` pictures agree on, and `others` do not."""
    typical = np.median(pictures, axis=0)
    same = alike(pictures, typical).sum(axis=0) >= max(share * len(pictures), _FEWEST)
    if len(others):  # what every class has, such as a scanner's black margin, marks none
        same &= alike(others, typical).mean(axis=0) < 0.5
    same = ndimage.binary_closing(np.pad(same, 2, "edge"), iterations=2)[2:-2, 2:-2]
    blobs, _ = ndimage.label(same, np.ones((3, 3)))
    return np.where(np.bincount(blobs.ravel())[blobs] >= 8, blobs, 0)


def best_matches(template: np.ndarray, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each picture, the corner of the best match, and its mean squared difference."""
    sides, inside = pictures.shape[1:3], np.s_[:, : 1 - len(template), : 1 - len(template)]

    def correlated(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        spectra = fft.rfft2(values, axes=(1, 2)) * fft.rfft2(kernel, sides, axes=(0, 1)).conj()
        return fft.irfft2(spectra.sum(axis=-1), sides)[inside]

    products = correlated(pictures, template)
    energies = correlated(
        np.sum(pictures**2, axis=-1, keepdims=True), np.ones_like(template[..., :1])
    )
    errors = (energies - 2 * products + np.sum(template**2)) / template.size
    best = errors.reshape(len(errors), -1).argmin(axis=1)
    return np.transpose(np.unravel_index(best, errors.shape[1:])), errors.min(axis=(1, 2))


def copies_of(
    picture: np.ndarray, window: tuple[slice, slice], pictures: np.ndarray, others: np.ndarray
) -> np.ndarray | None:
    """How far a piece of one picture has moved in each of `pictures`, if most hold a copy of it."""
    template = picture[window]
    variance = template.var(axis=(0, 1)).mean()
    if variance < _PLAIN or best_matches(template, pictures[:_FEWEST])[1].min() > _COPY * variance:
        return None
    corners, errors = best_matches(template, pictures)
    error = np.quantile(errors[:COMPARED], 0.7)
    if error > _COPY * variance or np.median(best_matches(template, others)[1]) < _CHANCE * error:
        return None
    shifts = corners - [window[0].start, window[1].start]
    # Crops or frames of one scene have copies of everything, and agree all over once lined up.
    apart = np.median(spread_of(lined_up(pictures[:COMPARED], shifts[:COMPARED])))
    return shifts if apart > np.median(spread_of(others)) / 2 else None


def lined_up(pictures: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    pairs = zip(pictures, shifts, strict=True)
    return np.array([np.roll(own, -shift, axis=(0, 1)) for own, shift in pairs])


def mark_on(blobs: np.ndarray, place: np.ndarray, least: float) -> np.ndarray | None:
    """The mask of the blobs that touch a place, if they cover `least` of it."""
    mask = np.isin(blobs, blobs[place & (blobs > 0)])
    if mask.mean() < _LEAST_AREA or (mask & place).sum() < least * place.sum():
        return None
    return ndimage.binary_dilation(mask, iterations=2)


def mark_name(
    mask: np.ndarray, pictures: Sequence[Image.Image], mosaics: Mosaics, vocabulary: Vocabulary
) -> str:
    edges = [mask[0].mean(), mask[-1].mean(), mask[:, 0].mean(), mask[:, -1].mean()]
    if mask.mean() > 0.55:
        return "backdrop"
    if sorted(edges)[-2] > 0.8:
        return "border"
    if sorted(edges)[-2] > 0 and small(pictures[:1])[0][mask].std(axis=0).max() < 2 * FLAT:
        return "backdrop"
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) / len(mask) for axis in (1, 0))
    half = 0.65 * max(np.ptp(rows), np.ptp(columns), 0.2)
    centre = np.array([columns[[0, -1]].mean(), rows[[0, -1]].mean()])
    box = tuple(np.concatenate([centre - half, centre + half]).clip(0, 1).tolist())
    crops = mosaics.embed([[cut(picture, box)] for picture in pictures[:2]], across=1)[:, 0]
    names = vocabulary.lexicon.embeddings[vocabulary.positions(_SMALL_NAMES)]
    return _SMALL_NAMES[int(coe_jax.cosine_similarity(crops, names).mean(axis=0).argmax())]
