"""Compares photos by a few numbers that are measured on each whole picture."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from .cue import Cue
from .photos import Photos

Measure = Callable[[Image.Image], np.ndarray]


def measured(measure: Measure, photos: Photos, keys: Sequence[str]) -> np.ndarray:
    """Applies a measure to each photo's uncropped view, and returns (photos, values)."""
    return np.array([photos.measure(measure, key) for key in keys])


def measured_with(
    cue: Cue | None, measure: Measure, photos: Photos, keys: Sequence[str]
) -> np.ndarray:
    """Measures photos after a known cue is inserted, so that it cannot pass for a second cue."""
    if cue is None:
        return measured(measure, photos, keys)
    edits = (cue.insert(photos, key, turn) for turn, key in enumerate(keys))
    return np.array([measure(edit.picture) for edit in edits if edit])


def is_nearest_a_donor(cue: Cue, measure: Measure, photos: Photos, key: str) -> bool:
    """Says whether, by this measure, a photo is nearer to a donor than to any control photo."""
    values = measured(measure, photos, [key, *cue.donors, *cue.controls])
    return bool(np.linalg.norm(values[1:] - values[0], axis=1).argmin() < len(cue.donors))


def range_of(values: np.ndarray) -> np.ndarray:
    """Gives, per measure, the width that holds four fifths of the photos."""
    return np.ptp(np.quantile(values, [0.1, 0.9], axis=0), axis=0)


def distance_from_others(values: np.ndarray, others: np.ndarray, unit: float) -> np.ndarray:
    """Gives how far each photo's measures lie from the others' median, in the others' ranges.

    Where the other classes differ among themselves, it takes more to stand apart. `unit` is the
    least difference that a measure can show.
    """
    return (values - np.median(others, axis=0)) / np.maximum(range_of(others), unit)
