"""Photos that are held in memory become files and a table, which later commands can find."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from bridge.assumptions import assume
from bridge.photos.decoding import MODEL_VIEW, UnreadableImageError, open_photo
from bridge.photos.sources import Images, Item, items, peeked
from bridge.progress import logger

from ..workdir.hashing import digest
from ..workdir.names import PHOTO_COLUMNS
from ..workdir.owner import Owner, is_our_picture
from .tables import csv_bytes


def _files_behind(images: Any) -> list[Item] | None:
    """Those of an ImageFolder, or of a subset or loader of one, which need no copies."""
    if hasattr(images, "samples") and hasattr(images, "classes"):
        return [Item(Path(p).absolute(), None, images.classes[i], i) for p, i in images.samples]
    files = _files_behind(images.dataset) if hasattr(images, "dataset") else None
    sampler = getattr(images, "sampler", None)
    rows = getattr(images, "indices", getattr(sampler, "indices", None))
    if files is None or not type(images).__module__.startswith("torch"):
        return None
    return files if rows is None else [files[int(row)] for row in rows]


def _stored(picture: Image.Image, owner: Owner) -> str:
    marks = PngImagePlugin.PngInfo()
    if MODEL_VIEW in picture.info:
        marks.add_text(MODEL_VIEW, "1")
    name = f"{digest(np.asarray(picture), list(picture.info))[:16]}.png"
    if not owner.wrote(f"photos/{name}"):
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1, pnginfo=marks)
        owner.write(f"photos/{name}", file.getvalue())
    return name


def _rows(
    found: Iterator[Item], owner: Owner, restore: Callable[[np.ndarray], Image.Image]
) -> Iterator[list[Any]]:
    for position, item in enumerate(found):
        path = picture = item.picture
        if isinstance(picture, np.ndarray):
            picture = restore(picture)
        if not isinstance(picture, Path):
            try:
                path = _stored(open_photo(picture), owner)
            except UnreadableImageError as error:
                assume(f"Image {position} cannot be read, and is left out.", error)
                continue
        yield [str(path), item.name or str(position), item.label, item.output, item.split]


def as_table(images: Images, owner: Owner, restore: Callable[[np.ndarray], Image.Image]) -> Path:
    """`restore` turns a normalised array back into a picture."""
    files = _files_behind(images)
    if files is not None:
        logger.info("Reading the dataset's files, with the model's preprocessing.")
        files = [item._replace(name="/".join(item.picture.parts[-2:])) for item in files]
        files = [item for item in files if not is_our_picture(item.picture)]
    found = peeked(iter(files) if files is not None else items(images))
    rows = list(_rows(found, owner, restore))
    if not rows:
        raise ValueError("None of the images can be read.")
    return owner.write(f"photos/{digest(rows)[:16]}.csv", csv_bytes([PHOTO_COLUMNS, *rows]))
