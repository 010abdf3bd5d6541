"""Reads what people or models have said about concepts, per image and per class."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.assumptions import assume
from coe_jax.files import PathLike

from .classes import Classes, class_key
from .folders import Photo
from .lists import CONCEPT_COLUMNS, ID_COLUMN, MAX_CONCEPTS
from .photo_rows import listed_name, name_among
from .tables import (
    CLASS_COLUMNS,
    IMAGE_COLUMNS,
    Row,
    TextTable,
    find_table,
    name_key,
    read_json,
    tidy,
)

_WEIGHT_COLUMNS = ("weight", "valid", "score")
_BOOKKEEPING = (*IMAGE_COLUMNS, *CLASS_COLUMNS, "split", "fold", "target", "is train", "is test")
# The paper leaves classes with fewer listed concepts out of X-Factuality.
MIN_LISTED = 5


class Annotations(NamedTuple):
    """A table with one row per image, or per class folder, and one column per concept."""

    path: PathLike
    concepts: list[str]
    rows: dict[str, list[float]]
    by_class: bool

    def of(self, photos: Sequence[Photo]) -> np.ndarray:
        """Returns the photos' annotations, as (photos, concepts).

        A photo's row is that of its class folder, or of the longest ending of its path that is
        listed.
        """
        values = []
        for photo in photos:
            folder = class_key(photo.folder or "")
            key = folder if self.by_class else name_among(self.rows, photo.path)
            if key is None or key not in self.rows:
                raise ValueError(f"{self.path} has no row for {photo.name}.")
            values.append(self.rows[key])
        return np.array(values, np.float32).reshape(len(photos), len(self.concepts))


def _value_columns(table: TextTable, keys: Collection[int | None]) -> list[int]:
    """Returns the columns that hold numbers, other than `keys`, ids and the like.

    The columns that are left out are reported.
    """
    named = [i for i, name in enumerate(table.header) if name and i not in keys]
    headings = [name_key(name) for name in table.header]
    ids = {i for i in named if headings[i] in _BOOKKEEPING or ID_COLUMN.fullmatch(headings[i])}
    columns = [i for i in named if i not in ids and table.has_numbers(i)]
    if left := [table.header[i] for i in sorted(set(named) - set(columns))]:
        assume(
            f"{Path(table.path).name}: leaving out the columns of ids, or without any number: "
            + ", ".join(left)
        )
    return columns


def read_annotations(path: PathLike) -> Annotations:
    """Reads a table with a column of images or of classes, and a column for each concept."""
    table = find_table(path, (*IMAGE_COLUMNS, *CLASS_COLUMNS), min_columns=2)
    if table is None:
        raise ValueError(f"{path} needs a header with 'image' or 'class', then the concepts.")
    image, label = table.column(IMAGE_COLUMNS), table.column(CLASS_COLUMNS)
    if len(table.header) > MAX_CONCEPTS:
        raise ValueError(
            f"{path} has {len(table.header):,} columns; the limit is {MAX_CONCEPTS:,}."
        )
    columns = _value_columns(table, (image, label))
    if not columns:
        raise ValueError(f"{path} has no column of numbers.")
    concepts = [table.header[i] for i in columns]
    if repeated := [name for name, count in Counter(concepts).items() if count > 1]:
        raise ValueError(f"{path} has more than one column for {repeated[0]!r}.")
    rows: dict[str, list[float]] = {}
    for row in table.rows:
        name = class_key(row.cells[label or 0]) if image is None else listed_name(row.cells[image])
        values = [table.number(row, column) for column in columns]
        if rows.setdefault(name, values) != values:
            raise ValueError(f"{path}, line {row.line}: {name!r} is listed twice, differently.")
    return Annotations(path, concepts, rows, by_class=image is None)


class Validity(NamedTuple):
    """A record of which concepts hold for which classes, and which classes X-Factuality scores."""

    valid: np.ndarray  # (classes, concepts)
    scored: np.ndarray  # (classes,)


def _validity_table(path: PathLike) -> TextTable:
    """Reads a table of classes and concepts from CSV, or from JSON that maps one to the other."""
    if Path(path).suffix.lower() != ".json":
        table = find_table(path, CONCEPT_COLUMNS, min_columns=2)
        if table is None:
            raise ValueError(f"{path} needs a header with 'class' and 'concept'.")
        return table
    data = read_json(path)
    if not isinstance(data, dict) or not all(isinstance(v, list | dict) for v in data.values()):
        raise ValueError(f"{path} must map each class to its concepts, with or without weights.")
    entries = [
        [name, concept, listed[concept] if isinstance(listed, dict) else 1]
        for name, listed in data.items()
        for concept in listed
    ]
    rows = [Row(1, [tidy(str(cell)) for cell in entry]) for entry in entries]
    return TextTable(path, ["class", "concept", "weight"], rows)


def validity_entries(path: PathLike) -> Iterator[tuple[str, str, float]]:
    """Yields each row's class, concept and weight. Without a column of weights, each is 1."""
    table = _validity_table(path)
    label, concept = table.column(CLASS_COLUMNS), table.column(CONCEPT_COLUMNS)
    if label is None or concept is None:
        raise ValueError(f"{path} needs a header with 'class' and 'concept'.")
    weight = table.column(_WEIGHT_COLUMNS)
    if weight is None:
        columns = _value_columns(table, (label, concept))
        weight = columns[0] if columns else None
        if len(columns) > 1:
            raise ValueError(f"{path} has several columns of numbers. Call one of them 'weight'.")
    for row in table.rows:
        if not row.cells[label] or not row.cells[concept]:
            raise ValueError(f"{path}, line {row.line}: the class or the concept is missing.")
        value = 1.0 if weight is None else table.number(row, weight)
        yield row.cells[label], row.cells[concept], value


def read_validity(
    path: PathLike, classes: Classes, concepts: Sequence[str], threshold: float = 0
) -> Validity:
    """Reads `class, concept[, weight]` rows. Valid means above 0 and at least `threshold`."""
    columns = {name_key(name): i for i, name in enumerate(concepts)}
    valid = np.zeros((len(classes), len(concepts)), bool)
    listed: list[set[str]] = [set() for _ in range(len(classes))]
    outputs: dict[str, list[int]] = {}
    for name, concept, weight in validity_entries(path):
        if name not in outputs:
            outputs[name] = classes.candidates(name)
        key = name_key(concept)
        for output in outputs[name]:
            listed[output].add(key)
            if key in columns and weight > 0 and weight >= threshold:
                valid[output, columns[key]] = True
    if not valid.any():
        raise ValueError(f"No valid row of {path} names both one of the classes and a concept.")
    return Validity(valid, np.array([len(names) >= MIN_LISTED for names in listed]))
