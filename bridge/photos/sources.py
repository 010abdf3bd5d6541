"""Photos in every form that people hold them in, as one stream of items."""

import io
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from bridge.photos.decoding import stretched
from bridge.photos.listing import find_photos
from coe_jax.files import absolute

# A path, a PIL image, an array or a tensor; a list, Dataset or DataLoader of those, with or
# without labels; or a Hugging Face dataset.
Images = Any

_PICTURE_KEYS = ("image", "img", "pixel_values", "images", "path", "file")
_LABEL_KEYS = ("label", "labels", "fine_label", "target", "class")
_LARGEST_NORMALISED = 16


class Item(NamedTuple):
    picture: Any  # a Path, a PIL image, or a (channels, height, width) array that is normalised
    name: str | None = None
    label: str | None = None
    output: int | None = None  # the label's number
    split: str | None = None


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def _picture(value: Any) -> Any:
    """Floats from 0 to 1 or to 255 are pixels. Any others have been normalised."""
    if isinstance(value, Mapping):  # a Hugging Face image that is not decoded
        return Image.open(io.BytesIO(value["bytes"])) if value.get("bytes") else Path(value["path"])
    if isinstance(value, str | os.PathLike):
        return Path(absolute(value))
    if isinstance(value, Image.Image):
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    pixels = np.atleast_3d(np.asarray(value))
    if pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.shape[2] not in (1, 3, 4):
        raise ValueError(
            f"An array of shape {tuple(value.shape)} is no image of 1, 3 or 4 channels."
        )
    low, high, floats = pixels.min(), pixels.max(), pixels.dtype.kind in "fb"
    if floats and (low < -0.01 or 1.01 < high < _LARGEST_NORMALISED):
        return np.moveaxis(pixels, 2, 0).astype(np.float32)
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if not 0 <= max(low, 0) <= high <= 255 or (low < 0 and not floats):
        return stretched(pixels)
    scale = 255.0 if floats and high <= 1.01 else 1.0
    return Image.fromarray((pixels * scale).round().clip(0, 255).astype(np.uint8))


def _is_picture(value: Any) -> bool:
    undecoded = isinstance(value, Mapping) and set(value) == {"bytes", "path"}
    single = isinstance(value, str | os.PathLike | Image.Image) or undecoded
    return single or (_is_array(value) and len(value.shape) in (2, 3))


def _labelled(picture: Any, label: Any, names: Any) -> Item:
    label = label.item() if _is_array(label) and np.prod(tuple(label.shape)) == 1 else label
    if isinstance(label, numbers.Integral) and int(label) >= 0:
        return Item(picture, None, str(names[label]) if names else None, int(label))
    return Item(picture, None, label if isinstance(label, str) else None)


def _from_entry(entry: Any, names: Any, in_loader: bool) -> Iterator[Item]:
    """One example of a dataset, or one batch of a loader."""
    pictures, labels = entry, None
    if isinstance(entry, Mapping) and not _is_picture(entry):
        pictures = next((entry[key] for key in _PICTURE_KEYS if key in entry), entry)
        labels = next((entry[key] for key in _LABEL_KEYS if key in entry), None)
    elif isinstance(entry, tuple | list) and entry:
        pictures, labels = entry[0], entry[1] if len(entry) > 1 else None
    if _is_picture(pictures) and not in_loader:
        yield _labelled(_picture(pictures), labels, names)
    elif isinstance(pictures, list | tuple) or (_is_array(pictures) and len(pictures.shape) > 2):
        for picture, label in zip(
            pictures, itertools.repeat(None) if labels is None else labels, strict=False
        ):
            yield from _from_entry((picture, label), names, False)
    else:
        raise ValueError(
            "An image must be a path, a PIL image, an array or a tensor, alone, with its label, or "
            f"under one of the keys {', '.join(_PICTURE_KEYS)}; not {type(pictures).__name__}."
        )


def _class_names(dataset: Any) -> Any:
    features = getattr(dataset, "features", None) or {}
    names = [getattr(features[key], "names", None) for key in _LABEL_KEYS if key in features]
    inner = getattr(dataset, "dataset", None)
    own = next(iter(names), getattr(dataset, "classes", None))
    return list(own) if own is not None else inner and _class_names(inner)


def items(images: Images) -> Iterator[Item]:
    """Nothing is held: a dataset is read as the items are taken."""
    if isinstance(images, str | os.PathLike):
        yield from (Item(path, name) for name, path in find_photos(images).items())
    elif isinstance(images, Mapping) and not set(images) & set(_PICTURE_KEYS):
        for split, part in images.items():
            yield from (item._replace(split=str(split)) for item in items(part))
    elif _is_array(images) or isinstance(images, Mapping | Image.Image):
        yield from _from_entry(images, None, False)
    elif isinstance(images, Iterable) or hasattr(images, "__len__"):
        names, batched = _class_names(images), getattr(images, "batch_sampler", None) is not None
        entries = images
        if not isinstance(images, Iterable):
            entries = (images[row] for row in range(len(images)))
        for entry in entries:
            yield from _from_entry(entry, names, batched)
    else:
        raise ValueError(f"Images cannot be read from {type(images).__name__}.")


def peeked(stream: Iterator[Item]) -> Iterator[Item]:
    """The same items. Taking the first now reports bad input before any model loads."""
    first = next(stream, None)
    if first is None:
        raise ValueError("No images were given.")
    return itertools.chain([first], stream)
