"""A concept bank and its files."""

import csv
import dataclasses
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.cache.store import write_json
from bridge.inputs.tables import FORMULA_START
from coe_jax.files import atomic_write

FORMAT_VERSION = 1
SIMILARITY_MODEL = "sentence-transformers/all-mpnet-base-v2"
MAX_SIMILARITY = 0.85

Rows = list[list[Any]]


@dataclasses.dataclass(frozen=True)
class Bank:
    concepts: list[str]
    source: str
    labelled_by: str | None = None  # who or what the validity table comes from
    tables: Mapping[str, Rows] = dataclasses.field(default_factory=dict)  # by file name

    def write(self, folder: Path) -> list[Path]:
        """Returns the files written, the bank first."""
        tables = {"concepts.csv": [["concept"], *([name] for name in self.concepts)], **self.tables}
        for name, rows in tables.items():
            write_csv(folder / name, rows)
        record = {"source": self.source, "labelled_by": self.labelled_by, "files": list(tables)}
        write_json(folder / "bank.json", {"format_version": FORMAT_VERSION, **record})
        return [folder / name for name in tables]


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """For spreadsheets: marked as UTF-8, and with no text that one would run as a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and FORMULA_START.match(cell) else cell
            for cell in row
        ]
        for row in rows
    )
    with atomic_write(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", errors="replace"))


def distinct(
    candidates: Sequence[str], classes: Sequence[str], embed: Callable[[Sequence[str]], np.ndarray]
) -> list[str]:
    """Drops each candidate that is too like a class name, or like one kept before it."""
    candidates = list(dict.fromkeys(candidates))
    if not candidates:
        raise ValueError("No concept was found for any of these classes; check their names.")
    vectors = embed([*classes, *candidates])
    kept = np.arange(len(vectors)) < len(classes)
    for row in range(len(classes), len(vectors)):
        kept[row] = not np.any((vectors[:row] @ vectors[row] > MAX_SIMILARITY) & kept[:row])
    return [name for name, keep in zip(candidates, kept[len(classes) :], strict=True) if keep]
