"""Runs the model on edited photos, and decides whether the edit of one photo mattered.

Every edit of the audit, the repair and explanations goes through `ask`. `trial.py` has the rule for
many photos.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.protocols import Head
from coe_jax.bottleneck import class_scores
from coe_jax.chain import decisive_fall

from .cue import Cue, Edited
from .photos import Photos


class Question(NamedTuple):
    """An edit of one photo, for the model to be run on."""

    key: str
    edit: Edited
    source: str  # the photo that the edit owes most to; edits that share one get one vote


class Asked(NamedTuple):
    """An edit of one photo, with the model's features before it, after it and after its control."""

    key: str
    edit: Edited
    source: str
    before: Image.Image
    is_cropped: bool
    features: np.ndarray  # (3, width): before, after the edit, and after the control


def insertions(cue: Cue, photos: Photos, keys: Sequence[str], turn: int = 0) -> list[Question]:
    """Inserts a cue into each photo where that can be done, with the next donor each time."""
    questions = []
    for photo_turn, key in enumerate(keys, turn):
        if edit := cue.insert(photos, key, photo_turn):
            questions.append(Question(key, edit, cue.source(photo_turn) or key))
    return questions


def removals(cue: Cue, photos: Photos, keys: Sequence[str], turn: int = 0) -> list[Question]:
    """Removes a cue from each photo where that can be done."""
    questions = []
    for photo_turn, key in enumerate(keys, turn):
        if edit := cue.remove(photos, key, photo_turn):
            questions.append(Question(key, edit, key))
    return questions


def without_controls(questions: Sequence[Question]) -> list[Question]:
    """Drops the control edits, which spares the model's pass for a caller that needs none."""
    return [question._replace(edit=Edited(question.edit.picture, None)) for question in questions]


def ask(photos: Photos, questions: Sequence[Question]) -> list[Asked]:
    """Runs the model on each edited photo and on its control."""
    if not questions:
        return []
    pictures = [
        picture for question in questions for picture in question.edit if picture is not None
    ]
    rows = iter(photos.features_of(pictures))
    unedited = photos.features([question.key for question in questions])
    asked = []
    for (key, edit, source), before in zip(questions, unedited, strict=True):
        after = next(rows)
        control = before if edit.control is None else next(rows)
        features = np.array([before, after, control])
        asked.append(Asked(key, edit, source, photos.view(key), key in photos.cropped, features))
    return asked


def features_in(asked: Sequence[Asked]) -> np.ndarray:
    """Stacks the answers' features as (photos, 3, width)."""
    return np.array([answer.features for answer in asked])


def margins(features: np.ndarray, head: Head, index: int) -> np.ndarray:
    """Gives how far a class leads the best of the others."""
    scores = class_scores(features, head)
    return scores[..., index] - np.delete(scores, index, axis=-1).max(axis=-1)


def flips(photo_margins: np.ndarray) -> np.ndarray:
    """Marks the photos whose answer the edit changed, and its control did not.

    `photo_margins` is (photos, 3): before, after and control. They pass zero as the answer changes.
    """
    return (photo_margins[..., 1] > 0) & (photo_margins[..., 2] <= 0)


def mattered(before: float, after: float, control: float, is_best_of_many: bool = False) -> bool:
    """Says whether what was removed from one photo is a cause of its answer.

    It is if the removal changes the answer and its control does not, or if it takes away half of
    the answer's lead beyond the control. Almost any edit undoes a narrow lead, so for the best of
    many edits only the second counts.

    Args:
        before: The answer's lead, in logits; and so are `after` and `control`.
    """
    if control - after >= decisive_fall(before):
        return True
    return not is_best_of_many and bool(flips(-np.array([before, after, control])))
