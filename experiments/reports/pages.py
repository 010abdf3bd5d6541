"""Renders templates, and names the site's pages.

Every name and reply is escaped, so it stays text.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from ..pipelines.concepts.reasons import number
from ..workdir.hashing import digest
from ..workdir.paths import without_folders
from .pictures import thumbnail
from .terms import TERMS

_ORIGINS = {
    "model": "Model",
    "checkpoint": "Checkpoint",
    "fingerprint": "Fingerprint of the weights",
    "arrays": "Arrays",
    "images": "Photos",
    "bank": "Concepts",
    "encoder": "Encoder",
}


class ClassPart(NamedTuple):
    """What one result adds to a class's page."""

    body: Markup
    has_suspect: bool = False


def slug(name: str, *more: Any) -> str:
    """Turns a name into a file stem that is safe on every file system.

    It ends in a digest of the name and of `more`, so it differs for names that only look alike.
    """
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:40].strip('_')}-{digest(name, *more)[:8]}"


def class_page(name: str) -> str:
    """Returns the path of a class's page within the work folder."""
    return f"site/class-{slug(name)}.html"


def concept_page(name: str) -> str:
    """Returns the path of a concept's page within the work folder."""
    return f"site/concept-{slug(name)}.html"


def atlas_view(key: str, value: str) -> str:
    """Returns the address of the atlas page with `key=value` as its URL fragment."""
    return f"atlas.html#{urlencode({key: value}, errors='replace')}"


def _signed(value: float) -> str:
    """Formats a term with its sign, to two decimals, or whole if it is in the hundreds."""
    return format(value, "+,.0f" if abs(value) >= 100 else "+.2f").replace("-", "−")


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.globals.update(
    TERMS=TERMS, class_page=class_page, concept_page=concept_page, atlas_view=atlas_view
)
_ENVIRONMENT.filters["thumbnail"] = thumbnail
_ENVIRONMENT.filters["without_folders"] = without_folders
_ENVIRONMENT.filters["fixed"] = lambda v, places=2: "–" if v is None else f"{v:.{places}f}"
_ENVIRONMENT.filters["signed"] = _signed
_ENVIRONMENT.filters["number"] = lambda value: number(value).replace("-", "−")
_ENVIRONMENT.filters["percent"] = lambda value, places=0: f"{value:.{places}%}"
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def origins(*sources: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Lists the model, photos and other inputs of some results, for the foot of their page."""
    labelled = []
    for key, label in _ORIGINS.items():
        texts = (without_folders(source[key]) for source in sources if source.get(key))
        if names := dict.fromkeys(name for text in texts for name in text.split(", ")):
            labelled.append((label, ", ".join(names)))
    return labelled


def render(template: str, root: str, /, *made_from: Mapping[str, Any], **values: Any) -> str:
    """Renders a template, with the origins and assumptions of the results that it is made from.

    `root` is the relative path from the page to the work folder.
    """
    page = _ENVIRONMENT.get_template(template)
    assumed = dict.fromkeys(text for source in made_from for text in source.get("assumptions", ()))
    return page.render(root=root, origins=origins(*made_from), assumed=list(assumed), **values)
