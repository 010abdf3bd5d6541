"""Writes files so that a kill, a full disk or a second writer never leaves half of one."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

__all__ = [
    "FormatVersionError",
    "PathLike",
    "ReadOnlyError",
    "absolute",
    "atomic_write",
    "check_version",
    "writable",
]

PathLike = str | os.PathLike[str]


class ReadOnlyError(PermissionError):
    """A folder cannot be written to."""


class FormatVersionError(ValueError):
    """A stored file is whole, but of a version that this release does not read."""


def absolute(path: PathLike) -> str:
    """Returns the absolute path, with `~` expanded, so that it works from any folder."""
    return os.path.abspath(os.path.expanduser(path))


@contextlib.contextmanager
def writable(path: PathLike) -> Iterator[None]:
    """Turns the system's ways of refusing a write into a `ReadOnlyError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise ReadOnlyError(
            f"{path} has to be written to, but is read-only. Make the folder writable, or work "
            "in a copy of it."
        ) from error


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yields a binary file that takes the place of `path` only once it is complete."""
    target = Path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    with writable(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("wb")
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def check_version(path: PathLike, found: object, latest: int) -> None:
    """Raises unless a stored file has a format version from 1 to `latest`."""
    if found not in range(1, latest + 1):
        raise FormatVersionError(
            f"{path} has format version {found}, but this release reads up to version {latest}. "
            "If a newer coe-jax wrote it, upgrade."
        )
