"""The data of a fit, read batch by batch from memory or from the cache."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import coe_jax
from bridge.inputs.annotations import Validity
from bridge.inputs.classes import Classes
from bridge.inputs.folders import Photo
from coe_jax.bottleneck.fitting import MIN_IMAGES, held_out_rows

BATCH_ROWS = 4096
UNLABELLED = -1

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
        return bool(self.paired(np.arange(min(len(self), BATCH_ROWS))).min() >= 0)

    def batches(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for chunk in np.array_split(rows, -(-len(rows) // BATCH_ROWS)):
            yield self.features(chunk), self.paired(chunk)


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

    def moments(self, powers: Sequence[float]) -> list[list[coe_jax.Moments]]:
        """Per power: training, held-out and, if there are any, test moments. One pass."""
        held = held_out_rows(len(self.train))
        parts = [(self.train, np.flatnonzero(~held)), (self.train, np.flatnonzero(held))]
        if self.test is not None:
            parts.append((self.test, np.arange(len(self.test))))
        local = jax.local_devices()
        mesh = jax.sharding.Mesh(np.array(local), "devices") if len(local) > 1 else None
        if self.texts is None:
            given = [coe_jax.stream_moments(s.batches(rows), mesh=mesh) for s, rows in parts]
            return [given for _ in powers]
        raw = [
            coe_jax.stream_embedding_moments(s.batches(rows), self.texts, powers=powers, mesh=mesh)
            for s, rows in parts
        ]
        return [_z_scored(list(of_power)) for of_power in zip(*raw, strict=True)]


@jax.jit
def _z_scored(parts: list[coe_jax.Moments]) -> list[coe_jax.Moments]:
    reference = parts[0].merge(parts[1])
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
