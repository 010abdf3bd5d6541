"""Reads a person's decisions on earlier findings, and applies them to a new audit's.

They come from `decisions.json`, which the audit's page saves.
"""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bridge.assumptions import assume
from coe_jax.files import PathLike, check_version

from ...cues.masks import Masks, box_mask, masks_from_json, masks_to_json, share_within
from ...cues.photos import Photos
from ...inputs.tables import read_json
from ...language.boxes import mask_box
from .findings import Case, Finding

FORMAT_VERSION = 2
YOU_SAID = "You said that it should not count."
_REGIONS = {"pattern", "phrase"}  # one thing may be found in either way
_SAME_THING = 0.6  # the share of one mask that must lie within the other, in a typical photo
_MORE_THAN_A_PIECE = 0.3  # the share of what was called fair that a fair finding must cover


class UserDecision(NamedTuple):
    """A person's decision on whether one finding is fair, with what identifies that finding."""

    class_name: str
    name: str
    aspect: str
    masks: Masks  # by photo, for a cue with a place
    fair: bool
    are_boxes: bool = False  # format version 1 knows only each mask's box

    def to_json(self) -> dict[str, Any]:
        named = {"class": self.class_name, "name": self.name, "aspect": self.aspect}
        if self.are_boxes:
            boxes = {key: mask_box(mask) for key, mask in self.masks.items()}
            return named | {"boxes": boxes, "fair": self.fair}
        return named | {"masks": masks_to_json(self.masks), "fair": self.fair}

    def _places(self, case: Case, photos: Photos, known: Collection[str]) -> list[tuple]:
        """Pairs each decided mask with the finding's mask in the same photo.

        Returns no pairs if the finding is in fewer than half of those photos.
        """
        pairs = [
            (mask, case.cue.mask_in(photos, key))
            for key, mask in self.masks.items()
            if key in known
        ]
        if not pairs and self.aspect == "overlay":  # an exact copy is the same in other photos
            pairs = [
                (mask, case.cue.mask_in(photos, case.cue.donors[0])) for mask in self.masks.values()
            ]
        located = [(decided, mask) for decided, mask in pairs if mask is not None]
        if 2 * len(located) < len(pairs):
            return []
        if self.are_boxes:
            return [(decided, box_mask(mask_box(mask))) for decided, mask in located]
        return located

    def fit_to(self, case: Case, photos: Photos, known: Collection[str]) -> float:
        """Scores how surely a finding is the thing that was decided on; zero if it is not.

        A retrained model draws a region a little differently. A finding is fair only if it lies
        mostly within what was called fair, and is no small piece of that, as a tag on a subject is.
        It is spurious if either lies mostly within the other.

        Args:
            known: The photos of the present audit.
        """
        is_alike = self.aspect == case.cue.aspect or {self.aspect, case.cue.aspect} == _REGIONS
        if case.finding.class_name != self.class_name or not is_alike:
            return 0
        if not self.masks:
            return float(case.finding.name == self.name)
        if not (places := self._places(case, photos, known)):
            return 0
        within_decided = np.median([share_within(mask, decided) for decided, mask in places])
        within_finding = np.median([share_within(decided, mask) for decided, mask in places])
        fits = max(within_decided, within_finding) >= _SAME_THING
        if self.fair:
            fits = within_decided >= _SAME_THING and within_finding >= _MORE_THAN_A_PIECE
        return float(within_decided + within_finding) if fits else 0


def about(finding: Finding) -> dict[str, Any] | None:
    """Gives the stored form of a decision on a finding, with every key except `fair`.

    Returns `None` for a finding of format version 1, which cannot be decided on.
    """
    if "aspect" not in finding.edit:
        return None
    named = {"class": finding.class_name, "name": finding.name, "aspect": finding.edit["aspect"]}
    masks = {} if finding.question else finding.edit.get("masks", {})  # that goes by its name
    return named | {"masks": {p.key: masks[p.key] for p in finding.places if p.key in masks}}


def _decided(finding: Finding, fair: bool) -> Finding:
    """Returns a finding with the user's decision applied, which may make it a suspect or not."""
    unfair = finding.unfair if fair else finding.unfair or YOU_SAID
    # Whatever could wait for a decision is settled by it, even if its trial ended without a proof.
    is_unproved = finding.unsettled or (finding.added is not None and finding.added.may_matter)
    suspect = bool(finding.followed or is_unproved) and not fair
    return dataclasses.replace(finding, fair=fair, unfair=unfair, suspect=suspect)


def with_decisions(
    cases: Sequence[Case], decisions: Sequence[UserDecision], photos: Photos, known: Collection[str]
) -> tuple[list[Case], list[UserDecision]]:
    """Gives each finding the decision that fits it best. No decision changes a trial.

    Returns:
        The cases, and the decisions that fit none of them.
    """
    scores = [[decision.fit_to(case, photos, known) for decision in decisions] for case in cases]
    fits = np.reshape(scores, (len(cases), len(decisions)))
    fits = np.where(fits == fits.max(axis=0, initial=0), fits, 0)  # each is about one finding
    unused = [
        decision for decision, column in zip(decisions, fits.T, strict=True) if not column.any()
    ]
    for decision in unused:
        assume(f'Your decision on "{decision.name}" in "{decision.class_name}" fits no finding.')
    decided = []
    for case, case_fits in zip(cases, fits, strict=True):
        if case_fits.any():
            # Of two that fit equally well, the one that says "not fair" holds.
            best = np.flatnonzero(case_fits == case_fits.max()).tolist()
            fair = all(decisions[position].fair for position in best)
            case = case._replace(finding=_decided(case.finding, fair))
        decided.append(case)
    return decided, unused


def _decision(stored: dict[str, Any]) -> UserDecision:
    """Reads one entry of `decisions.json`, which has masks or, in format version 1, boxes."""
    named = stored["class"], stored["name"], stored["aspect"]
    if "masks" in stored:
        return UserDecision(*named, masks_from_json(stored["masks"]), stored["fair"])
    boxes = {key: box_mask(box) for key, box in stored["boxes"].items()}
    return UserDecision(*named, boxes, stored["fair"], are_boxes=True)


def read_decisions(path: PathLike) -> list[UserDecision]:
    """Reads a `decisions.json`, and raises `ValueError` if it is not a valid one."""
    stored = read_json(path)
    advice = "Save one from the audit's page."
    try:
        version, entries = stored["format_version"], stored["decisions"]
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a file of decisions ({error}). {advice}") from error
    check_version(Path(path), version, FORMAT_VERSION)
    try:
        decisions = [_decision(entry) for entry in entries]
    except (KeyError, TypeError, AttributeError, ValueError, OSError) as error:
        raise ValueError(f"{path} is not a file of decisions ({error}). {advice}") from error
    for decision in decisions:
        if not isinstance(decision.fair, bool):
            raise ValueError(f"{path}: 'fair' must be true or false, not {decision.fair!r}.")
    return decisions
