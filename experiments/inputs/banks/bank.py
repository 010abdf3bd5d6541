"""Holds a concept bank, writes its files, and drops concepts that are near-duplicates."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge.assumptions import assumptions

from ...workdir.owner import Owner
from ..tables import csv_bytes

FORMAT_VERSION = 1
SIMILARITY_MODEL = "sentence-transformers/all-mpnet-base-v2"
MAX_SIMILARITY = 0.85
_TABLES = ("validity.csv", "annotations.csv", "certainty.csv", "test.csv")

Rows = list[list[Any]]


@dataclasses.dataclass(frozen=True)
class Bank:
    """A list of concepts, with where it came from and the tables that go with it."""

    concepts: list[str]
    source: str
    labelled_by: str | None = None  # who or what the validity table comes from
    tables: Mapping[str, Rows] = dataclasses.field(default_factory=dict)  # by file name

    def write(self, workdir: Path, made_from: Mapping[str, Any] | None = None) -> list[Path]:
        """Writes the bank into `bank/`, and returns the CSV files, that of the concepts first."""
        owner = Owner(workdir)
        tables = {"concepts.csv": [["concept"], *([name] for name in self.concepts)], **self.tables}
        for name in _TABLES:  # an earlier bank's must not be taken for this one's
            if name not in tables:
                owner.remove(f"bank/{name}")
        files = [owner.write(f"bank/{name}", csv_bytes(rows)) for name, rows in tables.items()]
        record = {
            "format_version": FORMAT_VERSION,
            "source": self.source,
            "labelled_by": self.labelled_by,
            "files": list(tables),
            "made_from": {**(made_from or {}), "assumptions": assumptions()},
        }
        owner.write_json("bank/bank.json", record)
        return files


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
