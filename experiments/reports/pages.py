"""Rendering a template to a file. Every name and reply is escaped, so it stays text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from bridge.photos.decoding import data_url

from ..workdir.formats import write_bytes

_ORIGINS = {
    "model": "Model",
    "checkpoint": "Checkpoint",
    "fingerprint": "Fingerprint of the weights",
    "arrays": "Arrays",
    "images": "Photos",
    "bank": "Concepts",
    "encoder": "Encoder",
}
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def thumbnail(picture: Image.Image, side: int) -> str:
    small = picture.copy()
    small.thumbnail((side, side))
    return data_url(small)


_ENVIRONMENT.filters["thumbnail"] = thumbnail
_ENVIRONMENT.filters["fixed"] = lambda v, places=2: "–" if v is None else f"{v:.{places}f}"
_ENVIRONMENT.filters["signed"] = lambda value: f"{value:+.2f}".replace("-", "−")
_ENVIRONMENT.filters["percent"] = lambda value, places=0: f"{value:.{places}%}"


def write_page(path: Path, template: str, made_from: Mapping[str, Any], **values: Any) -> Path:
    """Those of `made_from`'s entries that are among `_ORIGINS` stand at the foot of the page."""
    origins = {label: made_from[key] for key, label in _ORIGINS.items() if made_from.get(key)}
    text = _ENVIRONMENT.get_template(template).render(origins=origins, **values)
    write_bytes(path, text.encode(errors="replace"))
    return path
