"""Writes a candidate and its trial down as a finding, with its pictures."""

from collections.abc import Mapping

import numpy as np

from coe_jax.bottleneck import class_directions, class_scores

from ...cues.cue import Candidate, Cue
from ...cues.harness import features_in
from ...cues.masks import outline
from ...cues.trial import Side, Tried
from ...language.boxes import WHOLE, mask_box, whereabouts, within
from ..concepts.named import ConceptFit
from .audited import AuditedSet
from .examples import TrialExample, TrialExamples
from .findings import Finding, Place, Removal

_PLACES, _EXAMPLES, _RESPONDING = 8, 4, 3


class FindingWriter:
    """Turns tried candidates into findings, and stores their pictures in the work folder.

    `other_photos` names, by their keys, the examples that came with the user's questions.
    """

    def __init__(
        self, audited: AuditedSet, fit: ConceptFit | None, other_photos: Mapping[str, str]
    ):
        self._audited, self._fit = audited, fit
        self._name_of = {**other_photos, **audited.name_of}
        self._examples = TrialExamples(audited.models.cache, audited.head, audited.class_names)

    def place(self, key: str, mask: np.ndarray | None) -> Place:
        """Describes where a cue lies in one photo. Without a mask, that is the whole photo."""
        audited = self._audited
        name, view = self._name_of[key], audited.view_path(key)
        if mask is None:
            return Place(name, WHOLE, view, WHOLE, key)
        box = mask_box(mask)
        size = audited.models.extractor.require(key).size
        whole = within(box, audited.models.classifier.loaded.preprocessing.window(size))
        return Place(name, whole, view, box, key, outline(mask))

    def _responding(self, move: np.ndarray, index: int) -> tuple[list[str], list[int]]:
        """Finds the concepts that a move of the features raises most, and its main channels."""
        lifts = move * class_directions(self._audited.head[0])[index]
        channels = np.argsort(-lifts)[:_RESPONDING].tolist()
        if self._fit is None:
            return [], channels
        raised = np.asarray(self._fit.cbm.weight) @ move * self._fit.reliable
        order = [m for m in np.argsort(-raised)[:_RESPONDING] if raised[m] > 0]
        return [self._fit.concept_names[m] for m in order], channels

    def _removal(self, removed: Side, index: int) -> Removal | None:
        """Sums up what removing a cue did to the class's score and answers, if that was tried."""
        if removed.outcome is None:
            return None
        scores = class_scores(features_in(removed.asked), self._audited.head)[..., index]
        means = scores.mean(axis=0)  # before, after the removal, and after its control
        fall, control_fall = (1 - means[1:] / means[0]).tolist()
        outcome = removed.outcome
        return Removal(outcome.photos, fall, control_fall, outcome.flipped, outcome.control_flipped)

    def _shown(self, tried: Tried, count: int) -> list[TrialExample]:
        """Picks photos whose answer changed, from both sides in turn, the stronger side first.

        If no answer changed, it picks one photo that shows what the edit was like.
        """
        sides = [(tried.inserted, True), (tried.removed, False)]
        sides.sort(key=lambda pair: -pair[0].log_evidence)
        flipped = [
            (turn, asked, inserted)
            for side, inserted in sides
            for turn, asked in enumerate(side.flipped)
        ]
        chosen = [row[1:] for row in sorted(flipped, key=lambda row: row[0])[:count]]
        chosen = chosen or [(asked, True) for asked in tried.inserted.asked[:1]]
        name_of = self._audited.name_of
        return [
            self._examples.of(asked, name_of[asked.key], inserted) for asked, inserted in chosen
        ]

    def _masks(self, cue: Cue) -> dict[str, np.ndarray | None]:
        """Gives the cue's mask in each of its donors, or `None` where it has no place."""
        return {key: cue.mask_in(self._audited.photos, key) for key in cue.donors}

    def finding(self, index: int, candidate: Candidate, tried: Tried) -> Finding:
        """Makes a finding of what a trial measured. The witness and the user judge it later."""
        inserted, removed, strength = tried
        followed = strength >= 1
        move, concepts, channels = None, list[str](), list[int]()
        if inserted.asked:
            features = features_in(inserted.asked)
            mean_move = np.mean(features[:, 1] - features[:, 2], axis=0)
            concepts, channels = self._responding(mean_move, index)
            move = [float(f"{value:.3g}") for value in mean_move] if followed else None
        masks = self._masks(candidate.cue)
        placed = [mask for mask in masks.values() if mask is not None]
        return Finding(
            class_name=self._audited.class_names[index],
            name=candidate.name,
            title=candidate.title,
            kind=candidate.kind,
            suspect=bool(followed and candidate.evidence),
            harm=round(strength, 3),
            share=candidate.share,
            prevalence=candidate.prevalence,
            peculiarity=round(candidate.peculiarity, 3),
            where=whereabouts(placed) if placed else None,
            covered=self._removal(removed, index),
            added=inserted.outcome,
            concepts=concepts,
            channels=channels,
            places=[self.place(key, masks[key]) for key in candidate.cue.donors[:_PLACES]],
            edit=candidate.cue.to_json(),
            followed=followed if inserted.asked or removed.asked else None,
            unfair=candidate.evidence,
            examples=self._shown(tried, _EXAMPLES),
            move=move,
            question=candidate.question,
        )
