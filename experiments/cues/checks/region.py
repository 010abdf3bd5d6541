"""Checks regions: one mask a photo, of whatever is peculiar to a class or lifts its score.

This is the general check. It knows nothing of what a shortcut looks like, so it has no evidence of
its own that a region is spurious, unless the user has outlined the subjects.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from PIL import Image

from coe_jax.audit import MASK_SIDE

from ...language.boxes import whereabouts
from ...language.local.pixels import COLOURS, colours_of
from ..cue import MARK, PATTERN, SUBJECT, SURROUNDINGS, WHOLE_PHOTO, Candidate, Cue
from ..masks import Masks, grown, share_within, shift_beside, shrunk
from ..patch import MaskedCue
from ..photos import Photos
from ..regions import RegionLocator
from ..search import FEWEST_PHOTOS, ClassSearch
from .surroundings import OUTLINED

UNNAMED = "unnamed pattern"
_NAMED_FROM = 12  # donors
_CELL = MASK_SIDE // 14  # pixels by which a region may reach beyond the mark that makes it


@dataclasses.dataclass(frozen=True)
class RegionCueThresholds:
    """The values at which a region is merged with another cue, and at which it is described."""

    same_thing: float = 0.5  # of a region or a mark, which must lie on the other to merge with it
    whole_photo: float = 0.6  # of the photo, from which it is the same thing as a cue of the whole
    outside_the_outline: float = 0.6  # of a region, and of its photos, for it to lie outside
    small_area: float = 0.15  # of the photo, up to which a title calls it small
    large_area: float = 0.4  # from which it calls it large
    main_colour: float = 0.5  # of its pixels, which must have a colour for a title to give it
    telling_colour: float = 0.15  # by which that share exceeds other photos', for "partly"
    on_it: float = 0.33  # of a word's mask, which spills over, that must lie on what it names
    named_photos: float = 0.6  # the share of its photos in which a word must locate it too


THRESHOLDS = RegionCueThresholds()


def quoted(word: str) -> str:
    """Gives the title of a finding that a word has located."""
    return f'"{word}"'


def _word_that_locates(photos: Photos, masks: Masks) -> str | None:
    """Finds a word whose own masks are much the same as a region's, in most of its photos."""
    finder, keys = photos.phrases, list(masks)[:_NAMED_FROM]
    names = sum((finder.names_in(key, masks[key]) for key in keys), Counter[str]())

    def coincides(word: str, key: str) -> bool:
        if (located := finder.mask(word, key)) is None:
            return False
        is_covered = share_within(masks[key], grown(located, _CELL)) >= THRESHOLDS.same_thing
        return is_covered and share_within(located, grown(masks[key], _CELL)) >= THRESHOLDS.on_it

    for word, _ in names.most_common(2):
        if np.mean([coincides(word, key) for key in keys]) >= THRESHOLDS.named_photos:
            return word
    return None


def _colours(view: Image.Image) -> np.ndarray:
    """Labels each pixel of a view, at the size of a mask, with its index in `COLOURS`."""
    return colours_of(view.resize((MASK_SIDE, MASK_SIDE), Image.Resampling.BOX)).astype(np.uint8)


def _colour_shares(colours: np.ndarray) -> np.ndarray:
    """Gives the share of some labelled pixels that has each of the `COLOURS`."""
    return np.bincount(colours.ravel(), minlength=len(COLOURS)) / colours.size


def _lies_within(inner: MaskedCue, outer: MaskedCue) -> bool:
    """Says whether one cue mostly lies on another, in a typical photo that has both."""
    shared = [key for key in inner.masks if key in outer.masks]
    shares = [share_within(inner.masks[key], grown(outer.masks[key], _CELL)) for key in shared]
    return bool(shares and np.median(shares) >= THRESHOLDS.same_thing)


