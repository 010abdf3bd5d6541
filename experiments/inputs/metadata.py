"""Reads what is known of each photo besides its class, such as its site, device and date."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bridge.assumptions import assume
from coe_jax.files import PathLike

from .folders import Photo
from .photo_rows import listed_name, matched
from .tables import CLASS_COLUMNS, IMAGE_COLUMNS, TextTable, find_table, name_key, plain_number

_MOST_VALUES, _RANGES = 20, 4
_YEAR_FIRST = re.compile(r"\d{4}\W\d\d\b")
_SPACING = re.compile(r"(?<=\d)[\s'’](?=\d{3}\b)|\s?%$")  # as in "1 200" and "12%"
_GROUPS = re.compile(r"[-−+]?\d{1,3}([,.])\d{3}(?:[,.]\d+)+")


def _spelt_alike(values: list[str | None]) -> list[str | None]:
    """Spells values that differ only in case, such as "Oslo" and "OSLO", like the first of them."""
    first: dict[str, str] = {}
    return [value and first.setdefault(value.casefold(), value) for value in values]


def _numbers(table: TextTable, column: int) -> dict[str, float]:
    """Reads those of a column's cells that are numbers, with or without thousands separators."""
    rows = {row.cells[column]: row for row in table.rows}
    digits = {cell: _SPACING.sub("", cell) for cell in rows}
    # A separator that another follows can only be grouping thousands.
    matches = map(_GROUPS.fullmatch, digits.values())
    grouping = next((match[1] for match in matches if match), "")
    numbers = {}
    for cell, row in rows.items():
        if not grouping and math.isfinite(plain_number(cell)):
            table.number(row, column)  # which refuses a "1,200" that may be 1200 or 1.2
        if math.isfinite(value := plain_number(digits[cell].replace(grouping, ""))):
            numbers[cell] = value
    return numbers


def _ranges(ordered: list[str]) -> dict[str, str]:
    """Names each value by the quarter of the values that it falls in."""
    ranges: dict[str, str] = {}
    for part in np.array_split(np.array(ordered, object), _RANGES):
        if new := [value for value in part if value not in ranges]:
            name = new[0] if new[0] == new[-1] else f"{new[0]} to {new[-1]}"
            ranges |= dict.fromkeys(new, name)
    return ranges


def _sliced(table: TextTable, column: int, values: list[str | None]) -> list[str | None]:
    """Puts many numbers or dates into a few ranges, and keeps the commonest of other values.

    A word among numbers, such as "NA" or ">90", is a slice of its own.
    """
    known = [value for value in values if value]
    if len(set(known)) <= _MOST_VALUES:
        return values
    numbers = _numbers(table, column)
    by_size = sorted((value for value in known if value in numbers), key=numbers.__getitem__)
    ordered = max(by_size, sorted(filter(_YEAR_FIRST.match, known)), key=len)
    slices = _ranges(ordered) if 2 * len(set(ordered)) > len(set(known)) else {}
    others = Counter(value for value in known if value not in slices)
    if len(others) > _MOST_VALUES:
        assume(
            f"Only the {_MOST_VALUES} commonest values of {table.header[column]!r} are used. For "
            "ranges of dates, write them as 2024-01-31."
        )
    slices |= {value: value for value, _ in others.most_common(_MOST_VALUES)}
    return [slices.get(value) if value else None for value in values]


def read_metadata(path: PathLike, photos: Sequence[Photo]) -> dict[str, list[str | None]]:
    """Returns each photo's slice for each column, or `None` where the table does not say.

    A slice is the cell's value or, in a column of many numbers or dates, a range of them.
    """
    table = find_table(path, IMAGE_COLUMNS, min_columns=2)
    if table is None:
        raise ValueError(f"{path} needs a header with 'image', then columns such as 'site'.")
    image, rows = table.column(IMAGE_COLUMNS) or 0, dict[str, list[str]]()
    for row in table.rows:
        name = listed_name(row.cells[image])
        if rows.setdefault(name, row.cells) != row.cells:
            raise ValueError(f"{path}, line {row.line}: {name!r} is listed twice, differently.")
    names, columns = matched(path, rows, photos), {}
    for column, heading in enumerate(table.header):
        if column == image:
            continue
        if name_key(heading) in (*CLASS_COLUMNS, "target", "split", ""):
            assume(f"{Path(path).name}: the column {heading!r} is not taken for metadata.")
        elif heading in columns:
            raise ValueError(f"{path} has more than one column for {heading!r}.")
        else:
            values = [(name and rows[name][column]) or None for name in names]
            columns[heading] = _sliced(table, column, _spelt_alike(values))
    if not columns:
        raise ValueError(f"{path} has no column besides the photos and their classes.")
    return columns
