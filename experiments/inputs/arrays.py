"""Reads named arrays from a file, a folder of files or shards, or memory.

Large arrays stay on disk.
"""

import dataclasses
import os
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from coe_jax.arrays import as_float, check_finite
from coe_jax.files import PathLike

from ..workdir.hashing import digest
from .folders import in_number_order

LARGE = 64 << 20  # bytes, from which rows are read as they are needed
_MOST_UNPACKED = 4 << 30
_ROWS_PER_MAPPING = 512  # what a mapping has touched counts as the process's memory


@dataclasses.dataclass(frozen=True)
class _ArrayShard:
    """One array, or one shard of it, in a file."""

    path: Path
    member: str | None  # within an .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int | None  # of its values in the file; None if they cannot be mapped

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def load(self) -> np.ndarray:
        if self.member is None:
            return np.load(self.path)
        with np.load(self.path) as archive:
            return archive[self.member]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Reads some rows through a memory map, which lasts only for this call."""
        return np.memmap(self.path, self.dtype, "r", self.offset or 0, self.shape)[rows]


def _part(file: IO[bytes], path: Path, member: str | None, start: int | None) -> _ArrayShard:
    """Reads an array's .npy header from an open file, without loading its values.

    `start` is where the array begins in the file at `path`, or `None` if it is compressed.
    """
    reader = np.lib.format
    is_first = reader.read_magic(file) == (1, 0)
    header = reader.read_array_header_1_0 if is_first else reader.read_array_header_2_0
    shape, by_column, dtype = header(file)
    offset = None if start is None or by_column else start + file.tell()
    part = _ArrayShard(path, member, shape, dtype, offset)
    if offset is not None and not dtype.hasobject and offset + part.nbytes > path.stat().st_size:
        raise ValueError("it is cut short")
    return part


def _members(path: Path) -> dict[str, _ArrayShard]:
    """Reads the header of each array in an .npz file, by the array's name."""
    parts = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as raw:
        for info in archive.infolist():
            raw.seek(info.header_offset + 26)  # to the lengths of its name and its extras
            start = info.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
            key = info.filename.removesuffix(".npy")
            is_uncompressed = info.compress_type == zipfile.ZIP_STORED
            with archive.open(info) as file:
                parts[key] = _part(file, path, key, start if is_uncompressed else None)
    return parts


def _parts_of(path: Path) -> dict[str, _ArrayShard]:
    """Lists the arrays in an .npz or .npy file, by name.

    An .npy file's array is named after the file, without a shard's number.
    """
    try:
        if path.suffix != ".npy":
            return _members(path)
        with path.open("rb") as file:
            key = re.sub(r"[._-]\d+([_-]of[_-]\d+)?$", "", path.stem)
            return {key: _part(file, path, None, 0)}
    except (zipfile.BadZipFile, ValueError) as error:
        raise ValueError(f"{path} is not a whole .npz or .npy file ({error}).") from error


class RowsOnDisk:
    """A large array whose rows are read, and checked, when they are asked for."""

    def __init__(self, name: str, parts: Sequence[Any]):
        self._name, self._parts = name, parts
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self.shape = int(self._starts[-1]), *parts[0].shape[1:]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        result = np.empty((len(rows), *self.shape[1:]), np.float32)
        shards = np.searchsorted(self._starts, rows, "right") - 1
        for shard in np.unique(shards):
            positions = np.flatnonzero(shards == shard)
            for batch in np.split(
                positions, range(_ROWS_PER_MAPPING, len(positions), _ROWS_PER_MAPPING)
            ):
                result[batch] = self._parts[shard][rows[batch] - self._starts[shard]]
        if not np.isfinite(result).all():
            row = rows[~np.isfinite(result).all(axis=1)][0]
            raise ValueError(f"{self._name} holds NaN or infinite values in row {row}.")
        return result

    @property
    def key(self) -> str:
        """Returns a cache key, from the shape, the files' sizes and times, and a sample of rows.

        Reading every row would double the wait.
        """
        stats = [part.path.stat() for part in self._parts if isinstance(part, _ArrayShard)]
        rows = self[np.linspace(0, len(self) - 1, 64).astype(int)]
        return digest(self.shape, [(stat.st_size, stat.st_mtime_ns) for stat in stats], rows)


