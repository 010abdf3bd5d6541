"""The traces that known kinds of processing leave in a photo."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image

from bridge.protocols import Head
from coe_jax.audit.thresholds import HALF, HARDLY, MOST, NEARLY_ALL
from coe_jax.bottleneck.model import class_directions

from .cue import Cue, Edited, distance_from_others, is_nearest_a_donor, measured
from .photos import Photos
from .processes import JPEG, PROCESSES, detail_of, quality_of
from .trial import ROUND

_VARIED = 1, 0.8, 1.25  # by turn, since no two files are processed to quite the same effect


@dataclasses.dataclass(frozen=True)
class Trace(Cue):
    """It is put in by processing the file, before the model's own resizing."""

    aspect = "processing"
    process: str
    strength: float

    def applied(self, photos: Photos, key: str, share: float = 1) -> Image.Image:
        processed = PROCESSES[self.process].apply(photos.original(key), share * self.strength)
        return photos.seen(processed, key)

    def given(self, photos: Photos, key: str, turn: int) -> Edited:
        """The control photos have none of it, so the control is the file as it is."""
        control = photos.seen(photos.original(key), key)
        return Edited(self.applied(photos, key, _VARIED[turn % len(_VARIED)]), control)

    def robbed(self, photos: Photos, key: str, turn: int) -> None:
        return None

    def shows(self, photos: Photos, key: str) -> bool:
        return is_nearest_a_donor(self, detail_of, photos, key)


class Found(NamedTuple):
    trace: Trace
    prevalence: float


class TraceSearch:
    """A damaged photo has to fall into some class. So a trace is a class's only if that class's
    photos have it already.

    Args:
        sample: A few photos of many classes, each with its class, on which all is tried.
    """

    def __init__(self, photos: Photos, head: Head, sample: Mapping[str, int]):
        self._photos, self._head = photos, head
        self._keys, self._classes = list(sample), np.array(list(sample.values()))
        self._processed = functools.cache(self._process)
        self._quality = functools.cache(lambda key: quality_of(photos.original(key)))
        self._moves = functools.cache(self._move)
        self._details = functools.cache(lambda *step: [*map(detail_of, self._processed(*step))])

    def _process(self, name: str, strength: float) -> list[Image.Image]:
        return [Trace([], [], name, strength).applied(self._photos, key) for key in self._keys]

    def _move(self, name: str, strength: float) -> np.ndarray:
        """Of each sample photo's features."""
        after = self._photos.features_of(self._processed(name, strength))
        return after - self._photos.features(self._keys)

    def _lifts_most(self, name: str, strength: float) -> int:
        lifts = self._moves(name, strength) @ class_directions(self._head[0]).T
        lifts[np.arange(len(lifts)), self._classes] = 0
        return int(lifts.sum(axis=0).argmax())

    def _stillness(self, index: int, keys: list[str], name: str, strength: float) -> np.ndarray:
        """By how much each of a class's photos falls short of more than hardly moving.

        That grows with the strength for as long as the photos have lost as much already.
        """
        photos, trace = self._photos, Trace([], [], name, strength)
        usual = np.linalg.norm(self._moves(name, strength)[self._classes != index], axis=1)
        after = photos.features_of([trace.applied(photos, key) for key in keys])
        moves = after - photos.features(keys)
        return HARDLY * np.median(usual) - np.linalg.norm(moves, axis=1)

    def _lost(self, index: int, keys: list[str]) -> Iterator[tuple[str, float]]:
        """Each lossy process that lifts the class and hardly moves its photos, and their share."""
        for name, process in PROCESSES.items():
            for strength in (process.strengths[1::2] or process.strengths) * process.lossy:
                if self._lifts_most(name, strength) == index:
                    share = np.mean(self._stillness(index, keys, name, strength) > 0)
                    if share > MOST:
                        yield name, float(share)

    def _best_match(
        self, index: int, names: list[str], gap: np.ndarray
    ) -> tuple[str, float, float]:
        """The step that best closes a gap in `detail_of`, and the share of it that remains."""
        others = self._classes != index
        plain = measured(detail_of, self._photos, self._keys)[others]
        misses = {}
        for name in names:
            for strength in PROCESSES[name].strengths:
                change = np.median(np.array(self._details(name, strength))[others] - plain, axis=0)
                misses[name, strength] = float(np.linalg.norm(gap - change) / np.linalg.norm(gap))
        best = min(misses, key=misses.__getitem__)
        return *best, misses[best]

    def _compressed(self, members: list[str], controls: list[str]) -> Found | None:
        """Photos that have not been resized or cut since show their quality exactly."""
        untouched = itertools.accumulate(self._quality(key) == 100 for key in members)
        if any(len(members) - count <= MOST * len(members) for count in untouched):
            return None  # without a look at the remaining photos, which is slow
        least = np.quantile([*map(self._quality, controls)], 1 - NEARLY_ALL)
        donors = [key for key in members if self._quality(key) < least]
        if len(donors) <= MOST * len(members):
            return None
        coarseness = 100 / float(np.median([*map(self._quality, donors)]))
        return Found(Trace(donors, controls, JPEG, coarseness), len(donors) / len(members))

    def of_class(
        self, index: int, members: list[str], controls: list[str], others: np.ndarray
    ) -> list[Found]:
        """`others` has the `detail_of` each control."""
        compressed = self._compressed(members, controls)
        other = self._by_its_effect(index, members, controls, others)
        if compressed and other and other.trace.process == JPEG:
            return [compressed]
        return [found for found in (other, compressed) if found]

    def _by_its_effect(
        self, index: int, members: list[str], controls: list[str], others: np.ndarray
    ) -> Found | None:
        own = measured(detail_of, self._photos, members)
        gap = np.median(own, axis=0) - np.median(others, axis=0)
        if not gap.any() or (self._classes == index).all():
            return None
        donors = [members[i] for i in np.argsort(-own @ gap)]
        if lost := dict(self._lost(index, members[:ROUND])):
            name, strength, remaining = self._best_match(index, list(lost), gap)
            if remaining > HALF:  # the subject's own detail hides it, as it does compression
                name, strength = max(
                    ((name, strength) for name in lost for strength in PROCESSES[name].strengths),
                    key=lambda step: np.median(self._stillness(index, members[:ROUND], *step)),
                )
            kept = donors[: round(lost[name] * len(donors))]
            return Found(Trace(kept, controls, name, strength), lost[name])

        # It takes several other classes to show how far subjects' textures differ.
        finer = distance_from_others(own, others, unit=0.01)[:, :-1].max(axis=1) > 1
        if finer.mean() <= MOST or len(set(self._classes.tolist()) - {index}) < 2:
            return None
        adding = [name for name, process in PROCESSES.items() if not process.lossy]
        name, strength, remaining = self._best_match(index, adding, gap)
        trace = Trace(donors[: finer.sum()], controls, name, strength)
        return Found(trace, float(finer.mean())) if remaining <= HALF else None


def round_robin(groups: list[list[str]], count: int) -> dict[str, int]:
    """Some photos of each group in turn, each with its group's position."""
    turns = itertools.zip_longest(*groups)
    pairs = ((key, index) for turn in turns for index, key in enumerate(turn) if key)
    return dict(itertools.islice(pairs, count))
