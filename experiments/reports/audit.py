"""The page of an audit, and its parts of the site."""

import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from coe_jax.files import PathLike

from ..pipelines.audit.findings import Audit, Finding
from ..pipelines.audit.verdict import evidence
from ..pipelines.display import page_of
from ..workdir.owner import Owner
from .pages import render
from .paths import without_folders
from .pictures import Album, Shot, embedded
from .site import ClassPart, Section, open_site, update_site

_MAX_MATRIX = 30  # classes
# The page is one file that can be mailed. Beyond these, photos go by name, or are on class pages.
_MAX_CLASSES, _MAX_SUSPECTS, _MAX_PHOTOS = 30, 30, 300
_ON_OVERVIEW = 2  # suspects


class _Card(NamedTuple):
    number: int
    finding: Finding
    evidence: str
    shots: list[Shot]


class _Pictured:
    """An audit's entries with their pictures. `source` finds a view's."""

    def __init__(self, audit: Audit, source: Callable[[str], str | None]):
        self._audit, self._source = audit, source
        self.by_class = defaultdict(list)
        for number, finding in enumerate(audit.findings):
            self.by_class[finding.class_name].append(number)

    def card(self, number: int, count: int) -> _Card:
        finding, shots = self._audit.findings[number], []
        for place in finding.places[:count]:
            name = without_folders(place.image)
            alt = f'"{finding.name}" in {name}'
            shots.append(Shot(self._source(place.view), alt, name, box=place.view_box))
        return _Card(number, finding, evidence(finding), shots)

    def photo(self, entry: dict[str, Any], shown: bool = True) -> Shot:
        name = without_folders(entry["image"])
        return Shot(self._source(entry["view"]) if shown else None, name, name)

    def errors(self, group: dict[str, Any], count: int) -> dict[str, Any]:
        shots = [
            (self.photo(photo, position < count), f"{photo['label']} ({photo['split']})")
            for position, photo in enumerate(group["photos"])
        ]
        cause = None if group["finding"] is None else self._audit.findings[group["finding"]].label
        return {**group, "shots": shots, "cause": cause}


def _page(audit: Audit, folder: Path) -> str:
    pictured = _Pictured(audit, functools.cache(lambda view: embedded(folder / view, 224)))
    suspects = range(len(audit.suspects))
    classes = []
    for position, row in enumerate(audit.classes):
        count = 4 if position < _MAX_CLASSES else 0
        classes.append((row, [pictured.card(n, count) for n in pictured.by_class[row["name"]]]))
    errors, room = [], _MAX_PHOTOS
    for group in audit.errors:
        count = min(len(group["photos"]), room, max(_MAX_PHOTOS // len(audit.errors), 12))
        errors.append(pictured.errors(group, count))
        room -= count
    copies = [pair[split] for pair in audit.shared_photos for split in ("test", "training")]
    return render(
        "audit.html",
        "",
        audit.made_from,
        audit=audit,
        suspects=[pictured.card(n, 6 if n < _MAX_SUSPECTS else 0) for n in suspects],
        classes=classes,
        show_matrix=len(audit.classes) <= _MAX_MATRIX,
        errors=errors,
        doubtful=[
            (
                pictured.photo(photo, i < _MAX_PHOTOS),
                f"{without_folders(photo['image'])} looks like {photo['looks_like']}",
            )
            for i, photo in enumerate(audit.doubtful_labels)
        ],
        shared=[
            (pictured.photo(p, i < _MAX_PHOTOS), without_folders(p["image"]))
            for i, p in enumerate(copies)
        ],
    )


def _section(audit: Audit, owner: Owner) -> Section:
    album, folder = Album(owner), owner.root
    pictured, errors = _Pictured(audit, lambda view: album.source(folder / view)), defaultdict(list)
    for group in audit.errors:
        errors[group["predicted"]].append(pictured.errors(group, _MAX_PHOTOS))
    classes = {}
    for row in audit.classes:
        cards = [pictured.card(number, 6) for number in pictured.by_class[row["name"]]]
        values = {"class": row, "cards": cards, "errors": errors[row["name"]]}
        split = audit.confusion and audit.confusion["split"]
        alarming = any(card.finding.suspect for card in cards)
        body = render("audit_class.html", "../", split=split, **values)
        classes[row["name"]] = ClassPart(row["verdict"], body, alarming)
    suspects = [pictured.card(number, 6) for number in range(len(audit.suspects))[:_ON_OVERVIEW]]
    overview = render("audit_overview.html", "", audit=audit, suspects=suspects)
    return Section(audit.made_from, overview, classes)


@page_of.register
def _in_notebook(audit: Audit) -> str:
    return _page(audit, Path(audit.made_from.get("workdir", "")))


def write_audit(audit: Audit, folder: PathLike) -> Path:
    """Writes `audit.html`, one file that holds its pictures, and returns its path.

    Like the other writers, it also brings the folder's `index.html` and its site up to date.

    Args:
        audit: What `Run.audit` returned.
        folder: The work folder.
    """
    with open_site(folder) as owner:
        page = owner.write("audit.html", _page(audit, owner.root).encode(errors="replace"))
        update_site(owner, audit=_section(audit, owner))
    return page
