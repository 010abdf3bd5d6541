"""Where each photo's subject is: a table of boxes, or a folder of masks."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from bridge.photos.decoding import open_photo
from coe_jax.files import PathLike

from .folders import Photo
from .photo_rows import listed_name, matched
from .tables import IMAGE_COLUMNS, Table, find_table, tidy

_CORNERS = [
    ("left", "x1", "xmin", "x min"),
    ("top", "y1", "ymin", "y min"),
    ("right", "x2", "xmax", "x max"),
    ("bottom", "y2", "ymax", "y max"),
]
_CORNER_AND_SIZE = [("x", "left"), ("y", "top"), ("width", "w"), ("height", "h")]


class Boxes(NamedTuple):
    corners: list[np.ndarray]  # left, top, right and bottom
    as_shares: bool  # of the photo; if not, in its pixels

    def drawn(self, size: tuple[int, int]) -> Image.Image:
        mask = Image.new("L", size)
        for box in self.corners:
            ImageDraw.Draw(mask).rectangle(
                (box * (size * 2 if self.as_shares else 1)).tolist(), 255
            )
        return mask


class Mask(NamedTuple):
    path: Path

    def drawn(self, size: tuple[int, int]) -> Image.Image:
        """Whatever is not black is the subject. A JPEG's black is only nearly so."""
        levels = np.asarray(open_photo(self.path)).max(axis=2)
        lossy = self.path.suffix.lower() in (".jpg", ".jpeg")
        inside = levels > (levels.max() // 2 if lossy else 0)
        return Image.fromarray(inside).resize(size).convert("L")


Outline = Boxes | Mask


def _corners(table: Table) -> np.ndarray:
    """(rows, 4)."""
    for names in (_CORNERS, _CORNER_AND_SIZE):
        columns = [column for own in names if (column := table.column(own)) is not None]
        if len(columns) == len(names):
            values = np.array([[table.number(row, c) for c in columns] for row in table.rows])
            values = values.reshape(-1, 4)
            if names is _CORNER_AND_SIZE:
                values[:, 2:] += values[:, :2]
            return values
    raise ValueError(
        f"{table.path} needs the columns left, top, right and bottom, or x, y, width and height."
    )


def _read_boxes(path: PathLike) -> dict[str, Outline]:
    table = find_table(path, IMAGE_COLUMNS, min_columns=2)
    if table is None:
        raise ValueError(f"{path} needs a header with 'image', then left, top, right and bottom.")
    image, corners, boxes = table.column(IMAGE_COLUMNS) or 0, _corners(table), defaultdict(list)
    for row, box in zip(table.rows, corners, strict=True):
        if (box[2:] <= box[:2]).any():
            raise ValueError(f"{path}, line {row.line}: this box has no area.")
        boxes[listed_name(row.cells[image])].append(box)
    return {name: Boxes(own, bool(corners.max() < 2)) for name, own in boxes.items()}


def _read_masks(folder: Path) -> dict[str, Outline]:
    files = (p for p in folder.rglob("*") if p.suffix.lower() in Image.registered_extensions())
    return {
        tidy(path.relative_to(folder).with_suffix("").as_posix()): Mask(path)
        for path in sorted(files)
        if not path.name.startswith(".")
    }


def read_subjects(path: PathLike, photos: Sequence[Photo]) -> list[Outline | None]:
    """For each photo. A mask has its photo's name, with any suffix."""
    outlines = _read_masks(Path(path)) if Path(path).is_dir() else _read_boxes(path)
    return [outlines[name] if name else None for name in matched(path, outlines, photos)]
