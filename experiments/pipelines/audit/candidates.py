"""What is worth a trial in each class, and any evidence that it should not count."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coe_jax.audit.marks import COMPARED
from coe_jax.audit.thresholds import FEWEST, MOST

from ...cues import palette
from ...cues.backdrop import backdrop
from ...cues.cue import Cue, Measure, measured
from ...cues.detail import RIM, Detail
from ...cues.overlay import Overlay, fixed_overlay, overlay_under
from ...cues.patch import Patch, enlarged
from ...cues.photos import Photos
from ...cues.processes import detail_of
from ...cues.surroundings import Surroundings
from ...cues.traces import TraceSearch, round_robin
from ...language.local import marks
from .audited import AuditedSet
from .discovery import Discovery
from .findings import MARK, WHOLE_PHOTO
from .leaks import DETAIL, PALETTE, Leaks
from .subject import OUTSIDE, UNKNOWN, UNNAMED, SubjectReader, by_outlines

_SEARCHED, _CONTROLS, _SCREENED = 32, 24, 16  # photos

DRAWN = "It has the very same edges in photos that otherwise differ, so it was drawn over them."
CAMERA = "It moves or clips the darkest and lightest levels, which a camera or an editor does."
PROCESSED = "The class's files already have the traces of this processing, and the others' do not."
OUTLINED = "It lies outside the subject that you outlined."
AT_THE_RIM = "It was taken only from the rims of photos, where little of the subject is seen."
BESIDE = "The encoder, which knows these classes, does not take it for a part of this one."


class Candidate(NamedTuple):
    of_class: int
    cue: Cue
    kind: str
    name: str
    prevalence: float
    unfair: str | None = None  # the evidence that it should not count
    share: float | None = None  # of the class's score, where places have an exact one


def _apart_from(photos: Photos, pattern: Patch, found: Patch) -> Patch | None:
    """What is left of a pattern beside something that was found, unless that was most of it."""
    masks = dict(pattern.masks)
    for key, mask in pattern.masks.items():
        taken = found.mask_in(photos, key if isinstance(found, Overlay) else found.donors[0])
        masks[key] = mask if taken is None else mask & ~taken
    left = np.median([masks[key].sum() / pattern.masks[key].sum() for key in masks])
    donors = [key for key in pattern.donors if masks[key].any()]
    kept = Patch(donors, pattern.controls, {key: masks[key] for key in donors})
    return kept if left > MOST else None


def _beside(photos: Photos, pattern: Patch | None, found: Sequence[Patch]) -> Patch | None:
    for one in found:
        pattern = pattern and _apart_from(photos, pattern, one)
    return pattern


def _same(first: Patch, second: Patch) -> bool:
    shared = [key for key in first.donors if key in second.masks][:1]
    ours, theirs = (own.masks[(shared or own.donors)[0]] for own in (first, second))
    return bool((ours & theirs).any())


class Candidates:
    """`reader` is `None` where the encoder does not know the photos."""

    def __init__(self, audited: AuditedSet, reader: SubjectReader | None, leaks: Leaks):
        self._audited, self._photos = audited, audited.photos
        self._reader, self._leaks, self._discovery = reader, leaks, Discovery(audited)

    @functools.cached_property
    def screened(self) -> dict[str, int]:
        """The photos on which every kind of processing is tried first."""
        audited = self._audited
        groups = [audited.shuffled(index) for index in range(len(audited.class_names))]
        return round_robin(groups, _SCREENED)

    @functools.cached_property
    def _traces(self) -> TraceSearch:
        return TraceSearch(self._photos, self._audited.head, self.screened)

    def searched(self, index: int) -> list[str]:
        """The photos in which a class's cues are looked for. Of many, some are kept for trials."""
        members = self._audited.shuffled(index)
        return members[: min(max(COMPARED, 2 * len(members) // 3), _SEARCHED)]

    def _palette(
        self, index: int, members: list[str], controls: list[str], others: np.ndarray
    ) -> Candidate:
        classes = len({self._audited.class_of[key] for key in controls})
        if found := palette.palette_with_a_sign(self._photos, members, controls, others, classes):
            cue, name = found
            return Candidate(index, cue, WHOLE_PHOTO, name, len(cue.donors) / len(members), CAMERA)
        own = measured(palette.levels_of, self._photos, members)
        cue, unfair = palette.Palette(members, controls), self._leaks.match(PALETTE, index)
        return Candidate(index, cue, WHOLE_PHOTO, palette.plain_name(own), 1, unfair)

    def _of_whole_photos(
        self,
        index: int,
        members: list[str],
        controls: list[str],
        overlay: Overlay | None,
        around: Patch | None,
    ) -> list[Candidate]:
        """An overlay alters the detail, and both alter the palette, as a backdrop does. So that
        none passes for a second cue, the controls are given what has been found.
        """

        def of_controls(measure: Measure, cue: Cue | None) -> np.ndarray:
            if cue is None:
                return measured(measure, self._photos, controls)
            edits = (cue.given(self._photos, key, turn) for turn, key in enumerate(controls))
            return np.array([measure(edit.picture) for edit in edits if edit])

        traces = self._traces.of_class(index, members, controls, of_controls(detail_of, overlay))
        found = [
            Candidate(index, trace, WHOLE_PHOTO, trace.process, prevalence, PROCESSED)
            for trace, prevalence in traces
        ]
        known = overlay or next((one.cue for one in found), around)
        levels = of_controls(palette.levels_of, known)
        return [self._palette(index, members, controls, levels), *found]

    def _of_overlay(self, index: int, overlay: Overlay, prevalence: float) -> Candidate:
        name = marks.plain_name(overlay.masks[overlay.donors[0]])
        name = self._reader.overlay_name(overlay) if self._reader else name
        return Candidate(index, overlay, MARK, name, prevalence, DRAWN)

    def _judged(
        self, found: Candidate, pattern: Patch, carried: Cue | None, surrounds: bool = False
    ) -> Candidate:
        kind, unfair, index = UNKNOWN, OUTLINED, found.of_class
        if outlined := by_outlines(self._photos, pattern):
            kind, pattern = outlined
        elif self._reader is not None:
            kind = self._reader.kind(pattern, index, self.searched(index), surrounds)
            unfair = BESIDE
        cue = dataclasses.replace(pattern, carried=carried)
        return found._replace(cue=cue, kind=kind, unfair=unfair if kind == OUTSIDE else None)

    def _placed(
        self,
        index: int,
        controls: list[str],
        overlay: Overlay | None,
        around: Patch | None,
        carried: Cue | None,
    ) -> Iterator[Candidate]:
        """A place belongs to the first of these that has it: an overlay, a backdrop, a pattern."""
        overlays, behind, patterns = list[Patch](), list[Patch](), []
        members = self.searched(index)
        if overlay:
            overlays.append(overlay)
            yield self._of_overlay(index, overlay, len(overlay.donors) / len(members))
        if around := _beside(self._photos, around, overlays):
            behind.append(around)
            found = Candidate(index, around, UNKNOWN, UNNAMED, len(around.donors) / len(members))
            yield self._judged(found, around, carried, surrounds=True)
        for one in self._discovery.patterns(index):
            masks = {self._audited.keys[row]: enlarged(own) for row, own in one.occurrences}
            pattern = _beside(self._photos, Patch(list(masks), controls, masks), behind)
            if pattern is None:
                continue
            found = Candidate(index, pattern, UNKNOWN, UNNAMED, one.prevalence, None, one.share)
            patterns.append((found, pattern))
            overlay = overlay_under(self._photos, pattern)
            if overlay and not any(_same(overlay, other) for other in overlays + behind):
                overlays.append(overlay)
                borne = len(overlay.donors) / min(len(masks), COMPARED)
                yield self._of_overlay(index, overlay, one.prevalence * borne)
        for found, pattern in patterns:
            if left := _beside(self._photos, pattern, overlays):
                yield self._judged(found, left, carried)

    def _surroundings(self, index: int, members: list[str], controls: list[str]) -> list[Candidate]:
        outlined = {key for key in members + controls if self._photos.subject(key) is not None}
        cue = Surroundings(members, controls).among(outlined)
        if len(cue.donors) < FEWEST:
            return []
        return [Candidate(index, cue, OUTSIDE, "surroundings", 1, OUTLINED)]

    def unfair_part(self, found: Candidate) -> Candidate | None:
        """Processing reaches every corner of a photo. A subject's texture ends with the subject."""
        if not isinstance(cue := found.cue, Detail):
            return None
        rims = Patch(cue.donors, cue.controls, dict.fromkeys(cue.donors, RIM))
        donors, index = [], found.of_class
        if outlined := by_outlines(self._photos, rims):
            donors = outlined[1].donors if outlined[0] == OUTSIDE else []
        elif self._reader is not None:
            donors = self._reader.without_the_subject(rims, index, self.searched(index))
        part = Detail(donors, cue.controls, from_the_rim=True)
        return found._replace(cue=part, unfair=AT_THE_RIM) if len(donors) >= FEWEST else None

    def of_class(self, index: int) -> list[Candidate]:
        members = self.searched(index)
        # From the end, since trials take their photos from the start.
        controls = self._audited.outsiders(index)[::-1][:_CONTROLS]
        if min(len(members), len(controls)) < FEWEST:
            return []
        overlay = fixed_overlay(self._photos, members, controls)
        around = backdrop(self._photos, members, controls)
        found = self._of_whole_photos(index, members, controls, overlay, around)
        carried = next((one.cue for one in found if one.unfair), None)
        found += self._placed(index, controls, overlay, around, carried)
        found += self._surroundings(index, members, controls)
        detail, unfair = Detail(members, controls), self._leaks.match(DETAIL, index)
        return [*found, Candidate(index, detail, WHOLE_PHOTO, "fine detail", 1, unfair)]
