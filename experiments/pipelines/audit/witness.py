"""Judges cues by a second reader of the edited photos: the encoder, which never saw the labels.

An edit that changes the model's answer, while a reader who knows the classes still sees the photo's
own, is a shortcut. If that reader's answer changes with the model's, the edit brought the subject
along.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

import coe_jax

from ...cues.checks.region import UNNAMED
from ...cues.cue import PATTERN, SUBJECT, SURROUNDINGS, WHOLE_PHOTO, Candidate, Cue
from ...cues.harness import Asked
from ...cues.masks import pasted
from ...cues.trial import Side
from ...language.boxes import cut, mask_box
from ...language.local.competence import Competence
from ...language.local.namer import CutoutName, RegionNamer
from ...language.local.scoring import WordScorer
from ...language.vocabulary.words import is_place_or_material
from .audited import AuditedSet
from .findings import Finding, WitnessReading

KEPT = (
    "The encoder, which knows these classes, still sees the photo's own class where this turns the "
    "model's answer."
)
_FIRST_SHOWN, _MOST_SHOWN = 4, 8  # flipped photos
_CUTOUTS = 4  # photos, which share one pass of the encoder
_SCENERY_RIM = 0.1  # the share of a photo's rim that scenery reaches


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
    fewest_flips: int = 6  # that it must have seen, before it calls a cue spurious
    least_peculiarity: float = 0.05  # of a cue that it may call spurious


THRESHOLDS = WitnessThresholds()


def _sees_the_subject(reading: WitnessReading, kind: str) -> bool:
    """Says whether the witness takes a cue for its class's subject.

    With two subjects in view, it may see the cue's class plainly and still answer the other. An
    edit of the whole photo brings no second subject, and any damaged photo is a little like the
    damaged photos of a class, so there only its answers count.
    """
    share, pull = reading.followed / reading.photos, reading.pull
    if kind == WHOLE_PHOTO:
        return share >= THRESHOLDS.always_follows
    has_both_signs = share >= THRESHOLDS.subject_follows and pull >= THRESHOLDS.subject_pull
    return has_both_signs or share >= THRESHOLDS.always_follows or pull >= THRESHOLDS.plain_pull


def _is_unmoved(reading: WitnessReading) -> bool:
    """Says whether the witness sees next to nothing of the cue's class in the edited photos."""
    agrees_with_model = reading.followed > THRESHOLDS.shortcut_follows * reading.photos
    return not agrees_with_model and reading.pull < THRESHOLDS.shortcut_pull


def _finds_spurious(reading: WitnessReading) -> bool:
    """Says whether the witness finds a cue spurious.

    It must be unmoved by enough flipped photos, and still see their own class in enough of them.
    """
    keeps = reading.kept >= THRESHOLDS.shortcut_keeps * reading.photos
    return keeps and _is_unmoved(reading) and reading.photos >= THRESHOLDS.fewest_flips


def judged(finding: Finding, reading: WitnessReading, may_be_natural: bool = False) -> Finding:
    """Makes a finding a suspect, takes it for the subject, or leaves it for a person to judge.

    Where a measurement and the witness disagree, a person decides.
    """
    changed = functools.partial(dataclasses.replace, finding, witness=reading)
    is_the_subject = _sees_the_subject(reading, finding.kind)
    if finding.unfair:
        stands = _is_unmoved(reading) if may_be_natural else not is_the_subject
        return changed() if stands else changed(unfair=None, suspect=False)
    if finding.kind == SURROUNDINGS:  # the witness shares biases such as rock for climbing
        return changed()
    # What other classes' photos have too may be a piece of a subject that it knows only whole.
    is_peculiar = (finding.peculiarity or 0) >= THRESHOLDS.least_peculiarity
    if finding.followed and is_peculiar and _finds_spurious(reading):
        kind = WHOLE_PHOTO if finding.kind == WHOLE_PHOTO else PATTERN
        return changed(kind=kind, unfair=KEPT, suspect=True)
    # What the user suspects is not waved through on the witness's word.
    return changed(kind=SUBJECT) if is_the_subject and not finding.question else changed()


def _cutout(view: Image.Image, mask: np.ndarray) -> Image.Image:
    """Crops a region out of its photo, on grey."""
    return cut(pasted(Image.new("RGB", view.size, "grey"), view, mask), mask_box(mask))


def _share_of_the_rim(mask: np.ndarray) -> float:
    """Gives the share of the picture's outermost pixels that a mask covers."""
    return float(np.mean([mask[0], mask[-1], mask[:, 0], mask[:, -1]]))


