"""Describes a library's or a user's preprocessing function as a `Recipe`, by trying it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from bridge.models.recipes import INTERPOLATIONS, Recipe
from bridge.photos.charts import grain, patterns
from bridge.photos.preprocessing import Preprocessing, relative_error

_WIDE = 600, 400
_SAME_INPUTS = 0.1  # libraries round a crop's edge differently, by up to a pixel


def _fit_and_crop(preprocessing: Preprocessing) -> tuple[str, float]:
    """Measures how a wide photo is fitted to the inputs, and the share of its side that is kept."""
    left, top, right, bottom = preprocessing.window(_WIDE)
    across, down = right - left, bottom - top
    if abs(across - down) < 0.05:
        return "squash", down
    return ("center", down) if across < down < 1.05 else ("border", across)


def described(function: Callable[[Image.Image], Any]) -> Recipe | None:
    """Returns the recipe that does what a function does, or `None` if there is none."""
    try:
        preprocessing = Preprocessing(function)
    except ValueError:
        return None
    scaling = preprocessing.scaling
    if scaling is None or scaling.colours not in ((0, 1, 2), (2, 1, 0), None):
        return None
    fit, share = _fit_and_crop(preprocessing)
    size, std = preprocessing.sample.shape[2:], 1 / scaling.span.ravel().astype(float)
    if len(std) not in (1, 3) or (std < 0).any():
        return None
    recipe = Recipe(
        size=size,
        crop=size[0] / (round(size[0] / share) + 1e-6),  # the side before cropping is rounded down
        fit=fit,
        mean=tuple((0 - scaling.black.ravel() * std).round(5).tolist()),
        std=tuple(std.round(5).tolist()),
        colours="bgr" if scaling.colours == (2, 1, 0) else "rgb",
        grey=len(std) == 1,
    )

    def smoothing(apply: Callable[[Image.Image], Any]) -> float:
        return float(np.asarray(apply(grain())).std())

    own = smoothing(function)
    candidates = [dataclasses.replace(recipe, interpolation=name) for name in INTERPOLATIONS]
    recipe = min(candidates, key=lambda candidate: abs(smoothing(candidate.function()) - own))
    for picture in (patterns(_WIDE)[0], patterns(_WIDE[::-1])[0]):
        found, expected = (np.asarray(apply(picture)) for apply in (recipe.function(), function))
        if relative_error(found, expected) > _SAME_INPUTS:
            return None
    return recipe
