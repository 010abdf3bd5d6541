"""Builds a fit's data from arrays that the user already has. It needs no torch."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from coe_jax.arrays import check_shape
from coe_jax.bottleneck import EXCLUSIVE, VALUES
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


class _Head(NamedTuple):
    """The rows of the arrays' head that are fitted, and what they are."""

    rows: tuple[np.ndarray, np.ndarray]
    classes: Classes
    outputs: list[int]  # each class's position among `whole`
    whole: int  # how many classes, labels or values the arrays have
    kind: str
    label_row: int | None = None  # if one of several labels was picked


def _head(arrays: _CheckedArrays, inputs: FitInputs) -> _Head:
    """Reads the head and its names, and keeps the classes or the one label that were chosen."""
    weight = arrays.checked("head_weight", classes=None, features=None)
    bias = np.zeros(len(weight), np.float32)
    if "head_bias" in arrays:
        bias = arrays.checked("head_bias", classes=len(weight))
    kind = inputs.array_outputs
    are_rivals = kind == EXCLUSIVE and inputs.array_label is None
    count = max(len(weight), 2) if are_rivals else len(weight)
    names = arrays.names("classes", inputs.array_classes, count)
    everything = (
        Classes.of_outputs(names, count) if names or not are_rivals else Classes([[]] * count)
    )
    if inputs.array_label is not None:
        row = everything.index(str(inputs.array_label))
        sides = Classes.named([f"no {everything.names[row]}", everything.names[row]])
        return _Head((weight[[row]], bias[[row]]), sides, [0, 1], count, EXCLUSIVE, row)
    classes, outputs = everything.chosen(inputs.classes, len(weight), are_rivals)
    rows = (weight, bias) if len(weight) == 1 else (weight[outputs], bias[outputs])
    return _Head(rows, classes, outputs, count, kind)


def _labels(
    arrays: _CheckedArrays, key: str, count: int, head: _Head
) -> tuple[np.ndarray, np.ndarray | None]:
    """Reads a split's labels as positions among rival classes, or else as true outputs."""
    unlabelled = np.full(count, UNLABELLED)
    if key not in arrays:
        return unlabelled, None
    if head.kind == EXCLUSIVE and head.label_row is None:
        labels = arrays.checked(key, images=count)
        if not np.isin(labels, np.arange(UNLABELLED, head.whole)).all():
            raise ValueError(f"{key} must be whole numbers from 0 to {head.whole - 1}.")
        return positions_among(head.outputs, labels.tolist()), None
    is_flat = head.whole == 1 and len(arrays.numbers(key, by_image=True).shape) == 1
    truths = arrays.checked(key, images=count, **{} if is_flat else {"outputs": head.whole})
    truths = truths[np.arange(count)].reshape(count, -1)
    if head.kind != VALUES and not np.isin(truths, (0, 1)).all():
        raise ValueError(f"{key} must hold a zero or a one for each image and independent label.")
    if head.label_row is not None:
        return truths[:, head.label_row].astype(int), None
    return unlabelled, truths[:, head.outputs]


def _split(
    arrays: _CheckedArrays,
    prefix: str,
    texts: np.ndarray | None,
    head: _Head,
    concepts: int | None = None,
) -> Split:
    """Reads the split whose keys start with `prefix`: features, targets or embeddings, labels."""
    features = arrays.checked(f"{prefix}features", images=None, features=head.rows[0].shape[1])
    count = len(features)
    if texts is None:
        paired = arrays.checked(f"{prefix}targets", images=count, concepts=concepts)
    else:
        paired = arrays.checked(f"{prefix}image_embeddings", images=count, width=texts.shape[1])
    labels, truths = _labels(arrays, f"{prefix}labels", count, head)
    return Split(features.__getitem__, paired.__getitem__, labels, truths=truths)


def array_source(source: PathLike | Mapping[str, Any]) -> str:
    """Identifies some arrays by their file's path or, if they are in memory, by their head.

    This tells whether the last fit was on the same arrays.
    """
    if isinstance(source, str | os.PathLike):
        return absolute(source)
    weight = _CheckedArrays(source).checked("head_weight", classes=None, features=None)
    return f"in memory, {digest(weight)}"


def array_data(source: PathLike | Mapping[str, Any], inputs: FitInputs, seed: int = 0) -> FitData:
    """Reads a fit's data from the user's arrays, and checks every array against the others.

    docs/formats.md lists the keys.
    """
    arrays = _CheckedArrays(source)
    prefix = "" if "features" in arrays else "train_"
    head = _head(arrays, inputs)
    classes, outputs, count = head.classes, head.outputs, head.whole

    texts = None
    if f"{prefix}targets" not in arrays:
        texts = arrays.checked("text_embeddings", concepts=None, width=None)
    train = _split(arrays, prefix, texts, head)
    size = train.paired(np.arange(0)).shape[1] if texts is None else len(texts)
    test = None
    if "test_features" in arrays:
        test = _split(arrays, "test_", texts, head, size)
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
        if head.label_row is None:
            table = Validity(valid[outputs], scored[outputs])
        else:  # nothing is known to hold of its absence
            table = Validity(
                valid[[head.label_row] * 2], scored[head.label_row] & np.array([False, True])
            )
    key = digest(arrays.contents, bank, classes.aliases, outputs, table, head.kind, head.label_row)
    provenance = {"arrays": os.path.basename(arrays.name)}
    return FitData(
        train,
        test or None,
        head.rows,
        texts,
        bank,
        classes,
        outputs,
        table,
        provenance,
        key,
        arrays_digest=content,
        output_kind=head.kind,
        seed=seed,
    )
