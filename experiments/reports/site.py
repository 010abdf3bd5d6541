"""Keeps a work folder's site of pages up to date with its stored results.

The site has parts, such as the audit's page or one explanation's. A part is drawn again only if
what it depends on has changed. A file that belongs to no part is removed.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from bridge.progress import logger
from coe_jax.files import PathLike, ReadOnlyError

from ..workdir.cache import Cache, RecordStore
from ..workdir.hashing import digest
from ..workdir.names import FRAGMENT_FILES, PATCHES_FILE
from ..workdir.owner import Owner
from . import atlas, audit, evaluation, explanations, fit, overview, sweep
from .canvas import Canvas
from .explained_pictures import pictures_file
from .marks import mark_files
from .pages import class_page, concept_page
from .stored import StoredResults, current, read_results

_VERSION = 1  # raise it when code outside this folder would put other words on a page
# These files are there only for the sake of other pages.
_SUPPORTING = ("site/*.html", "site/pictures/*", "site/patches-*/*", "explanations/index.html")
# And these are pages of a result, which the user may have deleted.
_OF_RESULTS = (audit.PAGE, fit.PAGE, atlas.PAGE, "explanations/*.html")


class SitePart(NamedTuple):
    """Some files of the site that are drawn together."""

    depends_on: Any  # anything that `digest` takes
    draw: Callable[[Canvas], None]


class Site(NamedTuple):
    """The plan of a site: the parts to draw, and the names of its pages."""

    parts: list[SitePart]
    pages: set[str]  # all that may be linked to


def _other_concepts(results: StoredResults) -> list[str]:
    """Lists the fit's concepts that only the audit or an explanation shows."""
    if (fitted := current(results.fit)) is None:
        return []
    shown: set[str] = set()
    if audited := current(results.audit):
        shown.update(name for finding in audited.value.findings for name in finding.concepts)
    for stored in filter(current, results.explanations):
        shown.update(explanations.concepts_of(stored.value))
    return sorted(shown.intersection(fitted.value.concept_names) - fit.shown_concepts(fitted.value))


def plan_site(results: StoredResults) -> Site:
    """Lists the parts and the pages that some results give."""
    parts: list[SitePart] = []
    pages = {overview.INDEX, *map(class_page, overview.class_names(results))}

    def add(depends_on: Any, draw: Callable[..., None], *arguments: Any) -> None:
        """Adds a part that is drawn by `draw(canvas, *arguments)`."""
        parts.append(
            SitePart(
                [draw.__qualname__, draw.__module__, depends_on],
                lambda canvas: draw(canvas, *arguments),
            )
        )

    if audited := results.audit:
        pages.add(audit.PAGE)
        add(audited.key, audit.draw, audited)
    if fitted := results.fit:
        others = _other_concepts(results)
        pages |= {fit.PAGE, *map(concept_page, [*fit.shown_concepts(fitted.value), *others])}
        add(fitted.key, fit.draw, fitted)
        add([fitted.key, others], fit.draw_concepts, fitted, others)
    if surveyed := results.atlas:
        pages.add(atlas.PAGE)
        add(
            [surveyed.key, results.patches and results.patches.key],
            atlas.draw,
            surveyed,
            results.patches,
        )
    if patches := results.patches:
        add(patches.key, atlas.draw_patches, patches)
    for stored in results.explanations:
        pages |= {explanations.LIST, explanations.page_name(stored)}
        add(stored.key, explanations.draw, stored)
    for stored in results.experiments:
        pages.add(evaluation.page_of(stored))
        add(stored.key, sweep.draw if "sweep" in stored.value else evaluation.draw, stored)
    add(overview.class_pages_key(results), overview.draw_class_pages, results)
    everything = [*results.with_pages, *filter(None, [results.receipt])]
    add([stored.key for stored in everything], overview.draw_overview, results)
    return Site(parts, pages)


@functools.cache
def _renderer() -> str:
    """Digests this folder's code and templates, so that a new release draws everything anew."""
    files = sorted(path for path in Path(__file__).parent.iterdir() if path.is_file())
    return digest(_VERSION, [path.read_bytes() for path in files])


def _hash(content: bytes) -> str:
    """Returns a short SHA-256 digest of a file's content."""
    return hashlib.sha256(content).hexdigest()[:16]


def _is_up_to_date(drawn: dict[str, Any], workdir: Path, pages: Collection[str]) -> bool:
    """Says whether a part's files are as they were drawn, and would link to the same pages."""
    try:
        return (
            all((page in pages) == was_there for page, was_there in drawn["links"].items())
            and all((workdir / name).is_file() for name in drawn["pictures"])
            and all(
                _hash((workdir / n).read_bytes()) == hashed for n, hashed in drawn["files"].items()
            )
        )
    except FileNotFoundError:
        return False


def _bring_up_to_date(part: SitePart, site: Site, owner: Owner, records: RecordStore) -> set[str]:
    """Draws and writes a part, unless it is up to date. Returns the names of its files."""
    key = digest(part.depends_on)
    drawn = records.get(key)
    if drawn is None or not _is_up_to_date(drawn, owner.root, site.pages):
        canvas = Canvas(owner.root, site.pages)
        part.draw(canvas)
        for name, content in canvas.files.items():
            owner.write(name, content)
        pages = {name: data for name, data in canvas.files.items() if name not in canvas.pictures}
        drawn = {
            "files": {name: _hash(content) for name, content in pages.items()},
            "pictures": sorted(canvas.pictures),
            "links": canvas.links,
        }
        records.put(key, drawn)
    return {*drawn["files"], *drawn["pictures"]}


def _keep_what_only_pages_hold(results: StoredResults, owner: Owner) -> None:
    """Stores what an earlier release left only in pages that are about to be replaced."""
    if results.patches and not owner.wrote(PATCHES_FILE):
        results.patches.store(owner)
    if not owner.wrote(PATCHES_FILE) and atlas.is_of_the_first_release(owner.root):
        owner.remove(atlas.PAGE, keep=True)
    for stored in results.explanations:
        if owner.wrote(pictures_file(stored.name)):
            continue
        if pictures := explanations.pictures_of(stored, owner.root):
            pictures.store(owner, stored.name)


def _remove_unused(owner: Owner, used: set[str], results: StoredResults) -> None:
    """Removes the site's files that belong to no part.

    A picture is thus removed together with the last result that showed it.
    """
    used = used | {pictures_file(stored.name) for stored in results.explanations}
    for pattern in (*_SUPPORTING, "explanations/pictures/*", *FRAGMENT_FILES, *_OF_RESULTS):
        for name in owner.files(pattern):
            if name not in used:
                owner.remove(name, keep=pattern in _OF_RESULTS)


def update_site(folder: PathLike, **shown: Any) -> None:
    """Brings a folder's pages up to date with its stored results.

    Args:
        shown: Fields of `StoredResults`, to show for now in place of the stored ones.
    """
    cache = Cache(folder)
    owner, records = cache.owner, cache.records("site", _renderer())
    owner.check()
    with owner.alone():
        results = read_results(owner)
        _keep_what_only_pages_hold(results, owner)
        mark_files(owner, results)
        results = dataclasses.replace(results, **shown)
        if results.with_pages:
            site = plan_site(results)
            files = [_bring_up_to_date(part, site, owner, records) for part in site.parts]
            _remove_unused(owner, set().union(*files), results)


def follow_results(workdir: Path) -> None:
    """Updates the site after a result was stored, unless the work folder is read-only."""
    try:
        update_site(workdir)
    except ReadOnlyError:
        logger.warning("The pages are not updated, because %s is read-only.", workdir)
