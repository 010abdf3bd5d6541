"""Turns a user's question into candidates for the audit's trial, and finds where its thing lies."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assume
from coe_jax.bottleneck import class_scores

from ...cues.checks.edit import UsersEdit, edited, is_at_hand
from ...cues.checks.phrase import Phrase
from ...cues.checks.region import Region
from ...cues.cue import MARK, PATTERN, WHOLE_PHOTO, Candidate, Cue
from ...cues.examples import masks_of_examples
from ...cues.harness import ask, features_in, insertions
from ...cues.masks import Masks
from ...cues.regions import RegionLocator
from ...cues.search import FEWEST_PHOTOS, ClassSearch, SearchContext
from ...inputs.folders import list_photos, paths_of
from ...inputs.subjects import read_subjects
from ...workdir.settings import UserQuestion
from .audited import AuditedSet
from .findings import Case

_MOST_CLASSES = 4  # in which a thing is tried, where it is commonest
_PROBED, _MOST_LIFTED = 32, 2  # the photos and the classes, where no class has the thing
_MOST_EXAMPLES = 32


class OpenQuestion(NamedTuple):
    """A question whose files have been read."""

    question: UserQuestion
    examples: dict[str, str]  # each readable example's name, by its key
    drawn: Masks  # what the user has outlined in them


class ProbeResult(NamedTuple):
    """The answers that an insertion changed in photos of all classes, whatever they became."""

    photos: int
    changed: int
    control_changed: int


class Inquiry(NamedTuple):
    """Where a question's thing was found, and what is worth a trial."""

    candidates: list[tuple[int, Candidate]]  # each with its class
    among: int  # the number of classes that these were, in effect, chosen from
    found: Masks | None  # in the surveyed photos; None for an edit, which cannot be looked for
    in_examples: Masks
    probe: ProbeResult | None = None


def _read_examples(question: UserQuestion, audited: AuditedSet) -> OpenQuestion:
    """Runs the model on a question's example photos, and reads their masks if there are any."""
    assert question.examples is not None
    listed = list_photos(question.examples)
    if audited.models.cells.shape is None:
        raise ValueError("The model has no spatial layer, so nothing can be found from examples.")
    rows, keys = audited.models.extract(paths_of(listed), with_cells=True)
    names = {key: listed[row].name for row, key in zip(rows, keys, strict=True)}
    if not FEWEST_PHOTOS <= len(names) <= _MOST_EXAMPLES:
        raise ValueError(
            f"A question takes {FEWEST_PHOTOS} to {_MOST_EXAMPLES} different example photos, and "
            f"{question.examples} has {len(names)} that can be read."
        )
    drawn = {}
    if question.example_masks:
        outlines = read_subjects(question.example_masks, listed)
        for row, key in zip(rows, keys, strict=True):
            if (outline := outlines[row]) and (mask := audited.photos.mask_of(key, outline)).any():
                drawn[key] = mask
            else:
                raise ValueError(
                    f"{question.example_masks} marks nothing that the model sees of {names[key]}."
                )
    return OpenQuestion(question, names, drawn)


def opened(question: UserQuestion, audited: AuditedSet) -> OpenQuestion | None:
    """Checks that a question can be asked. Returns `None` for a function of another process."""
    if question.examples:
        return _read_examples(question, audited)
    if question.phrase and not audited.models.encoder.pools:
        raise ValueError(
            f"{audited.models.encoder.name} cannot embed regions, so it cannot locate "
            f"{question.title}. Use SigLIP, or ask with examples."
        )
    if question.edit:
        if not is_at_hand(question.edit):
            assume(
                f"The question of {question.title} is left out, as its function cannot be "
                "imported. Ask it again; as python:MODULE:FUNCTION, it is remembered."
            )
            return None
        edited(question.edit, audited.photos.file(audited.keys[0]))
    return OpenQuestion(question, {}, {})


