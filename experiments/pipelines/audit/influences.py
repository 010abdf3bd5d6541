"""What a repair can remove. Each gives photos' features with it put in, and with it taken out."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from bridge.progress import batched, progress

from ..concepts.named import ConceptFit
from . import trials
from .edits import Cue
from .material import Material

_PHOTOS_AT_ONCE = 32
_HIGH = 0.95  # the quantile of a concept or a channel that counts as putting it in


class Influence(Protocol):
    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a lesson: features with it, features without it, and which photos had it."""

    def trial(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """For a test: features with it, and with a control edit."""


class OfCue(NamedTuple):
    """The lesson and the test paste the cue from different photos, where there are enough."""

    material: Material
    taught: Cue
    tested: Cue

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        material, covered = self.material, []
        cued: list[np.ndarray] = []
        with progress("Editing", len(rows)) as bar:
            for batch in batched(rows, _PHOTOS_AT_ONCE):
                edits = trials.add_to(
                    material, self.taught, batch, turn=len(cued) * _PHOTOS_AT_ONCE
                )
                cued.append(material.features_of([edit.picture for edit in edits]))
                # Every class gets covered photos, or the covering would become the next cue.
                bare = [self.taught.covered(material.view(row), row) for row in batch]
                pictures = [edit.picture for edit in bare if edit]
                covered.append(
                    material.features_of(pictures) if pictures else material.features(batch)
                )
                bar.update(len(batch))
        return np.concatenate(cued), np.concatenate(covered), np.isin(rows, self.taught.rows)

    def trial(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        return trials.edited_features(
            self.material, trials.add_to(self.material, self.tested, rows)
        )


class OfScore(NamedTuple):
    """A linear reading of the features, which is set by moving along a direction."""

    material: Material
    reading: np.ndarray
    direction: np.ndarray  # that raises the reading by 1
    low: float
    high: float

    def _at(self, features: np.ndarray, level: np.ndarray) -> np.ndarray:
        return features + np.outer(level - features @ self.reading, self.direction)

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        features = self.material.features(rows)
        values = features @ self.reading
        raised, lowered = np.maximum(values, self.high), np.minimum(values, self.low)
        return self._at(features, raised), self._at(features, lowered), values > self.low

    def trial(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        return self.versions(rows)[:2]


def _of_reading(
    material: Material, rows: Sequence[int], reading: np.ndarray, direction: np.ndarray
) -> OfScore:
    low, high = np.quantile(material.features(rows) @ reading, [0.5, _HIGH]).tolist()
    return OfScore(material, reading, direction / (direction @ reading or 1), low, high)


def of_concept(material: Material, rows: Sequence[int], fit: ConceptFit, name: str) -> OfScore:
    """A concept comes with whatever goes with it inside a photo, or else inside a class."""
    reading = np.asarray(fit.cbm.weight)[fit.concept_index(name)]
    if material.places.grid is not None:
        groups = (material.cells([row])[0] for row in rows)
    else:
        labels, features = material.assumed[list(rows)], material.features(rows)
        groups = (features[labels == label] for label in np.unique(labels))
    centred = (group - group.mean(axis=0) for group in groups)
    direction = np.sum([group.T @ (group @ reading) for group in centred], axis=0)
    return _of_reading(material, rows, reading, direction)


class OfChannel(NamedTuple):
    """An inner channel, which the last layer can only learn to do without."""

    material: Material
    layer: Any
    channel: int

    def _silenced(self, rows: Sequence[int]) -> np.ndarray:
        def silence(_: Any, __: Any, output: Any) -> Any:
            output = output.clone()
            output.select(self.layer.axis, self.channel).zero_()
            return output

        module = self.material.classifier.loaded.module.get_submodule(self.layer.name)
        with module.register_forward_hook(silence):
            return self.material.features_of([self.material.view(row) for row in rows])

    def versions(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return *self.trial(rows), np.ones(len(rows), bool)

    def trial(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """To put it in is to add what it adds to the photos that it moves most."""
        seen = self.material.features_of([self.material.view(row) for row in rows])
        silenced = self._silenced(rows)
        moves = seen - silenced
        sizes = np.linalg.norm(moves, axis=1)
        return silenced + moves[sizes >= np.quantile(sizes, _HIGH)].mean(axis=0), silenced


def of_channel(material: Material, rows: Sequence[int], name: str) -> Influence:
    """`name` is LAYER:NUMBER, or a bare number for one of the last layer's inputs."""
    layer_name, _, number = name.rpartition(":")
    layer, count = None, material.head[0].shape[1]
    if layer_name:
        model = material.classifier.loaded
        from bridge.relevance.layers import find_layers

        (layer,) = find_layers(model.module, model.sample.to(model.device), [layer_name])
        count = layer.channels
    if not number.isdecimal() or int(number) >= count:
        raise ValueError(
            f"A channel is a number from 0 to {count - 1}, alone or as LAYER:NUMBER; not {name!r}."
        )
    if layer is not None:
        return OfChannel(material, layer, int(number))
    reading = np.eye(1, count, int(number), np.float32)[0]
    return _of_reading(material, rows, reading, reading)
