"""A concept bank and its files."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...workdir.formats import write_json
from ..tables import write_csv

FORMAT_VERSION = 1
SIMILARITY_MODEL = "sentence-transformers/all-mpnet-base-v2"
MAX_SIMILARITY = 0.85
_TABLES = ("validity.csv", "annotations.csv", "certainty.csv", "test.csv")

Rows = list[list[Any]]


@dataclasses.dataclass(frozen=True)
class Bank:
    concepts: list[str]
    source: str
    labelled_by: str | None = None  # who or what the validity table comes from
    tables: Mapping[str, Rows] = dataclasses.field(default_factory=dict)  # by file name

    def write(self, folder: Path, made_from: Mapping[str, Any] | None = None) -> list[Path]:
        """Returns the files written, the bank first."""
        tables = {"concepts.csv": [["concept"], *([name] for name in self.concepts)], **self.tables}
        _move_earlier_tables(folder, keep=tables)
        for name, rows in tables.items():
            write_csv(folder / name, rows)
        record: dict[str, Any] = {
            "source": self.source,
            "labelled_by": self.labelled_by,
            "files": list(tables),
        }
        record |= {"made_from": dict(made_from or {})}
        write_json(folder / "bank.json", {"format_version": FORMAT_VERSION, **record})
        return [folder / name for name in tables]


def _move_earlier_tables(folder: Path, keep: Collection[str]) -> None:
    """An earlier bank's tables must not be taken for this one's."""
    for name in _TABLES:
        if name not in keep and (folder / name).exists():
            (folder / "earlier").mkdir(exist_ok=True)
            (folder / name).replace(folder / "earlier" / name)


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
