"""Holds the data of a fit, which is read batch by batch from memory or from the cache."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridge.progress import spread
from coe_jax.bottleneck import (
    EXCLUSIVE,
    MIN_IMAGES,
    VALUES,
    class_directions,
    class_scores,
    copies_matter,
    fifths_with_copies,
    find_originals,
    row_batches,
)

from ...inputs.annotations import Validity
from ...inputs.classes import Classes
from ...inputs.folders import Photo
from ...workdir.cells import Grid
from .naming import KnownCue

_SAMPLE_ROWS = _REGIONS_AT_ONCE = 4096
_SIDES = "below", "above"

Reader = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Split:
    """The training images or the test images of a fit. Its readers map row numbers to rows."""

    features: Reader
    paired: Reader  # the embeddings of images or of their regions, or the targets themselves
    labels: np.ndarray  # positions among the fitted classes, or UNLABELLED
    photos: Sequence[Photo] = ()
    keys: Sequence[str] = ()  # of the photos' contents
    cells: Reader | None = None  # (images, regions, features), where `paired` has regions
    truths: np.ndarray | None = None  # (images, outputs), for other than rivals; NaN if unknown

    def __len__(self) -> int:
        return len(self.labels)

    def is_binary(self) -> bool:
        """Says whether the paired values look like annotations, from 0 to 1, not z-scores."""
        return bool(self.paired(np.arange(min(len(self), _SAMPLE_ROWS))).min() >= 0)

    def regions(self, rows: np.ndarray) -> np.ndarray:
        """Reads `paired` as (images, regions, columns). A whole image is one region."""
        paired = self.paired(rows)
        return paired.reshape(len(rows), -1, paired.shape[-1]).astype(np.float32, copy=False)


class FitRows(NamedTuple):
    """Row numbers for fitting and for scoring. No scored image is a copy of a fitted one."""

    fifths: np.ndarray  # each training image's part; the first is held out
    test: np.ndarray  # within the test split
    originals: np.ndarray  # for each training image, the first that it is a copy of

    @property
    def fitted(self) -> np.ndarray:
        """The training rows that are not held out."""
        return np.flatnonzero(self.fifths != 0)

    @property
    def held_out(self) -> np.ndarray:
        """The training rows of the first fifth, which is held out."""
        return np.flatnonzero(self.fifths == 0)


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
    key: str  # a digest of the images, the concepts, the classes and the validity table
    grid: Grid | None = None  # of the regions, if the splits hold any
    # Embeddings of general words, which each region's matches are set against.
    general_words: np.ndarray | None = None
    # For built-in concepts: why the encoder's words are not used, and the audit's cues.
    doubt: str | None = None
    cues: Sequence[KnownCue] = ()
    arrays_digest: str | None = None  # of the numbers in the user's arrays, if it came from those
    output_kind: str = EXCLUSIVE
    seed: int = 0  # which chooses the held-out images, and is no part of `key`

    @functools.cached_property
    def rows(self) -> FitRows:
        """The division of the images into fitted, held-out and test rows.

        Where copies matter, they stay in one fifth, and test copies of training images are dropped.
        """
        train_count = len(self.train)
        splits = [self.train] if self.test is None else [self.train, self.test]
        originals = np.arange(sum(map(len, splits)))
        if copies_matter(len(originals), self.head[0].shape[1]):
            features = [split.features(np.arange(len(split))) for split in splits]
            originals = find_originals(np.concatenate(features))
        unseen = originals[train_count:] >= train_count
        trained = originals[:train_count]
        return FitRows(fifths_with_copies(trained, self.seed), np.flatnonzero(unseen), trained)

    def chunks(self, *parts: np.ndarray) -> list[list[np.ndarray]]:
        """Splits each part's row numbers into batches, all of one size but for a part's last."""
        if self.grid is None:
            return row_batches(parts)
        return row_batches(parts, max(_REGIONS_AT_ONCE // math.prod(self.grid), 1))

    def deviations(self, features: np.ndarray) -> np.ndarray:
        """Returns each logit minus its image's mean logit, as (images, classes).

        Outputs that are not exclusive are returned as they are.
        """
        if self.output_kind == EXCLUSIVE:
            return class_scores(features, self.head)
        return features @ self.head[0].T + self.head[1]

    @functools.cached_property
    def usual_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of the `deviations` over the training images."""
        rows = np.array(spread(range(len(self.train)), _SAMPLE_ROWS))
        outputs = self.deviations(self.train.features(rows))
        return outputs.mean(axis=0), outputs.std(axis=0)

    @property
    def baselines(self) -> np.ndarray:
        """The level above which an output counts as high: a value's mean, or a label's zero."""
        return self.usual_outputs[0] * (self.output_kind == VALUES)

    def contests(self) -> list["FitData"]:
        """Lists the sets of rival classes whose photos are told apart to find each class's words.

        An output without rivals has two of its own: the photos below its baseline, and those above.
        """
        if self.output_kind == EXCLUSIVE:
            return [self]
        weight, bias, sides = self.head[0], self.head[1] - self.baselines, Classes.named(_SIDES)
        heads = ((weight[row : row + 1], bias[row : row + 1]) for row in range(len(weight)))
        return [
            dataclasses.replace(self, head=head, classes=sides, output_kind=EXCLUSIVE)
            for head in heads
        ]

    def evidence(self, split: Split, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Returns what each region adds to its image's class in `classes`, as (images, regions).

        Negative amounts count as zero. Without the model's cells, every region gets 1.
        """
        if split.cells is None:
            return np.ones((len(rows), math.prod(self.grid or ())), np.float32)
        lifts = np.einsum("icf,if->ic", split.cells(rows), class_directions(self.head[0])[classes])
        return np.maximum(lifts + class_directions(self.head[1])[classes, None], 0)


def check_enough_images(count: int) -> None:
    """Raises a `ValueError` if there are too few images for a fit."""
    if count < MIN_IMAGES:
        raise ValueError(f"A fit needs at least {MIN_IMAGES} readable images, but has {count}.")
