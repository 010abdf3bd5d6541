"""The palette: each colour channel's histogram."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image

from coe_jax.audit.thresholds import MOST, NEAR_THE_END

from ..language.local.pixels import hue_name
from .cue import Swap, distance_from_others, is_nearest_a_donor, measured
from .photos import Photos

_PERCENTILES = 1, 10, 25, 50, 75, 90, 99
_WHOLE_RANGE = 255 - NEAR_THE_END / 4


def levels_of(picture: Image.Image) -> np.ndarray:
    """(percentiles × colour channels,)."""
    counts = np.cumsum(np.reshape(picture.histogram(), (3, 256)), axis=1)
    wanted = np.array(_PERCENTILES) / 100 * counts[0, -1]
    return np.transpose([np.searchsorted(own, wanted) for own in counts]).ravel().astype(float)


@dataclasses.dataclass(frozen=True)
class Palette(Swap):
    aspect = "palette"

    def swapped(self, picture: Image.Image, donor: Image.Image) -> Image.Image:
        from skimage.exposure import match_histograms

        pixels = match_histograms(np.asarray(picture), np.asarray(donor), channel_axis=2)
        return Image.fromarray(pixels)

    def shows(self, photos: Photos, key: str) -> bool:
        return is_nearest_a_donor(self, levels_of, photos, key)


class Sign(NamedTuple):
    """Of a camera or of processing."""

    name: str
    shown: np.ndarray  # marks the photos that have it


def _beyond(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(photos, measures): 1 or −1 where a photo stands apart from the others, and else 0."""
    return np.trunc(distance_from_others(own, others, unit=NEAR_THE_END / 4)).clip(-1, 1)


def _tints(levels: np.ndarray) -> np.ndarray:
    return levels - levels.mean(axis=-1, keepdims=True)


def signs(own: np.ndarray, others: np.ndarray, other_classes: int) -> list[Sign]:
    """What the `levels_of` a class's photos show that is not the colour of their subject.

    A subject's colour fills the middle of a histogram. A camera or an editor moves its ends, or
    piles pixels up there. The ends tell only where the other photos agree on them: because they
    reach black or white, or because several classes have the same.
    """
    own, others = (levels.reshape(len(levels), -1, 3) for levels in (own, others))
    usual = np.median(others, axis=0)
    anchored = np.array([usual[0].max() < NEAR_THE_END, usual[-1].min() > 255 - NEAR_THE_END])

    def moved(apart: np.ndarray) -> np.ndarray:
        """From whether each photo's two ends stand apart."""
        return (apart & anchored).any(axis=1) | (apart.all(axis=1) & (other_classes > 1))

    ends, their_ends = own[:, [0, -1]], others[:, [0, -1]]
    brighter = _beyond(ends.mean(axis=2), their_ends.mean(axis=2))
    tinted = np.abs(_beyond(_tints(ends), _tints(their_ends))).max(axis=2) > 0
    hue = hue_name(np.median(_tints(own), axis=0).mean(axis=0) - _tints(usual).mean(axis=0))
    # A plain backdrop piles pixels up at one end, and only clipping does at both.
    spans, their_spans = (np.ptp(levels[:, [1, -2]].mean(2), axis=1) for levels in (own, others))
    piled = (spans > _WHOLE_RANGE) & (np.median(their_spans) <= _WHOLE_RANGE)
    return [
        Sign("clipped contrast", piled),
        Sign(f"{hue} colour cast", moved(tinted)),
        Sign(
            "washed-out contrast",
            moved(brighter != 0) & (brighter[:, 0] > 0) & (brighter[:, 1] < 0),
        ),
        Sign("dark exposure", moved(brighter < 0)),
        Sign("bright exposure", moved(brighter > 0)),
    ]


def palette_with_a_sign(
    photos: Photos, keys: list[str], controls: list[str], others: np.ndarray, other_classes: int
) -> tuple[Palette, str] | None:
    """Named by the first of the `signs` that most have. `others` has each control's `levels_of`."""
    for sign in signs(measured(levels_of, photos, keys), others, other_classes):
        if sign.shown.mean() > MOST:
            return Palette(np.array(keys)[sign.shown].tolist(), controls), sign.name
    return None


def plain_name(levels: np.ndarray) -> str:
    """For a palette with no sign."""
    return "colours" if _tints(levels.reshape(-1, 3)).any() else "brightness and contrast"
