"""Recognises our files in a folder that has no ledger, as the first two releases left theirs.

The owner enters them in a new ledger when it first writes there, and never asks again.
"""

import json
import re
from pathlib import Path

import safetensors

from .names import PHOTO_COLUMNS, SETTINGS_FILE, cached_files, is_our_page, start_of

# Beside its format version, each JSON file of ours has one of these keys.
_KEYS = {"encoder", "exactness", "index", "findings", "removed", "lines", "decomposition"}
_KEYS |= {"overview", "labelled_by", "study", "tables", "items", "status", "patches", "photo"}
_OPENINGS = (
    b"window.SITE",
    b"patchesLoaded(",
    b"Out of date: the work folder",
    ",".join(PHOTO_COLUMNS).encode("utf-8-sig"),
)
_NAMED_BY_HASH = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{8})?")


def _is_our_json(path: Path, keys: set[str] = _KEYS) -> bool:
    """Says whether a JSON file has a format version and one of `keys`, or is ours cut short."""
    try:
        stored = json.loads(path.read_bytes())
    except OSError:
        return False
    except ValueError:  # ours, if it was cut short
        return start_of(path).startswith((b'{\n "format_version"', b'{\n "stale"'))
    return isinstance(stored, dict) and "format_version" in stored and bool(keys & set(stored))


def _is_signed(path: Path) -> bool:
    """Says whether a file's own content shows that we wrote it."""
    if path.suffix == ".html":
        return is_our_page(path)
    if path.suffix == ".json":
        return _is_our_json(path)
    start = start_of(path)
    is_model = b"format_version.npy" in start and b'"concept_names"' in start
    return is_model or start.startswith(_OPENINGS)


def _is_our_cache(path: Path) -> bool:
    """Says whether a file's content is that of a cached reply, or of an array store."""
    if path.parent.name.startswith("replies-"):
        return start_of(path).startswith(b'"')
    try:
        with safetensors.safe_open(path, "np") as chunk:
            return "keys" in chunk.keys()  # noqa: SIM118
    except safetensors.SafetensorError:
        return False


def was_work_folder(root: Path) -> bool:
    """Says whether a release has worked in this folder, by its settings or its cache."""
    return _is_our_json(root / SETTINGS_FILE, {"encoder"}) or any(
        map(_is_our_cache, cached_files(root))
    )


def _is_listed(path: Path, records: list[Path]) -> bool:
    """Says whether one of some records was written by us and mentions a file's name."""
    return any(
        _is_signed(record) and path.name.encode() in record.read_bytes() for record in records
    )


def is_ours(root: Path, name: str) -> bool:
    """Says whether we wrote a file, by its content or by a file of ours that accounts for it."""
    path, folder = root / name, name.rpartition("/")[0]
    if _is_signed(path):
        return True
    if folder == "site/pictures":
        is_explained = _is_signed(root / "explanations" / f"{path.stem}.json")
        return is_explained or bool(_NAMED_BY_HASH.fullmatch(path.stem) and _has_site(root))
    if folder == "bank":
        return _is_listed(path, [root / "bank" / "bank.json"])
    if folder == "photos":
        return _is_listed(path, list(path.parent.glob("*.csv")))
    if folder.startswith("photos/"):  # the demo's, which also audits a model in `flawed`
        return was_work_folder(root / "flawed")
    if folder == "counter-examples":
        return _is_signed(root / "repair.json")
    is_table = path.suffix in (".csv", ".png", ".md", ".npz")
    return is_table and bool(folder) and _is_signed(path.with_name("results.json"))


def _has_site(root: Path) -> bool:
    """Says whether a folder holds our pages' table of contents, or was a work folder."""
    return _is_signed(root / "site" / "contents.js") or was_work_folder(root)


def may_be_replaced(root: Path, name: str) -> bool:
    """Says whether one of our files needs no copy kept when it is replaced.

    A table may have been edited, and a result that lies in no work folder was saved by its user.
    """
    return name.startswith("site/") or (_is_signed(root / name) and was_work_folder(root))
