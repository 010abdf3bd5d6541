"""Builds a fit's data from arrays that the user already has. It needs no torch."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from coe_jax.arrays import check_shape
from coe_jax.files import PathLike, absolute

from ...inputs.annotations import Validity, read_validity
from ...inputs.arrays import Arrays, RowsOnDisk
from ...inputs.classes import UNLABELLED, Classes, positions_among
from ...inputs.lists import CONCEPT_COLUMNS, MAX_CONCEPTS, Names, read_names
from ...inputs.tables import CLASS_COLUMNS
from ...workdir.hashing import digest
from ...workdir.settings import FitInputs
from .data import FitData, Split

_MAX_FEATURES = 32_768  # their covariance then takes 4 GB


class _CheckedArrays(Arrays):
    """A reader of the user's arrays that checks shapes, and keeps a digest of each array read."""

    def __init__(self, source: PathLike | Mapping[str, Any]):
        super().__init__(source)
        self.contents: list[str] = []

    def checked(self, key: str, **axes: int | None) -> Any:
        """Reads an array, checks its axes' lengths (None allows any), and records its digest."""
        array = self.numbers(key, by_image="images" in axes)
        check_shape(key, array, **axes)
        for axis, length in zip(axes, array.shape, strict=True):
            limit = {"features": _MAX_FEATURES, "concepts": MAX_CONCEPTS}.get(axis, length)
            if length > limit:
                raise ValueError(f"{key} has {length:,} {axis}; the limit is {limit:,}.")
        self.contents.append(array.key if isinstance(array, RowsOnDisk) else digest(key, array))
        return array

    def names(self, key: str, given: Names | None, count: int) -> list[str] | None:
        """Reads `count` names: those given, else those under `key`. Returns None if neither."""
        if given is None and key not in self:
            return None
        source = np.asarray(self.shared(key), str).tolist() if given is None else given
        # Each name stands for a row or column, so none may be dropped as a repeat.
        names = read_names(source, CLASS_COLUMNS if key == "classes" else CONCEPT_COLUMNS)
        if len(names) != count:
            raise ValueError(f"There are {len(names)} names for the arrays' {count} {key}.")
        return names


def _split(
    arrays: _CheckedArrays,
    prefix: str,
    width: int,
    texts: np.ndarray | None,
    classes: int,
    outputs: list[int],
    concepts: int | None = None,
) -> Split:
    """Reads the split whose keys start with `prefix`: features, targets or embeddings, labels."""
    features = arrays.checked(f"{prefix}features", images=None, features=width)
    count = len(features)
    if texts is None:
        paired = arrays.checked(f"{prefix}targets", images=count, concepts=concepts)
    else:
        paired = arrays.checked(f"{prefix}image_embeddings", images=count, width=texts.shape[1])
    labels = np.full(count, UNLABELLED)
    if f"{prefix}labels" in arrays:
        labels = arrays.checked(f"{prefix}labels", images=count)
        if not np.isin(labels, np.arange(UNLABELLED, classes)).all():
            raise ValueError(f"{prefix}labels must be whole numbers from 0 to {classes - 1}.")
    return Split(
        features.__getitem__, paired.__getitem__, positions_among(outputs, labels.tolist())
    )


def array_source(source: PathLike | Mapping[str, Any]) -> str:
    """Identifies some arrays by their file's path or, if they are in memory, by their head.

    This tells whether the last fit was on the same arrays.
    """
    if isinstance(source, str | os.PathLike):
        return absolute(source)
    weight = _CheckedArrays(source).checked("head_weight", classes=None, features=None)
    return f"in memory, {digest(weight)}"


def array_data(source: PathLike | Mapping[str, Any], inputs: FitInputs) -> FitData:
    """Reads a fit's data from the user's arrays, and checks every array against the others.

    docs/formats.md lists the keys.
    """
    arrays = _CheckedArrays(source)
    prefix = "" if "features" in arrays else "train_"
    weight = arrays.checked("head_weight", classes=None, features=None)
    bias = np.zeros(len(weight), np.float32)
    if "head_bias" in arrays:
        bias = arrays.checked("head_bias", classes=len(weight))
    count, width = max(len(weight), 2), weight.shape[1]
    names = arrays.names("classes", inputs.array_classes, count)
    everything = Classes.named(names) if names else Classes([[]] * count)
    classes, outputs = everything.chosen(inputs.classes, len(weight))
    head = (weight, bias) if len(weight) == 1 else (weight[outputs], bias[outputs])

    texts = None
    if f"{prefix}targets" not in arrays:
        texts = arrays.checked("text_embeddings", concepts=None, width=None)
    train = _split(arrays, prefix, width, texts, count, outputs)
    size = train.paired(np.arange(0)).shape[1] if texts is None else len(texts)
    test = None
    if "test_features" in arrays:
        test = _split(arrays, "test_", width, texts, count, outputs, size)
    bank = arrays.names("concepts", inputs.array_concepts, size)
    bank = bank or [f"concept {m}" for m in range(size)]

    table, content = None, digest(arrays.contents)
    if inputs.validity is not None:
        table = read_validity(inputs.validity, classes, bank, inputs.validity_threshold)
    elif "valid" in arrays:
        valid = arrays.checked("valid", classes=count, concepts=size) > 0
        scored = (
            arrays.checked("scored", classes=count) > 0 if "scored" in arrays else valid.sum(1) > 0
        )
        table = Validity(valid[outputs], scored[outputs])
    key = digest(arrays.contents, bank, classes.aliases, outputs, table)
    provenance = {"arrays": os.path.basename(arrays.name)}
    return FitData(
        train,
        test or None,
        head,
        texts,
        bank,
        classes,
        outputs,
        table,
        provenance,
        key,
        arrays_digest=content,
    )
