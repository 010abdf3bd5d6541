"""Testing a cue on pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .edits import Cue, Edited, GlobalCue
from .material import Head, Material, class_scores

Move = np.ndarray | None  # what the cue adds to the features

COVERED, ADDED = 8, 24
_FIRST_LOOK = 8
_BEST_DONORS = 8
# What makes a suspect; docs/audit.md gives the reasons.
_FLIPS, _PULL, _LOSSES, _SURE = 0.12, 0.3, 0.35, 3
# Surroundings may be fair evidence. A tint seldom is, and a mark never.
_UNFAIRNESS = {"surroundings": 1, "whole photo": 1.5, "mark": 3}


class Covering(NamedTuple):
    """What happens to a class's own photos when the cue is covered."""

    photos: int
    fall: float  # of the class's score, as a share of it
    control_fall: float
    lost: int  # photos that are no longer given to the class
    control_lost: int


class Adding(NamedTuple):
    """What happens to other classes' photos when the cue is added."""

    photos: int
    flipped: int  # photos that are now given to the class
    control_flipped: int
    pull: float  # the share of the way to a flip that the cue takes them, beyond the control
    pull_error: float


def margins(features: np.ndarray, head: Head, index: int) -> np.ndarray:
    """By how much a class leads the best of the others."""
    scores = class_scores(features, head)
    return scores[..., index] - np.delete(scores, index, axis=-1).max(axis=-1)


def edited_features(material: Material, edits: Sequence[Edited]) -> tuple[np.ndarray, np.ndarray]:
    """Of the edited pictures, and of their controls."""
    features = material.features_of([picture for edit in edits for picture in edit])
    return features[::2], features[1::2]


def add_to(
    material: Material,
    cue: Cue,
    rows: Sequence[int],
    turn: int = 0,
    carried: GlobalCue | None = None,
) -> list[Edited]:
    """Each photo's control takes its pixels from the next, with any cast that the cue carries."""
    views = [material.view(row) for row in rows]
    neutrals = [*views[1:], views[0]]
    if carried is not None:
        neutrals = [carried.added(neutral, turn).picture for neutral in neutrals]
    pairs = enumerate(zip(views, neutrals, strict=True), turn)
    return [cue.added(view, number, neutral) for number, (view, neutral) in pairs]


def cover(material: Material, cue: Cue, index: int, control: bool) -> tuple[Covering | None, Move]:
    rows = cue.rows[:COVERED]
    edits = [edit for row in rows if (edit := cue.covered(material.view(row), row))]
    if not edits:
        return None, None
    if control:
        versions = edited_features(material, edits)
    else:
        versions = material.features_of([edit.picture for edit in edits]), material.features(rows)
    before = class_scores(material.features(rows), material.head)[:, index].mean()
    falls = [1 - class_scores(v, material.head)[:, index].mean() / before for v in versions]
    lost = [int(np.sum(margins(v, material.head, index) < 0)) for v in versions]
    move = np.mean(versions[1] - versions[0], axis=0)
    return Covering(len(rows), float(falls[0]), float(falls[1]), *lost), move


def _adding(before: np.ndarray, cued: np.ndarray, control: np.ndarray) -> Adding:
    gains = (cued - control) / max(-before.mean(), 1e-9)
    error = gains.std() / np.sqrt(max(len(gains) - 1, 1))
    flips = int(np.sum(cued > 0)), int(np.sum(control > 0))
    return Adding(len(before), *flips, float(gains.mean()), float(error))


def add(
    material: Material, cue: Cue, index: int, carried: GlobalCue | None
) -> tuple[Adding | None, Move]:
    """Stops after a first look if the cue plainly does nothing."""
    rows, cue = material.outsiders(index)[:ADDED], cue.among(cue.rows[:_BEST_DONORS])
    if len(rows) < 2:
        return None, None
    edits, parts = add_to(material, cue, rows.tolist(), carried=carried), []
    for batch in (slice(_FIRST_LOOK), slice(_FIRST_LOOK, None)):
        if edits[batch]:
            versions = material.features(rows[batch]), *edited_features(material, edits[batch])
            parts.append(margins(np.stack(versions), material.head, index))
            adding = _adding(*np.concatenate(parts, axis=1))
            if adding.pull + adding.pull_error < _PULL / 3:
                break
    return adding, np.mean(versions[1] - versions[2], axis=0)


def harm(covering: Covering | None, adding: Adding | None, kind: str) -> float:
    """The evidence as a multiple of what it takes to be a suspect."""
    multiples = [0.0]
    if adding is not None and adding.pull > _SURE * adding.pull_error:
        flips = (adding.flipped - adding.control_flipped) / adding.photos
        multiples.append(adding.pull / _PULL / 2 + flips / _FLIPS / 2)
        multiples.append(adding.pull / _PULL)
    if covering is not None and covering.lost - covering.control_lost >= 2:
        multiples.append((covering.lost - covering.control_lost) / covering.photos / _LOSSES)
    return max(multiples) * _UNFAIRNESS[kind]
