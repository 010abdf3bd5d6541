"""Every name that we write under, and how to tell a file of ours from a namesake.

The owner's ledger says what we wrote. These tests are for a file that it does not account for:
one from a release that kept no ledger, or one that has changed since.
"""

import fnmatch
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors
from PIL import Image

SETTINGS_FILE = "run.json"
MODEL_FILE = "model.npz"
METRICS_FILE = "metrics.json"
ATLAS_FILE = "atlas.json"
AUDIT_FILE = "audit.json"
REPAIR_FILE = "repair.json"
RECEIPT_FILE = "receipt.json"
FITS, JOBS = "fits", "fits/jobs"
COUNTER_EXAMPLES = "counter-examples"
BANK_MARK = "bank/STALE.txt"
CONTENTS_FILE = "site/contents.js"
PHOTO_COLUMNS = ["path", "photo name", "label", "output", "split"]

# These names are hashes, and too many to list in the ledger. In a work folder, they are ours.
CACHED = re.compile(
    r"cache/v\d+/[a-z]+(-[0-9a-f]{32})?/"
    r"(([0-9a-f]{32}|layers)\.(json|jpg)|\d+-[0-9a-f]{12}\.safetensors)"
)

_HEX8, _HEX16 = "[0-9a-f]" * 8, "[0-9a-f]" * 16
_PAGE_MARKS = b'<meta name="generator" content="coe-jax">', b"<style>:root { --ink: #1d2430;"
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

# Whether a file is of the kind that we write; None if its content does not say.
Signature = Callable[[Path], bool | None]


class Kind(NamedTuple):
    pattern: str  # a glob, within the folder
    signature: Signature = lambda path: None
    # For a file without a signature in a folder without a ledger: whether others vouch for it.
    vouched: Callable[[Path], bool] = lambda path: False
    precious: bool = False  # people edit it, rate by it or pay for it, so it is always kept
    reserved: bool = True  # if not, users may have such names, and only a clash is refused


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(2048)


def _begins(mark: bytes) -> Signature:
    return lambda path: _start(path).startswith(mark)


def _page(path: Path) -> bool:
    start = _start(path)
    return any(mark in start for mark in _PAGE_MARKS)


def _json(key: str) -> Signature:
    def signature(path: Path) -> bool | None:
        try:
            stored = json.loads(path.read_bytes())
        except ValueError:  # ours, if it was cut short
            return _start(path).startswith((b'{\n "format_version"', b'{\n "stale"')) or None
        if not isinstance(stored, dict) or "format_version" not in stored:
            return False
        return key in stored or None

    return signature


def _model(path: Path) -> bool | None:
    start = _start(path)
    return (b"format_version.npy" in start and b'"concept_names"' in start) or None


def _signed(path: Path, signature: Signature) -> bool:
    return path.is_file() and bool(signature(path))


def _in_bank(path: Path) -> bool:
    record = path.with_name("bank.json")
    return (
        _signed(record, _json("labelled_by")) and f'"{path.name}"'.encode() in record.read_bytes()
    )


def _beside_results(key: str) -> Callable[[Path], bool]:
    return lambda path: _signed(path.with_name("results.json"), _json(key))


def _published(path: Path) -> bool:
    """By the size and the JPEG quality that a site's pictures have."""
    root = path.parents[2]
    if not (_signed(root / CONTENTS_FILE, _begins(b"window.SITE")) or is_released(root)):
        return False
    try:
        with Image.open(path, formats=["JPEG"]) as picture:
            return max(picture.size) <= 448 and picture.quantization[0][0] == 5  # type: ignore[attr-defined]
    except OSError:
        return False


_photo_table = _begins(",".join(PHOTO_COLUMNS).encode("utf-8-sig"))


def _in_photo_table(path: Path) -> bool:
    tables = (table for table in path.parent.glob(f"{_HEX16}.csv") if _signed(table, _photo_table))
    return any(path.name.encode() in table.read_bytes() for table in tables)


def _of_the_demo(path: Path) -> bool:
    return is_released(path.parents[2] / "flawed")


