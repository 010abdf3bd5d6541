"""Checks overlays: exact copies in photos that otherwise differ, at one place or moving about."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import ndimage

from coe_jax.audit import (
    COMPARED,
    MASK_SIDE,
    TEMPLATE,
    THRESHOLDS,
    bearing,
    best_matches,
    common_edges,
    find_mark,
    find_moving_mark,
    lined_up,
)

from ...language.boxes import whereabouts
from ...language.local import marks
from ..cue import MARK, Candidate
from ..masks import enlarged
from ..patch import MaskedCue
from ..photos import Photos
from ..search import ClassSearch

COPIED = "It has the very same edges in photos that otherwise differ, and other classes lack them."
_TEMPLATES_TRIED = 3


def _window_on(weights: np.ndarray) -> np.ndarray:
    """Finds the top and left of the template-sized window around a map's heaviest spot."""
    totals = ndimage.gaussian_filter(enlarged(weights), TEMPLATE / 2, mode="constant")
    centre = np.array(np.unravel_index(totals.argmax(), totals.shape))
    return (centre - TEMPLATE // 2).clip(0, MASK_SIDE - TEMPLATE)


@dataclasses.dataclass(frozen=True)
class Overlay(MaskedCue):
    """A mark that recurs exactly, such as a logo or a frame. It is pasted where it was."""

    aspect, order, thresholds = "overlay", 10, THRESHOLDS
    moves: bool = False

    def donor(self, turn: int) -> str:
        """Takes the donors in turn. Their copies are all alike, so none has its own control."""
        return self.donors[turn % len(self.donors)]

    def control(self, turn: int) -> str:
        """Takes the controls in turn, however few the donors are."""
        return self.controls[turn % len(self.controls)]

    def source(self, turn: int) -> str:
        """Names the control photo as the source that insertions share.

        All donors give the same pixels, so only the controls are a sample.
        """
        return self.control(turn)

    def locate(self, photos: Photos, key: str) -> np.ndarray | None:
        """Finds the overlay in a photo by the edges that the donors have in common.

        For one that moves, the photos are first lined up on the first donor's overlay.
        """
        mask = self.masks[self.donors[0]]
        pictures = photos.small([key, *self.donors[: THRESHOLDS.fewest_photos]])
        shifts = np.zeros((len(pictures), 2), int)
        if self.moves:
            top, left = corner = _window_on(mask)
            template = pictures[1, top : top + TEMPLATE, left : left + TEMPLATE]
            shifts = best_matches(template, pictures)[0] - corner
        pictures = lined_up(pictures, shifts)
        has_it = bearing(common_edges(pictures[1:], mask), pictures[:1])[0]
        return ndimage.shift(mask, shifts[0], order=0) if has_it else None

    def _candidate(self, search: ClassSearch, prevalence: float) -> Candidate:
        """Makes a candidate of the overlay, with a title and, if there is a namer, its name."""
        mask = self.masks[self.donors[0]]
        name = marks.plain_name(mask)
        title = "a border around its photos"
        if name == marks.OVERLAY:
            where = whereabouts([*self.masks.values()]) or "in varying places"
            title = f"a repeated mark {where}"
        if namer := search.survey.namer:
            shown = self.donors[: 1 if self.moves else 2]
            name = namer.mark_name(mask, [*map(search.photos.view, shown)])
        peculiarity = search.regions.peculiarity_of(self.masks)
        return Candidate(self, MARK, name, title, prevalence, COPIED, peculiarity=peculiarity)

    def _overlaps(self, other: "Overlay") -> bool:
        """Says whether two overlays' masks meet, in a photo that has both if there is one."""
        shared = next((key for key in self.donors if key in other.masks), None)
        ours, theirs = (overlay.masks[shared or overlay.donors[0]] for overlay in (self, other))
        return bool((ours & theirs).any())

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes up to two overlays of a class.

        It looks in all the class's photos first. It then looks in those with a peculiar region, for
        a rare overlay or a moving one.
        """
        photos, members, controls = search.photos, search.members, search.controls
        first = fixed_overlay(photos, members, controls)
        if first:
            yield first._candidate(search, len(first.donors) / len(members))
        places = search.regions.peculiar
        keys = list(places)[:COMPARED]
        second = fixed_overlay(photos, keys, controls)
        second = second or moving_overlay(photos, places.items(), keys, controls)
        if second and not (first and second._overlaps(first)):
            with_it = sum(second.is_in(photos, key) for key in members)
            yield second._candidate(search, with_it / len(members))


def fixed_overlay(photos: Photos, keys: Sequence[str], controls: list[str]) -> Overlay | None:
    """Finds an overlay that these photos have at one place, and the controls lack."""
    mark = find_mark(photos.small(keys), photos.small(controls))
    if mark is None:
        return None
    donors = [keys[position] for position in mark.with_mark]
    return Overlay(donors, controls, dict.fromkeys(donors, mark.mask))


def moving_overlay(
    photos: Photos, places: Iterable[tuple[str, np.ndarray]], keys: list[str], controls: list[str]
) -> Overlay | None:
    """Finds an overlay that these photos have at varying places, and the controls lack.

    `places` pairs photos with maps of where it may lie. The first few each give a template.
    """
    pictures, others = photos.small(keys), photos.small(controls[:COMPARED])
    for key, place in itertools.islice(places, _TEMPLATES_TRIED):
        if match := find_moving_mark(photos.small([key])[0], _window_on(place), pictures, others):
            mark, shifts = match
            masks = {keys[i]: ndimage.shift(mark.mask, shifts[i], order=0) for i in mark.with_mark}
            return Overlay(list(masks), controls, masks, moves=True)
    return None
