"""Lists every name that we write under in a work folder."""

import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SETTINGS_FILE = "run.json"
MODEL_FILE = "model.npz"
METRICS_FILE = "metrics.json"
ATLAS_FILE = "atlas.json"
PATCHES_FILE = "site/patches.json"
AUDIT_FILE = "audit.json"
REPAIR_FILE = "repair.json"
RECEIPT_FILE = "receipt.json"
FITS, JOBS = "fits", "fits/jobs"
COUNTER_EXAMPLES = "counter-examples"
BANK_FILE, BANK_MARK = "bank/concepts.csv", "bank/STALE.txt"
CONTENTS_FILE = "site/contents.js"
PHOTO_COLUMNS = ["path", "photo name", "label", "output", "split"]
PAGE_MARKS = b'<meta name="generator" content="coe-jax">', b"<style>:root { --ink: #1d2430;"
# Earlier releases kept pieces of pages here. They are only read and removed.
FRAGMENT_FILES = ("site/audit.json", "site/fit.json", "site/atlas.json")

# These names are hashes, and too many to list in the ledger. In a work folder, they are ours.
CACHED = re.compile(
    r"cache/v\d+/[a-z]+(-[0-9a-f]{32})?/"
    r"(([0-9a-f]{32}|layers)\.(json|jpg)|\d+-[0-9a-f]{12}\.safetensors)"
)

_HEX8, _HEX16 = "[0-9a-f]" * 8, "[0-9a-f]" * 16
_TABLES = {
    "evaluation/methods": "accuracy trust local streamed k",
    "evaluation/sweeps": "power penalty encoder",
    "evaluation/controls": "controls",
    "evaluation/cpe": "models layers",
    "evaluation/descriptions": "prediction",
    "evaluation/judge": "scores",
    "evaluation/ratings": "scores",
    "evaluation/agreement": "pairs explanations",
    "evaluation/cbm-zero": "",  # a paper's results are items, in place of tables
    "evaluation/coe": "",
    FITS: "comparison seeds",
}
RESULT_FOLDERS = tuple(_TABLES)


class FileKind(NamedTuple):
    """A pattern of file names that we write under, and how such files are protected."""

    pattern: str  # a glob, within the folder
    precious: bool = False  # people edit it, rate by it or pay for it, so it is always kept
    reserved: bool = True  # if not, users may have such names, and only a clash is refused


def _experiment_files() -> Iterator[str]:
    """Yields the name or glob of every file that an experiment or a sweep's comparison writes."""
    for folder, tables in _TABLES.items():
        yield from (f"{folder}/results.json", f"{folder}/results.html", f"{folder}/tables.md")
        for table in tables.split():
            yield from (f"{folder}/{table}.csv", f"{folder}/{table}.png")
    yield from ("evaluation/cbm-zero/*-fit.npz", "evaluation/cbm-zero/*-black-box.npz")


_RESULTS = (
    *(SETTINGS_FILE, MODEL_FILE, METRICS_FILE, ATLAS_FILE, PATCHES_FILE),
    *(AUDIT_FILE, REPAIR_FILE, RECEIPT_FILE, BANK_MARK),
    f"{COUNTER_EXAMPLES}/{_HEX16}.png",
    f"{COUNTER_EXAMPLES}/counter-examples.csv",
    f"explanations/*-{_HEX8}.json",
    f"explanations/pictures/*-{_HEX8}.json",
    f"{JOBS}/{_HEX16}.json",
    *_experiment_files(),
)
_SITE = (
    *("index.html", "audit.html", "report.html", "atlas.html", "explanations/index.html"),
    f"explanations/*-{_HEX8}.html",
    f"site/class-*-{_HEX8}.html",
    f"site/concept-*-{_HEX8}.html",
    f"site/patches-{_HEX8}/[0-9]*.js",
    f"site/pictures/*{_HEX8}.jpg",
    CONTENTS_FILE,
)
_PRECIOUS = (
    *("bank/bank.json", BANK_FILE, "bank/validity.csv", "bank/annotations.csv"),
    *("bank/certainty.csv", "bank/test.csv"),
    "evaluation/ratings/key.json",
    "evaluation/ratings/rate-channels.html",
    "evaluation/ratings/rate-explanations.html",
)
_UNRESERVED = (
    *(f"photos/{_HEX16}.csv", f"photos/{_HEX16}.png", f"photos/{_HEX16}.tif"),
    *("photos/crops/*.jpg", "photos/probes/*.jpg", "photos/whole/*.jpg"),  # the demo's
    *FRAGMENT_FILES,
)
KINDS = [
    *map(FileKind, _RESULTS + _SITE),
    *(FileKind(pattern, precious=True) for pattern in _PRECIOUS),
    *(FileKind(pattern, reserved=False) for pattern in _UNRESERVED),
]


def is_listed(name: str) -> bool:
    """Says whether a name is among those that we write under."""
    return any(fnmatch.fnmatchcase(name, kind.pattern) for kind in KINDS)


def kind_of(name: str) -> FileKind:
    """Looks a name up among ours, and raises `LookupError` for any other."""
    for kind in KINDS:
        if fnmatch.fnmatchcase(name, kind.pattern):
            return kind
    raise LookupError(f"{name} is not listed in {__name__}, so nothing would guard it.")


def names_matching(root: Path, pattern: str) -> list[str]:
    """Lists what a glob finds, without hidden files such as the companions that macOS adds."""
    paths = (path for path in root.glob(pattern) if not path.name.startswith("."))
    return sorted(path.relative_to(root).as_posix() for path in paths)


def cached_files(root: Path) -> Iterator[Path]:
    """Yields the files in a folder whose names have the form of the cache's."""
    paths = root.glob("cache/v*/*/*")
    return (path for path in paths if CACHED.fullmatch(path.relative_to(root).as_posix()))


def start_of(path: Path) -> bytes:
    """Reads the first bytes of a file; none, if there is no such file."""
    try:
        with path.open("rb") as file:
            return file.read(2048)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return b""


def is_our_page(path: Path) -> bool:
    """Says whether a page carries the mark that every release has given its pages."""
    start = start_of(path)
    return any(mark in start for mark in PAGE_MARKS)
