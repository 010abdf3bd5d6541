"""Tries on the user's own photos whether the pictures that are shown and edited are true."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from bridge.photos.preprocessing import Preprocessing, relative_error
from bridge.protocols import Classifier
from coe_jax.bottleneck import class_logits

_ALIKE_LEVELS, _ALIKE_CORRELATION = 16, 0.5
_ROUNDING = 1 / 255  # of the inputs' range, which 8-bit pixels may cost
_MOST_INPUT_ERROR, _MOST_LOGIT_ERROR = 0.25, 0.15  # in standard deviations


def _looks_like_its_file(preprocessing: Preprocessing, photo: Image.Image) -> bool:
    """Says whether a photo's view shows what its file does, at most with another contrast."""
    view = preprocessing.view_of(photo)
    shown, true = preprocessing.side_by_side(view, photo, preprocessing.scaling)
    if abs(shown - true).mean() < _ALIKE_LEVELS or not (shown.std() and true.std()):
        return True
    return bool(np.corrcoef(shown.ravel(), true.ravel())[0, 1] > _ALIKE_CORRELATION)


def _survives_the_round_trip(model: Classifier, photo: Image.Image) -> bool:
    """Says whether a photo's view gives the photo's own inputs and logits back."""
    preprocessing = model.preprocessing
    inputs, again = preprocessing(photo), preprocessing.inputs_of(preprocessing.view_of(photo))
    if inputs.shape != again.shape:
        return False
    value_range = abs(preprocessing.scaling.span).max() if preprocessing.scaling else np.ptp(inputs)
    if abs(again - inputs).max() <= _ROUNDING * value_range:
        return True
    if relative_error(again, inputs) > _MOST_INPUT_ERROR:
        return False
    own, returned = class_logits(model.features(np.stack([inputs, again])), model.head)
    spread = max(own.std(), 1)  # near a tie, the logits' own spread is no measure
    return bool((returned - own).std() <= _MOST_LOGIT_ERROR * spread)


def _holds_for_most(results: Sequence[bool]) -> bool:
    return 2 * sum(results) >= len(results)


def _taken(preprocessing: Preprocessing, photos: Sequence[Image.Image]) -> list[Image.Image]:
    """Returns the photos that preprocess to finite inputs. Others are reported elsewhere."""
    taken = []
    for photo in photos:
        try:
            if np.isfinite(preprocessing(photo)).all():
                taken.append(photo)
        except Exception:
            continue
    return taken


def check_pictures(model: Classifier, photos: Sequence[Image.Image]) -> None:
    """Raises unless the photos' views look like their files, and give their inputs back.

    Explanations show those views, and an audit edits them.
    """
    preprocessing = model.preprocessing
    photos = _taken(preprocessing, photos)
    is_alike = _holds_for_most([_looks_like_its_file(preprocessing, photo) for photo in photos])
    if not (preprocessing.keeps_places and is_alike):
        raise ValueError(
            "preprocess gives inputs that do not look like the photos, so no place in them can be "
            "shown. Look for a reshape where the axes should be permuted, a rotation, or a crop "
            "that depends on the content. Apply such a step to the files instead."
        )
    if not _holds_for_most([_survives_the_round_trip(model, photo) for photo in photos]):
        if any(map(preprocessing.function.scales_itself, photos)):
            raise ValueError(
                "preprocess scales photos of more than 8 bits otherwise than it scales RGB "
                "pictures, so edited photos could not be tried. Give one that takes RGB, and "
                "say which values are black and white, as in --levels=0:4095."
            )
        raise ValueError(
            "preprocess gives other inputs for the part of a photo that it keeps than for all of "
            "it, so edited photos could not be tried. Look for a step that acts on the whole "
            "photo before it is cropped, or for resizing by the nearest pixel. Apply such a step "
            "to the files instead."
        )
