"""Reading and writing the work folder's own files."""

import json
from pathlib import Path
from typing import Any

from bridge.progress import logger
from coe_jax.files import PathLike, ReadOnlyError, atomic_write, check_version

SETTINGS_FILE = "run.json"
MODEL_FILE = "model.npz"
METRICS_FILE = "metrics.json"
ATLAS_FILE = "atlas.json"
AUDIT_FILE = "audit.json"
REPAIR_FILE = "repair.json"


class DamagedFileError(ValueError):
    """One of our files is cut short or garbled."""


def write_bytes(path: PathLike, content: bytes) -> None:
    """Leaves a file alone if it has this content, so that a repeat needs no right to write."""
    target = Path(path)
    if target.is_file() and target.read_bytes() == content:
        return
    with atomic_write(target) as file:
        file.write(content)


def write_json(path: PathLike, value: Any) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    # File names that are not UTF-8 arrive as lone surrogates, which JSON can only escape.
    write_bytes(path, text.encode(errors="backslashreplace") + b"\n")


def update_json(path: PathLike, value: Any) -> None:
    """As `write_json`, for a file that the work at hand can do without."""
    try:
        write_json(path, value)
    except ReadOnlyError:
        logger.warning("%s is not updated, because its folder is read-only.", path)


def read_stored(path: PathLike, latest: int) -> dict[str, Any]:
    """A JSON file of ours, whose `format_version` is from 1 to `latest`."""
    try:
        stored = json.loads(Path(path).read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}).") from error
    check_version(path, version, latest)
    return stored


def set_aside(path: Path, cause: BaseException) -> None:
    """Keeps a damaged file under another name, so that a new one can take its place."""
    kept = path.with_name(f"{path.name}.damaged")
    write_bytes(kept, path.read_bytes())
    path.unlink(missing_ok=True)
    logger.warning("%s It is kept as %s, and made afresh.", cause, kept.name)
