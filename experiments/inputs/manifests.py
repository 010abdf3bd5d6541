"""Reads manifests: tables of photos' paths, with their labels and splits."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from bridge.assumptions import assume
from bridge.photos.labels import Label
from bridge.photos.sources import Item
from coe_jax.files import PathLike

from .tables import CLASS_COLUMNS, IMAGE_COLUMNS, Row, TextTable, find_table, name_key, plain_number

_NUMBER_COLUMNS = ("output", "class id", "label id", "class index", "target", "targets", "y")
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "phase")
_NUMBER = re.compile(r"-?\d*[.,]?\d+([eE][-+]\d+)?")
_FLAGS = re.compile(r"\[?[01](\.0*)?(,? [01](\.0*)?)+\]?")
_TRUTHS = {"false": 0, "true": 1}


def is_table(path: PathLike) -> bool:
    """Says whether a path has the suffix of a CSV or TSV file."""
    return Path(path).suffix.lower() in (".csv", ".tsv")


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
        return Label(unclear=number)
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

    A relative path starts from the table's folder.
    """
    table = find_table(path, IMAGE_COLUMNS)
    if table is None or not table.rows:
        raise ValueError(
            f"{path} needs a column 'path' or 'image', and may have 'label' and 'split'."
        )
    kinds = IMAGE_COLUMNS, CLASS_COLUMNS, _NUMBER_COLUMNS, _SPLIT_COLUMNS, ("photo name",)
    columns = [table.column(names) for names in kinds]
    headings = [*map(name_key, table.header)]
    others = [i for i, heading in enumerate(headings) if heading and i not in columns]
    has_labels = columns[1] is not None or columns[2] is not None
    marks = [] if has_labels else _one_hot(table, others)
    unread = ", ".join(table.header[i] for i in others if i not in marks)
    if unread and not (has_labels or marks):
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
        file = path.parent / os.path.expanduser(row.exact[columns[0] or 0].replace("\\", "/"))
        label = next((table.header[i] for i in marks if _whole_number(row.cells[i])), label)
        yield Item(file, shown or name, _label(label, number), split or None)
