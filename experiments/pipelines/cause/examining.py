"""Examines one photo for the cause of its answer, and puts that cause into facts."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from coe_jax.audit import MASK_SIDE
from coe_jax.bottleneck import class_directions
from coe_jax.chain import Decision, share_of

from ...cues.checks import read_cue
from ...cues.cue import MARK, Cue
from ...cues.masks import enlarged, outline
from ...cues.photos import Photos
from ...inputs.classes import UNLABELLED
from ...language.boxes import WHOLE, mask_box, mask_whereabouts
from ...language.facts import Facts, Focus, FocusPart
from ...language.local import marks
from ...language.local.namer import RegionNamer
from ...language.local.pixels import main_colour
from ...language.local.scoring import WordScorer
from ...workdir.cached import CachedModels
from ..audit.examples import TrialExample, TrialExamples
from ..audit.findings import Finding
from .known import KnownPhotos
from .look_alikes import LookAlike, look_alikes
from .places import PlaceNamer
from .search import CauseSearch
from .segments import segmented
from .shared_cues import SharedCue, shared_cues

_VERSION = 2  # part of the cache key: raise it when the same photo would get another cause


class Cause(NamedTuple):
    """What an answer rests on, before any region has a name."""

    regions: np.ndarray  # the masks of all the photo's regions
    parts: list[np.ndarray]  # the masks of what was removed; none for a cue of the whole photo
    cue_name: str | None
    finding: int | None  # its position among the audit's suspects, if it is one
    trial: TrialExample
    share: float  # of the lead, that the removal takes away
    control_share: float
    decisive: bool
    last_logits: list[float]  # the last class's, for the trial's three pictures


class Examination(NamedTuple):
    """All that is known of one answer without a fit or a circuit."""

    facts: Facts
    cause: Cause
    heatmap: np.ndarray | None
    look_alikes: list[LookAlike]
    places: PlaceNamer

    @property
    def mask(self) -> np.ndarray:
        """Marks all of the cause. A cue of the whole photo marks nothing."""
        return _union(self.cause.parts)


def _union(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Joins some masks, of which there may be none."""
    return np.any([np.zeros((MASK_SIDE, MASK_SIDE), bool), *masks], axis=0)


