"""Draws the overview and the class pages, which join the results that are current."""

import json
from typing import Any

from ..workdir.names import CONTENTS_FILE
from . import atlas, audit, evaluation, explanations, fit
from .canvas import Canvas
from .pages import ClassPart, class_page
from .stored import Stored, StoredResults, current

INDEX = "index.html"


def _current_explanations(results: StoredResults) -> list[Stored[Any]]:
    """Lists the stored explanations that are not out of date."""
    return [stored for stored in results.explanations if not stored.notice]


def _sources(results: StoredResults) -> list[Stored[Any]]:
    """Lists the results whose origins a joined page names."""
    singles: list[Any] = [results.audit, results.fit, results.atlas]
    return [*filter(None, map(current, singles)), *_current_explanations(results)[:1]]


def class_names(results: StoredResults) -> list[str]:
    """Lists the classes that any current result has something to say about."""
    names: list[str] = []
    if audited := current(results.audit):
        names += [row["name"] for row in audited.value.classes]
    if fitted := current(results.fit):
        names += fitted.value.class_names
    if current(results.atlas) and results.patches:
        names += results.patches.by_class
    for stored in _current_explanations(results):
        names += explanations.classes_of(stored.value)
    return list(dict.fromkeys(names))


def class_pages_key(results: StoredResults) -> list[Any]:
    """Lists all that the class pages depend on."""
    patches = results.patches and results.patches.key
    return [[source.key for source in _sources(results)], patches, class_names(results)]


def draw_class_pages(canvas: Canvas, results: StoredResults) -> None:
    """Draws a page for each class, with its findings, its words and its channels."""
    parts: dict[str, dict[str, ClassPart]] = {}
    if audited := current(results.audit):
        parts["audit"] = audit.class_parts(canvas, audited.value)
    if fitted := current(results.fit):
        parts["fit"] = fit.class_parts(canvas, fitted.value)
    if (surveyed := current(results.atlas)) and results.patches:
        parts["atlas"] = atlas.class_parts(canvas, surveyed.value, results.patches)
    for name in class_names(results):
        class_parts = {kind: by_class[name] for kind, by_class in parts.items() if name in by_class}
        canvas.page(class_page(name), "class.html", *_sources(results), name=name, own=class_parts)


def _class_rows(results: StoredResults) -> list[dict[str, Any]]:
    """Sums each class up in a sentence or two. Those with a suspect come first."""
    verdicts, words, suspected = {}, {}, set()
    if audited := current(results.audit):
        verdicts = {row["name"]: row["verdict"] for row in audited.value.classes}
        suspected = {finding.class_name for finding in audited.value.suspects}
    if fitted := current(results.fit):
        words = {
            name: fit.brief(fitted.value, i) for i, name in enumerate(fitted.value.class_names)
        }
    rows = []
    for name in class_names(results):
        # Beside a suspect, the words may be about that, and wrong about it.
        sentences = [verdicts.get(name), None if name in suspected else words.get(name)]
        brief = " ".join(filter(None, sentences))
        rows.append({"name": name, "brief": brief, "has_suspect": name in suspected})
    return sorted(rows, key=lambda row: not row["has_suspect"])


def draw_overview(canvas: Canvas, results: StoredResults) -> None:
    """Draws `index.html`, the list of explained photos, and the script that every page loads."""
    photos = explanations.draw_list(canvas, results.explanations)
    canvas.files[CONTENTS_FILE] = f"window.SITE = {json.dumps({'photos': photos})};\n".encode()
    audited, receipt, rows = current(results.audit), current(results.receipt), _class_rows(results)
    canvas.page(
        INDEX,
        "index.html",
        *_sources(results),
        results=results,
        verdict=audit.overview(canvas, audited.value) if audited else None,
        photos=photos,
        receipt=receipt.value["lines"] if receipt else [],
        experiments=[(stored, evaluation.page_of(stored)) for stored in results.experiments],
        classes=[row for row in rows if row["brief"]],
        others=[row["name"] for row in rows if not row["brief"]],
    )
