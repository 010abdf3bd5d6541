"""Finds the labels of a folder's photos in a table that lies beside them, such as metadata.csv."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from bridge.assumptions import assume
from bridge.photos.listing import is_clutter
from bridge.photos.sources import Item

from ..workdir.names import SETTINGS_FILE
from .manifests import has_labels, is_table, read_manifest


def _is_metadata(table: Path) -> bool:
    """Says whether a table has the name by which Hugging Face's imagefolder knows its labels."""
    return table.stem == "metadata"


def _tables_in(folder: Path) -> list[Path]:
    """Lists a folder's tables of photos and labels. A metadata file is taken before any other."""
    if (folder / SETTINGS_FILE).exists():  # a work folder's tables are results
        return [
            table for table in folder.glob("metadata.*") if is_table(table) and has_labels(table)
        ]
    tables = [p for p in sorted(folder.iterdir()) if is_table(p) and not is_clutter(p.name)]
    if metadata := [table for table in tables if _is_metadata(table) and has_labels(table)]:
        return metadata
    labelling = []
    for table in tables:
        with contextlib.suppress(ValueError):  # it may be about anything
            labelling += [table] if has_labels(table) else []
    return labelling


def _are_the_same_classes(rows: Mapping[Path, Item], folders: Mapping[Path, str | None]) -> bool:
    """Says whether a table's labels only call the class folders by other names."""
    pairs = {(folders[path], item.label) for path, item in rows.items()}
    return len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})


def with_labels_beside(root: Path, folders: Mapping[Path, str | None]) -> dict[Path, Item]:
    """Returns each photo's row in the tables of its folders, or nothing if none is to be used.

    `folders` has each photo's class folder. Class folders give way only to a metadata file. It
    raises if two tables give a photo different labels.
    """
    has_class_folders = len(set(folders.values())) > 1
    parents = {path.parent for path in folders}
    places = {place for parent in parents for place in (parent, *parent.parents)}
    tables = [
        t for place in sorted(places) if place.is_relative_to(root) for t in _tables_in(place)
    ]
    rows: dict[Path, Item] = {}
    sources: dict[Path, Path] = {}
    for table in (table for table in tables if _is_metadata(table) or not has_class_folders):
        for item in read_manifest(table):
            path = Path(os.path.normpath(item.picture))
            if path in folders and rows.setdefault(path, item).label != item.label:
                raise ValueError(
                    f"{sources[path]} and {table} give {path.name} different labels. Give the "
                    "table that has the true ones as the images."
                )
            sources.setdefault(path, table)
    if not rows or (has_class_folders and _are_the_same_classes(rows, folders)):
        return {}
    names = ", ".join(sorted({sources[path].name for path in rows}))
    assume(f"The labels of {len(rows)} of {len(folders)} photos are read from {names}.")
    return rows
