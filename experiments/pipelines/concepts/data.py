"""The data of a fit, read batch by batch from memory or from the cache."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import coe_jax
from coe_jax.bottleneck.fitting import MIN_IMAGES
from coe_jax.bottleneck.splits import copies_matter, find_originals, held_out_with_copies
from coe_jax.bottleneck.streaming import row_batches

from ...inputs.annotations import Validity
from ...inputs.classes import UNLABELLED, Classes
from ...inputs.folders import Photo

_SAMPLE_ROWS = 4096

Reader = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Split:
    """Training or test images. The readers map row numbers to rows."""

    features: Reader
    paired: Reader  # image embeddings, or the targets themselves
    labels: np.ndarray  # positions among the fitted classes, or UNLABELLED
    photos: Sequence[Photo] = ()

    def __len__(self) -> int:
        return len(self.labels)

    def is_binary(self) -> bool:
        """Whether the paired values look like annotations, from 0 to 1, rather than z-scores."""
        return bool(self.paired(np.arange(min(len(self), _SAMPLE_ROWS))).min() >= 0)

    def batches(self, chunks: Sequence[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in chunks:
            yield self.features(chunk), self.paired(chunk)


class Rows(NamedTuple):
    """Row numbers for fitting and for scoring. No scored image is a copy of a fitted one."""

    fitted: np.ndarray
    held_out: np.ndarray
    test: np.ndarray  # within the test split


@dataclasses.dataclass(frozen=True)
class FitData:
    """Everything that a fit is computed from."""

    train: Split
    test: Split | None
    head: tuple[np.ndarray, np.ndarray]
    texts: np.ndarray | None  # None when the splits hold targets
    concepts: list[str]
    classes: Classes
    outputs: list[int]
    validity: Validity | None
    provenance: dict[str, Any]  # where it came from, for the record
    key: str  # changes whenever any of the above does

    @functools.cached_property
    def rows(self) -> Rows:
        train_count = len(self.train)
        splits = [self.train] if self.test is None else [self.train, self.test]
        originals = np.arange(sum(map(len, splits)))
        if copies_matter(len(originals), self.head[0].shape[1]):
            features = [split.features(np.arange(len(split))) for split in splits]
            originals = find_originals(np.concatenate(features))
        held = held_out_with_copies(originals[:train_count])
        unseen = originals[train_count:] >= train_count
        return Rows(np.flatnonzero(~held), np.flatnonzero(held), np.flatnonzero(unseen))

    def moments(self, power: float) -> list[coe_jax.Moments]:
        """Training, held-out and, if there are any, test moments."""
        rows = self.rows
        parts = row_batches([rows.fitted, rows.held_out])
        streams = [self.train.batches(chunks) for chunks in parts]
        if self.test is not None and len(rows.test):
            ends = range(len(parts[0][0]), len(rows.test), len(parts[0][0]))
            streams.append(self.test.batches(np.split(rows.test, ends)))
        local = jax.local_devices()
        mesh = jax.sharding.Mesh(np.array(local), "devices") if len(local) > 1 else None
        if self.texts is None:
            return [coe_jax.stream_moments(batches, mesh=mesh) for batches in streams]
        raw = [
            coe_jax.stream_embedding_moments(batches, self.texts, powers=[power], mesh=mesh)[0]
            for batches in streams
        ]
        return _z_scored(raw)


@jax.jit
def _z_scored(parts: list[coe_jax.Moments]) -> list[coe_jax.Moments]:
    train, held_out, *_ = parts
    reference = train.merge(held_out)
    return [part.z_scored(reference) for part in parts]


def check_enough_images(count: int) -> None:
    if count < MIN_IMAGES:
        raise ValueError(f"A fit needs at least {MIN_IMAGES} readable images, but has {count}.")


def choose_classes(
    classes: Classes, head: tuple[np.ndarray, np.ndarray], wanted: Sequence[str | int] | str | None
) -> tuple[Classes, list[int], tuple[np.ndarray, np.ndarray]]:
    """The wanted classes, their outputs, and their rows of the head."""
    outputs = list(range(len(classes)))
    if isinstance(wanted, str):
        wanted = None if wanted == "all" else [wanted]
    if wanted is not None:
        chosen = list(dict.fromkeys(map(classes.index, wanted)))
        if len(chosen) < 2:
            raise ValueError("Choose at least two classes: a class is explained beside the others.")
        if len(head[0]) > 1:
            outputs, head = chosen, (head[0][chosen], head[1][chosen])
    aliases = [list(classes.aliases[o]) or [classes.names[o]] for o in outputs]
    return Classes(aliases), outputs, head


def positions_among(outputs: Sequence[int], labels: Sequence[int]) -> np.ndarray:
    """Each label's position among the chosen outputs, or UNLABELLED."""
    position = {output: index for index, output in enumerate(outputs)}
    return np.array([position.get(label, UNLABELLED) for label in labels], dtype=np.int64)
