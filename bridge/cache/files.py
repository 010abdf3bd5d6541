"""Keys for files by their content, without reading unchanged files twice."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bridge.cache.store import Cache, digest
from bridge.progress import batched, progress

# The key of a file that cannot be opened. Whoever needs its content reports the cause.
_UNOPENED = bytes(16)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return digest(str(path))
    # The change time moves even when a copy or an editor restores the modification time.
    return digest(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    except OSError:
        return _UNOPENED


def file_keys(cache: Cache, paths: Sequence[Path]) -> list[str]:
    """One key per file, equal for equal bytes."""
    if not paths:
        return []
    store = cache.arrays("files")
    stamps = [_stamp(path) for path in paths]
    by_stamp = dict(zip(stamps, paths, strict=True))
    new = store.missing(stamps)
    failed = set()
    with ThreadPoolExecutor() as pool, store.writer() as add, progress("Reading", len(new)) as bar:
        for batch in batched(new, 256):
            found = dict(zip(batch, pool.map(_content, map(by_stamp.get, batch)), strict=True))
            failed |= {stamp for stamp, content in found.items() if content == _UNOPENED}
            read = [stamp for stamp in batch if stamp not in failed]
            contents = np.frombuffer(b"".join(found[stamp] for stamp in read), np.uint8)
            add(read, {"content": contents.reshape(-1, 16)})
            bar.update(len(batch))
    rows = iter(store.read([stamp for stamp in stamps if stamp not in failed], "content"))
    return [stamp if stamp in failed else next(rows).tobytes().hex() for stamp in stamps]


def path_key(cache: Cache, path: str) -> list[str]:
    """The keys of a local file, or of the files in a local folder; none for a hub name."""
    location = Path(path).expanduser().absolute()
    files = sorted(location.iterdir()) if path and location.is_dir() else [location]
    return file_keys(cache, [file for file in files if file.is_file()])
