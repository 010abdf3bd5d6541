"""Turns photos, in every form that people hold them in, into one stream of items."""

import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.assumptions import assume
from bridge.photos.arrays import Scale, as_array, find_scale, scaled
from bridge.photos.charts import patterns
from bridge.photos.decoding import UnreadableImageError, open_photo
from bridge.photos.labels import LABEL_KEYS, Label, class_names, label_column, read_label
from bridge.photos.listing import find_photos
from bridge.photos.preprocessing import Preprocessing
from bridge.progress import logger
from coe_jax.files import absolute

# A path, a PIL image, an array or a tensor; a list, Dataset or DataLoader of those, with or
# without labels; or a Hugging Face dataset.
Images = Any

_PICTURE_KEYS: tuple[str, ...] = (
    "image",
    "img",
    "pixel_values",
    "images",
    "path",
    "file",
    "jpg",
    "png",
    "x",
)
_PICTURE_KEYS += ("file_name", "filename", "filepath", "file_path", "image_path", "img_path")
TRIAL_PHOTOS = 5
_DECIDING = 256  # items whose arrays decide the scale of all


class Item(NamedTuple):
    """One photo, with its name, label and split where they are known."""

    picture: Any  # a Path, a PIL image or an array
    name: str | None = None
    label: Label = Label()
    split: str | None = None


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _picture(value: Any) -> Any:
    """Converts one photo, in any accepted form, to a path, a PIL image or a NumPy array."""
    if isinstance(value, Mapping):  # a Hugging Face image that is not decoded
        return Image.open(io.BytesIO(value["bytes"])) if value.get("bytes") else Path(value["path"])
    if isinstance(value, str | os.PathLike):
        return Path(absolute(value))
    return value if isinstance(value, Image.Image) else as_array(value)


def _is_picture(value: Any) -> bool:
    """Says whether a value is a single photo, rather than a batch or a photo with its label."""
    undecoded = isinstance(value, Mapping) and set(value) == {"bytes", "path"}
    single = isinstance(value, str | os.PathLike | Image.Image) or undecoded
    return single or (_is_array(value) and len(value.shape) in (2, 3))


def picture_and_label(entry: Any, column: str | None = None) -> tuple[Any, Any]:
    """Splits a data set's entry into its photo and its label, which may be `None`.

    For a batch, it returns the photos and their labels. `column` is the label's key in a mapping,
    if that is known.
    """
    if isinstance(entry, Mapping) and not _is_picture(entry):
        pictures = next((entry[key] for key in _PICTURE_KEYS if key in entry), entry)
        return pictures, next((entry[key] for key in (column, *LABEL_KEYS) if key in entry), None)
    if isinstance(entry, tuple | list) and entry:
        return entry[0], entry[1] if len(entry) > 1 else None
    return entry, None


def _from_entry(entry: Any, column: str | None = None, in_loader: bool = False) -> Iterator[Item]:
    """Yields the items in one example of a dataset, or in one batch of a loader."""
    pictures, labels = picture_and_label(entry, column)
    if _is_picture(pictures) and not in_loader:
        yield Item(_picture(pictures), None, read_label(labels))
    elif isinstance(pictures, list | tuple) or (_is_array(pictures) and len(pictures.shape) > 2):
        if isinstance(labels, list) and in_loader and labels and _is_array(labels[0]):
            labels = list(zip(*labels, strict=True))  # torch collates lists entry by entry
        is_listed = isinstance(labels, list | tuple) or (_is_array(labels) and labels.shape)
        if not is_listed or len(labels) != len(pictures):
            labels = [labels] * len(pictures)
        for pair in zip(pictures, labels, strict=True):
            yield from _from_entry(pair)
    else:
        raise ValueError(
            "An image must be a path, a PIL image, an array or a tensor, alone, with its label, or "
            f"under one of the keys {', '.join(_PICTURE_KEYS)}; not {type(pictures).__name__}."
        )


def _check_loader(loader: Any) -> None:
    """Notes an assumption if a loader drops its last batch, or draws with replacement."""
    sampler = getattr(loader, "sampler", None)
    if getattr(loader, "drop_last", False) and len(sampler or ()) % loader.batch_size:
        assume("The loader drops its last batch, whose photos are left out. Give its dataset.")
    if getattr(sampler, "replacement", False):
        assume("The loader draws with replacement, so it leaves photos out. Give its dataset.")


