"""Folders of photos: flat, by class, or split into training and test photos."""

import os
from pathlib import Path
from typing import NamedTuple

from coe_jax.files import PathLike

# HEIC is listed so that such photos are reported as unreadable rather than passed over.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .heic .heif".split()  # noqa: SIM905
)
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")


class Photo(NamedTuple):
    path: Path
    name: str  # the path within the folder that was given
    folder: str | None  # the class folder, if it lies in one


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _visible(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not _is_clutter(entry.name)]


def _is_photo(name: str) -> bool:
    return not _is_clutter(name) and os.path.splitext(name)[1].lower() in _SUFFIXES


def list_photos(path: PathLike) -> list[Photo]:
    """Every photo below `path`, in name order; `path` may also be one photo."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    if root.is_file():
        return [Photo(root, root.name, None)]
    if not root.is_dir():
        raise FileNotFoundError(f"There is no image or folder at {path}.")
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        subfolders[:] = [
            name
            for name in subfolders
            if not _is_clutter(name) and not here.resolve().is_relative_to((here / name).resolve())
        ]
        parts = here.relative_to(root).parts
        found += [(*parts, name) for name in files if _is_photo(name)]
    if not found:
        raise ValueError(f"{path} holds no images (looked for {' '.join(sorted(_SUFFIXES))}).")
    # An unpacked archive wraps the class folders in one more folder.
    depth = 0
    while all(len(parts) > depth + 2 and parts[depth] == found[0][depth] for parts in found):
        depth += 1
    return [
        Photo(root.joinpath(*parts), "/".join(parts), parts[depth] if parts[depth + 1 :] else None)
        for parts in sorted(found)
    ]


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
