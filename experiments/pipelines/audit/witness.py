"""A second reader of the edited photos: the encoder, which never saw the user's labels.

An edit that changes the model's answer, while a reader who knows the classes still sees the photo's
own, is a shortcut. If that reader's answer follows the model's, the edit brought the subject along.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

import coe_jax

from ...cues.cue import PATTERN, SUBJECT, SURROUNDINGS, WHOLE_PHOTO, Candidate
from ...cues.harness import Asked
from ...cues.trial import Side
from ...language.local.competence import Competence
from ...language.local.crop_namer import CropNamer
from ...language.local.mosaics import Mosaics
from ...language.local.regions import Regions
from .audited import AuditedSet
from .findings import Finding, Testimony
from .region_names import is_itself_scenery, read_region

KEPT = (
    "The encoder, which knows these classes, still sees the photo's own class where this turns the "
    "model's answer."
)
_FIRST_SHOWN, _MOST_SHOWN = 4, 8  # flipped photos


@dataclasses.dataclass(frozen=True)
class WitnessThresholds:
    """The values at which the witness decides something. Shares are of the photos that it saw."""

    subject_pull: float = 0.4  # from which it sees the class in the cue
    subject_follows: float = 0.25  # the share in which it must then give the model's answer
    always_follows: float = 0.75  # the share that makes a cue the subject, whatever its pull
    plain_pull: float = 0.55  # the pull that does, whatever its answers
    shortcut_pull: float = 0.3  # below which it sees next to nothing of the class in the cue
    shortcut_follows: float = 0.25  # the largest share in which it may give the model's answer
    shortcut_keeps: float = 0.5  # the share in which it must give the photo's own class
    fewest_flips: int = 6  # that it must have seen, before it accuses
    least_peculiarity: float = 0.05  # of a cue that it may accuse


THRESHOLDS = WitnessThresholds()


def _sees_the_subject(testimony: Testimony, kind: str) -> bool:
    """Says whether the witness takes a cue for its class's subject.

    With two subjects in view, it may see the cue's class plainly and still answer the other. An
    edit of the whole photo brings no second subject, and any damaged photo is a little like the
    damaged photos of a class, so there only its answers count.
    """
    share, pull = testimony.followed / testimony.photos, testimony.pull
    if kind == WHOLE_PHOTO:
        return share >= THRESHOLDS.always_follows
    has_both_signs = share >= THRESHOLDS.subject_follows and pull >= THRESHOLDS.subject_pull
    return has_both_signs or share >= THRESHOLDS.always_follows or pull >= THRESHOLDS.plain_pull


def _is_unmoved(testimony: Testimony) -> bool:
    follows = testimony.followed > THRESHOLDS.shortcut_follows * testimony.photos
    return not follows and testimony.pull < THRESHOLDS.shortcut_pull


def _accuses(testimony: Testimony) -> bool:
    keeps = testimony.kept >= THRESHOLDS.shortcut_keeps * testimony.photos
    return keeps and _is_unmoved(testimony) and testimony.photos >= THRESHOLDS.fewest_flips


def judged(finding: Finding, testimony: Testimony, may_be_natural: bool = False) -> Finding:
    """Makes a finding a suspect, takes it for the subject, or leaves it for a person to judge.

    Where a measurement and the witness disagree, a person decides.
    """
    changed = functools.partial(dataclasses.replace, finding, witness=testimony)
    is_the_subject = _sees_the_subject(testimony, finding.kind)
    if finding.unfair:
        stands = _is_unmoved(testimony) if may_be_natural else not is_the_subject
        return changed() if stands else changed(unfair=None, suspect=False)
    if finding.kind == SURROUNDINGS:  # the witness shares biases such as rock for climbing
        return changed()
    # What other classes' photos have too may be a piece of a subject that it knows only whole.
    is_peculiar = (finding.peculiarity or 0) >= THRESHOLDS.least_peculiarity
    if finding.followed and is_peculiar and _accuses(testimony):
        kind = WHOLE_PHOTO if finding.kind == WHOLE_PHOTO else PATTERN
        return changed(kind=kind, unfair=KEPT, suspect=True)
    return changed(kind=SUBJECT) if is_the_subject else changed()


class Witness:
    def __init__(self, audited: AuditedSet, competence: Competence, namer: CropNamer):
        self._audited, self._competence, self.namer = audited, competence, namer
        self._mosaics, self._regions = Mosaics(audited.models), Regions(audited.models)
        self._usual = functools.cache(self._usual_likeness)

    def _likeness(self, embeddings: np.ndarray) -> np.ndarray:
        """Gives the cosines of some pictures with the classes' names, as (pictures, classes)."""
        names = self.namer.vocabulary.lexicon.subjects
        return np.asarray(coe_jax.cosine_similarity(embeddings, names))

    def _usual_likeness(self, index: int) -> np.ndarray:
        """Gives the mean `_likeness` of a class's unedited photos."""
        return self._likeness(self._regions.wholes(self._competence.examples(index))).mean(axis=0)

    def _testimony(self, flipped: Sequence[Asked], index: int) -> Testimony:
        """Reads each edited photo in a pass of its own; a mosaic hides small subjects."""
        embeddings = self._mosaics.embed([[asked.edit.picture] for asked in flipped], across=1)
        self._audited.photos.report_work()
        likeness = self._likeness(embeddings[:, 0])
        own_classes = [self._audited.class_of[asked.key] for asked in flipped]
        start = np.mean([self._usual(own)[index] for own in own_classes])
        pull = (likeness[:, index].mean() - start) / (self._usual(index)[index] - start)
        answers = likeness.argmax(axis=1)
        return Testimony(
            photos=len(flipped),
            kept=int(np.sum(answers == own_classes)),
            followed=int(np.sum(answers == index)),
            pull=round(float(pull), 3),
        )

    def _recognises(self, index: int, flipped: Sequence[Asked]) -> bool:
        """Says whether it sees a class in its own photos, and less in those of the recipients."""
        others = {self._audited.class_of[asked.key] for asked in flipped[:_MOST_SHOWN]}
        own = self._usual(index)
        return own.argmax() == index and all(self._usual(k)[index] < own[index] for k in others)

    def _hear(self, flipped: Sequence[Asked], index: int, kind: str) -> Testimony:
        """Shows it a few photos, and more unless it has followed the model in half of those."""
        first = self._testimony(flipped[:_FIRST_SHOWN], index)
        if _sees_the_subject(first, kind) and 2 * first.followed >= first.photos:
            return first
        return self._testimony(flipped[:_MOST_SHOWN], index)

    def judge(self, finding: Finding, candidate: Candidate, inserted: Side, index: int) -> Finding:
        """Shows the encoder the photos that a cue flipped, and judges the cue by its answers."""
        is_outlined = finding.kind == SURROUNDINGS  # the user's word needs no witness
        if is_outlined or not inserted.flipped:
            return finding
        if finding.kind == PATTERN:
            name, is_scenery = read_region(self.namer, self._audited.photos, candidate.cue, index)
            kind = SURROUNDINGS if is_scenery else PATTERN
            finding = dataclasses.replace(finding, name=name or finding.name, kind=kind)
        if not self._recognises(index, inserted.flipped):
            return finding
        testimony = self._hear(inserted.flipped, index, finding.kind)
        is_own_place = finding.kind == SURROUNDINGS and is_itself_scenery(finding.class_name)
        if is_own_place and _sees_the_subject(testimony, finding.kind):
            return dataclasses.replace(finding, kind=SUBJECT, witness=testimony)
        return judged(finding, testimony, candidate.may_be_natural)