def _from_dataset(dataset: Any) -> Iterator[Item]:
    """Yields the items of a list, a dataset or a loader, with their labels named by its classes."""
    names, column = class_names(dataset), label_column(dataset)
    is_loader = getattr(dataset, "batch_sampler", None) is not None
    _check_loader(dataset)
    entries = dataset
    if not isinstance(dataset, Iterable):
        entries = (dataset[row] for row in range(len(dataset)))
    for position, entry in enumerate(entries):
        if position == 0 and isinstance(entry, Mapping) and not _is_picture(entry):
            others = [str(key) for key in entry if key not in _PICTURE_KEYS]
            if others and not {column, *LABEL_KEYS} & set(entry):
                assume(f"No labels are read: none of {', '.join(others)} is called 'label'.")
        for item in _from_entry(entry, column, is_loader):
            yield item._replace(label=item.label.named_by(names))


def is_data_frame(value: Any) -> bool:
    """Says whether a value is a table of pandas', which would iterate over its columns' names."""
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def _from_data_frame(frame: Any) -> Iterator[Item]:
    """Yields an item for each row of a DataFrame, whose columns are named as a mapping's keys."""
    rows = [{str(k).lower(): value for k, value in row.items()} for row in frame.to_dict("records")]
    for row, item in zip(rows, _from_dataset(rows), strict=True):
        yield item._replace(split=row["split"] if isinstance(row.get("split"), str) else None)


def is_splits(images: Images) -> bool:
    """Says whether `images` maps the names of splits, such as "train", to their photos."""
    return isinstance(images, Mapping) and not set(images) & set(_PICTURE_KEYS)


def items(images: Images) -> Iterator[Item]:
    """Yields an `Item` for each photo in a folder, an array, a data set or a mapping of splits.

    Nothing is held: a dataset is read as the items are taken.
    """
    if isinstance(images, str | os.PathLike):
        yield from (Item(path, name) for name, path in find_photos(images).items())
    elif is_splits(images):
        for split, part in images.items():
            yield from (item._replace(split=str(split)) for item in items(part))
    elif is_data_frame(images):
        yield from _from_data_frame(images)
    elif hasattr(images, "to_list"):  # one of its columns
        yield from _from_dataset(images.to_list())
    elif _is_array(images) or isinstance(images, Mapping | Image.Image):
        yield from _from_entry(images)
    elif isinstance(images, Iterable) or hasattr(images, "__len__"):
        yield from _from_dataset(images)
    else:
        raise ValueError(f"Images cannot be read from {type(images).__name__}.")


def peeked(stream: Iterator[Item]) -> tuple[list[Item], Iterator[Item]]:
    """Returns the first few items, and all of them. Bad input shows before any model loads."""
    first = list(itertools.islice(stream, TRIAL_PHOTOS))
    if not first:
        raise ValueError("No images were given.")
    return first, itertools.chain(first, stream)


def trial_photos(sources: Iterable[Any]) -> list[Image.Image]:
    """Opens some items' pictures, to try a model on. Unreadable ones are reported elsewhere.

    What an array's values mean may depend on the model, so a pattern of its size stands for it.
    """
    photos = []
    for source in sources:
        if isinstance(source, np.ndarray):
            photos.append(patterns((source.shape[1], source.shape[0]))[0])
        else:
            with contextlib.suppress(UnreadableImageError):
                photos.append(open_photo(source))
    return photos


def on_one_scale(
    stream: Iterator[Item], preprocessing: Callable[[], Preprocessing]
) -> Iterator[Item]:
    """Yields the same items, with every array `scaled` on one scale that the first ones decide."""
    for item in stream:
        if not isinstance(item.picture, np.ndarray):
            yield item
            continue
        ahead = [item, *itertools.islice(stream, _DECIDING - 1)]
        arrays = [entry.picture for entry in ahead if isinstance(entry.picture, np.ndarray)]
        if (scale := find_scale(arrays, preprocessing)) is not Scale.BYTES:
            logger.info("The arrays are read as %s.", scale.value)
        for entry in itertools.chain(ahead, stream):
            is_array = isinstance(entry.picture, np.ndarray)
            yield entry._replace(picture=scaled(entry.picture, scale)) if is_array else entry
