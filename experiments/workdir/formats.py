"""Reads and writes the JSON files that we store."""

import json
from pathlib import Path
from typing import Any

from coe_jax.files import PathLike, atomic_write, check_version


class DamagedFileError(ValueError):
    """Raised when one of our files is cut short or garbled."""


def json_bytes(value: Any) -> bytes:
    """Encodes a value as indented JSON in UTF-8, and raises on NaN or infinity."""
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    # File names that are not UTF-8 arrive as lone surrogates, which JSON can only escape.
    return text.encode(errors="backslashreplace") + b"\n"


def save_json(path: PathLike, value: Any) -> None:
    """Writes a JSON file atomically, outside any ledger.

    It is for a result's `save`, whose caller names the file. All else goes through an `Owner`.
    """
    with atomic_write(path) as file:
        file.write(json_bytes(value))


def read_stored(path: PathLike, latest: int) -> dict[str, Any]:
    """Reads a JSON file of ours, and checks that its `format_version` is from 1 to `latest`."""
    try:
        stored = json.loads(Path(path).read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}).") from error
    check_version(path, version, latest)
    return stored
