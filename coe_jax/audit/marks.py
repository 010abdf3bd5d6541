"""Finds marks: exact copies in many photos, such as a logo or a frame. It runs on the host.

An encoder reads a logo's letters instead of calling it a logo, so marks are found by their pixels.
A mark has the very same edges in photos that otherwise differ. An organ that is framed alike in
every scan has its edges near one another, and a plain background has none.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

MASK_SIDE = 112  # pictures are (MASK_SIDE, MASK_SIDE, 3) signed integers from 0 to 255
COMPARED = 16  # the most photos that are compared to outline a mark
TEMPLATE = 14  # the side of a piece that is looked for in other photos
# Averages the pixels that lie two to four steps to either side.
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
    """A mark that was found: the pixels that it covers, its edges, and the photos that have it."""

    mask: np.ndarray
    edges: np.ndarray  # as `edges_of` gives them
    with_mark: list[int]  # among the photos that it was found on, the clearest first


def alike(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Marks the pixels that differ from `others` by less than `edge_step` in every colour."""
    return np.abs(pixels - others).max(axis=-1) < THRESHOLDS.edge_step


def edges_of(pictures: np.ndarray) -> np.ndarray:
    """Marks the sharp steps in colour from each pixel to the next, down and to the right.

    The result is (pictures, axis, side, side, colours rising then falling).

    A slope is no edge: it is wide, so photos that are only roughly aligned would share it.
    """
    steps = np.zeros((len(pictures), 2, *pictures.shape[1:]), np.int16)
    steps[:, 0, :-1], steps[:, 1, :, :-1] = np.diff(pictures, axis=1), np.diff(pictures, axis=2)
    rises = np.concatenate([steps, -steps], axis=-1).clip(0)
    for axis in (0, 1):
        along_axis = rises[:, axis]
        along_axis -= np.maximum(
            np.roll(along_axis, 2, axis + 1), np.roll(along_axis, -2, axis + 1)
        )
    return rises >= THRESHOLDS.edge_step


