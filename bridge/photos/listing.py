"""The photos below a folder."""

import os
from pathlib import Path

from coe_jax.files import PathLike, absolute

# HEIC is listed so that such photos are reported as unreadable rather than passed over.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .heic .heif".split()  # noqa: SIM905
)


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that systems and archivers leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _is_photo(name: str) -> bool:
    return not is_clutter(name) and os.path.splitext(name)[1].lower() in _SUFFIXES


def _leads_back(folder: Path, name: str) -> bool:
    return folder.resolve().is_relative_to((folder / name).resolve())


def find_photos(path: PathLike) -> dict[str, Path]:
    """Every photo below `path` by its name within it, in order. `path` may be one photo."""
    root = Path(absolute(path))
    if root.is_file():
        return {root.name: root}
    if not root.is_dir():
        raise FileNotFoundError(f"There is no image or folder at {path}.")
    found = []
    for folder, subfolders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        subfolders[:] = [n for n in subfolders if not is_clutter(n) and not _leads_back(here, n)]
        parts = here.relative_to(root).parts
        found += [(*parts, name) for name in files if _is_photo(name)]
    if not found:
        raise ValueError(f"{path} holds no images (looked for {' '.join(sorted(_SUFFIXES))}).")
    return {"/".join(parts): root.joinpath(*parts) for parts in sorted(found)}
