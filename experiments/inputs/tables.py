"""Reads text files and tables as people and spreadsheets save them, and writes CSV."""

import csv
import dataclasses
import functools
import io
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import chardet

from bridge.assumptions import note
from coe_jax.files import PathLike

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 10
_MAX_BYTES = 256 << 20
# What editors and spreadsheets save in. Rarer encodings would only misread short lists.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le"]
_ENCODINGS += ["cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949"]
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".docx")
_FENCE = re.compile(r"^ *(```|~~~)\w* *$", re.MULTILINE)  # around what a chat model wrote
_GROUPED = re.compile(r"[-−+]?[1-9]\d{0,2}(,\d{3})")  # 1,200 is 1200 or 1.2
IMAGE_COLUMNS = (
    *("image", "images", "file", "filename", "file name", "path"),
    *("filepath", "file path", "image path", "img", "img path", "image name"),
)
CLASS_COLUMNS = ("class", "classes", "class name", "class names", "classname", "label", "labels")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\ufeff\u200b]")
# A spreadsheet runs a cell that starts like this, unless an apostrophe stands before it.
FORMULA_START = re.compile(r"'*[=+\-@\t\r]")


def tidy(text: str) -> str:
    """Returns text in one Unicode form, with single spaces and no terminal or invisible codes."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def name_key(text: str) -> str:
    """Returns the key that spellings of a name share: `Blue+Whale`, `blue_whale`, `blue whale`."""
    return tidy(re.sub(r"(?<=\w)[_+-](?=\w)", " ", text.replace("’", "'"))).casefold()


def _encoding(content: bytes) -> str | None:
    """Names the encoding that some bytes seem to have, or returns `None` if they are no text."""
    return chardet.detect(content, max_bytes=_MAX_BYTES, include_encodings=_ENCODINGS)["encoding"]


def _note(file: Path, encoding: str | None) -> str | None:
    """Words the note that a file is not in UTF-8, or returns `None` if it is."""
    if encoding is None or encoding.lower() in ("ascii", "utf-8", "utf-8-sig"):
        return None
    return f"{file.name} is read as {encoding}. If its letters come out wrong, save it as UTF-8."


def encoding_note(path: PathLike) -> str | None:
    """Returns a sentence that names a text file's encoding, unless that is UTF-8."""
    return _note(Path(path), _encoding(Path(path).read_bytes()))


def read_text(path: PathLike) -> str:
    """Reads a text file, with uniform line ends and no code fences."""
    file = Path(path).expanduser()
    if file.suffix.lower() in _WORKBOOKS:
        raise ValueError(f"{path} is an {file.suffix} document, not text. Save it as CSV.")
    if file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB for a text file.")
    if (encoding := _encoding(file.read_bytes())) is None:
        raise ValueError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    note(filter(None, [_note(file, encoding)]))
    return _FENCE.sub("", file.read_text(encoding))


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def plain_number(cell: str) -> float:
    """Returns a cell's number, or NaN. Decimal commas, yes/no and true/false are understood."""
    words = {"true": "1", "yes": "1", "false": "0", "no": "0"}
    try:
        return float(words.get(cell.lower(), cell.replace(",", ".").replace("−", "-")))
    except ValueError:
        return math.nan


class Row(NamedTuple):
    """One row of a table, with the number of its line in the file."""

    line: int
    cells: list[str]
    exact: Sequence[str] = ()  # the cells before tidying, which would change a file's name


@dataclasses.dataclass(frozen=True)
class TextTable:
    """A table of text cells, in which every row is as wide as the header."""

    path: PathLike
    header: list[str]
    rows: list[Row]

    def column(self, names: Collection[str]) -> int | None:
        """Returns the position of the first column with one of these names, or `None`."""
        return next((i for i, cell in enumerate(self.header) if name_key(cell) in names), None)

    def has_numbers(self, column: int) -> bool:
        """Says whether any cell of a column is a number.

        Numbers with thousands separators or a percent sign count, so that their column is reported
        rather than left out.
        """
        cells = (re.sub(r"(?<=\d)[,. '](?=\d)|%$", "", row.cells[column]) for row in self.rows)
        return any(math.isfinite(plain_number(cell)) for cell in cells)

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Says whether some number in the table has a comma that cannot be grouping thousands."""
        cells = (cell for row in self.rows for cell in row.cells if "," in cell)
        return any(
            math.isfinite(plain_number(cell)) and not _GROUPED.fullmatch(cell) for cell in cells
        )

    def number(self, row: Row, column: int) -> float:
        """Returns a cell's value. Decimal commas and yes/no are read; other text is an error.

        So is a number like "1,200", unless other cells show that commas are decimal.
        """
        cell = row.cells[column]
        value = plain_number(cell)
        if _GROUPED.fullmatch(cell) and not self._has_decimal_commas:
            raise ValueError(
                f"{self.path}, line {row.line}: {cell!r} may be {cell.replace(',', '')} or "
                f"{value}. Write it without a thousands separator, or with a decimal point."
            )
        if not math.isfinite(value):
            raise ValueError(
                f"{self.path}, line {row.line}: {cell!r} under {self.header[column]!r} "
                "is not a plain number."
            )
        return value


def _is_guarded(cell: str) -> bool:
    """Says whether a cell starts with an apostrophe that keeps it from running as a formula."""
    return cell.startswith("'") and FORMULA_START.match(cell) is not None


def split_rows(path: PathLike, text: str, delimiter: str) -> list[Row]:
    """Splits CSV text into its rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for raw in reader:
            exact = [cell[1:] if _is_guarded(cell) else cell.strip() for cell in raw]
            cells = [tidy(cell) for cell in exact]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(Row(reader.line_num, cells, exact))
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {reader.line_num}: {error}. Check its quotes and line ends."
        ) from error
    return rows


def find_table(path: PathLike, key: Collection[str], min_columns: int = 1) -> TextTable | None:
    """Reads the table whose header is the first row with a column named in `key`.

    A few lines of title may stand above it. Returns `None` if there is no such header.
    """
    text = read_text(path)
    lines = text.split("\n")
    for start in [i for i, line in enumerate(lines) if line.strip()][:_MAX_TITLE_ROWS]:
        for delimiter in sorted(_DELIMITERS, key=lines[start].count, reverse=True):
            cells = [cell.strip(' "') for cell in lines[start].split(delimiter)]
            named = [name_key(cell) for cell in cells if cell.strip()]
            if len(named) >= min_columns and any(cell in key for cell in named):
                body = "\n" * start + "\n".join(lines[start:])
                header, *rows = split_rows(path, body, delimiter)
                return _rectangular(path, header.cells, rows)
    return None


def _rectangular(path: PathLike, header: list[str], rows: list[Row]) -> TextTable:
    """Builds a table whose rows are padded to the header's width. A wider row is an error."""
    for row in rows:
        if len(row.cells) > len(header):
            raise ValueError(
                f"{path}, line {row.line}: {len(row.cells)} cells under a header of "
                f"{len(header)}. Put quotes around a cell that holds the separator."
            )
    return TextTable(
        path,
        header,
        [
            row._replace(cells=row.cells + [""] * (len(header) - len(row.cells)))
            for row in rows
            if row.cells != header  # files that were joined repeat their header
        ],
    )


def csv_bytes(rows: Iterable[Sequence[Any]]) -> bytes:
    """Encodes rows as CSV, marked as UTF-8, with no text that a spreadsheet would run."""
    text = io.StringIO()
    csv.writer(text).writerows([_guarded(cell) for cell in row] for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _guarded(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and FORMULA_START.match(cell) else cell
