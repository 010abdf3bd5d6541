"""Recovers what earlier releases kept only in their pages, before those are written anew."""

import contextlib
import html
import json
import re
from pathlib import Path
from typing import Any

from ..pipelines.chain.stored import AtlasPatches, ShownPatch, StoredAtlas
from ..workdir.hashing import digest
from ..workdir.names import METRICS_FILE, MODEL_FILE, names_matching
from ..workdir.paths import without_folders
from .explained_pictures import ExplainedPictures, NodePictures, PatchPicture

# Users' text was escaped wherever it stood, so it matches none of these.
_BANNER = '<p class="notice" id="stale">'
_ATLAS_DATA = re.compile(r'id="data">(.*?)</script>')
_EMBEDDED = re.compile(
    r'<img src="(data:[^"]+)" alt="([^"]*)"[^>]*>(?:<img class="over" src="([^"]+))?'
)
_PUBLISHED = re.compile(
    r'data-photo="([^"]*)"><span[^>]*><img src="(?:\.\./)?(site/pictures/[^"]+)"'
)


def _text(path: Path) -> str:
    """Reads a file as text, or returns "" if it cannot be read."""
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def stale_mark(workdir: Path, result: str) -> str | None:
    """Finds the notice by which an earlier release marked a fit or an atlas as out of date.

    Neither was marked in its own file for every cause, so its page's fragment in `site/` is read
    too. A fragment was also marked when the result itself was replaced, which says nothing about
    the present result, so only its mark about class names counts.
    """
    fragment = "site/fit.json" if result == MODEL_FILE else "site/atlas.json"
    for name in (METRICS_FILE, fragment) if result == MODEL_FILE else (fragment,):
        with contextlib.suppress(ValueError):
            mark = json.loads(_text(workdir / name)).get("stale")
            if mark and (name != fragment or "class names" in mark):
                return str(mark)
    return None


def atlas_patches(workdir: Path, atlas: StoredAtlas) -> AtlasPatches | None:
    """Reads the patches out of an earlier `atlas.html` and its scripts, if it is this atlas's."""
    page = _text(workdir / "atlas.html")
    match = _ATLAS_DATA.search(page)
    if match is None or _BANNER in page or "request" in atlas.index.provenance:
        return None
    data = json.loads(match[1])
    counts = [len(images) for images in atlas.index.top]
    if not data.get("folder") or data["patches"] != counts:
        return None
    positions: dict[tuple[str, str], int] = {}
    patches: list[list[ShownPatch]] = []
    for number in range(-(-len(data["patches"]) // data["perFile"])):
        script = _text(workdir / data["folder"] / f"{number}.js")
        if not script:
            return None
        for rows in json.loads(script[script.index("[") : script.rindex(")")]):
            photos = [positions.setdefault((row[0], row[1]), len(positions)) for row in rows]
            patches.append([ShownPatch(p, *row[2:]) for p, row in zip(photos, rows, strict=True)])
    by_class = {name: numbers for name, (_, numbers) in data["classes"].items()}
    content, key = atlas.index.content, digest(data["folder"])
    return AtlasPatches(
        key, content, str(workdir), [*positions], patches, by_class, data["described"]
    )


def explained_pictures(page: Path, explanation: dict[str, Any]) -> ExplainedPictures | None:
    """Reads the pictures out of an explanation's page, by their order and their alt texts."""
    pictures = [
        (url, html.unescape(alt), over) for url, alt, over in _EMBEDDED.findall(_text(page))
    ]
    if not pictures:
        return None
    (photo, _, _), *others = pictures
    heatmap, nodes, concepts, edited = None, list[NodePictures](), {}, []
    for url, alt, over in others:
        if concept := re.fullmatch(r'Where "(.*)" acts in .*', alt, re.DOTALL):
            concepts[concept[1]] = over
        elif alt.startswith("What speaks for"):
            heatmap = url
        elif alt == "Heatmap" or alt.endswith("acts in this photo"):
            nodes.append(NodePictures(url, url, []))
        elif nodes and (alt == "Patch" or " responds to in " in alt):
            name = without_folders(alt.partition(" responds to in ")[2])
            nodes[-1].patches.append(PatchPicture(url, name, over or None))
        elif not nodes:
            edited.append(url)
    trials = []
    for what_if in explanation["what_ifs"]:
        count = len(what_if["answers"])
        trials.append(edited[:count])
        del edited[:count]
    return ExplainedPictures(photo, photo, heatmap, nodes, concepts, trials)


def report_pictures(workdir: Path) -> dict[str, str]:
    """Finds the picture that a fit's pages show for each photo's name."""
    pages = [*names_matching(workdir, "site/concept-*.html"), "report.html"]
    return {
        html.unescape(name): picture
        for page in pages
        for name, picture in _PUBLISHED.findall(_text(workdir / page))
    }
