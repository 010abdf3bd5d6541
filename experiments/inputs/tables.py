"""Text files as people and spreadsheets save them."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coe_jax.files import PathLike

from ..workdir.formats import write_bytes

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\ufeff\u200b]")
# A spreadsheet runs a cell that starts like this, unless an apostrophe stands before it.
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")


def tidy(text: str) -> str:
    """One Unicode form, single spaces, and no terminal codes or invisible marks."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def name_key(text: str) -> str:
    """What two spellings of one name share: `Blue+Whale`, `blue_whale` and `blue whale`."""
    return tidy(re.sub(r"(?<=\w)[_+-](?=\w)", " ", text.replace("’", "'"))).casefold()


def read_text(path: PathLike) -> str:
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8; "
            "spreadsheets call that 'CSV UTF-8'."
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _number(cell: str) -> float:
    words = {"true": "1", "yes": "1", "false": "0", "no": "0"}
    try:
        return float(words.get(cell.lower(), cell.replace(",", ".").replace("−", "-")))
    except ValueError:
        return math.nan


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    path: PathLike
    header: list[str]
    rows: list[Row]

    def column(self, names: Collection[str]) -> int | None:
        """The position of the first column with one of these names."""
        return next((i for i, cell in enumerate(self.header) if name_key(cell) in names), None)

    def has_numbers(self, column: int) -> bool:
        return any(math.isfinite(_number(row.cells[column])) for row in self.rows)

    def number(self, row: Row, column: int) -> float:
        """A cell's value. Decimal commas and yes/no are read; anything else is an error."""
        cell = row.cells[column]
        value = _number(cell)
        if not math.isfinite(value):
            raise ValueError(
                f"{self.path}, line {row.line}: {cell!r} under {self.header[column]!r} "
                "is not a plain number."
            )
        return value


def _is_guarded(cell: str) -> bool:
    return cell.startswith("'") and FORMULA_START.match(cell) is not None


def split_rows(path: PathLike, text: str, delimiter: str) -> list[Row]:
    """The rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for raw in reader:
            cells = [tidy(cell[1:] if _is_guarded(cell) else cell) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from error
    return rows


def find_table(path: PathLike, key: Collection[str], min_columns: int = 1) -> Table | None:
    """The table under the first row that has a column named in `key`, whatever stands above."""
    text = read_text(path)
    lines = text.split("\n")
    for start in [i for i, line in enumerate(lines) if line.strip()][:_MAX_TITLE_ROWS]:
        for delimiter in sorted(_DELIMITERS, key=lines[start].count, reverse=True):
            cells = next(csv.reader([lines[start]], delimiter=delimiter, skipinitialspace=True))
            named = [name_key(cell) for cell in cells if cell.strip()]
            if len(named) >= min_columns and any(cell in key for cell in named):
                body = "\n" * start + "\n".join(lines[start:])
                header, *rows = split_rows(path, body, delimiter)
                return _rectangular(path, header.cells, rows)
    return None


def _rectangular(path: PathLike, header: list[str], rows: list[Row]) -> Table:
    for row in rows:
        if len(row.cells) > len(header):
            raise ValueError(
                f"{path}, line {row.line}: {len(row.cells)} cells under a header of "
                f"{len(header)}. Put quotes around a cell that holds the separator."
            )
    return Table(
        path,
        header,
        [
            Row(row.line, row.cells + [""] * (len(header) - len(row.cells)))
            for row in rows
            if row.cells != header  # files that were joined repeat their header
        ],
    )


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """For spreadsheets: marked as UTF-8, and with no text that one would run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows([_guarded(cell) for cell in row] for row in rows)
    write_bytes(path, text.getvalue().encode("utf-8-sig", errors="replace"))


def _guarded(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and FORMULA_START.match(cell) else cell
