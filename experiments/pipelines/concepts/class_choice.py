"""Chooses which of a model's classes are explained, and checks that they can be rivals."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from bridge.assumptions import note
from bridge.progress import logger, spread

from ...inputs.classes import ClassChoice
from ...inputs.dataset import PhotoSet
from ...inputs.folders import Photo, paths_of
from ...workdir.cached import CachedModels
from .data import check_enough_images

# A few hundred photos say nothing about most of a thousand classes.
_MOST_CLASSES = 200
_VOTING_PHOTOS, _CHECKED_PHOTOS = 5000, 1000
_VOTES_FOR_FIRST, _VOTES_FOR_SECOND = 3, 1


def _most_predicted(photos: PhotoSet, models: CachedModels) -> list[int]:
    """Finds the classes that the model most often ranks first or second on the photos."""
    keys = models.extract(photos.sample(_VOTING_PHOTOS).paths).keys
    check_enough_images(len(keys))
    votes: Counter[int] = Counter()
    for second, first in np.argsort(models.logits(keys), axis=1)[:, -2:].tolist():
        votes[first] += _VOTES_FOR_FIRST
        votes[second] += _VOTES_FOR_SECOND
    chosen = sorted(output for output, _ in votes.most_common(_MOST_CLASSES))
    logger.info("Explaining the %d classes that the model predicts most here.", len(chosen))
    return chosen


def with_chosen_classes(
    photos: PhotoSet, wanted: ClassChoice | None, models: CachedModels, any_number: bool = False
) -> PhotoSet:
    """Restricts a photo set to the classes that will be explained.

    They are the `wanted` ones; else those of the labels; else all. If all are too many, and
    `any_number` is not set, they are those that the model predicts most.
    """
    check_enough_images(len(photos.train))
    wanted = wanted or photos.own_classes()
    if wanted is None and not any_number and len(photos.classes) > _MOST_CLASSES:
        wanted = _most_predicted(photos.train, models)
    return photos.among(wanted, len(models.classifier.head[0]))


def check_exclusive(photos: Sequence[Photo], models: CachedModels) -> None:
    """Raises a `ValueError` if a multi-label model finds two labels at once in a photo.

    Otherwise its labels may be explained as rivals, as when each class was trained against the
    rest, and a note says so.
    """
    keys = models.extract(paths_of(spread(photos, _CHECKED_PHOTOS))).keys
    if not keys:
        return  # whoever needs the photos reports this
    if together := np.sum(np.sum(models.logits(keys) > 0, axis=1) > 1):
        raise ValueError(
            f"The model's outputs are independent labels: it finds several at once in {together} "
            f"of {len(keys)} photos, so they cannot be explained as rival classes. Say "
            "--outputs=independent to fit them all, or name one: --multi_label=NAME. In Python, "
            "these are arguments of Run."
        )
    note(
        [
            "The model's outputs are independent labels. They are explained as rival classes, "
            f"since it finds no two together in {len(keys)} photos. --outputs=independent "
            "explains each by itself."
        ]
    )
