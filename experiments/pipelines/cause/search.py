"""Finds what one answer rests on, by occluding the photo's regions and removing its cues."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from coe_jax.chain import Decision, decisive_fall

from ...cues.checks.occlusion import Occlusion
from ...cues.harness import Asked, ask, features_in, mattered, removals, without_controls
from ...cues.masks import grown
from ...cues.photos import Photos
from ...workdir.models import LazyClassifier
from .colour import Colour
from .segments import is_background
from .shared_cues import SharedCue

_MOST_REGIONS = 4
_LARGEST = 0.85  # the share of the photo that several regions may take up together
_MOST_OF_THE_FALL = 0.7  # of the most that any tried regions take from the lead
_WIDE_FALL = 3  # logits; a fall that is enough, whatever further regions could add
_MOST_EVIDENCE = 0.5
_SMALL = 0.05  # the share of the photo below which a region gains little by being smaller
_RIM = 2  # pixels of a mask; without them, a thing's outline would stay behind


class PhotoRemoval(NamedTuple):
    """What the model answers once some regions or one cue are taken out of a photo."""

    regions: list[int]  # the weightiest first; none for a cue
    cue: SharedCue | None
    asked: Asked
    leads: np.ndarray  # of the original answer: before, after, and after the control
    answers: np.ndarray  # likewise

    @property
    def changes_the_answer(self) -> bool:
        """Says whether the removal changes the answer, by a margin, and its control does not."""
        before, after, control = self.answers
        is_clear = self.leads[2] - self.leads[1] >= decisive_fall(0)
        return bool(after != before and control == before and is_clear)

    @property
    def is_decisive(self) -> bool:
        """Says whether what was removed may be called the cause of the answer."""
        before, after, control = self.leads
        is_best_of_many = self.cue is None
        return self.changes_the_answer or mattered(before, after, control, is_best_of_many)


def _shares(values: np.ndarray) -> np.ndarray:
    """Divides some values by the sum of the positive ones."""
    return values / max(values.clip(min=0).sum(), 1e-9)


class CauseSearch:
    """Searches one photo for the cause of one decision.

    Args:
        regions: The masks of the photo's regions.
        evidence: A signed map, of a mask's size, of what speaks for the decision.
    """

    def __init__(
        self,
        photos: Photos,
        classifier: LazyClassifier,
        key: str,
        decision: Decision,
        regions: np.ndarray,
        evidence: np.ndarray,
    ):
        self._photos, self._classifier, self._key = photos, classifier, key
        self._decision, self._regions = decision, regions
        self._areas = regions.mean(axis=(1, 2))
        self._evidence = _shares((regions * evidence).sum(axis=(1, 2)))  # by region

    def _removal(self, regions: list[int], cue: SharedCue | None, asked: Asked) -> PhotoRemoval:
        """Reads the model's answers to one edit."""
        logits = self._classifier.logits(asked.features)
        leads, answers = self._decision.lead(logits), logits.argmax(axis=1)
        answers[0] = self._decision.prediction
        # A control that takes away contrary evidence raises the lead, which proves nothing.
        control_fall = max(leads[0] - leads[2], 0)
        # The control of more than half a photo is smaller, so its effect is scaled up.
        area = self._areas[regions].sum()
        leads[2] = leads[0] - control_fall * max(area / max(1 - area, _SMALL), 1)
        return PhotoRemoval(regions, cue, asked, leads, answers)

    def _occlusion(self, regions: list[int], is_rough: bool) -> Occlusion:
        """Returns the occlusion of some regions together.

        A thing takes its rim along. A background does not, since that is the edge of some thing.
        """
        masks = [
            mask if is_background(mask) else grown(mask, _RIM) for mask in self._regions[regions]
        ]
        return Occlusion.of(np.max(masks, axis=0), is_rough)

    def _occluded(self, regions: list[int], is_rough: bool) -> PhotoRemoval:
        """Asks the model with some regions occluded, and with as much of the rest."""
        questions = removals(self._occlusion(regions, is_rough), self._photos, [self._key])
        return self._removal(regions, None, ask(self._photos, questions)[0])

    def _falls(self, groups: list[list[int]], is_rough: bool) -> tuple[float, np.ndarray]:
        """Returns the decision's lead, and how far occluding each group of regions lowers it."""
        occlusions = [self._occlusion(regions, is_rough) for regions in groups]
        questions = [q for each in occlusions for q in removals(each, self._photos, [self._key])]
        features = features_in(ask(self._photos, without_controls(questions)))
        before, after, _ = self._decision.lead(self._classifier.logits(features)).T
        return float(before[0]), before - after

    def _growing_groups(self, is_rough: bool) -> tuple[list[list[int]], np.ndarray]:
        """Lists the weightiest region, the two weightiest, and so on, each with its `_falls`.

        A region's weight is its share of the evidence plus the share of the lead that its occlusion
        takes. Evidence is blurred across outlines, and an occlusion misses what has a double. Both
        grow with a region's size, so they are scaled down by that.
        """
        lead, falls = self._falls([[region] for region in range(len(self._regions))], is_rough)
        weights = self._evidence + falls / max(falls.max(), 2 * decisive_fall(lead))
        best, *others = np.argsort(-weights / np.sqrt(self._areas + _SMALL), kind="stable").tolist()
        ranked = [best, *(region for region in others if weights[region] > 0)][:_MOST_REGIONS]
        groups = [ranked[:count] for count in range(2, len(ranked) + 1)]
        groups = [group for group in groups if self._areas[group].sum() <= _LARGEST]
        together = self._falls(groups, is_rough)[1] if groups else np.zeros(0)
        return [[best], *groups], np.array([falls[best], *together])

    def _decisive_occlusion(self, is_rough: bool) -> PhotoRemoval | None:
        """Finds the fewest regions that change the answer, or else that take most of its lead.

        Any scrap undoes a narrow lead, so they must also do most of what further regions could.
        """
        groups, falls = self._growing_groups(is_rough)
        enough = np.clip(_MOST_OF_THE_FALL * falls.max(), decisive_fall(0), _WIDE_FALL)
        fallback = None
        for regions, fall in zip(groups, falls, strict=True):
            if fall >= enough:
                removal = self._occluded(regions, is_rough)
                if removal.changes_the_answer:
                    return removal
                if fallback is None and removal.is_decisive:
                    fallback = removal
        return fallback

    def _most_evidence(self) -> PhotoRemoval:
        """Occludes the fewest regions that hold most of the evidence."""
        ranked = np.argsort(-self._evidence, kind="stable")
        count = np.searchsorted(np.cumsum(self._evidence[ranked].clip(min=0)), _MOST_EVIDENCE) + 1
        return self._occluded(ranked[: count if self._evidence.max() > 0 else 1].tolist(), False)

    def _decisive_removals(self, cues: Iterable[SharedCue]) -> list[PhotoRemoval]:
        """Removes each cue from the photo, and keeps the removals that are decisive."""
        tried = [
            self._removal([], cue, asked)
            for cue in cues
            for asked in ask(self._photos, removals(cue.cue, self._photos, [self._key]))
        ]
        return [removal for removal in tried if removal.is_decisive]

    def best(self, cues: Iterable[SharedCue]) -> PhotoRemoval:
        """Returns the removal that best explains the decision.

        Among decisive ones, one that mends an error comes first, and then a cue. If none is
        decisive, it tries the photo's colour, and then a rough fill: to some models a smooth one
        looks like water or sky. Failing those, it returns the regions that hold most evidence.
        """
        decisive = [*self._decisive_removals(cues), self._decisive_occlusion(is_rough=False)]
        if candidates := [removal for removal in decisive if removal is not None]:
            return max(candidates, key=lambda each: each.answers[1] == self._decision.rival)
        for removal in self._decisive_removals([SharedCue(Colour([], []), lambda: None)]):
            if removal.changes_the_answer:
                return removal
        return self._decisive_occlusion(is_rough=True) or self._most_evidence()
