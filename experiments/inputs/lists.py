"""Reads lists of concepts and of classes, from text, CSV or JSON."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bridge.assumptions import assume
from bridge.photos.sources import is_data_frame
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

from .tables import (
    CLASS_COLUMNS,
    find_table,
    name_key,
    read_json,
    read_text,
    split_rows,
    tidy,
)

Names = PathLike | Sequence[str]

MAX_CONCEPTS = 100_000
MAX_NAME_LENGTH = 500
CONCEPT_COLUMNS = ("concept", "concepts", "attribute", "attributes")
# At the top of a single column, these words are a header and not the first name.
_ANY_HEADING = (
    *("name", "names", "word", "words", "term", "terms", "phrase", "phrases", "keyword"),
    *("keywords", "category", "categories", "description", "descriptions"),
)
# Columns that number rows or classes.
ID_COLUMN = re.compile(
    r"unnamed: \d+|#|((\w+ )?(id|idx|index)|no\.?|nr|number|output|class number)"
)
_WHOLE = re.compile(r"\d+([.,]0+)?")
SYNSET = re.compile(r"n\d{8}")


def _in_order(path: PathLike, numbers: Sequence[Any], names: list[Any]) -> list[Any]:
    """Sorts classes by their numbers, which may start at 0 or 1.

    The order stays as it is unless all the numbers are whole. Gaps and repeats are errors.
    """
    if not all(_WHOLE.fullmatch(str(number)) for number in numbers):
        return names
    positions = [int(re.split(r"[.,]", str(number))[0]) for number in numbers]
    first = min(min(positions, default=0), 1)
    if sorted(positions) != list(range(first, first + len(names))):
        raise ValueError(
            f"{path} numbers its {len(names)} classes with gaps or repeats, so their outputs are "
            "unknown. Number them from 0, or list them in output order without numbers."
        )
    return [names[row] for row in sorted(range(len(names)), key=positions.__getitem__)]


def _with_synset(item: Any) -> Any:
    """Joins a pair of a WordNet id and a name, as in ImageNet's lists, into one text.

    Any other item is returned as it is.
    """
    paired = isinstance(item, list) and len(item) == 2 and SYNSET.fullmatch(str(item[0]))
    return " ".join(map(str, item)) if paired else item


def _from_records(path: PathLike, data: list, columns: Collection[str], ordered: bool) -> list[Any]:
    """Takes the names from a list of JSON objects, sorted by their ids if `ordered`."""
    records = [{name_key(key): value for key, value in item.items()} for item in data]
    keys = [key for key in records[0] if all(key in record for record in records)]
    texts = [key for key in keys if key in (*columns, "name") and isinstance(records[0][key], str)]
    if not texts:
        return data
    names = [record[texts[0]] for record in records]
    numbers = [
        key for key in keys if key != texts[0] and (ID_COLUMN.fullmatch(key) or key in columns)
    ]
    if not (ordered and numbers):
        return names
    return _in_order(path, [record[numbers[0]] for record in records], names)


def _from_json(path: PathLike, data: Any, columns: Collection[str], ordered: bool) -> list[Any]:
    """Takes the names from parsed JSON: a list, a map of numbers and names, or a nest of these.

    Unless `ordered`, a map to lists of names is also read, as one list.
    """
    if isinstance(data, dict):
        for key, value in data.items():
            nest = name_key(key) in (*columns, "id2label", "categories", "names")
            if nest and isinstance(value, list | dict):
                return _from_json(path, value, columns, ordered)
        values = list(data.values())
        if all(key.isdecimal() for key in data):
            return _in_order(path, list(data), [_with_synset(value) for value in values])
        if all(isinstance(value, int) for value in values):
            return _in_order(path, values, list(data)) if ordered else list(data)
        if not ordered and all(isinstance(value, list) for value in values):
            return [name for names in values for name in names]
    if not isinstance(data, list):
        raise ValueError(f"{path} must hold a list of names.")
    if data and all(isinstance(item, dict) for item in data):
        return _from_records(path, data, columns, ordered)
    return [_with_synset(item) for item in data]


def _from_headerless(
    path: PathLike, text: str, columns: Collection[str], ordered: bool
) -> list[str]:
    """Reads a table that has no named column: one name a row, with at most a number and an id.

    The id is a WordNet id.
    """
    rows = split_rows(path, text, "\t" if "\t" in text else max(",;", key=text.count))
    if all(len(row.cells) == 1 for row in rows):
        cells = [row.cells[0] for row in rows]
        listed = _without_heading(path, text, cells, (*columns, *_ANY_HEADING))
        if cells[:1] == ["0"] and not any(map(str.isdecimal, cells[1:])):  # pandas' default header
            return cells[1:]
        # A header among class names shows when they are counted against the model's outputs.
        if listed == cells and cells and not ordered:
            first = f"The first line of {Path(path).name}, {cells[0]!r}, is taken as a name."
            assume(f"{first} If it is a header, make it {next(iter(columns))!r}.")
        return listed
    numbers, names = [], []
    for row in rows:
        numbers.append(next((cell for cell in row.cells if cell.isdecimal()), ""))
        names.append(_with_synset([cell for cell in row.cells if not cell.isdecimal()]))
        # A number after a concept may be anything, so there only a leading one is an id.
        number_is_id = ordered or row.cells[0].isdecimal()
        if (
            len(row.cells) < 2
            or not number_is_id
            or (isinstance(names[-1], list) and len(names[-1]) != 1)
        ):
            wide = next(other for other in rows if len(other.cells) > 1)
            raise ValueError(
                f"{path}, line {wide.line} has several columns, and none is headed "
                f"{next(iter(columns))!r}. Add that header, or keep one name per line in a .txt."
            )
    texts = [name if isinstance(name, str) else name[0] for name in names]
    return _in_order(path, numbers, texts) if ordered else texts


def _from_table(path: PathLike, text: str, columns: Collection[str], ordered: bool) -> list[str]:
    """Reads the names in a table's column, sorted by a column of ids if `ordered`."""
    table = find_table(path, columns, min_columns=2) or find_table(path, ["name"], min_columns=2)
    if table is None:
        return _from_headerless(path, text, columns, ordered)
    headings = [name_key(cell) for cell in table.header]
    named = [i for i, heading in enumerate(headings) if heading in columns]
    named += [i for i, heading in enumerate(headings) if heading == "name"]
    counted = [
        i for i in range(len(headings)) if all(_WHOLE.fullmatch(r.cells[i]) for r in table.rows)
    ]
    column = next((i for i in named if i not in counted), named[0])
    rows = [row for row in table.rows if row.cells[column]]
    names = [row.cells[column] for row in rows]
    # A spreadsheet's own row numbers, which have no heading, count only if nothing else does.
    numbers = [
        i for i in counted if i != column and (i in named or ID_COLUMN.fullmatch(headings[i]))
    ]
    numbers.sort(key=lambda i: headings[i].startswith("unnamed"))
    if not (ordered and numbers):
        return names
    return _in_order(path, [row.cells[numbers[0]] for row in rows], names)


