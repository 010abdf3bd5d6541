"""Provides append-only stores that any number of jobs can share, even if one of them dies.

Files are written once, under a temporary name, and then renamed. There is no lock and no
database, so network file systems work too. Two jobs may compute the same row; both are right.
"""

import contextlib
import itertools
import json
import os
import time
import typing
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np
import safetensors.numpy

from bridge.progress import logger
from coe_jax.files import PathLike, ReadOnlyError

from .hashing import digest
from .owner import Owner
from .records import from_plain, to_plain

FORMAT_VERSION = 1
_FLUSH_SECONDS = 10
_FLUSH_BYTES = 64 << 20
_GAP = 4  # rows that are at most this far apart are read as one block

Arrays = Mapping[str, np.ndarray]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def versioned(version: int | str) -> tuple[str, ...]:
    """Returns the part of a cache key that names an algorithm's version; none for version 1."""
    return () if version == 1 else (f"version {version}",)


def _close_groups(rows: np.ndarray) -> list[np.ndarray]:
    """Groups the positions in `rows` whose rows lie close enough to be read as one block."""
    order = np.argsort(rows, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(rows[order]) > _GAP) + 1)


class ArrayStore:
    """A store that holds, for each key, one row of each of some named arrays."""

    def __init__(self, owner: Owner, name: str):
        self._owner, self._name, self._folder = owner, name, owner.root / name
        self._rows: dict[str, tuple[Path, int]] = {}
        self._seen: set[Path] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    def missing(self, keys: Iterable[str]) -> list[str]:
        """Lists the distinct keys that have no row, after reading what other jobs have added."""
        for path in sorted(set(self._folder.glob("*.safetensors")) - self._seen):
            self._seen.add(path)
            try:
                with safetensors.safe_open(path, "np") as chunk:
                    stored = chunk.get_tensor("keys").tobytes().decode().split("\n")
            except safetensors.SafetensorError:
                logger.warning("%s is damaged; its rows will be computed again.", path)
                continue
            for row, key in enumerate(stored):
                self._rows.setdefault(key, (path, row))
        return [key for key in dict.fromkeys(keys) if key not in self._rows]

    def add(self, keys: Sequence[str], arrays: Arrays) -> None:
        """Writes one row of each array for each key, into a new file."""
        file = f"{self._name}/{time.time_ns()}-{uuid.uuid4().hex[:12]}.safetensors"
        tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        tensors["keys"] = np.frombuffer("\n".join(keys).encode(), np.uint8)
        path = self._owner.write(file, safetensors.numpy.save(tensors))
        self._seen.add(path)
        for row, key in enumerate(keys):
            self._rows.setdefault(key, (path, row))

    @contextlib.contextmanager
    def writer(self) -> Iterator[Callable[[Sequence[str], Arrays], None]]:
        """Yields a buffered `add`, which gathers small batches into one file.

        It writes every few seconds, so a kill loses some seconds of work at most.
        """
        pending: list[tuple[Sequence[str], Arrays]] = []
        started, size = time.monotonic(), 0

        def flush() -> None:
            nonlocal started, size
            batches = pending.copy()
            pending.clear()
            if batches:
                keys, arrays = zip(*batches, strict=True)
                joined = {name: np.concatenate([a[name] for a in arrays]) for name in arrays[0]}
                self.add(list(itertools.chain(*keys)), joined)
            started, size = time.monotonic(), 0

        def add(keys: Sequence[str], arrays: Arrays) -> None:
            nonlocal size
            if keys:
                pending.append((keys, arrays))
                size += sum(array.nbytes for array in arrays.values())
            if size > _FLUSH_BYTES or time.monotonic() - started > _FLUSH_SECONDS:
                flush()

        try:
            yield add
        finally:
            flush()

    def read(self, keys: Sequence[str], name: str) -> np.ndarray:
        """Reads the rows of one array, in the order of `keys`. No keys give an empty vector."""
        by_file: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        for position, key in enumerate(keys):
            path, row = self._rows[key]
            by_file[path].append((position, row))
        result = np.empty(0)
        for path, pairs in by_file.items():
            positions, rows = np.array(pairs).T
            with safetensors.safe_open(path, "np") as chunk:
                stored = chunk.get_slice(name)
                for run in _close_groups(rows):
                    first = int(rows[run[0]])
                    block = stored[first : int(rows[run[-1]]) + 1]
                    if len(result) == 0:
                        result = np.empty((len(keys), *block.shape[1:]), block.dtype)
                    result[positions[run]] = block[rows[run] - first]
        return result


class RecordStore:
    """A store that holds one JSON value for each key, each in a file of its own."""

    def __init__(self, owner: Owner, name: str):
        self._owner, self._name, self._folder = owner, name, owner.root / name

    def get(self, key: str) -> Any:
        """Reads a key's value, or returns `None` if it has none.

        A damaged file counts as absent, so that its value is computed again.
        """
        try:
            return json.loads((self._folder / f"{key}.json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def values(self) -> list[Any]:
        """Reads every value in the store, and skips damaged files."""
        stored = (self.get(path.stem) for path in self._folder.glob("*.json"))
        return [value for value in stored if value is not None]

    def put(self, key: str, value: Any) -> None:
        self._owner.write_json(f"{self._name}/{key}.json", value)


class Cache:
    """The stores of one work folder. Each is named by a kind and all that its rows depend on."""

    def __init__(self, workdir: PathLike):
        self.owner = Owner(workdir)
        self._arrays: dict[str, ArrayStore] = {}

    def name(self, kind: str, *settings: Any) -> str:
        """Returns the path of a store's folder, relative to the work folder."""
        return f"cache/v{FORMAT_VERSION}/{kind}" + (f"-{digest(*settings)}" if settings else "")

    def arrays(self, kind: str, *settings: Any) -> ArrayStore:
        """Returns the array store of a kind, for the settings that its rows depend on."""
        name = self.name(kind, *settings)
        return self._arrays.setdefault(name, ArrayStore(self.owner, name))

    def records(self, kind: str, *settings: Any) -> RecordStore:
        """Returns the JSON store of a kind, for the settings that its values depend on."""
        return RecordStore(self.owner, self.name(kind, *settings))

    def holds(self, kind: str) -> bool:
        """Says whether there is any store of this kind."""
        return any(self.owner.root.glob(f"{self.name(kind)}-*"))

    def memoised(
        self, function: Callable[Arguments, Result], kind: str, *settings: Any
    ) -> Callable[Arguments, Result]:
        """Wraps a function, so that it runs once for each set of arguments in a work folder.

        Its result is stored, and rebuilt by its return annotation.

        Args:
            kind: Names the store.
            settings: All that the result depends on besides the arguments.
        """
        records = self.records(kind, *settings)
        result_type = typing.get_type_hints(function).get("return")

        def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            key = digest(*args, *sorted(kwargs.items()))
            plain = records.get(key)
            if plain is None:
                plain = to_plain(function(*args, **kwargs))
                with contextlib.suppress(ReadOnlyError):  # then it is computed again next time
                    records.put(key, plain)
            return from_plain(result_type, plain)

        return remembering


def user_cache_folder() -> Path:
    """Returns the user's cache folder, which holds what is the same in every work folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coe-jax"
