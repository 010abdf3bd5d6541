"""Reads and writes `run.json`, which holds the settings that a work folder remembers."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.models.names import local_path

from . import upgrades
from .formats import DamagedFileError, read_stored
from .names import SETTINGS_FILE
from .owner import Owner
from .paths import from_workdir, relocated
from .records import from_plain, to_plain
from .settings import Remembered
from .staleness import settings_digests

FORMAT_VERSION = 4
_PATHS = {"checkpoint", "class_names_file", "images", "concepts_file", "probe_images"}
_PATHS |= {"arrays", "array_concepts", "array_classes", "annotations", "test_images", "validity"}
_PATHS |= {"subject", "metadata", "decisions", "examples", "example_masks"}
_MODEL_NAMES = {"model", "encoder"}  # which may end in a path, as "hf:/models/siglip" does
_GROUPS = {"fit_inputs", "atlas", "audit"}


def _is_path(text: str) -> bool:
    """Says whether a text is an absolute path, or a relative one that starts with "." or ".."."""
    return os.path.isabs(text) or text.split("/")[0] in (".", "..")


def _with_paths(settings: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Returns a copy of JSON settings in which `change` has been applied to every path."""
    changed = dict(settings)
    for name, value in settings.items():
        if name in _GROUPS:
            changed[name] = _with_paths(value, change)
        elif name == "questions":
            changed[name] = [_with_paths(question, change) for question in value]
        elif name in _PATHS and isinstance(value, str) and _is_path(value):
            changed[name] = change(value)
        elif name in _MODEL_NAMES and value and not value.startswith("python:"):
            source, location = local_path(value)
            changed[name] = f"{source}:{change(location)}" if _is_path(location) else value
    return changed


def _as_seen_from(workdir: Path, settings: dict[str, Any], written_in: Path) -> dict[str, Any]:
    """Makes the stored paths absolute, for a work folder that may have moved or been copied."""
    paths: list[str] = []

    def as_written(path: str) -> str:
        paths.append(os.path.normpath(written_in / path))
        return paths[-1]

    settings = _with_paths(settings, as_written)
    return _with_paths(settings, relocated(paths, written_in, workdir).__getitem__)


def load_remembered(workdir: Path) -> tuple[Remembered, int]:
    """Reads a work folder's settings. Also returns the format version that they were stored in."""
    path = workdir / SETTINGS_FILE
    if not path.exists():
        return Remembered(), FORMAT_VERSION
    Owner(workdir).check(SETTINGS_FILE)
    stored = read_stored(path, FORMAT_VERSION)
    try:
        stored = upgrades.settings(stored)
        version, written_in = stored.pop("format_version"), Path(stored.pop("workdir", workdir))
        remembered = from_plain(Remembered, _as_seen_from(workdir, stored, written_in))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedFileError(f"{path} is damaged ({error}).") from error
    return (remembered if version >= 4 else with_earlier_digests(remembered)), version


def with_earlier_digests(remembered: Remembered) -> Remembered:
    """Adds digests to settings from an earlier release, which stored none.

    That release's results are assumed to have come from the inputs that its settings name.
    """
    digests = settings_digests(remembered)
    return remembered.replace(digests=digests, earlier_digests=digests)


def save_remembered(owner: Owner, remembered: Remembered) -> None:
    """Writes a work folder's settings, with their paths relative to it."""
    settings = _with_paths(to_plain(remembered), lambda path: from_workdir(path, owner.root))
    header = {"format_version": FORMAT_VERSION, "workdir": str(owner.root)}
    owner.update_json(SETTINGS_FILE, header | settings)
