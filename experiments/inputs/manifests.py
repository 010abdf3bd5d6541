"""Tables of photos' paths, with their labels and splits."""

import os
from collections.abc import Iterator
from pathlib import Path

from bridge.photos.sources import Item
from coe_jax.files import PathLike

from .tables import CLASS_COLUMNS, IMAGE_COLUMNS, find_table


def is_table(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (".csv", ".tsv")


def read_manifest(path: Path) -> Iterator[Item]:
    table = find_table(path, IMAGE_COLUMNS)
    if table is None or not table.rows:
        raise ValueError(
            f"{path} needs a column 'path' or 'image', and may have 'label' and 'split'."
        )
    kinds = IMAGE_COLUMNS, CLASS_COLUMNS, ("output", "class id", "label id", "target"), ("split",)
    columns = [table.column(names) for names in (*kinds, ("photo name",))]
    for row in table.rows:
        name, label, output, split, shown = ("" if i is None else row.cells[i] for i in columns)
        if not name:
            raise ValueError(f"{path}, line {row.line}: the photo's path is missing.")
        file = path.parent / os.path.expanduser(row.exact[columns[0] or 0].replace("\\", "/"))
        number = next((int(cell) for cell in (output, label) if cell.isdecimal()), None)
        named = label if output or not label.isdecimal() else ""
        yield Item(file, shown or name, named or None, number, split or None)
