"""Cues that have no place: a class whose photos share a tint, an exposure, blur or noise."""

import colorsys
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from bridge.progress import spread

from .discovery import FEWEST_PHOTOS
from .edits import GlobalCue
from .material import Material

_PER_CLASS = 40
_UNUSUAL = 0.93  # a photo shows a cue if it lies beyond this share of the other classes' photos
_COMMON = 0.5  # and that share of its class must
_HUES = ("red", "orange", "yellow", "green", "green", "green", "turquoise", "blue", "blue")
_HUES += ("purple", "pink", "pink")  # type: ignore[assignment]
_BLURS, _NOISES = np.geomspace(0.5, 6, 10), np.geomspace(2, 50, 10)


class Look(NamedTuple):
    """How a picture looks as a whole; or many, with a leading axis."""

    levels: np.ndarray  # (3, channels): its shadows, middle and highlights
    colourfulness: np.ndarray
    sharpness: np.ndarray  # the log of fine detail over coarser detail


Measure = Callable[[Look], np.ndarray]


class Cast(NamedTuple):
    name: str
    cue: GlobalCue
    prevalence: float
    shows: Callable[[int], bool]  # whether any photo has it


def look_of(picture: Image.Image) -> Look:
    pixels = np.asarray(picture, np.float32)
    sparse, grey = pixels[::4, ::4].reshape(-1, 3), pixels.mean(axis=2)
    soft, softer = ndimage.gaussian_filter(grey, 1), ndimage.gaussian_filter(grey, 3)
    sharpness = np.log((np.abs(grey - soft).mean() + 0.05) / (np.abs(soft - softer).mean() + 0.05))
    chroma = sparse - sparse.mean(axis=1, keepdims=True)
    return Look(np.percentile(sparse, [10, 50, 90], axis=0), chroma.std(axis=0).mean(), sharpness)


def _steepness(picture: Image.Image) -> np.ndarray:
    """Of the steepest edges. Unlike sharpness, it keeps falling however strong a blur gets."""
    slopes = np.hypot(*np.gradient(np.asarray(picture.convert("L"), np.float32)))
    return np.log(np.percentile(slopes, 99) + 0.05)


def _stacked(looks: Sequence[Look]) -> Look:
    return Look(*(np.array([look[part] for look in looks]) for part in range(3)))


def _brightness(looks: Look) -> np.ndarray:
    return looks.levels[:, ::2].mean(axis=(1, 2))


def _tints(looks: Look) -> np.ndarray:
    """A cast tints most levels, which a coloured subject or a mark seldom does."""
    return np.median(looks.levels - looks.levels.mean(axis=2, keepdims=True), axis=1)


def _tone(looks: Look, shown: np.ndarray, own: np.ndarray) -> list[float]:
    """Gains and offsets that take the others' shadows and highlights to the class's."""
    usual, theirs = np.median(looks.levels[~own], axis=0), np.median(looks.levels[shown], axis=0)
    gains = np.clip((theirs[2] - theirs[0]) / np.maximum(usual[2] - usual[0], 1), 0.1, 3)
    return [*gains.tolist(), *(theirs.mean(axis=0) - gains * usual.mean(axis=0)).tolist()]


def hue_name(tint: np.ndarray) -> str:
    hue, _, _ = colorsys.rgb_to_hsv(*(tint - tint.min()))
    return _HUES[round(hue * len(_HUES)) % len(_HUES)]


class Casts:
    def __init__(self, material: Material):
        classes = range(len(material.class_names))
        chosen = [spread(material.members(index).tolist(), _PER_CLASS) for index in classes]
        self._material, self._rows = material, np.array([row for own in chosen for row in own], int)
        looks = [look_of(material.view(row)) for row in self._rows]
        self._looks = _stacked(looks)

    def _exceeds(self, measure: Measure, least: float, row: int) -> bool:
        return bool(measure(_stacked([look_of(self._material.view(row))]))[0] > least)

    def _amounts(self, change: str, shown: np.ndarray, own: np.ndarray) -> list[float]:
        """How much of a change makes other classes' photos look like those that show it."""
        looks = self._looks
        if change == "tone":
            return _tone(looks, shown, own)
        if change == "saturation":
            usual = np.median(looks.colourfulness[~own])
            return [float(np.median(looks.colourfulness[shown]) / usual)]
        pictures = [self._material.view(row) for row in spread(self._rows[~own].tolist(), 6)]

        cued = [self._material.view(row) for row in spread(self._rows[shown].tolist(), 12)]
        measure = _steepness if change == "blur" else lambda picture: look_of(picture).sharpness
        wanted = np.median([measure(picture) for picture in cued])

        def miss(amount: float) -> float:
            cue = GlobalCue(change, [amount], [])
            found = [measure(cue.added(picture, 0).picture) for picture in pictures]
            return abs(float(np.median(found) - wanted))

        return [min((_BLURS if change == "blur" else _NOISES).tolist(), key=miss)]

    def of_class(self, index: int) -> Iterator[Cast]:
        looks, own = self._looks, self._material.predicted[self._rows] == index
        if own.sum() < FEWEST_PHOTOS or (~own).sum() < FEWEST_PHOTOS:
            return
        tint = np.median(_tints(looks)[own], axis=0) - np.median(_tints(looks)[~own], axis=0)
        suspicions: list[tuple[str, str, Measure]] = [
            (f"{hue_name(tint)} colour cast", "tone", lambda some: _tints(some) @ tint),
            ("bright or washed-out exposure", "tone", _brightness),
            ("dark exposure", "tone", lambda some: -_brightness(some)),
            ("lack of colour", "saturation", lambda some: -some.colourfulness),
            ("blur", "blur", lambda some: -some.sharpness),
            ("noise or grain", "noise", lambda some: some.sharpness),
        ]
        found = set()
        for name, change, measure in suspicions:
            values = measure(looks)
            least = float(np.quantile(values[~own], _UNUSUAL))
            shown = own & (values > least)
            if shown.sum() >= max(_COMMON * own.sum(), FEWEST_PHOTOS) and change not in found:
                found.add(change)
                rows = self._rows[shown][np.argsort(-values[shown])].tolist()
                cue = GlobalCue(change, self._amounts(change, shown, own), rows)
                shows = functools.partial(self._exceeds, measure, least)
                yield Cast(name, cue, shown.sum() / own.sum(), shows)
