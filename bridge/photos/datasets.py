"""Finds the files behind torchvision's image folders, to read them without their augmentations."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bridge.photos.labels import class_names, is_torch_wrapper, read_label
from bridge.photos.sources import Images, Item, is_splits, items, picture_and_label
from bridge.progress import logger


def _is_torchvisions(function: Any) -> bool:
    """Says whether a function is defined in torchvision, rather than by the user."""
    return getattr(function, "__module__", "").startswith("torchvision.")


def _of_image_folder(dataset: Any) -> list[Item] | None:
    """Lists an image folder's files, with the labels that the data set returns for them.

    It returns `None` if the data set has a loader of its own. If any label has no name, all are
    left as numbers.
    """
    if hasattr(dataset, "loader") and not _is_torchvisions(dataset.loader):
        return None  # only the user's loader knows how to read these files
    names, files = class_names(dataset), []
    transform = getattr(dataset, "target_transform", None) or (lambda target: target)
    is_plain = _is_torchvisions(type(dataset).__getitem__)
    for row, (path, target) in enumerate(dataset.samples):
        label = read_label(transform(target) if is_plain else picture_and_label(dataset[row])[1])
        is_renumbered = not is_plain and label.number != read_label(transform(target)).number
        file = Path(path).absolute()
        name = "/".join(file.parts[-2:])
        files.append(Item(file, name, label if is_renumbered else label.named_by(names)))
    if any(item.label.name is None for item in files):
        return [item._replace(label=item.label._replace(name=None)) for item in files]
    return files


def _files_behind(dataset: Any) -> list[Item] | None:
    """Lists the files of an image folder, also within subsets, loaders and concatenations.

    It returns `None` for any other data set.
    """
    if hasattr(dataset, "samples") and hasattr(dataset, "classes"):
        return _of_image_folder(dataset)
    if hasattr(dataset, "cumulative_sizes"):  # a ConcatDataset
        parts = [*map(_files_behind, dataset.datasets)]
        return None if None in parts else [*itertools.chain(*filter(None, parts))]
    if not is_torch_wrapper(dataset) or (files := _files_behind(dataset.dataset)) is None:
        return None
    rows = getattr(dataset, "indices", getattr(getattr(dataset, "sampler", None), "indices", None))
    return files if rows is None else [files[int(row)] for row in rows]


def with_files(images: Images, is_no_input: Callable[[Path], bool]) -> Iterator[Item]:
    """Yields items as `items` does, but as files wherever a data set is an image folder.

    Of those files, the ones for which `is_no_input` is true are left out.
    """
    if is_splits(images):
        for split, part in images.items():
            yield from (item._replace(split=str(split)) for item in with_files(part, is_no_input))
    elif (files := _files_behind(images)) is None:
        yield from items(images)
    else:
        logger.info("Reading the dataset's files, with the model's preprocessing.")
        yield from (item for item in files if not is_no_input(item.picture))