def _results() -> Iterator[Kind]:
    for folder, names in _TABLES.items():
        yield Kind(f"{folder}/results.json", _json("tables" if names else "items"))
        yield Kind(f"{folder}/results.html", _page)
        yield Kind(f"{folder}/tables.md", vouched=_beside_results("tables"))
        for name in names.split():
            yield Kind(f"{folder}/{name}.csv", vouched=_beside_results("tables"))
            yield Kind(f"{folder}/{name}.png", vouched=_beside_results("tables"))


PICTURES = Kind(f"site/pictures/*{_HEX8}.jpg", vouched=_published)
KINDS = [
    Kind(SETTINGS_FILE, _json("encoder")),
    Kind(MODEL_FILE, _model),
    Kind(METRICS_FILE, _json("exactness")),
    Kind(ATLAS_FILE, _json("index")),
    Kind(AUDIT_FILE, _json("findings")),
    Kind(REPAIR_FILE, _json("removed")),
    Kind(RECEIPT_FILE, _json("lines")),
    Kind(f"{COUNTER_EXAMPLES}/{_HEX16}.png"),
    Kind(f"{COUNTER_EXAMPLES}/counter-examples.csv"),
    *(Kind(f"{name}.html", _page) for name in ("index", "audit", "report", "atlas")),
    Kind("explanations/index.html", _page),
    Kind(f"explanations/*-{_HEX8}.html", _page),
    Kind(f"explanations/*-{_HEX8}.json", _json("decomposition")),
    *(Kind(f"site/{name}.json", _json("overview")) for name in ("audit", "fit", "atlas")),
    *(Kind(f"site/{name}-*-{_HEX8}.html", _page) for name in ("class", "concept")),
    Kind(CONTENTS_FILE, _begins(b"window.SITE")),
    Kind(f"site/patches-{_HEX8}/[0-9]*.js", _begins(b"patchesLoaded(")),
    PICTURES,
    Kind("bank/bank.json", _json("labelled_by"), precious=True),
    *(
        Kind(f"bank/{name}.csv", vouched=_in_bank, precious=True)
        for name in ("concepts", "validity", "annotations", "certainty", "test")
    ),
    Kind(BANK_MARK, _begins(b"Out of date: the work folder")),
    Kind("evaluation/ratings/key.json", _json("study"), precious=True),
    Kind("evaluation/ratings/rate-channels.html", _page, precious=True),
    Kind("evaluation/ratings/rate-explanations.html", _page, precious=True),
    *_results(),
    Kind("evaluation/cbm-zero/*-fit.npz", vouched=_beside_results("items")),
    Kind("evaluation/cbm-zero/*-black-box.npz", vouched=_beside_results("items")),
    Kind(f"{JOBS}/{_HEX16}.json", _json("status")),
    Kind(f"photos/{_HEX16}.csv", _photo_table, reserved=False),
    Kind(f"photos/{_HEX16}.png", vouched=_in_photo_table, reserved=False),
    Kind(f"photos/{_HEX16}.tif", reserved=False),
    *(
        Kind(f"photos/{folder}/*.jpg", vouched=_of_the_demo, reserved=False)
        for folder in ("crops", "probes", "whole")
    ),
]


def kind_of(name: str) -> Kind:
    for kind in KINDS:
        if fnmatch.fnmatchcase(name, kind.pattern):
            return kind
    raise LookupError(f"{name} is not listed in {__name__}, so nothing would guard it.")


def cached_files(root: Path) -> Iterator[Path]:
    """Those that are named as the cache names its files."""
    found = root.glob("cache/v*/*/*")
    return (path for path in found if CACHED.fullmatch(path.relative_to(root).as_posix()))


def _chunk(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as chunk:
            return "keys" in chunk.keys()  # noqa: SIM118
    except safetensors.SafetensorError:
        return False


def is_released(root: Path) -> bool:
    """Whether a release has worked in this folder, by its settings or its cache."""
    return _signed(root / SETTINGS_FILE, _json("encoder")) or any(
        _signed(path, _begins(b'"') if path.parent.name.startswith("replies-") else _chunk)
        for path in cached_files(root)
    )
