"""Marks: exact copies in many photos, such as a logo or a frame. Computed on the host.

An encoder reads a logo's letters instead of calling it a logo, so marks are found by their pixels.
A mark has the very same edges in photos that otherwise differ. An organ that is framed alike in
every scan has its edges near one another, and a plain background has none.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

MASK_SIDE = 112  # pictures are (MASK_SIDE, MASK_SIDE, 3) signed integers from 0 to 255
COMPARED = 16  # photos
TEMPLATE = 14  # the side of a piece that is looked for in other photos
_BESIDE = np.array([1, 1, 1, 0, 0, 0, 1, 1, 1]) / 6


@dataclasses.dataclass(frozen=True)
class MarkThresholds:
    """The values at which the search for a mark decides something."""

    fewest_photos: int = 4  # in which a mark must recur
    edge_step: int = 12  # of 255: the least difference between two pixels that are not alike
    edge_by_chance: float = 0.001  # the chance of so many photos having an edge at one pixel
    shortest_edge: int = 16  # in pixels of `MASK_SIDE`
    edges_present: float = 0.6  # the share of a mark's edges that a photo with the mark has
    photos_agreeing: float = 0.6  # the share of photos that makes an edge or a colour common
    pixels_copied: float = 0.6  # the share of a moving mark's pixels that must be alike
    match_correlation: float = 0.85  # at which a piece of one photo is found again in another
    otherwise_different: float = 1 / 3  # the photos' spread beside a mark, over other photos'


THRESHOLDS = MarkThresholds()


class Mark(NamedTuple):
    mask: np.ndarray
    edges: np.ndarray  # as `edges_of` gives them
    with_mark: list[int]  # among the photos that it was found on, the clearest first


def alike(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.abs(pixels - others).max(axis=-1) < THRESHOLDS.edge_step


def edges_of(pictures: np.ndarray) -> np.ndarray:
    """(pictures, axis, side, side, colours rising then falling): sharp steps to the next pixel.

    A slope is no edge: it is wide, so photos that are only roughly aligned would share it.
    """
    steps = np.zeros((len(pictures), 2, *pictures.shape[1:]), np.int16)
    steps[:, 0, :-1], steps[:, 1, :, :-1] = np.diff(pictures, axis=1), np.diff(pictures, axis=2)
    rises = np.concatenate([steps, -steps], axis=-1).clip(0)
    for axis in (0, 1):
        own = rises[:, axis]
        own -= np.maximum(np.roll(own, 2, axis + 1), np.roll(own, -2, axis + 1))
    return rises >= THRESHOLDS.edge_step


def bearing(edges: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Marks the pictures that have most of these edges."""
    return edges_of(pictures)[:, edges].sum(axis=1) > THRESHOLDS.edges_present * edges.sum()


