"""Stores photos that are held in memory as files and a table, which later commands can find."""

import functools
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from bridge.assumptions import assume
from bridge.photos.datasets import with_files
from bridge.photos.decoding import MODEL_VIEW, UnreadableImageError, decode
from bridge.photos.depth import Deep
from bridge.photos.preprocessing import Preprocessing
from bridge.photos.sources import Images, Item, on_one_scale, peeked

from ..workdir.hashing import digest
from ..workdir.names import PHOTO_COLUMNS
from ..workdir.owner import Owner, is_our_picture
from .folders import check_label
from .tables import csv_bytes


def _stored(picture: Image.Image | Deep, owner: Owner) -> str:
    """Writes a picture into `photos/`, and returns its name, which is a digest of its pixels.

    A picture of more than 8 bits becomes a TIFF, and any other a PNG.
    """
    file = io.BytesIO()
    if isinstance(picture, Deep):
        import tifffile

        name, is_colour = f"{digest(picture.values)[:16]}.tif", picture.values.ndim == 3
        tifffile.imwrite(file, picture.values, photometric="rgb" if is_colour else "minisblack")
        owner.write(f"photos/{name}", file.getvalue())
        return name
    marks = PngImagePlugin.PngInfo()
    if MODEL_VIEW in picture.info:
        marks.add_text(MODEL_VIEW, "1")
    name = f"{digest(np.asarray(picture), list(picture.info))[:16]}.png"
    if not owner.wrote(f"photos/{name}"):
        picture.save(file, "PNG", compress_level=1, pnginfo=marks)
        owner.write(f"photos/{name}", file.getvalue())
    return name


def _rows(
    items: Iterator[Item], owner: Owner, preprocessing: Callable[[], Preprocessing]
) -> Iterator[list[Any]]:
    """Yields a row of the table for each readable image, and stores those that have no file."""
    for position, item in enumerate(on_one_scale(items, preprocessing)):
        path, name, label = item.picture, item.name or str(position), item.label
        check_label(label, name)
        if isinstance(picture := item.picture, np.ndarray):
            picture = preprocessing().picture_of(picture)
        if not isinstance(picture, Path):
            try:
                path = _stored(decode(picture), owner)
            except UnreadableImageError as error:
                assume(f"Image {position} cannot be read, and is left out.", error)
                continue
        number: Any = label.number if label.flags is None else " ".join(map(str, label.flags))
        number = number if label.value is None else label.value
        yield [str(path), name, label.name, number, item.split]


def as_table(
    images: Images, owner: Owner, preprocessing: Callable[[list[Any]], Preprocessing]
) -> Path:
    """Writes a table of the images into the work folder, and returns its path.

    Images that have no file are stored beside it. `preprocessing` is called only to read arrays,
    with the first few pictures.
    """
    first, items = peeked(with_files(images, is_our_picture))
    of_these = functools.cache(lambda: preprocessing([item.picture for item in first]))
    if not (rows := list(_rows(items, owner, of_these))):
        raise ValueError("None of the images can be read.")
    return owner.write(f"photos/{digest(rows)[:16]}.csv", csv_bytes([PHOTO_COLUMNS, *rows]))
