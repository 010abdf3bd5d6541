"""From photos to an audit."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.progress import progress

from ...inputs.classes import UNLABELLED
from ...language.boxes import WHOLE, Box, heart_box, mask_box, whereabouts, within
from ..concepts.named import ConceptFit
from . import errors, masks, trials, verdict
from .casts import Cast, Casts
from .discovery import Discovery, Pattern, joined
from .edits import Cue, PlacedCue
from .findings import Audit, Finding, Place
from .material import Material, class_scores
from .naming import UNNAMED, Namer, Reading

_PLACES = 8
_RESPONDING = 3
_ALIKE = 0.85  # two patterns whose crops are this alike show the same thing
_PUSH = 0.2  # the least share of an error's push that a pattern must carry to be blamed


class _Candidate(NamedTuple):
    pattern: Pattern
    reading: Reading
    stamp: np.ndarray | None


class _Case(NamedTuple):
    """A finding, with what it takes to look for it in other photos."""

    finding: Finding
    of_class: int
    cue: Cue
    pattern: Pattern | None

    @property
    def rank(self) -> tuple:
        finding = self.finding
        harm = finding.harm * finding.prevalence**0.5
        return not finding.suspect, finding.kind == "subject", -harm, -(finding.share or 0)


def _same_thing(first: _Candidate, second: _Candidate) -> bool:
    if first.reading.subject or second.reading.subject:
        return False
    if first.stamp is not None and second.stamp is not None:
        return (first.stamp & second.stamp).sum() > 0.5 * (first.stamp | second.stamp).sum()
    embeddings = first.reading.embedding, second.reading.embedding[None]
    return float(coe_jax.cosine_similarity(*embeddings)[0]) > _ALIKE


def _merged(candidates: list[_Candidate]) -> list[_Candidate]:
    """Those with a stamp lead, since its mask is exact."""
    groups: list[list[_Candidate]] = []
    for candidate in sorted(
        candidates, key=lambda one: (one.stamp is None, one.pattern.share is None)
    ):
        group = next((group for group in groups if _same_thing(group[0], candidate)), None)
        if group is None:
            groups.append([candidate])
        else:
            group.append(candidate)
    return [
        first._replace(pattern=joined([one.pattern for one in (first, *rest)])) if rest else first
        for first, *rest in groups
    ]


class Auditor:
    def __init__(self, workdir: Path, material: Material, namer: Namer, fit: ConceptFit | None):
        self._workdir, self._material, self._namer, self._fit = workdir, material, namer, fit
        self._discovery = Discovery(material)
        self._window = functools.cache(lambda size: material.classifier.loaded.window(size))

    def _view_path(self, row: int) -> str:
        self._material.view(row)  # so that the file is there
        return (
            self._material.views.path(self._material.keys[row])
            .relative_to(self._workdir)
            .as_posix()
        )

    def _place(self, row: int, box: Box) -> Place:
        material = self._material
        size = material.extractor.require(material.keys[row]).size
        whole = WHOLE if box == WHOLE else within(box, self._window(size))
        return Place(material.names[row], whole, self._view_path(row), box)

    def _describe(self, row: int) -> dict[str, Any]:
        material, label = self._material, self._material.labels[row]
        return {
            "image": material.names[row],
            "view": self._view_path(row),
            "split": "test" if material.is_test[row] else "training",
            "label": None if label == UNLABELLED else material.class_names[label],
            "prediction": material.class_names[material.predicted[row]],
            "probability": round(float(material.confidence[row]), 4),
        }

    def _responding(self, move: np.ndarray, index: int) -> tuple[list[str], list[int]]:
        """The concepts that this move of the features raises most, and the channels it acts by."""
        lifts = class_scores(np.diag(move), (self._material.head[0], 0 * self._material.head[1]))
        channels = np.argsort(-lifts[:, index])[:_RESPONDING].tolist()
        if self._fit is None:
            return [], channels
        raised = np.asarray(self._fit.cbm.weight) @ move * self._fit.reliable
        order = [m for m in np.argsort(-raised)[:_RESPONDING] if raised[m] > 0]
        return [self._fit.concept_names[m] for m in order], channels

    def _tested(self, cue: Cue, index: int, kind: str, pattern: Pattern | None) -> dict[str, Any]:
        """The fields of a finding that come from edited photos."""
        material, subject = self._material, kind == "subject"
        covered = added = move = None
        if pattern is not None and pattern.features is not None:
            move = pattern.features - self._discovery.centre
        if not subject or move is None:
            covered, taken = trials.cover(material, cue, index, control=not subject)
            move = taken if move is None else move
        if not subject:
            added, brought = trials.add(material, cue, index)
            move = brought if move is None else move
        harm = 0 if subject else trials.harm(covered, added, artefact=kind != "surroundings")
        concepts, channels = ([], []) if move is None else self._responding(move, index)
        return {
            "class_name": material.class_names[index],
            "kind": kind,
            "suspect": harm >= 1,
            "harm": round(harm, 3),
            "share": pattern and (pattern.share or (covered and max(covered.fall, 0))),
            "covered": None if subject else covered,
            "added": added,
            "concepts": concepts,
            "channels": channels,
            "edit": cue.to_json(material.names),
        }

    def _of_pattern(self, candidate: _Candidate) -> _Case:
        pattern, reading, stamp = candidate
        if stamp is not None:
            pattern = masks.stamped(self._material, pattern, stamp)
        cue = PlacedCue(masks.donors(pattern, stamp), self._material.view)
        kind = "subject" if reading.subject else "surroundings" if stamp is None else "mark"
        tested = self._tested(cue, pattern.index, kind, pattern)
        if stamp is not None:
            reading = reading._replace(name=self._namer.stamp_name(pattern, stamp))
        elif tested["suspect"]:
            closer = self._namer.read_closely(pattern)
            reading = closer._replace(name=reading.name) if closer.name == UNNAMED else closer
            if not closer.subject and self._namer.takes_in_subject(pattern.index, cue.donors):
                reading = reading._replace(name=UNNAMED, subject=True)
            if reading.subject:
                tested |= {"kind": "subject", "suspect": False, "harm": 0}
        shown = pattern.occurrences[:_PLACES]
        strengths = [strength for _, strength in pattern.occurrences] if stamp is None else [stamp]
        finding = Finding(
            name=reading.name,
            prevalence=pattern.prevalence,
            where=None if reading.subject else whereabouts(strengths),
            places=[
                self._place(row, heart_box(strength) if stamp is None else mask_box(stamp))
                for row, strength in shown
            ],
            **tested,
        )
        return _Case(finding, pattern.index, cue, pattern)

    def _of_cast(self, cast: Cast, index: int) -> _Case:
        finding = Finding(
            name=cast.name,
            prevalence=float(cast.prevalence),
            where=None,
            places=[self._place(row, WHOLE) for row in cast.cue.rows[:_PLACES]],
            **self._tested(cast.cue, index, "whole photo", pattern=None),
        )
        return _Case(finding, index, cast.cue, None)

    def _of_class(self, index: int, casts: Casts) -> list[_Case]:
        patterns, candidates = self._discovery.patterns(index), []
        readings = self._namer.read(patterns) if patterns else []
        for pattern, reading in zip(patterns, readings, strict=True):
            stamp = masks.stamp_mask(self._material, pattern)
            if stamp is not None and reading.subject:  # they lie side by side: test the mark alone
                candidates.append(_Candidate(pattern, reading, None))
                pattern = dataclasses.replace(pattern, share=None, features=None)
                reading = reading._replace(subject=False)
            candidates.append(_Candidate(pattern, reading, stamp))
        cases = [self._of_pattern(candidate) for candidate in _merged(candidates)]
        return cases + [self._of_cast(cast, index) for cast in casts.of_class(index)]

    def _pusher(self, row: int, cases: list[_Case], casts: Casts) -> int | None:
        """The finding that did most to take a photo from its label to its prediction."""
        material = self._material
        predicted, label = int(material.predicted[row]), int(material.labels[row])
        pushes = {}
        for position, case in enumerate(cases):
            if case.of_class != predicted:
                continue
            if case.pattern is None:
                if case.finding.suspect and casts.shows(predicted, case.finding.name, row):
                    return position
                continue
            if case.finding.kind == "mark":
                if case.finding.suspect and masks.bears(material, row, case.cue):
                    return position
                continue
            (cells,) = material.cells([row])
            lifts = self._discovery.lifts(cells, predicted, against=label)
            share = lifts[self._discovery.inside(case.pattern, cells)].sum() / (lifts.sum() or 1)
            if case.finding.suspect and share > _PUSH / 4:
                return position
            # An inner layer's places are not weighed, so there only a proved cue is blamed.
            if share >= _PUSH and case.pattern.features is not None:
                pushes[position] = share
        return max(pushes, key=pushes.__getitem__, default=None)

    def audit(self, made_from: dict[str, Any]) -> Audit:
        material, casts, by_class = self._material, Casts(self._material), []
        with progress("Auditing", len(material.class_names)) as bar:
            for index in range(len(material.class_names)):
                by_class.append(self._of_class(index, casts))
                bar.update()
        cases = sorted(itertools.chain(*by_class), key=lambda case: case.rank)
        findings = [case.finding for case in cases]
        pushers = [self._pusher(row, cases, casts) for row in errors.wrong_rows(material)]
        confusion, shared = (
            errors.confusion(material),
            errors.shared_photos(material, self._describe),
        )
        classes = verdict.class_verdicts(material, findings, confusion)
        return Audit(
            *verdict.model_verdict(findings, confusion, len(shared)),
            untested=verdict.untested(material, classes, confusion),
            findings=findings,
            classes=classes,
            confusion=confusion,
            errors=errors.group_errors(material, pushers, self._describe),
            doubtful_labels=errors.doubtful_labels(material, self._describe),
            shared_photos=shared,
            made_from=made_from,
        )