class Inquirer:
    """Looks for the things that a user asks about. What it finds depends on no fit or bank.

    Args:
        known: The audit's own cases. A donor's pixels may bring a spurious cue of those along,
            whose effect must not pass for that of the thing.
    """

    def __init__(self, audited: AuditedSet, known: Sequence[Case]):
        self._audited, self._photos = audited, audited.photos
        own = [case for case in known if case.finding.question is None]
        self._spurious = [case for case in own if case.finding.followed and case.finding.unfair]
        self._context = SearchContext(
            self._photos, audited.head, audited.samples, audited.class_of, lambda *_: None, None
        )

    def _spurious_cues(self, index: int, kind: str) -> list[Cue]:
        """Lists a class's spurious cues of one kind that the model relies on."""
        return [
            one.cue for one in self._spurious if (one.of_class, one.finding.kind) == (index, kind)
        ]

    def _for_the_question(
        self, index: int, candidate: Candidate, question: UserQuestion
    ) -> Candidate:
        """Gives a candidate its question's title, and its controls what its donors carry along."""
        cue, carried = candidate.cue, self._spurious_cues(index, WHOLE_PHOTO)
        if isinstance(cue, Region) and carried and candidate.prevalence:
            cue = dataclasses.replace(cue, carried=carried[0])
        title = question.title
        return candidate._replace(cue=cue, name=question.name, title=title, question=title)

    def _searches(self, found: Masks) -> list[ClassSearch]:
        """Sets up a search of each class that has a thing often enough, the commonest first.

        A model has no cause to take it for a sign of a class that has less of it than the rest.
        """
        audited, samples = self._audited, self._audited.samples
        counts = [sum(key in found for key in keys) for keys in samples]
        classes = [index for index, count in enumerate(counts) if count >= FEWEST_PHOTOS]
        classes.sort(key=lambda index: -counts[index] / len(samples[index]))
        overall = sum(counts) / max(sum(map(len, samples)), 1)
        classes[1:] = [k for k in classes[1:] if counts[k] / len(samples[k]) >= overall]
        searches = [ClassSearch(self._context, k, audited.controls(k)) for k in classes]
        return [one for one in searches if len(one.controls) >= FEWEST_PHOTOS][:_MOST_CLASSES]

    def _of_all_classes(self) -> list[str]:
        """Lists the photos that the model gets right, with the classes taking turns."""
        by_class = map(self._audited.shuffled, range(len(self._audited.class_names)))
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_class))
        return list(itertools.islice(filter(None, in_turn), 4 * _PROBED))

    def _probed(self, candidate: Candidate, keys: list[str]) -> Inquiry:
        """Inserts a cue into a few photos of all classes, to choose the classes that it lifts."""
        audited, photos = self._audited, self._photos
        if not (asked := ask(photos, insertions(candidate.cue, photos, keys))):
            return Inquiry([], 1, None, {})
        scores = class_scores(features_in(asked), audited.head)
        before, after, control = scores.argmax(axis=-1).T
        lifts = scores[:, 1] - scores[:, 2]
        lifts[np.arange(len(asked)), before] = 0
        gained = np.bincount(after[(after != before) & (after != control)], None, scores.shape[2])
        classes = np.lexsort((-lifts.sum(axis=0), -gained))[:_MOST_LIFTED].tolist()
        probe = ProbeResult(
            len(asked), int(np.sum(after != before)), int(np.sum(control != before))
        )
        candidates = [(index, candidate) for index in classes]
        return Inquiry(candidates, len(audited.class_names), None, {}, probe)

    def _of_phrase(self, phrase: str) -> Inquiry:
        """Locates a phrase in the surveyed photos."""
        keys, finder, found = self._audited.surveyed, self._photos.phrases, Masks()
        finder.prepare(keys)
        with self._photos.working("Locating", len(keys)) as bar:
            for key in keys:
                if (mask := finder.mask(phrase, key)) is not None:
                    found[key] = mask
                bar.update()
        candidates = []
        for search in self._searches(found):
            marks = self._spurious_cues(search.of_class, MARK)
            if candidate := Phrase.candidate(search, phrase, marks):
                candidates.append((search.of_class, candidate))
        return Inquiry(candidates, len(candidates), found, {})

    def _of_examples(self, question: OpenQuestion) -> Inquiry:
        """Finds the thing in the examples, and then in the surveyed photos."""
        audited, photos, examples = self._audited, self._photos, list(question.examples)
        in_examples = question.drawn or masks_of_examples(photos, examples, audited.samples)
        others = [key for key in self._of_all_classes() if key not in examples]
        if min(len(in_examples), len(others)) < FEWEST_PHOTOS:
            return Inquiry([], 1, None, in_examples)
        controls = RegionLocator.least_alike(photos, in_examples, others)
        locator, found = RegionLocator(photos, in_examples, controls), Masks()
        with photos.working("Locating", len(audited.surveyed)) as bar:
            for key, mask in locator.masks_in(audited.surveyed):
                if mask is not None:
                    found[key] = mask
                bar.update()
        candidates = []
        for search in self._searches(found):
            masks = {key: found[key] for key in search.members if key in found}
            lacking = [key for key in search.controls if key not in found]
            search = dataclasses.replace(search, controls=lacking or controls)
            candidates.append((search.of_class, Region.candidate_of(search, masks)))
        if candidates:
            return Inquiry(candidates, len(candidates), found, in_examples)
        cue = Region(list(in_examples), controls, in_examples)
        recipients = [key for key in others if key not in found][:_PROBED]
        inquiry = self._probed(Candidate(cue, PATTERN, "", "", prevalence=0), recipients)
        return inquiry._replace(found=found, in_examples=in_examples)

    def inquiry(self, opened: OpenQuestion) -> Inquiry:
        """Looks for a question's thing, and lists what is worth a trial."""
        question = opened.question
        if question.phrase:
            inquiry = self._of_phrase(question.phrase)
        elif question.edit:
            candidate = Candidate(UsersEdit([], [], question.edit), WHOLE_PHOTO, "", "")
            inquiry = self._probed(candidate, self._of_all_classes()[:_PROBED])
        else:
            inquiry = self._of_examples(opened)
        candidates = [
            (index, self._for_the_question(index, one, question))
            for index, one in inquiry.candidates
        ]
        return inquiry._replace(candidates=candidates)
