"""Lists the photos below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from bridge.assumptions import assume
from bridge.photos.decoding import UNSUPPORTED
from bridge.photos.scientific import DICOM, scientific_format
from bridge.progress import logger
from coe_jax.files import PathLike, absolute

_SUFFIXES = """
.jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .jp2 .j2k .ppm .pgm .pbm .tga
.dcm .dicom
""".split()  # noqa: SIM905


def is_clutter(name: str) -> bool:
    """Says whether a file or folder is one that systems and archivers leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _is_photo(path: Path) -> bool:
    """Says whether a file is a photo: by its suffix, or without one by its DICOM header."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not suffix.strip(".0123456789"):  # scanners name their files by a number alone
        return os.access(path, os.R_OK) and path.is_file() and scientific_format(path) == DICOM
    return suffix in _SUFFIXES or suffix in UNSUPPORTED


def _entries(folder: Path) -> list[os.DirEntry]:
    """Lists a folder without its clutter. An unreadable folder is noted, and gives nothing."""
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not is_clutter(entry.name)]
    except OSError as error:
        assume(f"Cannot list the folder {folder.name}, so it is left out.", error)
        return []


def _walk(root: Path) -> Iterator[tuple[str, ...]]:
    """Yields the path of each photo below `root`, as its parts relative to `root`.

    It goes level by level, so that a folder to which links lead counts once, by its shortest name.
    """
    level, seen = [root], {root.resolve(), *root.resolve().parents}
    while level:
        entries = [entry for folder in level for entry in _entries(folder)]
        level = []
        for entry in sorted(entries, key=lambda entry: (entry.is_symlink(), entry.path)):
            path = Path(entry.path)
            if os.path.isdir(path) and path.resolve() not in seen:
                seen.add(path.resolve())
                level.append(path)
            elif os.path.isdir(path):
                logger.info("Skipping %s, which leads to a folder that is listed already.", path)
            elif _is_photo(path):
                yield path.relative_to(root).parts
            elif not os.path.exists(path):
                assume(f"{path.name} is a link that leads nowhere, and is left out.", path)


def first_photos(folder: Path) -> Iterator[Path]:
    """Yields the photos below a folder as they are found, for a caller that needs only a few."""
    return (folder.joinpath(*parts) for parts in _walk(folder))


def find_photos(path: PathLike) -> dict[str, Path]:
    """Returns every photo below `path` by its name within it, sorted. `path` may be one photo."""
    root = Path(absolute(path))
    if root.is_file():
        return {root.name: root}
    if not root.is_dir():
        raise FileNotFoundError(f"There is no image or folder at {path}.")
    photos = sorted(_walk(root))
    if not photos:
        raise ValueError(f"{path} holds no images (looked for {' '.join(_SUFFIXES)}).")
    return {"/".join(parts): root.joinpath(*parts) for parts in photos}
