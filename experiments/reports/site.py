"""The overview and the class pages, which join what different commands have written.

Each writer leaves its part in `site/`, so that none needs the others' results.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from bridge.progress import logger

from ..pipelines.explanation import FORMAT_VERSION as EXPLANATION_VERSION
from ..workdir.formats import read_stored, write_bytes, write_json
from .pages import class_page, write_page

FORMAT_VERSION = 1
_SECTIONS = ("audit", "fit", "atlas")
_PAGES = {"audit": "audit.html", "report": "report.html", "atlas": "atlas.html"}
_OURS = b'<meta name="generator" content="coe-jax">'


class ClassPart(NamedTuple):
    brief: str  # text for the list of classes
    body: str  # markup for the class's page
    alarming: bool = False


class Section(NamedTuple):
    made_from: dict[str, Any]
    overview: str  # markup for the first page
    classes: dict[str, ClassPart]


def _stored(path: Path, latest: int) -> dict[str, Any] | None:
    """What is missing, damaged or out of date is left out of the site."""
    try:
        stored = read_stored(path, latest)
    except (OSError, ValueError):
        return None
    return None if "stale" in stored else stored


def _section(folder: Path, name: str) -> Section | None:
    stored = _stored(folder / "site" / f"{name}.json", FORMAT_VERSION)
    if stored is None:
        return None
    classes = {name: ClassPart(*part) for name, part in stored["classes"].items()}
    return Section(stored["made_from"], stored["overview"], classes)


def _photo(path: Path, stored: dict[str, Any]) -> dict[str, Any]:
    prediction, label = stored["prediction"], stored["label"]
    terms = (stored.get("reasons") or {}).get("terms", [])
    nodes = (stored["chain"] or {}).get("nodes", [])
    return {
        "name": stored["image"],
        "page": f"explanations/{path.stem}.html",
        "picture": f"site/pictures/{path.stem}.jpg",
        "caption": prediction if label in (None, prediction) else f"{prediction}, but is {label}",
        "prediction": prediction,
        "label": label,
        "classes": list(dict.fromkeys(filter(None, [prediction, label]))),
        "concepts": [term["concept"] for term in terms if term["value"] > 0 and not term["absent"]],
        "channels": [f"{node['layer']}:{node['channel']}" for node in nodes],
    }


def _explained(folder: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The explained photos, the wrong ones first; and what they were made from."""
    photos, sources = [], []
    for path in sorted((folder / "explanations").glob("*.json")):
        if stored := _stored(path, EXPLANATION_VERSION):
            photos.append(_photo(path, stored))
            sources.append(stored.get("made_from", {}))
    return sorted(photos, key=lambda photo: -len(photo["classes"])), sources


def _may_write_index(path: Path) -> bool:
    if path.exists() and _OURS not in path.read_bytes():
        logger.warning("%s is not one of ours, so it stays, and the site has no overview.", path)
        return False
    return True


def update_site(folder: Path, **changed: Section) -> None:
    """Stores the given sections, and rewrites every page that draws on several."""
    for name, section in changed.items():
        fields = {**section._asdict(), "format_version": FORMAT_VERSION}
        write_json(folder / "site" / f"{name}.json", fields)
    sections = {name: found for name in _SECTIONS if (found := _section(folder, name))}
    photos, sources = _explained(folder)
    made_from = [*(section.made_from for section in sections.values()), *sources[:1]]
    names = [name for section in sections.values() for name in section.classes]
    names += [name for photo in photos for name in photo["classes"]]
    classes = []
    for name in dict.fromkeys(names):
        parts = {key: own.classes[name] for key, own in sections.items() if name in own.classes}
        write_page(folder, class_page(name), "class.html", *made_from, name=name, own=parts)
        classes.append((name, parts))
    classes.sort(key=lambda row: not any(part.alarming for part in row[1].values()))
    has = ["index", *(name for name, page in _PAGES.items() if (folder / page).exists())]
    has += ["concepts"] * ("fit" in sections) + ["photos"] * bool(photos)
    if photos:
        write_page(folder, "explanations/index.html", "photos.html", *sources, photos=photos)
    contents = json.dumps({"has": has, "photos": photos})
    write_bytes(folder / "site" / "contents.js", f"window.SITE = {contents};\n".encode())
    if _may_write_index(folder / "index.html"):
        shown = {"sections": sections, "classes": classes, "photos": photos}
        write_page(folder, "index.html", "index.html", *made_from, **shown)
