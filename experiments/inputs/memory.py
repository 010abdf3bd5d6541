"""Photos that are held in memory become files and a table, which later commands can find."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from bridge.photos.decoding import MODEL_VIEW, UnreadableImageError, open_photo
from bridge.photos.sources import Images, Item, items, peeked
from bridge.progress import logger

from ..workdir.formats import write_bytes
from ..workdir.hashing import digest
from .tables import write_csv

FOLDER = "photos"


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


def _stored(picture: Image.Image, folder: Path) -> str:
    marks = PngImagePlugin.PngInfo()
    if MODEL_VIEW in picture.info:
        marks.add_text(MODEL_VIEW, "1")
    name = f"{digest(np.asarray(picture), list(picture.info))[:16]}.png"
    if not (folder / name).exists():
        file = io.BytesIO()
        picture.save(file, "PNG", compress_level=1, pnginfo=marks)
        write_bytes(folder / name, file.getvalue())
    return name


def _rows(
    found: Iterator[Item], folder: Path, restore: Callable[[np.ndarray], Image.Image]
) -> Iterator[list[Any]]:
    for position, item in enumerate(found):
        path = picture = item.picture
        if isinstance(picture, np.ndarray):
            picture = restore(picture)
        if not isinstance(picture, Path):
            try:
                path = _stored(open_photo(picture), folder)
            except UnreadableImageError as error:
                logger.warning("%s. Skipping image %d.", error, position)
                continue
        yield [str(path), item.name or str(position), item.label, item.output, item.split]


def as_table(images: Images, workdir: Path, restore: Callable[[np.ndarray], Image.Image]) -> Path:
    """`restore` turns a normalised array back into a picture."""
    files = _files_behind(images)
    if files is not None:
        logger.info("Reading the dataset's files, with the model's preprocessing.")
        files = [item._replace(name="/".join(item.picture.parts[-2:])) for item in files]
    found = peeked(iter(files) if files is not None else items(images))
    rows = list(_rows(found, workdir / FOLDER, restore))
    if not rows:
        raise ValueError("None of the images can be read.")
    path = workdir / FOLDER / f"{digest(rows)[:16]}.csv"
    write_csv(path, [["path", "photo name", "label", "output", "split"], *rows])
    return path
