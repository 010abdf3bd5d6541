"""Reads manifests: tables of photos' paths, with their labels and splits."""

import collections
import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bridge.assumptions import assume
from bridge.photos.labels import Label
from bridge.photos.listing import find_photos
from bridge.photos.sources import Item
from coe_jax.files import PathLike

from .tables import (
    CLASS_COLUMNS,
    IMAGE_COLUMNS,
    Row,
    TextTable,
    find_table,
    name_key,
    plain_number,
    read_text,
)

_NUMBER_COLUMNS = ("output", "class id", "label id", "class index", "target", "targets", "y")
_ID_COLUMNS = ("image id", "imageid", "img id", "id", "id code")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "phase")
_NUMBER = re.compile(r"-?\d*[.,]?\d+([eE][-+]\d+)?")
_FLAGS = re.compile(r"\[?[01](\.0*)?(,? [01](\.0*)?)+\]?")
_TRUTHS = {"false": 0, "true": 1}


def is_table(path: PathLike) -> bool:
    """Says whether a path has the suffix of a CSV, TSV or JSON Lines file."""
    return Path(path).suffix.lower() in (".csv", ".tsv", ".jsonl")


def _json_lines(path: Path) -> TextTable:
    """Reads a file with one JSON object a line as a table."""
    try:
        records = [dict(json.loads(line)) for line in read_text(path).split("\n") if line.strip()]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} must hold one JSON object a line: {error}") from error
    header = list(dict.fromkeys(key for record in records for key in record))
    texts = [["" if r.get(key) is None else str(r[key]) for key in header] for r in records]
    return TextTable(path, header, [Row(i, cells, cells) for i, cells in enumerate(texts, 1)])


def _photo_table(path: Path) -> TextTable | None:
    """Reads a table with a column of photos, or returns `None` if the file has none."""
    names = *IMAGE_COLUMNS, *_ID_COLUMNS
    table = _json_lines(path) if path.suffix.lower() == ".jsonl" else find_table(path, names)
    return table if table and table.rows and table.column(names) is not None else None


def has_labels(path: Path) -> bool:
    """Says whether a table has a column of photos, and labels for them."""
    if (table := _photo_table(path)) is None:
        return False
    has_column = table.column((*CLASS_COLUMNS, *_NUMBER_COLUMNS)) is not None
    return has_column or bool(_one_hot(table, list(range(len(table.header)))))


class _PhotoFinder:
    """Finds the photos that a table names, also without their folder or suffix."""

    def __init__(self, table: Path):
        self._table = table

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """Lists the photos below the table's folder by their names, with and without a suffix."""
        photos = collections.defaultdict(list)
        with contextlib.suppress(ValueError):  # there are none
            for path in find_photos(self._table.parent).values():
                for name in {path.name, path.stem}:
                    photos[name].append(path)
        return photos

    def __call__(self, name: str) -> Path:
        written = Path(os.path.expanduser(name.replace("\\", "/")))
        path = self._table.parent / written
        if written.is_absolute() or path.is_file():
            return path
        above = written.parent.parts
        found = [
            p
            for p in self._by_name.get(written.name, ())
            if not above or p.parent.parts[-len(above) :] == above
        ]
        # train.csv is about train_images/, where test_images/ has the same ids.
        folders = {p: p.parent.relative_to(self._table.parent).as_posix() for p in found}
        found = [p for p in found if self._table.stem.lower() in folders[p].lower()] or found
        if len(found) > 1:
            raise ValueError(
                f"In {self._table}, {name!r} fits both {found[0]} and {found[1]}. Give each "
                "photo's path, with its folder and suffix."
            )
        return found[0] if found else path


def _whole_number(cell: str) -> int | None:
    """Returns a cell's value if it is a whole number, "true" or "false", and otherwise `None`."""
    if _NUMBER.fullmatch(cell) and (value := plain_number(cell)).is_integer():
        return int(value)
    return _TRUTHS.get(cell.lower())


def _label(name: str, number: str) -> Label:
    """Builds a row's label from its cells for the class's name and the class's number.

    A number in the column of names counts as both, since classes may be called by numbers.
    """
    if _FLAGS.fullmatch(number or name):
        return Label(flags=tuple(map(int, re.findall(r"(?<![.\d])[01]", number or name))))
    if _whole_number(number) is None and _NUMBER.fullmatch(number):
        return Label(value=plain_number(number))
    if _whole_number(number) is not None:
        return Label(name or None, _whole_number(number))
    name = name or number
    if _whole_number(name) is not None and _NUMBER.fullmatch(name) and not name.isdecimal():
        name = str(_whole_number(name))  # "2.0" is the class "2"
    return Label(name or None, _whole_number(name))


def _one_hot(table: TextTable, others: list[int]) -> list[int]:
    """Returns the columns of zeros and ones among `others`, if each row marks exactly one."""
    marks = [i for i in others if all(_whole_number(row.cells[i]) in (0, 1) for row in table.rows)]
    sums = {sum(_whole_number(row.cells[i]) or 0 for i in marks) for row in table.rows}
    return marks if len(marks) > 1 and sums == {1} else []


def read_manifest(path: Path) -> Iterator[Item]:
    """Yields each row's photo, with its name, label and split.

    A relative path starts from the table's folder. A bare name is looked for below that.
    """
    table, find = _photo_table(path), _PhotoFinder(path)
    if table is None:
        raise ValueError(
            f"{path} needs a column 'path', 'image' or 'id', and may have 'label' and 'split'."
        )
    kinds = IMAGE_COLUMNS, CLASS_COLUMNS, _NUMBER_COLUMNS, _SPLIT_COLUMNS, ("photo name",)
    columns = [table.column(names) for names in kinds]
    if columns[0] is None:
        columns[0] = next(i for name in _ID_COLUMNS if (i := table.column([name])) is not None)
    headings = [*map(name_key, table.header)]
    others = [i for i, heading in enumerate(headings) if heading and i not in columns]
    has_column = columns[1] is not None or columns[2] is not None
    marks = [] if has_column else _one_hot(table, others)
    unread = ", ".join(table.header[i] for i in others if i not in marks)
    if unread and not (has_column or marks):
        assume(f"{path.name} has no column 'label'; {unread} are not read.")
    elif columns[3] is None and re.search("valid|test|train|fold", unread.lower()):
        assume(f"{path.name} has no column 'split'; {unread} are not read.")

    def cells(row: Row) -> list[str]:
        """Returns a row's cell in each of `columns`, or "" where the table lacks that one."""
        return ["" if column is None else row.cells[column] for column in columns]

    for row in table.rows:
        name, label, number, split, shown = cells(row)
        if not name:
            raise ValueError(f"{path}, line {row.line}: the photo's path is missing.")
        file = find(row.exact[columns[0] or 0])
        label = next((table.header[i] for i in marks if _whole_number(row.cells[i])), label)
        yield Item(file, shown or name, _label(label, number), split or None)