def common_edges(pictures: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Those within a mask that most of the pictures have."""
    return (edges_of(pictures).mean(axis=0) > THRESHOLDS.photos_agreeing) & mask[..., None]


def _exact_edges(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Those that more photos have than chance explains, by their rate a few pixels to each side,
    in the photos at large, and in the other photos at that very pixel.
    """
    counts = own.sum(axis=0, dtype=np.int16)
    rates = counts.astype(np.float32) / len(own)
    beside = np.stack([ndimage.correlate1d(rates[axis], _BESIDE, axis) for axis in (0, 1)])
    usual = np.maximum(beside, rates.mean())
    if len(others):
        usual = np.maximum(usual, others.mean(axis=0, dtype=np.float32))
    # For each count, the highest rate at which it is still too high for chance.
    steps = np.arange(THRESHOLDS.fewest_photos, len(own) + 1)
    highest = np.zeros(len(own) + 1)
    highest[steps] = special.betaincinv(steps, len(own) - steps + 1, THRESHOLDS.edge_by_chance)
    exact = usual < highest[counts]
    drawn = exact.any(axis=(0, 3))
    blobs, _ = ndimage.label(ndimage.binary_dilation(drawn), np.ones((3, 3)))
    long_enough = np.bincount(blobs[drawn], minlength=blobs.max() + 1) >= THRESHOLDS.shortest_edge
    return exact & long_enough[blobs][..., None]


def _merely_aligned(edges: np.ndarray, others: np.ndarray) -> bool:
    """Whether other photos have these `edges_of` too, a little to one side."""
    axes, rows, columns, colours = np.nonzero(edges)

    def borne(down: int, right: int) -> np.ndarray:
        moved = others[:, axes, (rows + down) % MASK_SIDE, (columns + right) % MASK_SIDE, colours]
        return moved.mean(axis=1) > THRESHOLDS.edges_present

    nearby = range(-TEMPLATE // 2, TEMPLATE // 2 + 1)
    shifted = np.any([borne(down, right) for down in nearby for right in nearby], axis=0)
    return bool(np.count_nonzero(shifted & ~borne(0, 0)) > 1)


def _spread(pictures: np.ndarray) -> np.ndarray:
    """Per pixel, how far a typical picture lies from their median."""
    return np.median(np.abs(pictures - np.median(pictures, axis=0)).max(axis=-1), axis=0)


def _extent(drawn: np.ndarray, pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The edges, and the plain parts that hang on them. It has no holes or frayed rim, by which a
    repair would learn to tell pasted photos.
    """
    typical = np.median(pictures, axis=0)
    same = alike(pictures, typical).all(axis=0)
    if len(others):  # what every class has, such as a scanner's black margin, is no part of it
        same &= alike(others, typical).mean(axis=0) < THRESHOLDS.photos_agreeing
    mask = ndimage.binary_propagation(drawn, mask=ndimage.binary_dilation(same | drawn))
    mask = ndimage.binary_dilation(mask)
    return mask | (ndimage.gaussian_filter(mask.astype(float), 3) > 0.5)


def find_mark(pictures: np.ndarray, others: np.ndarray) -> Mark | None:
    """What some pictures have at one place, and `others` lack."""
    if len(pictures) < THRESHOLDS.fewest_photos:
        return None
    own, theirs = edges_of(pictures), edges_of(others)
    edges = _exact_edges(own, theirs)
    if not edges.any():
        return None
    shares = own[:, edges].mean(axis=1)
    clearest_first = np.argsort(-shares, kind="stable").tolist()
    with_mark = [i for i in clearest_first if shares[i] > THRESHOLDS.edges_present]
    if len(with_mark) < THRESHOLDS.fewest_photos or _merely_aligned(edges, theirs):
        return None
    borne = pictures[with_mark[:COMPARED]]
    mask = _extent(np.asarray(edges.any(axis=(0, 3))), borne, others)
    # Copies and frames of one scene share their edges too, and all else besides.
    elsewhere = _spread(others)[~mask].sum() if len(others) else 0
    if not _spread(borne)[~mask].sum() > THRESHOLDS.otherwise_different * elsewhere:
        return None
    return Mark(mask, edges, with_mark)


def best_matches(template: np.ndarray, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In each picture, the corner of a piece's best match, and their correlation."""
    from skimage.feature import match_template

    grey = template.mean(axis=-1, dtype=np.float32)
    maps = np.array([match_template(own.mean(axis=-1, dtype=np.float32), grey) for own in pictures])
    best = maps.reshape(len(maps), -1).argmax(axis=1)
    return np.transpose(np.unravel_index(best, maps.shape[1:])), maps.max(axis=(1, 2))


def lined_up(pictures: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    pairs = zip(pictures, shifts, strict=True)
    return np.array([np.roll(own, -shift, axis=(0, 1)) for own, shift in pairs])


def _is_copied(mark: Mark, pictures: np.ndarray) -> bool:
    """Lining up makes any two lines or blots share their edges. A copy is more than a line, and
    has the same colours as well.
    """
    if (mark.edges.sum(axis=(1, 2, 3)) < THRESHOLDS.shortest_edge).any():
        return False
    borne = pictures[mark.with_mark]
    inside = ndimage.binary_erosion(mark.mask, iterations=2)
    same = alike(borne, np.median(borne, axis=0))[:, inside]
    return bool(same.sum() > THRESHOLDS.pixels_copied * same.size)


def find_moving_mark(
    picture: np.ndarray, corner: np.ndarray, pictures: np.ndarray, others: np.ndarray
) -> tuple[Mark, np.ndarray] | None:
    """A mark of which `picture` has a piece at `corner`, and how far it has moved in `pictures`.

    A plain edge has good matches in any photo, so the other photos must hold no copy of the piece.
    """
    window = np.s_[corner[0] : corner[0] + TEMPLATE, corner[1] : corner[1] + TEMPLATE]
    template = picture[window]
    if min(len(pictures), len(others)) < THRESHOLDS.fewest_photos:
        return None
    if (
        np.median(best_matches(template, pictures[: THRESHOLDS.fewest_photos])[1])
        < THRESHOLDS.match_correlation
    ):
        return None
    corners, likeness = best_matches(template, pictures)
    theirs, their_likeness = best_matches(template, others)
    is_common = np.mean(likeness >= THRESHOLDS.match_correlation) >= THRESHOLDS.photos_agreeing
    if not is_common or np.median(their_likeness) >= THRESHOLDS.match_correlation:
        return None
    pictures = lined_up(pictures, corners - corner)
    mark = find_mark(pictures, lined_up(others, theirs - corner))
    if mark is None or not mark.mask[window].any() or not _is_copied(mark, pictures):
        return None
    return mark, corners - corner