class Witness:
    """The encoder as a second reader, which tells spurious cues from a class's subject."""

    def __init__(self, audited: AuditedSet, competence: Competence, scorer: WordScorer):
        self._audited, self._competence, self._scorer = audited, competence, scorer
        self._mosaics, self._regions = scorer.mosaics, scorer.regions
        self.namer = RegionNamer(scorer)
        self._usual = functools.cache(self._usual_likeness)

    def _likeness(self, embeddings: np.ndarray) -> np.ndarray:
        """Gives the cosines of some pictures with the classes' names, as (pictures, classes)."""
        names = self._scorer.vocabulary.lexicon.subjects
        return np.asarray(coe_jax.cosine_similarity(embeddings, names))

    def _usual_likeness(self, index: int) -> np.ndarray:
        """Gives the mean `_likeness` of a class's unedited photos."""
        return self._likeness(self._regions.wholes(self._competence.examples(index))).mean(axis=0)

    def _read(self, flipped: Sequence[Asked], index: int) -> WitnessReading:
        """Has the encoder classify the flipped photos, and counts its answers.

        Each photo gets a pass of its own, since a mosaic hides small subjects.
        """
        embeddings = self._mosaics.embed([[asked.edit.picture] for asked in flipped], across=1)
        self._audited.photos.report_work()
        likeness = self._likeness(embeddings[:, 0])
        labels = [self._audited.class_of[asked.key] for asked in flipped]
        start = np.mean([self._usual(label)[index] for label in labels])
        pull = (likeness[:, index].mean() - start) / (self._usual(index)[index] - start)
        answers = likeness.argmax(axis=1)
        return WitnessReading(
            photos=len(flipped),
            kept=int(np.sum(answers == labels)),
            followed=int(np.sum(answers == index)),
            pull=round(float(pull), 3),
        )

    def _recognises(self, index: int, flipped: Sequence[Asked]) -> bool:
        """Says whether the encoder sees a class in its own photos, and less in the recipients'."""
        others = {self._audited.class_of[asked.key] for asked in flipped[:_MOST_SHOWN]}
        likeness = self._usual(index)
        return likeness.argmax() == index and all(
            self._usual(k)[index] < likeness[index] for k in others
        )

    def _read_enough(self, flipped: Sequence[Asked], index: int, kind: str) -> WitnessReading:
        """Reads a few flipped photos, and more unless those plainly show the class's subject.

        For that, the encoder must also give the model's answer in at least half of them.
        """
        first = self._read(flipped[:_FIRST_SHOWN], index)
        if _sees_the_subject(first, kind) and 2 * first.followed >= first.photos:
            return first
        return self._read(flipped[:_MOST_SHOWN], index)

    def sees(self, key: str) -> int:
        """Gives the class that the encoder sees in an unedited photo."""
        return int(self._likeness(self._regions.wholes([key])).argmax())

    def _name_of(self, cue: Cue, index: int) -> CutoutName:
        """Names a region, and says whether it is scenery, from cutouts of its clearest photos."""
        photos = self._audited.photos
        masks = {key: mask for key in cue.donors if (mask := cue.mask_in(photos, key)) is not None}
        if not masks:
            return CutoutName(None, is_scenery=False)
        cutouts = [_cutout(photos.view(key), masks[key]) for key in list(masks)[:_CUTOUTS]]
        reaches_the_rim = np.median([*map(_share_of_the_rim, masks.values())]) >= _SCENERY_RIM
        return self.namer.cutout_name(cutouts, index, may_be_scenery=bool(reaches_the_rim))

    def judge(self, finding: Finding, candidate: Candidate, inserted: Side, index: int) -> Finding:
        """Shows the encoder the photos that a cue flipped, and judges the cue by its answers."""
        is_outlined = finding.kind == SURROUNDINGS and finding.unfair  # which needs no witness
        if is_outlined or not inserted.flipped:
            return finding
        if finding.kind == PATTERN and finding.name == UNNAMED:
            name, is_scenery = self._name_of(candidate.cue, index)
            kind = SURROUNDINGS if is_scenery else PATTERN
            finding = dataclasses.replace(finding, name=name or finding.name, kind=kind)
        is_own_place = finding.kind == SURROUNDINGS and is_place_or_material(finding.class_name)
        if finding.kind == SURROUNDINGS and not is_own_place:
            return finding  # nothing that it could see would settle this
        if not self._recognises(index, inserted.flipped):
            return finding
        reading = self._read_enough(inserted.flipped, index, finding.kind)
        if is_own_place and _sees_the_subject(reading, finding.kind) and not finding.question:
            return dataclasses.replace(finding, kind=SUBJECT, witness=reading)
        return judged(finding, reading, candidate.may_be_natural)
