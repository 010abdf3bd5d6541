"""Something that was drawn over the photos, at one place or moving about."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import ndimage

from coe_jax.audit.marks import (
    COMPARED,
    TEMPLATE,
    bearing,
    best_matches,
    common_edges,
    find_mark,
    find_moving_mark,
    lined_up,
)
from coe_jax.audit.thresholds import FEWEST

from .patch import Patch, window_on
from .photos import Photos

_TEMPLATES_TRIED = 3


@dataclasses.dataclass(frozen=True)
class Overlay(Patch):
    aspect = "overlay"
    moves: bool = False

    def _located(self, photos: Photos, key: str) -> np.ndarray | None:
        """By its edges, once the photos are lined up on the first donor's."""
        mask = self.masks[self.donors[0]]
        pictures = photos.small([key, *self.donors[:FEWEST]])
        shifts = np.zeros((len(pictures), 2), int)
        if self.moves:
            top, left = corner = window_on(mask)
            template = pictures[1, top : top + TEMPLATE, left : left + TEMPLATE]
            shifts = best_matches(template, pictures)[0] - corner
        pictures = lined_up(pictures, shifts)
        borne = bearing(common_edges(pictures[1:], mask), pictures[:1])[0]
        return ndimage.shift(mask, shifts[0], order=0) if borne else None


def fixed_overlay(photos: Photos, keys: Sequence[str], controls: list[str]) -> Overlay | None:
    """What these photos have at one place."""
    mark = find_mark(photos.small(keys), photos.small(controls))
    if mark is None:
        return None
    donors = [keys[position] for position in mark.bearers]
    return Overlay(donors, controls, dict.fromkeys(donors, mark.mask))


def moving_overlay(
    photos: Photos, places: Iterable[tuple[str, np.ndarray]], keys: list[str], controls: list[str]
) -> Overlay | None:
    """What these photos each have somewhere. `places` are photos, each with a map of where."""
    pictures, others = photos.small(keys), photos.small(controls[:COMPARED])
    for key, place in itertools.islice(places, _TEMPLATES_TRIED):
        if found := find_moving_mark(photos.small([key])[0], window_on(place), pictures, others):
            mark, shifts = found
            masks = {keys[i]: ndimage.shift(mark.mask, shifts[i], order=0) for i in mark.bearers}
            return Overlay(list(masks), controls, masks, moves=True)
    return None


def overlay_under(photos: Photos, pattern: Patch) -> Overlay | None:
    """One that a pattern lies on. Too few of the class's photos may have it, or it may move."""
    keys, controls = pattern.donors[:COMPARED], pattern.controls
    places = ((key, pattern.masks[key]) for key in keys)
    return fixed_overlay(photos, keys, controls) or moving_overlay(photos, places, keys, controls)
