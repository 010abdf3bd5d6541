"""Reads photos' labels as what a model's independent labels or values should be."""

from collections.abc import Sequence

import numpy as np

from bridge.assumptions import assume
from coe_jax.bottleneck import VALUES

from .classes import Classes
from .folders import Photo
from .tables import plain_number


def _of_photo(photo: Photo, outputs: Classes, kind: str) -> np.ndarray:
    """Returns what one photo's label says of each output, with NaN where it says nothing."""
    truth = np.full(len(outputs), np.nan, np.float32)
    number = photo.output if photo.value is None else photo.value
    if photo.flags is not None and len(photo.flags) == len(outputs):
        truth[:] = photo.flags
    elif len(outputs) == 1 and (number is not None or kind == VALUES):
        truth[0] = plain_number(photo.folder or "") if number is None else number
    elif kind != VALUES and photo.has_class:
        truth[outputs.candidates(photo.folder or photo.output or 0)] = 1
    return truth


def truths_of(photos: Sequence[Photo], outputs: Classes, kind: str) -> np.ndarray:
    """Returns the true outputs, (photos, outputs), and reports labels that give none."""
    truths = np.array([_of_photo(photo, outputs, kind) for photo in photos])
    has_label = [p.has_class or p.flags is not None or p.value is not None for p in photos]
    if unused := np.sum(has_label & np.isnan(truths).all(axis=1)):
        assume(f"The labels of {unused} photos fit none of the model's outputs, and are not used.")
    return truths
