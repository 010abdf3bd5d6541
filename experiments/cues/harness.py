"""The one way to edit photos and ask the model, and the rule for whether one photo's edit mattered.

The audit, the repair and explanations all use `ask`. `trial.py` has the rule for many photos.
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
    """An edit of one photo."""

    key: str
    edit: Edited
    source: str  # the photo that the edit owes most to; edits that share one get one vote


class Asked(NamedTuple):
    """A question, and what the model made of it."""

    key: str
    edit: Edited
    source: str
    before: Image.Image
    is_cropped: bool
    features: np.ndarray  # (3, width): before, after the edit, and after the control


def insertions(cue: Cue, photos: Photos, keys: Sequence[str], turn: int = 0) -> list[Question]:
    """Inserts a cue into each photo where that can be done, with the next donor each time."""
    questions = []
    for own_turn, key in enumerate(keys, turn):
        if edit := cue.insert(photos, key, own_turn):
            questions.append(Question(key, edit, cue.source(own_turn) or key))
    return questions


def removals(cue: Cue, photos: Photos, keys: Sequence[str], turn: int = 0) -> list[Question]:
    """Removes a cue from each photo where that can be done."""
    questions = []
    for own_turn, key in enumerate(keys, turn):
        if edit := cue.remove(photos, key, own_turn):
            questions.append(Question(key, edit, key))
    return questions


def without_controls(questions: Sequence[Question]) -> list[Question]:
    """Spares the model's pass over the controls, for a caller that compares with none."""
    return [own._replace(edit=Edited(own.edit.picture, None)) for own in questions]


def ask(photos: Photos, questions: Sequence[Question]) -> list[Asked]:
    """Runs the model on each edited photo and on its control."""
    if not questions:
        return []
    pictures = [picture for own in questions for picture in own.edit if picture is not None]
    rows = iter(photos.features_of(pictures))
    unedited = photos.features([own.key for own in questions])
    asked = []
    for (key, edit, source), before in zip(questions, unedited, strict=True):
        after = next(rows)
        control = before if edit.control is None else next(rows)
        features = np.array([before, after, control])
        asked.append(Asked(key, edit, source, photos.view(key), key in photos.cropped, features))
    return asked


def features_in(asked: Sequence[Asked]) -> np.ndarray:
    """Stacks the answers' features as (photos, 3, width)."""
    return np.array([own.features for own in asked])


def margins(features: np.ndarray, head: Head, index: int) -> np.ndarray:
    """Gives how far a class leads the best of the others."""
    scores = class_scores(features, head)
    return scores[..., index] - np.delete(scores, index, axis=-1).max(axis=-1)


def flips(own_margins: np.ndarray) -> np.ndarray:
    """Marks the photos whose answer the edit changed, and its control did not.

    `own_margins` is (photos, 3): before, after and control. They pass zero as the answer changes.
    """
    return (own_margins[..., 1] > 0) & (own_margins[..., 2] <= 0)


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
