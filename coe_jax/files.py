"""Writing files so that a kill, a full disk or a second writer never leaves half of one."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yields a binary file that takes the place of `path` only once it is complete."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_version(path: PathLike, found: object, supported: int) -> None:
    """Raises unless a stored file has a format version that this release reads."""
    if found != supported:
        raise ValueError(
            f"{path} has format version {found}, but this release reads version {supported}. "
            "If a newer coe-jax wrote it, upgrade."
        )
