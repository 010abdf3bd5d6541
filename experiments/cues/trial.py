"""The one trial: edit photos with a cue and with a control, and ask the model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import coe_jax
from bridge.progress import batched
from coe_jax.bottleneck.model import deviation, per_class

from ..thresholds import FALSE_ALARMS, SLIGHT
from .cue import Cue, Edited
from .photos import Photos

Head = tuple[np.ndarray, np.ndarray]
ROUND = 8  # photos
_PADDED = 128
_SETTLED = 3 * ROUND  # photos that make a rate worth giving


def class_scores(features: np.ndarray, head: Head) -> np.ndarray:
    """(..., classes): each logit minus the mean logit."""
    weight, bias = (np.asarray(per_class(deviation(part))) for part in head)
    return features @ weight.T + bias


def margins(features: np.ndarray, head: Head, index: int) -> np.ndarray:
    """By how much a class leads the best of the others."""
    scores = class_scores(features, head)
    return scores[..., index] - np.delete(scores, index, axis=-1).max(axis=-1)


class Asked(NamedTuple):
    """One photo of a trial."""

    key: str
    edit: Edited
    features: np.ndarray  # (3, width): before, after the edit, and after the control


def ask(cue: Cue, photos: Photos, keys: Sequence[str], giving: bool, turn: int = 0) -> list[Asked]:
    """Gives the cue to these photos, or else robs them of it, where that can be done."""
    edited = cue.given if giving else cue.robbed
    edits = {key: edit for t, key in enumerate(keys, turn) if (edit := edited(photos, key, t))}
    if not edits:
        return []
    after = photos.features_of([picture for edit in edits.values() for picture in edit])
    features = np.stack([photos.features(list(edits)), after[::2], after[1::2]], axis=1)
    return [Asked(*item, own) for item, own in zip(edits.items(), features, strict=True)]


class Outcome(NamedTuple):
    """`coe_jax.trial_outcome`, as plain values."""

    photos: int
    flipped: int
    control_flipped: int
    flips_interval: list[float]
    effect: float
    effect_interval: list[float]
    log_evidence: float

    @property
    def net_flips(self) -> int:
        return self.flipped - self.control_flipped


def outcome(own_margins: np.ndarray, goal: float) -> Outcome:
    """From margins, (photos, 3), that pass zero where the answer changes."""
    padding = (0, -len(own_margins) % _PADDED), (0, 0)
    padded = np.pad(own_margins.astype(np.float32), padding, constant_values=np.nan)
    before, edited, control = padded.T
    found = coe_jax.trial_outcome(before, edited, control, goal)
    return Outcome(*(np.asarray(value).astype(object).tolist() for value in found))


class Side(NamedTuple):
    """The photos that were given a cue, or those that were robbed of it."""

    asked: list[Asked]
    outcome: Outcome | None


class Tried(NamedTuple):
    given: Side
    robbed: Side
    strength: float  # the log of the evidence, as a multiple of what it takes to be followed


class Trial(NamedTuple):
    """Of cues for one class."""

    photos: Photos
    head: Head
    of_class: int
    usual_margins: tuple[float, float]  # of the class, on its own photos and on the others

    def _side(self, asked: list[Asked], giving: bool) -> Side:
        if not asked:
            return Side([], None)
        found = margins(np.array([one.features for one in asked]), self.head, self.of_class)
        own, others = self.usual_margins
        return Side(asked, outcome(found, own) if giving else outcome(-found, -others))

    def _rounds(self, cue: Cue, keys: Sequence[str], giving: bool, needed: float) -> Side:
        side = Side([], None)
        for number, some in enumerate(batched(keys, ROUND)):
            asked = ask(cue, self.photos, some, giving, number * ROUND)
            side = self._side(side.asked + asked, giving)
            if (so_far := side.outcome) is None:
                continue
            if so_far.net_flips <= 0 and so_far.effect < SLIGHT:
                break
            if giving and so_far.log_evidence >= needed and so_far.photos >= _SETTLED:
                break
        return side

    def run(self, cue: Cue, takers: Sequence[str], bearers: Sequence[str], among: int) -> Tried:
        """Gives the cue to `takers` and robs `bearers`, in rounds, until the outcome is settled.

        It is followed if the flips are beyond chance, allowing for `among` such trials.
        """
        needed = math.log(among / FALSE_ALARMS)
        robbed = self._rounds(cue, bearers, False, needed)
        evidence = robbed.outcome.log_evidence if robbed.outcome else 0
        given = self._rounds(cue, takers, True, needed - evidence)
        evidence += given.outcome.log_evidence if given.outcome else 0
        return Tried(given, robbed, max(evidence / needed, 0))
