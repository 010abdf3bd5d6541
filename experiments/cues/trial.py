"""Tests, over many photos, whether a cue changes more answers than its control does."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

import coe_jax
from bridge.progress import batched
from bridge.protocols import Head

from .cue import Cue
from .harness import Asked, ask, features_in, flips, insertions, margins, removals
from .photos import Photos

ROUND = 8  # photos
_PADDED = 128  # so that one compiled program serves every round
_ENOUGH_FOR_A_RATE = 3 * ROUND


@dataclasses.dataclass(frozen=True)
class TrialThresholds:
    """The values at which a trial decides something."""

    false_alarms: float = 0.05  # the chance that a whole audit wrongly finds any cue relied on
    flips_that_matter: float = 0.1  # the share of photos that a trial goes on to rule out
    ruled_out: float = 0.05  # the chance of so few flips at that share, below which it stops
    flips_that_wait: int = 5  # so many keep an unproved cue open, even if their share is less
    slight_effect: float = 0.1  # below which it stops at once, if nothing has flipped
    strong_effect: float = 0.25  # that keeps a cue open whose control flips most photos too


THRESHOLDS = TrialThresholds()


class Outcome(NamedTuple):
    """The effect on some photos' answers of inserting a cue into them, or of removing it."""

    photos: int
    flipped: int  # photos whose answer the edit changed
    control_flipped: int
    pull: float  # the share of the way to the goal's usual margin, beyond the control
    pull_error: float  # its standard error
    flips_interval: list[float] | None = None  # of the share that flips

    @property
    def net_flips(self) -> int:
        """Counts how many more photos the edit flipped than its control did."""
        return self.flipped - self.control_flipped

    @property
    def is_futile(self) -> bool:
        """Says whether more photos are unlikely to show flips that matter."""
        if self.net_flips <= 0 and self.pull < THRESHOLDS.slight_effect:
            return True
        chance = special.bdtr(max(self.net_flips, 0), self.photos, THRESHOLDS.flips_that_matter)
        return bool(chance < THRESHOLDS.ruled_out)

    @property
    def least_pull(self) -> float:
        """Gives the lower end of the 95% confidence interval of `pull`."""
        return self.pull - 1.96 * self.pull_error

    @property
    def is_saturated(self) -> bool:
        """Says whether the control alone flips at least half of the photos."""
        return 2 * self.control_flipped >= self.photos

    @property
    def may_matter(self) -> bool:
        """Says whether the flips are too many to pass over, though maybe too few for a proof.

        Where the control flips most photos too, a strong pull on the margin counts instead.
        """
        enough = min(THRESHOLDS.flips_that_matter * self.photos, THRESHOLDS.flips_that_wait)
        beyond_noise = 1.96 * math.sqrt(self.flipped + self.control_flipped)
        if self.net_flips >= max(enough, beyond_noise):
            return self.least_pull > 0
        # Where the control flips most photos too, only the margins can tell the two apart.
        is_strong = self.least_pull >= THRESHOLDS.strong_effect
        return self.is_saturated and self.net_flips >= 0 and is_strong


def _outcome(
    photo_margins: np.ndarray, sources: Sequence[str], goal: float
) -> tuple[Outcome, float]:
    """Returns the outcome of some edits, and the log of its evidence, by `trial_outcome`."""
    padding = -len(photo_margins) % _PADDED
    padded = np.pad(
        photo_margins.astype(np.float32), [(0, padding), (0, 0)], constant_values=np.nan
    )
    numbers = np.pad(np.unique(sources, return_inverse=True)[1], (0, padding))
    before, edited, control = padded.T
    measured = coe_jax.trial_outcome(before, edited, control, goal, numbers)
    effect, most_effect = float(measured.effect), float(measured.effect_interval[1])
    outcome = Outcome(
        photos=int(measured.photos),
        flipped=int(measured.flipped),
        control_flipped=int(measured.control_flipped),
        pull=effect,
        pull_error=(most_effect - effect) / 1.96,
        flips_interval=measured.flips_interval.tolist(),
    )
    return outcome, float(measured.log_evidence)


