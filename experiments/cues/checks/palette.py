"""Checks the palette: each colour channel's histogram."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...language.local.pixels import hue_name
from ..cue import WHOLE_PHOTO, Candidate
from ..measures import distance_from_others, is_nearest_a_donor, measured, measured_with
from ..photos import Photos
from ..search import FEWEST_PHOTOS, ClassSearch
from ..swap import Swap

PALETTE = "their palette"  # as a view of the photos
CLIPPED = "Pixels pile up at both black and white in its photos, and not in the other classes'."
SHIFTED = "The darkest or lightest levels of its photos lie apart from the other classes'."
_PERCENTILES = 1, 10, 25, 50, 75, 90, 99


@dataclasses.dataclass(frozen=True)
class PaletteThresholds:
    """The values at which a class's histograms count as clipped, tinted or shifted."""

    near_the_end: int = 32  # of 255: a level this near black or white counts as that
    least_shift: int = 8  # of 255: by which levels must differ, or may fall short of an end
    photos_with_sign: float = 0.6  # the share of a class's photos that must show a sign


THRESHOLDS = PaletteThresholds()


def _part_of(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Lays the masked pixels out as a picture that is one pixel wide."""
    inside = np.asarray(Image.fromarray(mask).resize(picture.size))
    return Image.fromarray(np.asarray(picture)[inside][:, None])


def levels_of(picture: Image.Image) -> np.ndarray:
    """Measures some percentiles of each colour channel, as (percentiles × channels,)."""
    counts = np.cumsum(np.reshape(picture.histogram(), (3, 256)), axis=1)
    wanted = np.array(_PERCENTILES) / 100 * counts[0, -1]
    return (
        np.transpose([np.searchsorted(channel, wanted) for channel in counts]).ravel().astype(float)
    )


class Sign(NamedTuple):
    """Something unusual at the ends of a class's histograms, such as clipping or a tint."""

    name: str
    evidence: str
    shown: np.ndarray  # marks the photos that have it

    @property
    def is_common(self) -> bool:
        """Says whether enough of the class's photos show the sign."""
        return bool(self.shown.mean() > THRESHOLDS.photos_with_sign)


@dataclasses.dataclass(frozen=True)
class Palette(Swap):
    """The colours of a class's photos, which are swapped by histogram matching."""

    aspect, order, thresholds = "palette", 30, THRESHOLDS

    def swapped(
        self, picture: Image.Image, donor: Image.Image, part: np.ndarray | None
    ) -> Image.Image:
        """Matches each colour channel's histogram to that of a donor, or of its `part`."""
        from skimage.exposure import match_histograms

        wanted = donor if part is None else _part_of(donor, part)
        pixels = match_histograms(np.asarray(picture), np.asarray(wanted), channel_axis=2)
        return Image.fromarray(pixels)

    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether a photo's levels are nearer a donor's than any control's."""
        return is_nearest_a_donor(self, levels_of, photos, key)

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the class's palette. A `Sign`, or a match with metadata, is its evidence."""
        members = search.members
        levels = measured(levels_of, search.photos, members)
        by_metadata = search.metadata_evidence(PALETTE)
        if sign := _sign_of(search, levels):
            yield Candidate(
                cls(np.array(members)[sign.shown].tolist(), search.controls),
                WHOLE_PHOTO,
                sign.name,
                sign.name,
                prevalence=float(sign.shown.mean()),
                evidence=by_metadata or sign.evidence,
                # Under water, or on steel, whole photos have their subject's tint and brightness.
                may_be_natural=sign.evidence == SHIFTED and not by_metadata,
                peculiarity=search.regions.peculiarity_of(search.regions.beside_the_evidence()),
            )
        else:
            name = "colours" if _tints(levels.reshape(-1, 3)).any() else "brightness and contrast"
            yield from cls.candidates(search, name, by_metadata, search.regions.beside_both())


def _sign_of(search: ClassSearch, levels: np.ndarray) -> Sign | None:
    """Finds a sign in a class's `levels_of` that no other finding accounts for."""
    photos = search.photos
    known = search.found[0].cue if search.found else None
    others = measured_with(known, levels_of, photos, search.controls)
    classes = len({search.survey.class_of[key] for key in search.controls})
    sign = common_sign(levels, others, classes)
    if sign is None or sign.evidence == CLIPPED:
        return sign
    # A black backdrop moves the darkest levels too, but only where it lies.
    beside = [
        levels_of(_part_of(photos.view(key), ~mask))
        for key, mask in search.regions.peculiar.items()
        if not mask.all()
    ]
    if len(beside) < FEWEST_PHOTOS:
        return sign
    # Signs are paired by position, since a tint's name may differ between the two.
    pairs = zip(
        signs(levels, others, classes), signs(np.array(beside), others, classes), strict=True
    )
    return next((whole for whole, rest in pairs if whole.is_common and rest.is_common), None)


def _beyond(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Gives 1 or −1 where a photo's measure stands apart from the others', and else 0."""
    return np.trunc(distance_from_others(values, others, unit=THRESHOLDS.least_shift)).clip(-1, 1)


def _tints(levels: np.ndarray) -> np.ndarray:
    """Gives how far each colour channel's level lies from the mean of the three."""
    return levels - levels.mean(axis=-1, keepdims=True)


def signs(class_levels: np.ndarray, others: np.ndarray, other_classes: int) -> list[Sign]:
    """Lists what the `levels_of` a class's photos show beyond the colour of their subject.

    A subject's colour fills the middle of a histogram. A camera or an editor moves its ends, or
    piles pixels up there. The ends tell only where the other photos agree on them: because they
    reach black or white, or because several classes have the same.
    """
    class_levels, others = (levels.reshape(len(levels), -1, 3) for levels in (class_levels, others))
    usual = np.median(others, axis=0)
    anchored = np.array([usual[0].max(), 255 - usual[-1].min()]) < THRESHOLDS.near_the_end

    def moved(apart: np.ndarray) -> np.ndarray:
        """Marks the photos whose levels have moved, given whether each end stands apart."""
        return (apart & anchored).any(axis=1) | (apart.all(axis=1) & (other_classes > 1))

    ends, their_ends = class_levels[:, [0, -1]], others[:, [0, -1]]
    brighter = _beyond(ends.mean(axis=2), their_ends.mean(axis=2))
    tinted = np.abs(_beyond(_tints(ends), _tints(their_ends))).max(axis=2) > 0
    hue = hue_name(
        np.median(_tints(class_levels), axis=0).mean(axis=0) - _tints(usual).mean(axis=0)
    )
    # A plain backdrop piles pixels up at one end, and only clipping does at both.
    spans, their_spans = (
        np.ptp(levels[:, [1, -2]].mean(2), axis=1) for levels in (class_levels, others)
    )
    whole_range = 255 - THRESHOLDS.least_shift
    piled = (spans > whole_range) & (np.median(their_spans) <= whole_range)
    narrowed = moved(brighter != 0) & (brighter[:, 0] > 0) & (brighter[:, 1] < 0)
    return [
        Sign("clipped contrast", CLIPPED, piled),
        Sign(f"{hue} colour cast", SHIFTED, moved(tinted)),
        Sign("washed-out contrast", SHIFTED, narrowed),
        Sign("dark exposure", SHIFTED, moved(brighter < 0)),
        Sign("bright exposure", SHIFTED, moved(brighter > 0)),
    ]


def common_sign(levels: np.ndarray, others: np.ndarray, other_classes: int) -> Sign | None:
    """Finds the first of the `signs` that most of the photos have."""
    return next((sign for sign in signs(levels, others, other_classes) if sign.is_common), None)