def _stands_out(header: str, text: str, below: list[str]) -> bool:
    """Says whether a line is set apart as a header: by a blank line, a colon or its capital."""
    after_blank = re.search(rf"\n[\s,;]*\n\s*\"?{re.escape(header)}\b", text)
    has_only_capital = header[0].isupper() and not any(name[0].isupper() for name in below[:1])
    return bool(after_blank) or header.endswith(":") or has_only_capital


def _without_heading(
    path: PathLike, text: str, lines: list[str], columns: Collection[str]
) -> list[str]:
    """Drops a header among the first four lines, with the title above it and any repeats of it.

    Below the first line, a header must stand out from the names, since it could be one of them.
    """
    for position, line in enumerate(lines[:4]):
        # Under a title only the first two of `columns` count, since the others could be names.
        if name_key(line.rstrip(":")) not in list(columns)[: 2 if position else None]:
            continue
        file, below = Path(path).name, lines[position + 1 :]
        if position and not _stands_out(line, text, below):
            assume(f"In {file}, {line!r} is taken as a name. If it is a header, put it first.")
            break
        if position:
            assume(f"In {file}, {lines[0]!r} is taken as a title above the header {line!r}.")
        return [name for name in below if name != line]
    return lines


def _without_numbers(path: PathLike, lines: list[str], ordered: bool) -> list[str]:
    """Takes off a list's numbering, but not the numbers in "1 wheel" and "2 wheels"."""
    matches = [re.fullmatch(r"(\d+)([.):]?) (.+)", line) for line in lines]
    if len(lines) < 3 or not all(matches):
        return lines
    numbers, marks, names = (
        list(part) for part in zip(*(m.groups() for m in matches if m), strict=True)
    )
    counts = sorted(map(int, numbers))
    if counts[0] > 1 or counts != list(range(counts[0], counts[0] + len(lines))):
        return lines
    if not all(marks):
        if len({name.removesuffix("s") for name in names}) < min(len(names), 0.9 * len(names) + 1):
            return lines
        logger.info("%s: taking the number that starts each line to be no part of its name.", path)
    return _in_order(path, numbers, names) if ordered else names