def bearing(edges: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Marks the pictures that have most of these edges."""
    return edges_of(pictures)[:, edges].sum(axis=1) > THRESHOLDS.edges_present * edges.sum()


def common_edges(pictures: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Marks the edges within `mask` that most of the pictures have."""
    return (edges_of(pictures).mean(axis=0) > THRESHOLDS.photos_agreeing) & mask[..., None]


def _exact_edges(edges: np.ndarray, other_edges: np.ndarray) -> np.ndarray:
    """Marks the edges that more photos have at the same pixel than chance explains.

    Both arguments come from `edges_of`. Chance is the highest of three rates: a few pixels to each
    side, in the photos at large, and in the other photos at that very pixel. Short edges are
    dropped.
    """
    counts = edges.sum(axis=0, dtype=np.int16)
    rates = counts.astype(np.float32) / len(edges)
    beside = np.stack([ndimage.correlate1d(rates[axis], _BESIDE, axis) for axis in (0, 1)])
    usual = np.maximum(beside, rates.mean())
    if len(other_edges):
        usual = np.maximum(usual, other_edges.mean(axis=0, dtype=np.float32))
    # For each count, the highest rate at which it is still too high for chance.
    steps = np.arange(THRESHOLDS.fewest_photos, len(edges) + 1)
    highest = np.zeros(len(edges) + 1)
    highest[steps] = special.betaincinv(steps, len(edges) - steps + 1, THRESHOLDS.edge_by_chance)
    exact = usual < highest[counts]
    drawn = exact.any(axis=(0, 3))
    blobs, _ = ndimage.label(ndimage.binary_dilation(drawn), np.ones((3, 3)))
    long_enough = np.bincount(blobs[drawn], minlength=blobs.max() + 1) >= THRESHOLDS.shortest_edge
    return exact & long_enough[blobs][..., None]


def _merely_aligned(edges: np.ndarray, others: np.ndarray) -> bool:
    """Returns whether several other photos have these edges too, only a little to one side.

    `others` holds the `edges_of` those photos.
    """
    axes, rows, columns, colours = np.nonzero(edges)

    def have_edges(down: int, right: int) -> np.ndarray:
        """Marks the other photos that have most of the edges at this offset."""
        moved = others[:, axes, (rows + down) % MASK_SIDE, (columns + right) % MASK_SIDE, colours]
        return moved.mean(axis=1) > THRESHOLDS.edges_present

    nearby = range(-TEMPLATE // 2, TEMPLATE // 2 + 1)
    shifted = np.any([have_edges(down, right) for down in nearby for right in nearby], axis=0)
    return bool(np.count_nonzero(shifted & ~have_edges(0, 0)) > 1)


def _spread(pictures: np.ndarray) -> np.ndarray:
    """Measures, at each pixel, how far a typical picture lies from the pictures' median."""
    return np.median(np.abs(pictures - np.median(pictures, axis=0)).max(axis=-1), axis=0)


def _extent(drawn: np.ndarray, pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns a mark's mask: its `drawn` edges, and the adjoining pixels that the pictures share.

    Small holes and a frayed rim are smoothed away, since a repair would learn to tell pasted photos
    by them.
    """
    typical = np.median(pictures, axis=0)
    same = alike(pictures, typical).all(axis=0)
    if len(others):  # what every class has, such as a scanner's black margin, is no part of it
        same &= alike(others, typical).mean(axis=0) < THRESHOLDS.photos_agreeing
    mask = ndimage.binary_propagation(drawn, mask=ndimage.binary_dilation(same | drawn))
    mask = ndimage.binary_dilation(mask)
    return mask | (ndimage.gaussian_filter(mask.astype(float), 3) > 0.5)


def find_mark(pictures: np.ndarray, others: np.ndarray) -> Mark | None:
    """Finds a mark that some pictures have at one place and `others` lack, or returns `None`."""
    if len(pictures) < THRESHOLDS.fewest_photos:
        return None
    edges_by_picture, other_edges = edges_of(pictures), edges_of(others)
    edges = _exact_edges(edges_by_picture, other_edges)
    if not edges.any():
        return None
    shares = edges_by_picture[:, edges].mean(axis=1)
    clearest_first = np.argsort(-shares, kind="stable").tolist()
    with_mark = [i for i in clearest_first if shares[i] > THRESHOLDS.edges_present]
    if len(with_mark) < THRESHOLDS.fewest_photos or _merely_aligned(edges, other_edges):
        return None
    clearest = pictures[with_mark[:COMPARED]]
    mask = _extent(np.asarray(edges.any(axis=(0, 3))), clearest, others)
    # Copies and frames of one scene share their edges too, and all else besides.
    elsewhere = _spread(others)[~mask].sum() if len(others) else 0
    if not _spread(clearest)[~mask].sum() > THRESHOLDS.otherwise_different * elsewhere:
        return None
    return Mark(mask, edges, with_mark)


def best_matches(template: np.ndarray, pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the top left corner and the correlation of the best match in each picture."""
    from skimage.feature import match_template

    grey = template.mean(axis=-1, dtype=np.float32)
    maps = np.array(
        [match_template(image.mean(axis=-1, dtype=np.float32), grey) for image in pictures]
    )
    best = maps.reshape(len(maps), -1).argmax(axis=1)
    return np.transpose(np.unravel_index(best, maps.shape[1:])), maps.max(axis=(1, 2))


def lined_up(pictures: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Rolls each picture back by its shift, (down, right), so that their matches coincide."""
    pairs = zip(pictures, shifts, strict=True)
    return np.array([np.roll(picture, -shift, axis=(0, 1)) for picture, shift in pairs])


def _is_copied(mark: Mark, pictures: np.ndarray) -> bool:
    """Returns whether a mark in lined-up pictures is a true copy.

    Lining up makes any two lines or blots share their edges. A copy is more than a line, and has
    the same colours as well.
    """
    if (mark.edges.sum(axis=(1, 2, 3)) < THRESHOLDS.shortest_edge).any():
        return False
    marked = pictures[mark.with_mark]
    inside = ndimage.binary_erosion(mark.mask, iterations=2)
    same = alike(marked, np.median(marked, axis=0))[:, inside]
    return bool(same.sum() > THRESHOLDS.pixels_copied * same.size)


def find_moving_mark(
    picture: np.ndarray, corner: np.ndarray, pictures: np.ndarray, others: np.ndarray
) -> tuple[Mark, np.ndarray] | None:
    """Finds a mark whose position varies, from the piece of it that `picture` has at `corner`.

    Returns the mark and how far it has moved in each of `pictures`, or `None` if there is none.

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
    other_corners, other_likeness = best_matches(template, others)
    is_common = np.mean(likeness >= THRESHOLDS.match_correlation) >= THRESHOLDS.photos_agreeing
    if not is_common or np.median(other_likeness) >= THRESHOLDS.match_correlation:
        return None
    pictures = lined_up(pictures, corners - corner)
    mark = find_mark(pictures, lined_up(others, other_corners - corner))
    if mark is None or not mark.mask[window].any() or not _is_copied(mark, pictures):
        return None
    return mark, corners - corner