class Side(NamedTuple):
    """One side of a trial: the insertions of a cue, or its removals, with their outcome."""

    asked: Sequence[Asked] = ()
    margins: np.ndarray = np.empty((0, 3))  # they pass zero where the answer changes
    outcome: Outcome | None = None
    log_evidence: float = 0  # against the edit doing no more than its control

    @property
    def flipped(self) -> list[Asked]:
        """Lists the photos whose answer the edit changed, and its control did not."""
        return list(itertools.compress(self.asked, flips(self.margins)))


class Tried(NamedTuple):
    """The result of one trial: its insertions, its removals, and the strength of their evidence."""

    inserted: Side
    removed: Side
    strength: float  # the log of the evidence, scaled so that 1 proves reliance on the cue


class Trial(NamedTuple):
    """Tries cues of one class."""

    photos: Photos
    head: Head
    of_class: int
    usual_margins: tuple[float, float]  # of the class, on its own photos and on the others

    def side(self, asked: Sequence[Asked], inserting: bool) -> Side:
        """Counts what some insertions, or some removals, did to this head's answers."""
        if not asked:
            return Side()
        photo_margins = margins(features_in(asked), self.head, self.of_class)
        goal = self.usual_margins[0]
        if not inserting:
            photo_margins, goal = -photo_margins, -self.usual_margins[1]
        sources = [answer.source for answer in asked]
        return Side(asked, photo_margins, *_outcome(photo_margins, sources, goal))

    def _with_answer(self, keys: Sequence[str], is_the_class: bool) -> list[str]:
        """Keeps the photos that the model gives to the class, or else those that it does not."""
        has_class = margins(self.photos.features(keys), self.head, self.of_class) > 0
        return [key for key, has in zip(keys, has_class, strict=True) if has == is_the_class]

    def insert(self, cue: Cue, keys: Sequence[str], turn: int = 0) -> list[Asked]:
        """Inserts a cue into some photos, and runs the model on them.

        Photos that the model already gives to the class are skipped; a crop may be one.
        """
        recipients = self._with_answer(keys, is_the_class=False)
        return ask(self.photos, insertions(cue, self.photos, recipients, turn))

    def _removal(self, cue: Cue, keys: Sequence[str]) -> Side:
        """Removes a cue from photos that get the class, in rounds, until more would be futile."""
        side = Side()
        for some in batched(keys, ROUND):
            in_class = self._with_answer(some, is_the_class=True)
            asked = ask(self.photos, removals(cue, self.photos, in_class, len(side.asked)))
            side = self.side([*side.asked, *asked], inserting=False)
            if side.outcome and side.outcome.is_futile:
                break
        return side

    def run(
        self,
        cue: Cue,
        recipients: Sequence[str],
        with_cue: Sequence[str],
        among: float,
        fewest: int = 0,
    ) -> Tried:
        """Removes a cue from photos and inserts it into others, in rounds, until that is settled.

        Args:
            recipients: Photos of other classes.
            with_cue: Photos of the class that have the cue, and are not its donors.
            among: The audit's chance of a false alarm is divided by this, for this trial.
            fewest: So many insertions are made even if they seem futile, to rule more out.
        """
        needed = math.log(among / THRESHOLDS.false_alarms)
        removed, inserted = self._removal(cue, with_cue), Side()
        for some in batched(recipients, ROUND):
            asked = self.insert(cue, some, len(inserted.asked))
            inserted = self.side([*inserted.asked, *asked], inserting=True)
            if inserted.outcome is None:
                continue
            is_proved = removed.log_evidence + inserted.log_evidence >= needed
            is_futile = inserted.outcome.is_futile and len(inserted.asked) >= fewest
            if is_futile or (is_proved and len(inserted.asked) >= _ENOUGH_FOR_A_RATE):
                break
        evidence = removed.log_evidence + inserted.log_evidence
        return Tried(inserted, removed, max(evidence / needed, 0))