def _from_lines(path: PathLike, text: str, columns: Collection[str], ordered: bool) -> list[str]:
    """Reads one name a line, without Markdown headings, a header, bullets or numbering."""
    lines = [line for line in map(tidy, text.split("\n")) if line]
    lines = [line for line in lines if not re.match(r"#+ |-{3,}$", line)]
    lines = _without_heading(path, text, lines, columns)
    if all(re.match(r"[-*•] ", line) for line in lines):
        lines = [line[2:] for line in lines]
    return _without_numbers(path, lines, ordered)


def _from_file(path: PathLike, columns: Collection[str], ordered: bool) -> list[Any]:
    """Reads the names in a file as JSON, a table or plain lines, by its suffix and its tabs."""
    suffix = Path(path).suffix.lower()
    if suffix == ".json":
        return _from_json(path, read_json(path), columns, ordered)
    text = read_text(path)
    lines = text.split("\n")
    _check_count(str(path), lines)
    tabbed = [line for line in lines if "\t" in line.strip()]
    if suffix in (".csv", ".tsv") or len(tabbed) > sum(map(bool, lines)) / 2:
        return _from_table(path, text, columns, ordered)
    return _from_lines(path, text, columns, ordered)


def _from_data_frame(frame: Any, columns: Collection[str], ordered: bool) -> list[Any]:
    """Reads the names in a DataFrame's only column, or in the one that is headed as names are."""
    rows = [{str(key): value for key, value in row.items()} for row in frame.to_dict("records")]
    if len(frame.columns) == 1 or not rows:
        return [value for row in rows for value in row.values()]
    names = _from_records("The DataFrame", rows, columns, ordered)
    if names is rows:
        raise ValueError(
            f"The DataFrame has several columns, and none is headed {next(iter(columns))!r}. Give "
            "the one that holds the names."
        )
    return names


def _check_count(where: str, names: Sequence[Any]) -> None:
    """Refuses far too many names, before the slow work on each of them.

    A few more than the limit pass, since a header and a title may add lines.
    """
    if len(names) > MAX_CONCEPTS and (count := len(set(map(str, names)))) > MAX_CONCEPTS + 10:
        raise ValueError(f"{where} has {count:,} names; the limit is {MAX_CONCEPTS:,}.")


def read_names(source: Names, columns: Collection[str], ordered: bool = True) -> list[str]:
    """Returns the tidied names in a list or a file.

    In a table, they are those under a header among `columns`. With `ordered`, a name's position is
    a model's output, so any numbers beside the names decide their order.
    """
    if isinstance(source, str | os.PathLike):
        where, names = str(source), _from_file(source, columns, ordered)
    elif is_data_frame(source):
        where, names = "The DataFrame", _from_data_frame(source, columns, ordered)
    else:
        where, names = "The list", list(source)
    _check_count(where, names)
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
    """Reads a concept bank in its own order, without blanks and repeats."""
    unique: dict[str, str] = {}
    for name in filter(None, read_names(source, CONCEPT_COLUMNS, ordered=False)):
        unique.setdefault(name.casefold(), name)
    if len(unique) > MAX_CONCEPTS:
        raise ValueError(f"The bank has {len(unique):,} concepts; the limit is {MAX_CONCEPTS:,}.")
    return list(unique.values())


def read_classes(source: Names) -> list[str]:
    """Reads class names in output order. Repeats stay, since each position is an output."""
    return read_names(source, CLASS_COLUMNS)


class NameList(NamedTuple):
    """A list of names, and the file that it can be read from again."""

    names: tuple[str, ...]
    file: str | None  # if they came from one


def name_list(source: Names, read: Callable[[Names], list[str]]) -> NameList:
    """Reads names with `read`, and notes the file that they came from."""
    file = absolute(source) if isinstance(source, str | os.PathLike) else None
    return NameList(tuple(read(source)), file)


def reread(remembered: NameList, read: Callable[[Names], list[str]]) -> NameList:
    """Reads a remembered list from its file again, or keeps its names if there is no file."""
    if remembered.file is None:
        return remembered
    if not os.path.exists(remembered.file):
        name = os.path.basename(remembered.file)
        assume(f"{name} is gone, so the names that it last held are used.", remembered.file)
        return remembered
    return name_list(remembered.file, read)
