"""Reads where each photo's subject is, from a table of boxes or a folder of masks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from bridge.photos.decoding import open_photo
from bridge.progress import spread
from coe_jax.files import PathLike

from .folders import Photo
from .photo_rows import listed_name, matched
from .tables import IMAGE_COLUMNS, TextTable, find_table, tidy

_CORNERS = [
    ("left", "x1", "xmin", "x min"),
    ("top", "y1", "ymin", "y min"),
    ("right", "x2", "xmax", "x max"),
    ("bottom", "y2", "ymax", "y max"),
]
_CORNER_AND_SIZE = [("x", "left"), ("y", "top"), ("width", "w"), ("height", "h")]
_CHECKED = 200  # photos whose size is compared with their boxes
_OVERSHOOT = 0.05  # of a side, by which a box may be drawn beyond the photo
_ODD_BOXES = 0.1  # the share of odd boxes above which their scale is taken to be wrong
_FEWEST_COMPARED = 8  # different boxes, below which their extent proves nothing
_UPPER_LEFT = 0.45  # of a side: boxes that all end before this were drawn on smaller copies
_FAR_SIDE = 0.8  # the same, where many of the boxes end on one line


class Boxes(NamedTuple):
    """The boxes around one photo's subject."""

    corners: list[np.ndarray]  # left, top, right and bottom
    as_shares: bool  # of the photo; if not, in its pixels

    def drawn(self, size: tuple[int, int]) -> Image.Image:
        """Draws the boxes as a mask of this size, white inside them."""
        mask = Image.new("L", size)
        for box in self.corners:
            ImageDraw.Draw(mask).rectangle(
                (box * (size * 2 if self.as_shares else 1)).tolist(), 255
            )
        return mask


class Mask(NamedTuple):
    """An image file that marks one photo's subject."""

    path: Path

    def drawn(self, size: tuple[int, int]) -> Image.Image:
        """Reads the mask at this size. Whatever is not black is the subject.

        A JPEG's black is only nearly black, so there the threshold is half the brightest level.
        """
        levels = np.asarray(open_photo(self.path)).max(axis=2)
        lossy = self.path.suffix.lower() in (".jpg", ".jpeg")
        inside = levels > (levels.max() // 2 if lossy else 0)
        return Image.fromarray(inside).resize(size).convert("L")


Outline = Boxes | Mask


def _corners(table: TextTable) -> np.ndarray:
    """Returns each row's left, top, right and bottom, as (rows, 4).

    The table may give a corner and a size instead.
    """
    for names in (_CORNERS, _CORNER_AND_SIZE):
        columns = [column for spellings in names if (column := table.column(spellings)) is not None]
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
    """Reads a table of boxes, by photo's name. They are shares if every number is below 2."""
    table = find_table(path, IMAGE_COLUMNS, min_columns=2)
    if table is None:
        raise ValueError(f"{path} needs a header with 'image', then left, top, right and bottom.")
    image, corners, boxes = table.column(IMAGE_COLUMNS) or 0, _corners(table), defaultdict(list)
    for row, box in zip(table.rows, corners, strict=True):
        if (box[2:] <= box[:2]).any():
            raise ValueError(f"{path}, line {row.line}: this box has no area.")
        boxes[listed_name(row.cells[image])].append(box)
    return {name: Boxes(of_photo, bool(corners.max() < 2)) for name, of_photo in boxes.items()}


def _read_masks(folder: Path) -> dict[str, Outline]:
    """Lists the masks in a folder, by their paths within it, without the suffix."""
    files = (p for p in folder.rglob("*") if p.suffix.lower() in Image.registered_extensions())
    return {
        tidy(path.relative_to(folder).with_suffix("").as_posix()): Mask(path)
        for path in sorted(files)
        if not path.name.startswith(".")
    }


def read_subjects(path: PathLike, photos: Sequence[Photo]) -> list[Outline | None]:
    """Returns each photo's boxes or mask, or `None` where it has neither.

    A mask has its photo's name, with any suffix.
    """
    outlines = _read_masks(Path(path)) if Path(path).is_dir() else _read_boxes(path)
    return [outlines[name] if name else None for name in matched(path, outlines, photos)]


def _fit_a_smaller_picture(ends: np.ndarray, shares: np.ndarray) -> bool:
    """Says whether boxes all lie in the upper left, or many stop at one line inside the photos.

    Args:
        ends: (boxes, 2): the right and bottom edges of different boxes, in pixels.
        shares: The same, as shares of their photos.
    """
    if len(ends) < _FEWEST_COMPARED:
        return False
    at_one_line = np.sum(ends == ends.max(axis=0), axis=0) > max(_ODD_BOXES * len(ends), 2)
    return bool(shares.max() < _UPPER_LEFT or (at_one_line.all() and shares.max() < _FAR_SIDE))


def check_scale(
    boxes: dict[str, Boxes], size_of: Callable[[str], tuple[int, int]], names: dict[str, str]
) -> None:
    """Refuses boxes that were drawn on larger or smaller copies of the photos.

    The subject would lie outside them, and a sound model would be accused of relying on that.

    Args:
        boxes: Each photo's boxes, by the photo's key.
        size_of: Gives a photo's width and height, from its key.
        names: Each photo's name for messages, by its key.
    """
    advice = "Give them in these photos' pixels, or as shares of each photo, from 0 to 1."
    off, count, in_pixels = [], 0, {}
    for key in spread(list(boxes), _CHECKED):
        corners, as_shares = boxes[key]
        size = size_of(key)
        for box in corners:
            shares = box if as_shares else box / (size * 2)
            count += 1
            where = f"{names[key]} is {size[0]} × {size[1]}, and has the box {box.tolist()}"
            if shares[:2].max() >= 1 or shares[2:].min() <= 0:
                raise ValueError(f"A subject's box lies off its photo: {where}. {advice}")
            if shares.min() < -_OVERSHOOT or shares.max() > 1 + _OVERSHOOT:
                off.append(where)
            if not as_shares:
                in_pixels[tuple(box)] = shares
    if len(off) > _ODD_BOXES * count:
        raise ValueError(
            f"{len(off)} of {count} subjects' boxes reach off their photos: {off[0]}. {advice}"
        )
    pixels = np.reshape(list(in_pixels), (-1, 4))
    shares = np.reshape(list(in_pixels.values()), (-1, 4))
    if _fit_a_smaller_picture(pixels[:, 2:], shares[:, 2:]):
        raise ValueError(
            f"No subject's box reaches beyond {shares.max():.0%} of its photo, so they seem to "
            f"have been drawn on smaller copies. {advice}"
        )
