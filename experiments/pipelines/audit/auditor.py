"""From photos to an audit."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import coe_jax
from bridge.progress import progress

from ...inputs.classes import UNLABELLED
from ...language.boxes import WHOLE, Box, heart_box, mask_box, whereabouts, within
from ...workdir.views import view_window
from ..concepts.named import ConceptFit
from . import errors, masks, stamps, trials, verdict
from .casts import Cast, Casts
from .discovery import Discovery, Pattern, joined
from .edits import Cue, GlobalCue, PlacedCue
from .findings import Audit, Finding, Place
from .material import Material, class_scores
from .naming import UNNAMED, Namer, Reading
from .stamps import Stamp

_PLACES = 8
_RESPONDING = 3
_ALIKE = 0.85  # two patterns whose crops are this alike show the same thing
_PUSH = 0.2  # the least share of an error's push that a pattern must carry to be blamed


class _Candidate(NamedTuple):
    pattern: Pattern
    reading: Reading


class _Case(NamedTuple):
    """A finding, with what it takes to look for it in other photos."""

    finding: Finding
    of_class: int
    pattern: Pattern | None = None
    shows: Callable[[int], bool] | None = None  # for a mark or a cast: whether a photo has it

    @property
    def rank(self) -> tuple:
        """A proved mark leads: surroundings may be fair, and a tint may be natural."""
        finding = self.finding
        harm = finding.harm * finding.prevalence**0.5
        proved_mark = finding.suspect and finding.kind == "mark"
        subject, share = finding.kind == "subject", finding.share or 0
        return not finding.suspect, not proved_mark, subject, -harm, -share


def _same_thing(first: Reading, second: Reading) -> bool:
    if first.subject or second.subject:
        return False
    return float(coe_jax.cosine_similarity(first.embedding, second.embedding[None])[0]) > _ALIKE


def _merged(candidates: list[_Candidate]) -> list[_Candidate]:
    groups: list[list[_Candidate]] = []
    for candidate in candidates:
        alike = (group for group in groups if _same_thing(group[0].reading, candidate.reading))
        if group := next(alike, None):
            group.append(candidate)
        else:
            groups.append([candidate])
    return [
        first._replace(pattern=joined([one.pattern for one in (first, *rest)])) if rest else first
        for first, *rest in groups
    ]


class _Mark(NamedTuple):
    stamp: Stamp
    parts: list[_Candidate]  # the patterns that show it, such as the sides of a frame


class Auditor:
    def __init__(self, workdir: Path, material: Material, namer: Namer, fit: ConceptFit | None):
        self._workdir, self._material, self._namer, self._fit = workdir, material, namer, fit
        self._discovery = Discovery(material)
        self._window = functools.cache(lambda size: view_window(material.classifier.loaded, size))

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

    def _tested(
        self,
        cue: Cue,
        index: int,
        kind: str,
        pattern: Pattern | None = None,
        carried: GlobalCue | None = None,
    ) -> dict[str, Any]:
        """The fields of a finding that come from edited photos."""
        material, subject = self._material, kind == "subject"
        covered = added = move = None
        if pattern is not None and pattern.features is not None:
            move = pattern.features - self._discovery.centre
        if not subject or move is None:
            covered, taken = trials.cover(material, cue, index, control=not subject)
            move = taken if move is None else move
        if not subject:
            added, brought = trials.add(material, cue, index, carried)
            move = brought if move is None else move
        harm = 0 if subject else trials.harm(covered, added, kind)
        concepts, channels = ([], []) if move is None else self._responding(move, index)
        share = pattern and pattern.share
        if share is None and covered is not None and kind != "whole photo":
            share = max(covered.fall, 0)
        return {
            "class_name": material.class_names[index],
            "kind": kind,
            "suspect": harm >= 1,
            "harm": round(harm, 3),
            "share": share,
            "covered": None if subject else covered,
            "added": added,
            "concepts": concepts,
            "channels": channels,
            "edit": cue.to_json(material.names),
        }

    def _of_pattern(self, candidate: _Candidate, carried: GlobalCue | None) -> _Case:
        pattern, reading = candidate
        drawn = {row: masks.enlarged(strength) for row, strength in pattern.occurrences}
        cue = PlacedCue(masks.donors(drawn), self._material.view)
        kind = "subject" if reading.subject else "surroundings"
        tested = self._tested(cue, pattern.index, kind, pattern, carried)
        if tested["suspect"]:
            closer = self._namer.read_closely(pattern)
            reading = closer._replace(name=reading.name) if closer.name == UNNAMED else closer
            if not closer.subject and self._namer.takes_in_subject(pattern.index, cue.donors):
                reading = reading._replace(name=UNNAMED, subject=True)
            if reading.subject:
                tested |= {"kind": "subject", "suspect": False, "harm": 0}
        shown = pattern.occurrences[:_PLACES]
        strengths = [strength for _, strength in pattern.occurrences]
        finding = Finding(
            name=reading.name,
            prevalence=pattern.prevalence,
            where=None if reading.subject else whereabouts(strengths),
            places=[self._place(row, heart_box(strength)) for row, strength in shown],
            **tested,
        )
        return _Case(finding, pattern.index, pattern)

    def _of_mark(self, mark: _Mark, index: int) -> _Case:
        material, stamp = self._material, mark.stamp
        cue = PlacedCue(masks.donors(stamp.masks), material.view)
        pattern = joined([part.pattern for part in mark.parts]) if mark.parts else None
        shown = list(stamp.masks.items())[:_PLACES]
        finding = Finding(
            name=self._namer.stamp_name(stamp),
            prevalence=stamp.share,
            where=whereabouts(list(stamp.masks.values())),
            places=[self._place(row, mask_box(mask)) for row, mask in shown],
            **self._tested(cue, index, "mark", pattern),
        )
        return _Case(
            finding, index, shows=lambda row: stamps.bears(material, row, cue, stamp.moves)
        )

    def _of_cast(self, cast: Cast, index: int) -> _Case:
        finding = Finding(
            name=cast.name,
            prevalence=float(cast.prevalence),
            where=None,
            places=[self._place(row, WHOLE) for row in cast.cue.rows[:_PLACES]],
            **self._tested(cast.cue, index, "whole photo"),
        )
        return _Case(finding, index, shows=cast.shows)

    def _candidates(self, index: int) -> tuple[list[_Mark], list[_Candidate]]:
        """A class's marks, and its other patterns."""
        patterns, plain = self._discovery.patterns(index), []
        readings = self._namer.read(patterns) if patterns else []
        whole = stamps.stamp_of_class(self._material, index)
        found = [_Mark(whole, [])] if whole else []
        for candidate in map(_Candidate, patterns, readings):
            stamp = stamps.stamp_under(self._material, candidate.pattern)
            if stamp and not any(mark.stamp.overlaps(stamp) for mark in found):
                found.append(_Mark(stamp, []))
            if stamp and not candidate.reading.subject:
                next(mark for mark in found if mark.stamp.overlaps(stamp)).parts.append(candidate)
            else:  # if it lies beside a stamp, that is tested alone
                plain.append(candidate)
        for mark in found:
            for part in list(mark.parts):
                mark.parts.extend(one for one in plain if _same_thing(part.reading, one.reading))
                plain = [one for one in plain if not _same_thing(part.reading, one.reading)]
        return found, _merged(plain)

    def _of_class(self, index: int, casts: Casts) -> list[_Case]:
        marks, others = self._candidates(index)
        cases, carried = [self._of_mark(mark, index) for mark in marks], None
        for cast in casts.of_class(index):
            cases.append(self._of_cast(cast, index))
            if cases[-1].finding.suspect and carried is None:
                carried = cast.cue
        return cases + [self._of_pattern(candidate, carried) for candidate in others]

    def _pusher(self, row: int, cases: list[_Case]) -> int | None:
        """The finding that did most to take a photo from its label to its prediction."""
        material = self._material
        predicted, label = int(material.predicted[row]), int(material.labels[row])
        pushes = {}
        for position, case in enumerate(cases):
            if case.of_class != predicted:
                continue
            if case.pattern is None:
                if case.finding.suspect and case.shows and case.shows(row):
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
        pushers = [self._pusher(row, cases) for row in errors.wrong_rows(material)]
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