@dataclasses.dataclass(frozen=True)
class Region(MaskedCue):
    """A part of a class's photos that is peculiar to the class, or holds its evidence.

    It is inserted whole, beside the recipient's subject where there is room.
    """

    aspect, order, thresholds = "pattern", 60, THRESHOLDS

    def shift_for(self, photos: Photos, key: str, mask: np.ndarray) -> tuple[int, int]:
        """Moves a donor's mask beside the recipient's subject, where there is room."""
        return shift_beside(mask, photos.subject_map(key))

    def includes(self, other: Cue) -> bool:
        """Says whether another cue's masks lie within this region's."""
        return isinstance(other, MaskedCue) and _lies_within(other, self)

    def beyond(self, followed: Sequence[Candidate]) -> Self | None:
        """Drops a region that only repeats a cue that the model relies on.

        That is a mark that it lies on, or scenery that it coincides with; or, if it fills most of
        the photo, a cue of the whole photo.
        """
        for earlier in followed:
            if isinstance(earlier.cue, MaskedCue) and _lies_within(self, earlier.cue):
                # A small thing on the scenery, such as a tag, is a cue of its own.
                is_the_scenery = earlier.kind == SURROUNDINGS and _lies_within(earlier.cue, self)
                if earlier.kind == MARK or is_the_scenery:
                    return None
        area = np.median([mask.mean() for mask in self.masks.values()])
        has_whole_photo_cue = any(earlier.kind == WHOLE_PHOTO for earlier in followed)
        if area >= THRESHOLDS.whole_photo and has_whole_photo_cue:
            return None
        return super().beyond(followed)

    @functools.cached_property
    def _locators(self) -> dict[Photos, RegionLocator]:
        """Holds one locator for each set of photos, since building one runs the model."""
        return {}

    def locate(self, photos: Photos, key: str) -> np.ndarray | None:
        """Finds the part of a photo that looks like the donors' regions."""
        if photos not in self._locators:
            self._locators[photos] = RegionLocator(photos, self.masks, self.controls)
        return self._locators[photos].mask_in(key)

    def _colour(self, photos: Photos) -> str | None:
        """Names the colour that the region has most beyond the controls, if one stands out."""
        in_region = [
            _colour_shares(photos.measure(_colours, key)[self.masks[key]]) for key in self.donors
        ]
        in_controls = [_colour_shares(photos.measure(_colours, key)) for key in self.controls]
        shares = np.median(in_region, axis=0)
        excess = shares - np.mean(in_controls, axis=0)
        colour = int(excess.argmax())
        if shares[colour] >= THRESHOLDS.main_colour:
            return COLOURS[colour]
        return f"partly {COLOURS[colour]}" if excess[colour] >= THRESHOLDS.telling_colour else None

    def _title(self, photos: Photos, is_peculiar: bool) -> str:
        """Describes the region by its size, colour and place, as in "a small red area ..."."""
        masks = [self.masks[key] for key in self.donors]
        area, size = np.median([mask.mean() for mask in masks]), None
        if area <= THRESHOLDS.small_area:
            size = "small"
        elif area >= THRESHOLDS.large_area:
            size = "large"
        where = whereabouts(masks) or "in varying places"
        recurring = "recurring" if is_peculiar else None
        words = " ".join(filter(None, [size, recurring, self._colour(photos), "area", where]))
        return f"{'an' if words[0] in 'aeiou' else 'a'} {words}"

    @staticmethod
    def candidate_of(
        search: ClassSearch, masks: Masks, kind: str = PATTERN, is_peculiar: bool = False
    ) -> Candidate:
        """Makes an unnamed candidate of a region. The user's outlines, if any, decide its kind."""
        evidence, prevalence = None, len(masks) / len(search.members)
        if (outside := _outside_the_outlines(search.photos, masks)) is not None:
            kind = SURROUNDINGS if outside else SUBJECT
            if outside:
                masks, evidence = outside, OUTLINED
        region = Region(list(masks), search.controls, masks)
        return Candidate(
            region,
            kind,
            UNNAMED,
            region._title(search.photos, is_peculiar),
            prevalence,
            evidence,
            share=_share_of_score(search.photos, masks, search.members),
        )

    @classmethod
    def _candidate(cls, search: ClassSearch, masks: Masks, is_peculiar: bool) -> Candidate:
        """Makes a candidate of one of the class's regions, named by a word that locates it too."""
        candidate = cls.candidate_of(search, masks, is_peculiar=is_peculiar)._replace(
            peculiarity=search.regions.peculiarity_of(masks),
            stands_out=is_peculiar and search.regions.is_distinct,
        )
        word = _word_that_locates(search.photos, masks) if search.survey.has_phrases else None
        is_scenery = word is not None and search.photos.phrases.is_scenery(word)
        if word is None or (is_scenery and search.is_a_place):
            return candidate
        if candidate.kind == PATTERN and is_scenery:
            candidate = candidate._replace(kind=SURROUNDINGS)
        return candidate._replace(name=word, title=quoted(word))

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's regions, but no scenery that is on trial by its name already."""
        asked_about = {found.title for found in search.found if found.kind == SURROUNDINGS}
        for candidate in cls._of_the_class(search):
            if candidate.stands_out or candidate.title not in asked_about:
                yield candidate

    @classmethod
    def _of_the_class(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's peculiar region and its evidence, if enough photos have them."""
        peculiar, evidence = search.regions.divided()
        if len(peculiar) >= FEWEST_PHOTOS:
            # A striking subject and a tag are both peculiar, and may have come into one mask.
            halves = search.regions.halves() if search.regions.is_distinct else []
            usable = [masks for masks in halves if len(masks) >= FEWEST_PHOTOS]
            parts = tuple(cls._candidate(search, masks, is_peculiar=True) for masks in usable)
            whole = cls._candidate(search, peculiar, is_peculiar=True)
            yield whole._replace(parts=parts) if len(parts) > 1 else whole
        if len(evidence) >= FEWEST_PHOTOS:
            yield cls._candidate(search, evidence, is_peculiar=False)


def _outside_the_outlines(photos: Photos, masks: Masks) -> Masks | None:
    """Cuts the user's outlines out of a region. Returns `None` if too few photos have one.

    The result is empty if the region mostly lies on the subject.
    """
    outlines = {key: drawn for key in masks if (drawn := photos.outlined(key)) is not None}
    if len(outlines) < FEWEST_PHOTOS:
        return None
    outside = {
        key: masks[key] & ~outline
        for key, outline in outlines.items()
        if share_within(masks[key], ~outline) > THRESHOLDS.outside_the_outline
    }
    return outside if len(outside) > THRESHOLDS.outside_the_outline * len(outlines) else {}


def _share_of_score(photos: Photos, masks: Masks, members: list[str]) -> float | None:
    """Gives the share of the class's evidence under the masks, where places have an exact one."""
    if photos.evidence is None or not photos.has_exact_evidence:
        return None
    inside = total = 0.0
    for key in members:
        if (cells := photos.evidence.of(key)) is not None:
            total += float(cells.sum())
            if key in masks:
                inside += float(np.sum(cells * shrunk(masks[key], cells.shape)))
    return inside / total if total else None
