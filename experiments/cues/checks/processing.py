"""Checks the traces that known kinds of processing leave in a photo."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image

from coe_jax.bottleneck import class_directions

from ..cue import WHOLE_PHOTO, Candidate, Cue, Edited
from ..harness import Question, ask, features_in
from ..measures import distance_from_others, is_nearest_a_donor, measured, measured_with
from ..photos import Photos
from ..processes import JPEG, PROCESSES, detail_of, quality_of
from ..search import ClassSearch, SearchContext

PROCESSED = "The class's files already have the traces of this processing, and the others' do not."
_VARIED = 1, 0.8, 1.25  # by turn, since no two files are processed to quite the same effect
_SCREENED, _PROBED = 16, 8  # photos of all classes, and of the class that is searched

Step = tuple[str, float]  # a process and its strength


@dataclasses.dataclass(frozen=True)
class ProcessingThresholds:
    """The values at which a class's photos count as having been processed."""

    hardly_moved: float = 0.4  # of how far a process moves other photos' features
    spared_pixels: float = 0.75  # of how far it changes other photos' pixels
    photos_with_trace: float = 0.6  # the share of a class's photos that must have a trace
    unexplained_detail: float = 0.5  # the share of a gap in fine detail that a process may leave
    controls_as_coarse: float = 0.15  # the share of other photos that may have as low a quality


THRESHOLDS = ProcessingThresholds()


@dataclasses.dataclass(frozen=True)
class Processing(Cue):
    """A known process, such as blur or JPEG compression, that a class's photos went through.

    It is inserted by processing the file, before the model's own resizing. It cannot be removed.
    """

    aspect, order, thresholds = "processing", 20, THRESHOLDS
    process: str
    strength: float

    def insert(self, photos: Photos, key: str, turn: int) -> Edited:
        """Processes the file. Other classes have none of it, so the control is the plain file."""
        strength = _VARIED[turn % len(_VARIED)] * self.strength
        processed = _processed(photos, key, (self.process, strength))
        return Edited(processed, photos.seen(photos.original(key), key))

    def source(self, turn: int) -> None:
        """Names no photo, since a process takes nothing from a donor."""
        return None

    def remove(self, photos: Photos, key: str, turn: int) -> None:
        """Returns `None`: processing cannot be undone."""
        return None

    def is_in(self, photos: Photos, key: str) -> bool:
        """Says whether a photo's fine detail is nearer a donor's than any control's."""
        return is_nearest_a_donor(self, detail_of, photos, key)

    @classmethod
    def find(cls, search: ClassSearch) -> Iterator[Candidate]:
        """Proposes the processes that show in the class's JPEG quality, or by their effect."""
        screening = search.survey.shared(Screening)
        compressed, other = screening.by_quality(search), screening.by_effect(search)
        if compressed and other and other.process == JPEG:
            other = None
        for cue in filter(None, [other, compressed]):
            prevalence = len(cue.donors) / len(search.members)
            name = cue.process
            yield Candidate(
                cue, WHOLE_PHOTO, name, name, prevalence, PROCESSED, found_on=screening.keys
            )


def _processed(photos: Photos, key: str, step: Step) -> Image.Image:
    """Applies a step to a photo's file, and gives the result as the model sees it."""
    name, strength = step
    return photos.seen(PROCESSES[name].apply(photos.original(key), strength), key)


