"""Identifies files by their content, without reading an unchanged file twice."""

import contextlib
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bridge.photos.decoding import UnreadableImageError, range_of
from bridge.photos.depth import Range
from bridge.photos.scientific import was_misread
from bridge.progress import batched, progress
from coe_jax.files import ReadOnlyError

from .cache import ArrayStore, Cache
from .hashing import digest

_KEY_BYTES = 16
_FILES_AT_ONCE, _DECODED_AT_ONCE = 2048, 4


def _stamp(path: Path) -> str:
    """Digests a file's path, size and times, which change whenever its content may have."""
    try:
        status = path.stat()
    except OSError:
        return digest(str(path))
    # The change time moves even when a copy or an editor restores the modification time.
    return digest(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _content(path: Path) -> bytes | None:
    """Hashes a file's bytes, or returns `None` if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:_KEY_BYTES]
    except OSError:
        return None


def file_keys(cache: Cache, paths: Sequence[Path]) -> list[str]:
    """Returns one key for each file, which is equal for files with equal bytes.

    A file that cannot be opened gets a key of its own. Whoever needs its content reports why.
    """
    store = cache.arrays("files")
    stamps = [_stamp(path) for path in paths]
    by_stamp = dict(zip(stamps, paths, strict=True))
    new = store.missing(stamps)
    known = [stamp for stamp in by_stamp if stamp in store]
    contents = dict(zip(known, map(bytes, store.read(known, "content")), strict=True))
    with ThreadPoolExecutor() as pool, progress("Reading", len(new)) as bar:
        for batch in batched(new, _FILES_AT_ONCE):
            hashes = zip(batch, pool.map(_content, [by_stamp[s] for s in batch]), strict=True)
            read = {stamp: content for stamp, content in hashes if content is not None}
            _remember(store, read)
            contents |= read
            bar.update(len(batch))
    return [contents[stamp].hex() if stamp in contents else stamp for stamp in stamps]


def _remember(store: ArrayStore, contents: dict[str, bytes]) -> None:
    """Caches the content hashes of files under their stamps, unless the folder is read-only."""
    rows = np.frombuffer(b"".join(contents.values()), np.uint8).reshape(-1, _KEY_BYTES)
    if contents:
        with contextlib.suppress(ReadOnlyError):  # then the files are just read again next time
            store.add(list(contents), {"content": rows})


class Header(NamedTuple):
    """What is known of a readable photo before a model sees it."""

    values: Range | None  # if it has more than 8 bits
    was_misread: bool  # by an earlier release, whose results for it must not be used


def _header_row(path: Path) -> list[float] | None:
    """Reads a photo's `Header` as numbers, with NaNs for 8 bits; `None` if it is unreadable."""
    try:
        values = range_of(path)
        return [*(values or [np.nan] * 3), was_misread(path, values is not None)]
    except UnreadableImageError:
        return None


def photo_headers(cache: Cache, keys: Sequence[str], paths: Sequence[Path]) -> dict[str, Header]:
    """Returns each photo's header, by its key from `file_keys`, and caches it.

    One that cannot be read is left out.
    """
    store, path_of = cache.arrays("headers"), dict(zip(keys, paths, strict=True))
    new = store.missing(keys)
    known = [key for key in path_of if key in store]
    rows = dict(zip(known, store.read(known, "rows").tolist(), strict=True))
    with ThreadPoolExecutor(_DECODED_AT_ONCE) as pool:
        headers = zip(new, pool.map(_header_row, [path_of[key] for key in new]), strict=True)
        read = {key: row for key, row in headers if row}
    if read:
        with contextlib.suppress(ReadOnlyError):
            store.add(list(read), {"rows": np.array(list(read.values()), float)})
    return {
        key: Header(None if np.isnan(row[0]) else Range(*row[:3]), bool(row[3]))
        for key, row in (rows | read).items()
    }


def path_key(cache: Cache, path: str) -> list[str]:
    """Returns the keys of a local file, or of the files in a local folder; none for a hub name."""
    location = Path(path).expanduser().absolute()
    files = sorted(location.iterdir()) if path and location.is_dir() else [location]
    return file_keys(cache, [file for file in files if file.is_file()])