class Arrays:
    """The named arrays of a file, a folder or a mapping. Each is loaded when it is asked for."""

    def __init__(self, source: PathLike | Mapping[str, Any]):
        self._parts: dict[str, list[Any]] = defaultdict(list)
        if not isinstance(source, str | os.PathLike):
            self.name = "The arrays"
            self._parts.update({key: [value] for key, value in source.items()})
            return
        self.name, path = str(source), Path(source).expanduser()
        files = list(path.glob("[!.]*.np[yz]")) if path.is_dir() else [path]
        for file in sorted(files, key=lambda path: in_number_order(path.name)):
            for key, part in _parts_of(file).items():
                self._parts[key].append(part)

    def __contains__(self, key: str) -> bool:
        return key in self._parts

    def _checked_parts(self, key: str) -> list[Any]:
        """Returns an array's shards. Raises if they are missing, bfloat16 or unequally wide."""
        if key not in self:
            raise ValueError(f"{self.name}: {key!r} is missing; found {', '.join(self._parts)}.")
        parts = self._parts[key]
        if any(str(getattr(part, "dtype", "")) == "|V2" for part in parts):
            raise ValueError(
                f"{self.name}: {key!r} seems to be bfloat16, which NumPy's files cannot name. "
                "Save it as float32 or float16."
            )
        if len({part.shape[1:] for part in parts if isinstance(part, _ArrayShard)}) > 1:
            raise ValueError(f"{self.name}: the shards of {key!r} differ in their columns.")
        return parts

    def _loaded(self, key: str, part: Any) -> Any:
        """Loads a shard from its file. An array that is already in memory is returned as it is."""
        if not isinstance(part, _ArrayShard):
            return part
        if part.nbytes > _MOST_UNPACKED:
            raise ValueError(
                f"{self.name}: {key!r} is too large to unpack. Save it uncompressed and by rows, "
                "with numpy.save or numpy.savez, so that it can be streamed."
            )
        try:
            return part.load()
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.name}: {key!r} is damaged or pickled. Save names with dtype=str."
            ) from error

    def shared(self, key: str) -> Any:
        """Returns an array that has no row per image, such as the head.

        Shards may repeat it, but their copies must be equal.
        """
        first, *others = (self._loaded(key, part) for part in self._checked_parts(key))
        if not all(np.array_equal(first, other) for other in others):
            raise ValueError(f"{self.name}: {key!r} differs between the files.")
        return first

    def numbers(self, key: str, by_image: bool) -> np.ndarray | RowsOnDisk:
        """Returns an array as finite floats, with its shards joined if it is `by_image`.

        A large, uncompressed matrix with a row per image stays on disk.
        """
        parts = self._checked_parts(key)
        on_disk = all(isinstance(part, _ArrayShard | np.memmap) for part in parts)
        if by_image and on_disk and sum(part.nbytes for part in parts) > LARGE:
            packed = [isinstance(part, _ArrayShard) and part.offset is None for part in parts]
            if len(parts[0].shape) == 2 and not any(packed) and parts[0].dtype.kind in "fiub":
                return RowsOnDisk(f"{self.name}: {key!r}", parts)
        loaded = [self._loaded(key, part) for part in parts] if by_image else [self.shared(key)]
        try:
            floats = [np.asarray(as_float(part)) for part in loaded]
        except ValueError as error:
            raise ValueError(f"{self.name}: {key!r} must hold numbers ({error}).") from error
        array = floats[0] if len(floats) == 1 else np.concatenate(floats)
        check_finite(key, array)
        return array
