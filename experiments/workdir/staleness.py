"""Marking results that no longer describe the work folder. Writing one again clears its mark."""

import enum
import html
import json
from pathlib import Path

from .formats import ATLAS_FILE, AUDIT_FILE, METRICS_FILE, REPAIR_FILE, write_bytes, write_json

BANK_MARK = "bank/STALE.txt"
_JOINED = ("index.html", "site/class-*.html")
_REPORT = ("report.html", "site/concept-*.html", "site/fit.json")
_ATLAS = ("atlas.html", "site/atlas.json")
_RESULTS = (*_JOINED, *_REPORT, *_ATLAS, "audit.html", "site/audit.json", AUDIT_FILE, REPAIR_FILE)
_EXPLANATIONS = ("explanations/*.html", "explanations/*.json")
_EVALUATIONS = ("evaluation/*/results.html", "evaluation/*/results.json", "evaluation/*/tables.md")
_BANNER = '<main>\n<p class="notice" id="stale">'


class Change(enum.Enum):
    """Something that results are made from, and the results that it outdates."""

    MODEL = "model", *_RESULTS, METRICS_FILE, ATLAS_FILE, *_EXPLANATIONS, *_EVALUATIONS
    CLASS_NAMES = "list of class names", *_RESULTS, *_EXPLANATIONS, *_EVALUATIONS
    BANK = "concept bank", *_EVALUATIONS
    FIT = "fit", *_JOINED, *_REPORT, *_EXPLANATIONS
    ATLAS = "atlas", *_JOINED, *_ATLAS, *_EXPLANATIONS

    def __init__(self, subject: str, *results: str):
        self.subject, self.results = subject, results


def _mark_page(path: Path, note: str) -> None:
    page = path.read_text("utf-8", errors="replace")
    is_ours = path.name != "index.html" or path.parent.name == "explanations" or "coe-jax" in page
    if is_ours and _BANNER not in page:
        write_bytes(path, page.replace("<main>", f"{_BANNER}{html.escape(note)}</p>", 1).encode())


def _mark_json(path: Path, note: str) -> None:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        return  # nobody can mistake a damaged file for a result
    if isinstance(stored, dict) and "format_version" in stored:
        write_json(path, {"stale": note, **stored})


def _mark_text(path: Path, note: str) -> None:
    text = path.read_bytes()
    if not text.startswith(b"Out of date"):
        write_bytes(path, f"{note}\n\n".encode() + text)


_MARKERS = {".html": _mark_page, ".json": _mark_json, ".md": _mark_text}


def mark_stale(workdir: Path, change: Change) -> None:
    """Call it just before storing the change, so that a kill leaves nothing stale unmarked."""
    note = (
        f"Out of date: the work folder's {change.subject} has changed since this was written. "
        "Run the command that wrote it again."
    )
    for pattern in change.results:
        for path in workdir.glob(pattern):
            _MARKERS[path.suffix](path, note)


def mark_bank(workdir: Path, in_use: bool) -> None:
    """A mark cannot go inside a CSV file, so it lies beside the bank's tables."""
    mark = workdir / BANK_MARK
    if in_use:
        if mark.exists():
            mark.unlink()
    elif (workdir / "bank" / "bank.json").exists():
        note = "Out of date: the work folder now uses other concepts than those in this folder."
        write_bytes(mark, f"{note}\n".encode())
