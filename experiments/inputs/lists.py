"""Lists of concepts and of classes, from text, CSV or JSON."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from .tables import find_table, name_key, read_json, read_text, split_rows, tidy

Names = PathLike | Sequence[str]

MAX_CONCEPTS = 100_000
MAX_NAME_LENGTH = 500
CONCEPT_COLUMNS = ("concept", "concepts", "attribute", "attributes")
CLASS_COLUMNS = ("class", "classes", "class name", "class names", "classname", "label", "labels")


def _from_json(path: PathLike, data: Any, columns: Collection[str], ordered: bool) -> list[Any]:
    if isinstance(data, dict):
        for key, value in data.items():
            if name_key(key) in (*columns, "id2label") and isinstance(value, list | dict):
                return _from_json(path, value, columns, ordered)
        values = list(data.values())
        if set(data) == {str(i) for i in range(len(data))}:
            return [data[str(i)] for i in range(len(data))]
        if all(isinstance(v, int) for v in values) and sorted(values) == list(range(len(data))):
            return sorted(data, key=data.__getitem__)
        if not ordered and all(isinstance(value, list) for value in values):
            return [name for names in values for name in names]
    if not isinstance(data, list):
        raise ValueError(f"{path} must hold a list of names.")
    return [
        next((v for k, v in item.items() if name_key(k) in (*columns, "name")), item)
        if isinstance(item, dict)
        else item
        for item in data
    ]


def _from_table(path: PathLike, columns: Collection[str]) -> list[str]:
    table = find_table(path, columns) or find_table(path, ["name"])
    if table is None:
        text = read_text(path)
        rows = split_rows(path, text, max(",;\t", key=text.count))
        if wide := next((row for row in rows if len(row.cells) > 1), None):
            raise ValueError(
                f"{path}, line {wide.line} has several columns, and none is headed "
                f"{next(iter(columns))!r}. Add that header, or keep one name per line in a .txt."
            )
        return [row.cells[0] for row in rows]
    column = table.column(columns)
    column = table.column(["name"]) if column is None else column
    assert column is not None
    return [row.cells[column] for row in table.rows if row.cells[column]]


def _from_lines(path: PathLike, columns: Collection[str]) -> list[str]:
    lines = [line for line in map(tidy, read_text(path).split("\n")) if line]
    lines = [line for line in lines if not line.startswith("# ")]
    for position, line in enumerate(lines[:3]):
        # Under a title, only a word that is hardly a name itself counts as the header.
        if name_key(line.rstrip(":")) in list(columns)[: 2 if position else None]:
            lines = lines[position + 1 :]
            break
    for start in (0, 1):
        numbered = [re.fullmatch(rf"{i}[.):]? (.+)", line) for i, line in enumerate(lines, start)]
        if len(lines) > 2 and all(numbered):
            return [match[1] for match in numbered if match]
    return lines


def read_names(source: Names, columns: Collection[str], ordered: bool = True) -> list[str]:
    """The names in a list or a file; in a table, those under a header among `columns`."""
    where = "The list"
    if not isinstance(source, str | os.PathLike):
        names = list(source)
    else:
        where, suffix = str(source), Path(source).suffix.lower()
        if suffix == ".json":
            names = _from_json(source, read_json(source), columns, ordered)
        else:
            names = (_from_table if suffix in (".csv", ".tsv") else _from_lines)(source, columns)
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"{where} holds {name!r:.60}, which is not a name.")
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(
                f"{where} holds a name of over {MAX_NAME_LENGTH} characters: {name[:40]!r}... "
                "Give one name per line."
            )
    if not any(map(tidy, names)):
        raise ValueError(f"{where} holds no names.")
    return [tidy(name) for name in names]


def read_concepts(source: Names) -> list[str]:
    """A concept bank in its own order, without blanks and repeats."""
    unique: dict[str, str] = {}
    for name in filter(None, read_names(source, CONCEPT_COLUMNS, ordered=False)):
        unique.setdefault(name.casefold(), name)
    if len(unique) > MAX_CONCEPTS:
        raise ValueError(f"The bank has {len(unique):,} concepts; the limit is {MAX_CONCEPTS:,}.")
    return list(unique.values())


def read_classes(source: Names) -> list[str]:
    """Class names in their own order. Repeats stay, since a position is an output."""
    return read_names(source, CLASS_COLUMNS)


class NameList(NamedTuple):
    names: tuple[str, ...]
    file: str | None  # if they came from one


def name_list(source: Names, read: Callable[[Names], list[str]]) -> NameList:
    file = absolute(source) if isinstance(source, str | os.PathLike) else None
    return NameList(tuple(read(source)), file)


def reread(remembered: NameList, read: Callable[[Names], list[str]]) -> NameList:
    """A remembered list as its file has it now."""
    if remembered.file is None:
        return remembered
    if not os.path.exists(remembered.file):
        logger.warning("%s is gone, so the names that it last held are used.", remembered.file)
        return remembered
    return name_list(remembered.file, read)