class Screening:
    """Tries every process on a few photos of all classes.

    A damaged photo has to fall into some class. So a trace is a class's only if that class's
    photos have it already.
    """

    def __init__(self, survey: SearchContext):
        self._photos, self._head = survey.photos, survey.head
        in_turn = itertools.chain.from_iterable(itertools.zip_longest(*survey.samples))
        self.keys = list(itertools.islice(filter(None, in_turn), _SCREENED))
        self._classes = np.array([survey.class_of[key] for key in self.keys])
        self._quality = functools.cache(lambda key: quality_of(survey.photos.original(key)))
        self._sample_moves = functools.cache(lambda step: self._moves_of(self.keys, step))
        self._sample_details = functools.cache(self._details_after)

    def _moves_of(self, keys: list[str], step: Step) -> np.ndarray:
        """Measures how a step moves each photo's features."""
        edits = {key: Edited(_processed(self._photos, key, step), None) for key in keys}
        asked = ask(self._photos, [Question(key, edit, key) for key, edit in edits.items()])
        return features_in(asked)[:, 1] - features_in(asked)[:, 0]

    def _details_after(self, step: Step) -> np.ndarray:
        """Measures `detail_of` in each screened photo after a step."""
        return np.array([detail_of(_processed(self._photos, key, step)) for key in self.keys])

    def _class_lifted_by(self, step: Step) -> int:
        """Finds the class whose score a step raises most, in the photos of other classes."""
        lifts = self._sample_moves(step) @ class_directions(self._head[0]).T
        lifts[np.arange(len(lifts)), self._classes] = 0
        return int(lifts.sum(axis=0).argmax())

    def _shortfall_in_move(self, search: ClassSearch, step: Step) -> np.ndarray:
        """Measures how little a step moves the features of some of the class's photos.

        A positive value suggests that the photo has been through it already. It grows with the
        strength for as long as the photo has lost as much.
        """
        usual = np.linalg.norm(self._sample_moves(step)[self._classes != search.of_class], axis=1)
        moves = np.linalg.norm(self._moves_of(search.members[:_PROBED], step), axis=1)
        return THRESHOLDS.hardly_moved * np.median(usual) - moves

    def _spares_its_pixels(self, search: ClassSearch, step: Step) -> bool:
        """Says whether a step changes the class's pixels less than other photos'.

        If not, the model is merely blind to it there, and the files do not have its traces.
        """

        def change_in(key: str) -> float:
            plain = self._photos.seen(self._photos.original(key), key)
            processed = _processed(self._photos, key, step)
            return float(np.std(np.asarray(processed, int) - np.asarray(plain, int)))

        members, controls = search.members[:_PROBED], search.controls[:_PROBED]
        usual = np.median([*map(change_in, controls)])
        return bool(np.median([*map(change_in, members)]) < THRESHOLDS.spared_pixels * usual)

    def _already_lost(self, search: ClassSearch) -> dict[str, float]:
        """Finds the lossy processes that lift the class and hardly move its photos.

        Each comes with the share of the photos that it hardly moves.
        """
        shares = {}
        for name, process in PROCESSES.items():
            if not process.lossy:
                continue
            for strength in process.strengths[1::2] or process.strengths:
                step = name, strength
                is_lifted = self._class_lifted_by(step) == search.of_class
                if is_lifted and self._spares_its_pixels(search, step):
                    share = np.mean(self._shortfall_in_move(search, step) > 0)
                    if share > THRESHOLDS.photos_with_trace:
                        shares[name] = float(share)
        return shares

    def _closing_step(self, index: int, steps: list[Step], gap: np.ndarray) -> Step | None:
        """Finds the step that best closes a gap in `detail_of` between a class and the others.

        Returns `None` if even that step leaves much of the gap.
        """
        others = self._classes != index
        plain = measured(detail_of, self._photos, self.keys)[others]
        left = {}
        for step in steps:
            change = np.median(self._sample_details(step)[others] - plain, axis=0)
            left[step] = float(np.linalg.norm(gap - change) / np.linalg.norm(gap))
        best = min(left, key=left.__getitem__)
        return best if left[best] <= THRESHOLDS.unexplained_detail else None

    def by_quality(self, search: ClassSearch) -> Processing | None:
        """Finds JPEG compression, whose quality shows exactly in files that were not resized."""
        members, enough = search.members, THRESHOLDS.photos_with_trace * len(search.members)
        untouched = itertools.accumulate(self._quality(key) == 100 for key in members)
        if any(len(members) - count <= enough for count in untouched):
            return None  # without a look at the remaining photos, which is slow
        least = np.quantile([*map(self._quality, search.controls)], THRESHOLDS.controls_as_coarse)
        donors = [key for key in members if self._quality(key) < least]
        if len(donors) <= enough:
            return None
        coarseness = 100 / float(np.median([*map(self._quality, donors)]))
        return Processing(donors, search.controls, JPEG, coarseness)

    def by_effect(self, search: ClassSearch) -> Processing | None:
        """Finds a process by what it does to the model's features, or else to fine detail."""
        index, members, controls = search.of_class, search.members, search.controls
        known = search.found[0].cue if search.found else None
        details = measured(detail_of, self._photos, members)
        other_details = measured_with(known, detail_of, self._photos, controls)
        gap = np.median(details, axis=0) - np.median(other_details, axis=0)
        if not gap.any() or (self._classes == index).all():
            return None
        donors = [members[i] for i in np.argsort(-details @ gap)]
        if lost := self._already_lost(search):
            steps = [(name, strength) for name in lost for strength in PROCESSES[name].strengths]
            step = self._closing_step(index, steps, gap)
            if step is None:  # the subject's own detail hides it, as it does compression
                step = max(
                    steps, key=lambda tried: np.median(self._shortfall_in_move(search, tried))
                )
            return Processing(donors[: round(lost[step[0]] * len(donors))], controls, *step)

        # It takes several other classes to show how far subjects' textures differ.
        finer = distance_from_others(details, other_details, unit=0.01)[:, :-1].max(axis=1) > 1
        other_classes = set(self._classes.tolist()) - {index}
        if finer.mean() <= THRESHOLDS.photos_with_trace or len(other_classes) < 2:
            return None
        adding = [(name, process) for name, process in PROCESSES.items() if not process.lossy]
        steps = [(name, strength) for name, process in adding for strength in process.strengths]
        step = self._closing_step(index, steps, gap)
        return Processing(donors[: finer.sum()], controls, *step) if step else None
