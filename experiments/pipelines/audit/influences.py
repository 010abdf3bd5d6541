"""Defines what a repair can remove: a cue, a concept or a channel.

Each gives photos' features with it inserted, and with it removed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bridge.progress import batched, spread
from bridge.protocols import Layer
from coe_jax.bottleneck import fifths_with_copies, find_originals

from ...cues.cue import Cue
from ...cues.harness import Question, ask, features_in, insertions, removals, without_controls
from ..concepts.named import ConceptFit
from .audited import AuditedSet
from .errors import can_find_near_copies

_PHOTOS_AT_ONCE = 32
_PER_CLASS, _MOST_TAUGHT = 60, 2000
_FEWEST_DONORS = 3
_HIGH = 0.95  # the quantile of a concept or a channel that counts as putting it in


class RepairRows(NamedTuple):
    """The rows of the photos that a repair is trained on, and of those that test it."""

    taught: list[int]
    unused: list[int]  # by the repair, so that they can judge it


def split_rows(audited: AuditedSet) -> RepairRows:
    """Chooses the photos that train a repair, and those that test it.

    The test photos test it. Without any, a fifth of the others is held out.
    """
    count = len(audited.keys)
    originals = np.arange(count)
    if can_find_near_copies(audited):
        originals = find_originals(audited.features(range(count)))
    unused = audited.is_test & audited.is_test[originals]
    usable = ~audited.is_test
    if not unused.any():
        unused = usable & (fifths_with_copies(originals) == 0)
        usable &= ~unused
    limit = max(min(_PER_CLASS, _MOST_TAUGHT // len(audited.class_names)), 2)
    taught = []
    for index in range(len(audited.class_names)):
        taught += spread(np.flatnonzero(usable & (audited.assumed == index)).tolist(), limit)
    return RepairRows(taught, np.flatnonzero(unused).tolist())


class Influence(Protocol):
    """Something that a repair can train the last layer to ignore."""

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns training data: features with it, features without it, and which photos had it."""

    def trial(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features for a test of its insertion, as (photos, 3, width).

        The three are from before, with it, and after a control edit.
        """

    def evenly(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features with it spread evenly over the classes, as (versions, photos, width).

        In the first version all photos have it. In the second, if it can be removed, none has.
        """


class OfCue(NamedTuple):
    """The influence of a cue, which is inserted and removed by editing photos.

    Training and testing take the cue from different donors, where there are enough.
    """

    audited: AuditedSet
    of_class: int
    whole: Cue
    taught: Cue
    tested: Cue

    def _features(self, keys: Sequence[str], questions: Sequence[Question]) -> np.ndarray:
        """Gives the photos' features after these edits. A photo without one stays as it is."""
        photos = self.audited.photos
        edited = {
            answer.key: answer.features[1] for answer in ask(photos, without_controls(questions))
        }
        unedited = photos.features(keys)
        return np.array([edited.get(key, row) for key, row in zip(keys, unedited, strict=True)])

    def _has_cue(self, keys: Sequence[str]) -> np.ndarray:
        return np.array([self.whole.is_in(self.audited.photos, key) for key in keys])

    def edits(self, keys: Sequence[str], turn: int) -> tuple[list[Question], list[Question]]:
        """Returns the insertions and the removals of the cue that train the repair.

        Every class gets both, or the edit itself would become the next shortcut.
        """
        photos = self.audited.photos
        inserted = insertions(self.taught, photos, keys, turn)
        return inserted, removals(self.taught, photos, keys, turn)

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the photos' features with the cue inserted and removed, and which had it."""
        cued, covered, had_cue = [], [], []
        with self.audited.photos.working("Editing", len(rows)) as bar:
            for number, batch in enumerate(batched(rows, _PHOTOS_AT_ONCE)):
                keys = [self.audited.keys[row] for row in batch]
                inserted, removed = self.edits(keys, number * _PHOTOS_AT_ONCE)
                cued.append(self._features(keys, inserted))
                covered.append(self._features(keys, removed))
                had_cue.append(self._has_cue(keys))
                bar.update(len(batch))
        return np.concatenate(cued), np.concatenate(covered), np.concatenate(had_cue)

    def trial(self, rows: Sequence[int]) -> np.ndarray:
        """Inserts the test donors' cue, and returns features before, after and for the control."""
        keys = [self.audited.keys[row] for row in rows]
        trial = self.audited.trial(self.of_class, self.tested, keys)
        return features_in(trial.insert(self.tested, keys))

    def evenly(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features with the cue in every photo and, if it can be removed, in none."""
        photos, keys = self.audited.photos, [self.audited.keys[row] for row in rows]
        with_cue = [key for key, has_cue in zip(keys, self._has_cue(keys), strict=True) if has_cue]
        without = [key for key in keys if key not in with_cue]
        versions = [self._features(keys, insertions(self.tested, photos, without))]
        if len(removed := removals(self.whole, photos, with_cue)) == len(with_cue):
            versions.append(self._features(keys, removed))
        return np.array(versions)


def of_cue(audited: AuditedSet, index: int, cue: Cue, rows: RepairRows) -> tuple[OfCue, RepairRows]:
    """Makes a cue's influence, and returns it with the rows that the repair may use.

    Some donors are held out for the test, and those photos are then not trained on either.
    """
    if not cue.donors:  # the user's edit needs none
        return OfCue(audited, index, cue, cue, cue), rows
    unused = {audited.keys[row] for row in rows.unused}
    others = [key for key in cue.donors if key not in unused]
    if not others:
        raise ValueError("None of the finding's photos is among the training photos; audit again.")
    kept = set(cue.donors) - set(others)
    if len(kept) < _FEWEST_DONORS:
        kept |= set(others[1::5])
    taught = cue.among({*audited.keys, *cue.donors} - unused - kept)
    tested = cue.among(kept) if kept else cue
    rows = rows._replace(taught=[row for row in rows.taught if audited.keys[row] not in kept])
    return OfCue(audited, index, cue, taught, tested), rows


class OfScore(NamedTuple):
    """The influence of a linear score of the features, which is set by moving along a direction."""

    audited: AuditedSet
    reading: np.ndarray
    direction: np.ndarray  # that raises the reading by 1
    low: float
    high: float

    def _moved_to(self, features: np.ndarray, level: np.ndarray) -> np.ndarray:
        """Moves each photo's features along the direction, until its score is at `level`."""
        return features + np.outer(level - features @ self.reading, self.direction)

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns features with the score raised and lowered, and which photos score high."""
        features = self.audited.features(rows)
        values = features @ self.reading
        raised, lowered = np.maximum(values, self.high), np.minimum(values, self.low)
        return (
            self._moved_to(features, raised),
            self._moved_to(features, lowered),
            values > self.low,
        )

    def evenly(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features with the score raised in every photo, and lowered in every photo."""
        return np.array(self.versions(rows)[:2])

    def trial(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features as they are, with the score raised, and with it lowered."""
        return np.stack([self.audited.features(rows), *self.evenly(rows)], axis=1)


def _of_reading(
    audited: AuditedSet, rows: Sequence[int], reading: np.ndarray, direction: np.ndarray
) -> OfScore:
    """Makes the influence of a linear score, whose `low` is its median over these rows."""
    low, high = np.quantile(audited.features(rows) @ reading, [0.5, _HIGH]).tolist()
    return OfScore(audited, reading, direction / (direction @ reading or 1), low, high)


def of_concept(audited: AuditedSet, rows: Sequence[int], fit: ConceptFit, name: str) -> OfScore:
    """Makes the influence of one of a fit's concepts.

    Its direction is how the features vary with its score among the cells of a photo or, for a model
    without such cells, among the photos of a class.
    """
    reading = np.asarray(fit.cbm.weight)[fit.concept_index(name)]
    if audited.models.cells.grid is not None:
        groups = (audited.cells([row])[0] for row in rows)
    else:
        labels, features = audited.assumed[list(rows)], audited.features(rows)
        groups = (features[labels == label] for label in np.unique(labels))
    centred = (group - group.mean(axis=0) for group in groups)
    direction = np.sum([group.T @ (group @ reading) for group in centred], axis=0)
    return _of_reading(audited, rows, reading, direction)


class OfChannel(NamedTuple):
    """The influence of an inner channel, which the last layer can only learn to do without."""

    audited: AuditedSet
    layer: Layer
    channel: int

    def _features(self, rows: Sequence[int], ablated: bool) -> np.ndarray:
        """Runs the model on some photos, with the channel ablated or left as it is."""
        model, parts = self.audited.models.classifier.loaded, []
        tracer = model.tracer([self.layer], "activation")
        removed = np.zeros(self.layer.channels, bool)
        removed[self.channel] = ablated
        for row in rows:
            view = self.audited.photos.view(self.audited.keys[row])
            inputs = model.preprocessing.inputs_of(view)
            parts.append(tracer.features_without(inputs[None], removed[None]))
        return np.concatenate(parts)

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the two versions of `evenly`, and marks every photo as having the channel."""
        cued, covered = self.evenly(rows)
        return cued, covered, np.ones(len(rows), bool)

    def evenly(self, rows: Sequence[int]) -> np.ndarray:
        """Returns the features with the channel inserted, and with it ablated.

        To insert it is to add what it adds to the photos that it moves most.
        """
        ablated = self._features(rows, ablated=True)
        moves = self._features(rows, ablated=False) - ablated
        sizes = np.linalg.norm(moves, axis=1)
        added = moves[sizes >= np.quantile(sizes, _HIGH)].mean(axis=0)
        return np.array([ablated + added, ablated])

    def trial(self, rows: Sequence[int]) -> np.ndarray:
        """Returns features as they are, followed by the two versions of `evenly`."""
        return np.stack([self.audited.features(rows), *self.evenly(rows)], axis=1)


def of_channel(audited: AuditedSet, rows: Sequence[int], name: str) -> Influence:
    """Makes the influence of a channel.

    `name` is LAYER:NUMBER, or a bare number for one of the last layer's inputs.
    """
    layer_name, _, number = name.rpartition(":")
    layer, count = None, audited.head[0].shape[1]
    if layer_name:
        (layer,) = audited.models.classifier.loaded.layers([layer_name])
        count = layer.channels
    if not number.isdecimal() or int(number) >= count:
        raise ValueError(
            f"A channel is a number from 0 to {count - 1}, alone or as LAYER:NUMBER; not {name!r}."
        )
    if layer is not None:
        return OfChannel(audited, layer, int(number))
    reading = np.eye(1, count, int(number), np.float32)[0]
    return _of_reading(audited, rows, reading, reading)
