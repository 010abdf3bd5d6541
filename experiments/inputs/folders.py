"""Folders of photos: flat, by class, or split into training and test photos."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from bridge.photos.listing import find_photos, is_clutter
from coe_jax.files import PathLike

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


class Photo(NamedTuple):
    path: Path
    name: str  # the path within the folder that was given
    folder: str | None  # the class folder, if it lies in one


def paths_of(photos: Iterable[Photo]) -> list[Path]:
    return [photo.path for photo in photos]


def _visible(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not is_clutter(entry.name)]


def class_folders(names: Sequence[str]) -> list[str | None]:
    """The class folder of each photo, from the photos' paths within their folder."""
    paths = [name.split("/") for name in names]
    # An unpacked archive wraps the class folders in one more folder.
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == paths[0][depth] for parts in paths):
        depth += 1
    return [parts[depth] if len(parts) > depth + 1 else None for parts in paths]


def list_photos(path: PathLike) -> list[Photo]:
    """Every photo below `path`, in name order; `path` may also be one photo."""
    found = find_photos(path)
    folders = class_folders(list(found))
    return [Photo(found[name], name, folder) for name, folder in zip(found, folders, strict=True)]


def list_splits(path: PathLike) -> tuple[list[Photo], list[Photo]]:
    """The training and test photos of a folder with `train` and `val` or `test` inside.

    Any other folder is all training photos.
    """
    root = Path(path).expanduser()
    subfolders = {e.name.lower(): e for e in _visible(root) if e.is_dir()} if root.is_dir() else {}
    train = next((subfolders[name] for name in _TRAIN if name in subfolders), None)
    tests = [subfolders[name] for name in _TEST if name in subfolders]
    # "train" is also a class of vehicle: without a test folder, it must stand alone.
    if train is None or (not tests and len(subfolders) > 1):
        return list_photos(path), []
    # Public test folders often come without labels, so one with class folders is preferred.
    tests.sort(key=lambda folder: not any(entry.is_dir() for entry in _visible(folder)))
    return list_photos(train), list_photos(tests[0]) if tests else []