class Examiner:
    """Finds and names the causes of a model's answers.

    Args:
        scorer: Reads words in photos. Without one, the encoder is never loaded.
        known: The work folder's photos, in which shared cues and look-alikes are sought.
        suspects: Those of the work folder's audit.
    """

    def __init__(
        self,
        models: CachedModels,
        class_names: list[str],
        scorer: WordScorer | None,
        known: KnownPhotos | None = None,
        suspects: Sequence[Finding] = (),
    ):
        self._models, self._class_names, self._scorer = models, class_names, scorer
        self._known, self._suspects, self._photos = known, suspects, Photos(models)
        model = _VERSION, models.classifier.fingerprint, known and known.key
        claims = [(suspect.class_name, suspect.name, suspect.edit) for suspect in suspects]
        words = class_names, scorer and scorer.key
        self._cause = models.cache.memoised(self._find_cause, "causes", *model, claims, *words)
        self._look_alikes = models.cache.memoised(self._find_look_alikes, "likenesses", *model)

    def _heatmap(self, key: str, decision: Decision) -> np.ndarray | None:
        """Maps what speaks for the prediction over its label, or else over the mean class."""
        rows = class_directions(self._models.classifier.head[0])
        rival = 0 if decision.rival is None else rows[decision.rival]
        return self._models.cells.decision_map(key, rows[decision.prediction] - rival)

    def _name_mark(self, key: str, mask: np.ndarray) -> str:
        """Names a mark in a photo by its kind, or without an encoder by its shape."""
        if self._scorer is None:
            return marks.plain_name(mask)
        return RegionNamer(self._scorer).mark_name(mask, [self._photos.view(key)])

    def _name_suspect(self, key: str, suspect: Finding) -> str | None:
        """Gives a suspect's name if that was measured, as a mark's is, or if that located it.

        A mark that the audit knew only by its shape is named from this photo.
        """
        mask = read_cue(suspect.edit).mask_in(self._photos, key)
        if suspect.name == marks.OVERLAY and mask is not None:
            return self._name_mark(key, mask)
        is_true = suspect.kind == MARK or suspect.is_whole_photo or suspect.is_named
        return suspect.name if is_true else None

    def _can_remove(self, cue: Cue, key: str) -> bool:
        """Says whether a photo has a cue that can be taken out of it.

        It cannot if the cue's own photos are gone, which the what-ifs then report.
        """
        try:
            return cue.is_in(self._photos, key) and cue.remove(self._photos, key, 0) is not None
        except ValueError:
            return False

    def _cues(self, key: str, decision: Decision, evidence: np.ndarray) -> Iterator[SharedCue]:
        """Yields the class's suspects that a photo has; or else the cues that it shares."""
        has_suspect = False
        for number, suspect in enumerate(self._suspects):
            cue = read_cue(suspect.edit)
            is_of_class = suspect.class_name == self._class_names[decision.prediction]
            if is_of_class and self._can_remove(cue, key):
                has_suspect = True
                yield SharedCue(cue, functools.partial(self._name_suspect, key, suspect), number)
        if self._known and not has_suspect:
            sample = self._known.of_class(decision.prediction)
            name_mark = functools.partial(self._name_mark, key)
            yield from shared_cues(self._photos, key, decision, sample, evidence, name_mark)

    def _find_cause(self, key: str, decision: Decision) -> Cause:
        """Divides a photo into regions, and searches those and its cues for the cause."""
        photos, classifier = self._photos, self._models.classifier
        cells = photos.middle_cells([key])[0] if photos.has_cells else None
        regions, heatmap = segmented(photos.view(key), cells), self._heatmap(key, decision)
        evidence = enlarged(np.zeros((1, 1)) if heatmap is None else heatmap)
        if self._models.cells.grid:  # a coarse cell spills evidence beside its cause, but faintly
            evidence = evidence * np.abs(evidence)
        search = CauseSearch(photos, classifier, key, decision, regions, evidence)
        removal = search.best(self._cues(key, decision, evidence.clip(min=0)))

        parts, shared = list(regions[removal.regions]), removal.cue
        if shared and (mask := shared.cue.mask_in(photos, key)) is not None:
            parts = [mask]
        examples = TrialExamples(self._models.cache, classifier.head, self._class_names)
        trial = examples.of(removal.asked, "", given=False)
        if classifier.multi_label:
            chances = special.expit(classifier.logits(removal.asked.features).max(axis=1))
            trial = trial._replace(probabilities=chances.tolist())
        lead, after, control = removal.leads.tolist()
        return Cause(
            regions,
            parts,
            cue_name=shared.name() if shared else None,
            finding=shared.finding if shared else None,
            trial=trial,
            share=share_of(lead - after, lead),
            control_share=share_of(lead - control, lead),
            decisive=removal.is_decisive,
            last_logits=classifier.logits(removal.asked.features)[:, -1].tolist(),
        )

    def _find_look_alikes(self, key: str, mask: np.ndarray, prediction: int) -> list[LookAlike]:
        """Finds the regions of the predicted class's photos that are nearest to a masked part."""
        if self._known is None or not mask.any():
            return []
        return look_alikes(self._models.cells, key, mask, self._known.of_class(prediction).members)

    def _named_parts(self, key: str, cause: Cause, places: PlaceNamer) -> list[FocusPart]:
        """Names a cause's parts. Those with one name are joined, and so are those with none.

        Pieces of a thing may get no name where the whole thing does, so those are tried together.
        """
        if not cause.parts:
            colour = None if cause.cue_name else main_colour(self._photos.view(key), ~_union([]))
            return [FocusPart(cause.cue_name, None, colour)]
        names = [cause.cue_name or places.name_of_region(mask) for mask in cause.parts]
        unnamed = [mask for mask, name in zip(cause.parts, names, strict=True) if name is None]
        if len(unnamed) > 1:
            together = places.name_of_region(_union(unnamed))
            names = [name or together for name in names]
        parts = []
        for name in dict.fromkeys(names):
            mask = _union([m for m, its in zip(cause.parts, names, strict=True) if its == name])
            colour = None if name else main_colour(self._photos.view(key), mask)
            parts.append(FocusPart(name, mask_whereabouts(mask), colour))
        return parts

    def examine(self, key: str, decision: Decision, label: int) -> Examination:
        """Finds, names and pictures the cause of one decision. `label` may be `UNLABELLED`."""
        cause, names = self._cause(key, decision), self._class_names
        places = PlaceNamer(self._scorer, key, cause.regions)
        mask = _union(cause.parts)
        focus = Focus(
            parts=self._named_parts(key, cause, places),
            box=mask_box(mask) if mask.any() else WHOLE,
            outline=outline(mask),
            share=cause.share,
            control_share=cause.control_share,
            decisive=cause.decisive,
            then=cause.trial.answers[1],
        )
        alike = self._look_alikes(key, mask, decision.prediction)
        facts = Facts(
            prediction=names[decision.prediction],
            label=None if label == UNLABELLED else names[label],
            focus=focus,
            compared_with=self._known.kind if self._known and alike else None,
        )
        return Examination(facts, cause, self._heatmap(key, decision), alike, places)
